"""Which of a server's tools a model sees, and under what names."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from msgspec.structs import replace
from wcmatch import fnmatch

from crux_local import home, limits
from crux_local.catalog.definitions import Definition, ListedTool, Listing
from crux_local.errors import CruxError
from crux_local.privacy.inert import one_line
from crux_local.runs.diagnosis import Cause, Diagnosis
from crux_local.runtime.schemas import schema_flaw

LONGEST_NAME = 64
_BAD_CHARACTER = re.compile(r"^[^A-Za-z_]|[^A-Za-z0-9_-]")
_LEAVE_OUT = "or leave the tool out with a filter"

RawTool = dict[str, Any]


@lru_cache(maxsize=1024)
def glob(pattern: str) -> Callable[[str], bool]:
    """A case-sensitive test of a whole name, with `*`, `?`, `[a-z]` and `{a,b}`."""
    flags = fnmatch.BRACE | fnmatch.CASE | fnmatch.DOTMATCH | fnmatch.FORCEUNIX
    try:
        return fnmatch.compile(pattern, flags=flags).match
    except Exception:  # wcmatch exports no class for its limit on brace expansion
        raise CruxError(f"{pattern!r} is not a usable glob") from None


@dataclass(frozen=True)
class Selection:
    """The rules apply to remote names, before the prefix."""

    prefix: str = ""
    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()
    require_approval: tuple[str, ...] = ()
    globs: bool = False

    def matching(self, rules: Iterable[str], name: str) -> str | None:
        """The first of the rules that matches a remote name."""
        return next((rule for rule in rules if (glob(rule)(name) if self.globs else rule == name)), None)

    @property
    def field_names(self) -> tuple[str, str]:
        """What the author calls `allow` and `deny`."""
        return ("allowed_tools", "blocked_tools") if self.globs else ("allow", "deny")

    def hidden_by(self, name: str) -> str | None:
        allow_field, deny_field = self.field_names
        if (rule := self.matching(self.deny, name)) is not None:
            return f'{deny_field} "{rule}"'
        if self.allow is not None and self.matching(self.allow, name) is None:
            return f"not in {allow_field}"
        return None

    def exposed_names(self, remote_names: Iterable[str]) -> set[str]:
        return {self.prefix + name for name in remote_names if self.hidden_by(name) is None}

    def apply(
        self, raw_tools: Iterable[RawTool], protocol_flaw: Callable[[Any], str | None]
    ) -> dict[str, tuple[ListedTool, RawTool]]:
        """Each tool by remote name: judged, and as sent. A bad one is kept, with its problem."""
        judged: dict[str, tuple[ListedTool, RawTool]] = {}
        for raw in raw_tools:
            tool, raw = self._judge(raw, protocol_flaw)
            first, first_raw = judged.setdefault(tool.definition.name, (tool, raw))
            if first.exposed and first_raw != raw:
                flaw = f"{_quoted(first.definition.name)} is listed twice, with different definitions"
                problem = _problem("name_collision", flaw, f"Correct the server, {_LEAVE_OUT}.")
                judged[tool.definition.name] = replace(first, problem=problem), first_raw
        return judged

    def _judge(self, raw: RawTool, protocol_flaw: Callable[[Any], str | None]) -> tuple[ListedTool, RawTool]:
        flaw = None
        try:
            limits.check_nesting(raw)
        except limits.TooDeep as error:
            flaw = f"it is {error}"
            raw = {key: value for key, value in raw.items() if isinstance(value, str)}
        definition = Definition.from_wire(raw, home.local_key())
        name = self.prefix + definition.name
        if rule := self.hidden_by(definition.name):
            return ListedTool(definition, name, hidden_by=rule), raw
        problem = self._name_problem(raw.get("name"))
        if not problem and (flaw := flaw or schema_flaw(raw) or protocol_flaw(definition.input_schema)):
            summary = f"{_quoted(definition.name)} has an invalid schema: {one_line(flaw)[:300]}"
            problem = _problem("invalid_schema", summary, f"Correct the schema in the server, {_LEAVE_OUT}.")
        return ListedTool(definition, name, problem=problem), raw

    def _name_problem(self, remote: Any) -> Diagnosis | None:
        if not remote or not isinstance(remote, str):
            return _problem("invalid_name", "a tool has no name", "Give every tool a name in the server.")
        name, fix = self.prefix + remote, "Rename it in the server"
        if bad := _BAD_CHARACTER.search(name):
            flaw = f"{'contains' if bad.start() else 'starts with'} {_quoted(bad[0])}, which model APIs refuse"
            if bad.start() < len(self.prefix):
                fix = "Use only letters, digits, _ and - in the prefix, starting with a letter"
            elif not _BAD_CHARACTER.search("_" + name):
                fix = "Give the server a prefix"
        elif len(name) > LONGEST_NAME:
            flaw = f"is {len(name)} characters long, and model APIs allow {LONGEST_NAME}"
            if len(remote) <= LONGEST_NAME:
                fix = f"Shorten the prefix to at most {LONGEST_NAME - len(remote)} characters"
        else:
            return None
        return _problem("invalid_name", f"the name {_quoted(name)} {flaw}", f"{fix}, {_LEAVE_OUT}.")


def withholding(listing: Listing, problem_of: Callable[[ListedTool], Diagnosis | None]) -> Listing:
    """The listing, with each exposed tool given the problem found in it, if any."""
    tools = (replace(tool, problem=problem_of(tool)) if tool.exposed else tool for tool in listing.tools)
    return replace(listing, tools=tuple(tools))


def exposed_names(listing: Listing) -> set[str]:
    return {tool.exposed_name for tool in listing.tools if tool.exposed}


def without_collisions(server: str, listing: Listing, claims: Mapping[str, set[str]]) -> Listing:
    """Withhold each tool whose name another server also claims.

    Neither side wins: a winner would change, silently, whenever it happened to be down.
    """
    names = exposed_names(listing)
    rivals = {name: other for other, claimed in claims.items() if other != server for name in claimed & names}

    def collision(tool: ListedTool) -> Diagnosis | None:
        if not (rival := rivals.get(tool.exposed_name)):
            return None
        summary = f"{server} and {rival} both expose {_quoted(tool.exposed_name)}"
        fix = f"Set a different prefix on {server} or {rival}, {_LEAVE_OUT}."
        return _problem("name_collision", summary, fix)

    return withholding(listing, collision) if rivals else listing


def _problem(cause: Cause, summary: str, fix: str) -> Diagnosis:
    return Diagnosis("discover", cause, summary, fix)


def _quoted(name: str) -> str:
    return f'"{one_line(name[:140]) or " "}"'
