"""Which of a server's tools a model sees, and under what names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from crux_local import limits, paths
from crux_local.catalog.definitions import Definition, ListedTool, Listing
from crux_local.privacy.escaping import one_line
from crux_local.runs.diagnosis import Cause, Diagnosis
from crux_local.runtime.patterns import applied_anyway, correction, glob, may_mean, quote_name, unmatched_parts
from crux_local.runtime.schemas import find_schema_error

LONGEST_NAME = 64
_BAD_CHARACTER = re.compile(r"^[^A-Za-z_]|[^A-Za-z0-9_-]")
_LEAVE_OUT = "or leave the tool out with a filter"

RawTool = dict[str, Any]


@dataclass(frozen=True)
class Selection:
    """The rules are written with remote names, before the prefix.

    Doubt fails closed. A rule that blocks or asks also applies to a tool that it may have been meant for, while a
    rule that allows admits only what it matches exactly.
    """

    prefix: str = ""
    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()
    # These come only from config files, and are always globs.
    require_approval: tuple[str, ...] = ()
    # Whether `allow` and `deny` are globs, or exact names.
    globs: bool = False
    # What another client's config calls `allow`, `deny` and `require_approval`.
    written_as: tuple[str, str, str] | None = None
    # True where the tools go to an MCP client, which adapts names to its model, and not straight to a model API.
    for_client: bool = False
    # False for the rules of Crux for TypeScript, which denies a tool only under its exact remote name.
    fails_closed: bool = True

    @property
    def names_by_server(self) -> bool:
        """Another client's config has no prefixes, because that client tells tools apart by their server."""
        return self.written_as is not None

    @property
    def field_names(self) -> tuple[str, str, str]:
        """What the author calls `allow`, `deny` and `require_approval`."""
        if self.written_as:
            return self.written_as
        if self.globs:
            return "allowed_tools", "blocked_tools", "require_approval"
        return "allow", "deny", "require_approval"

    def matching(self, rules: Iterable[str], name: str) -> str | None:
        """The first of the rules that matches a remote name exactly."""
        return next((rule for rule in rules if (glob(rule)(name) if self.globs else rule == name)), None)

    def restricting(self, rules: Iterable[str], name: str) -> str | None:
        """The first of the rules that may be meant for the tool with this remote name, under either of its names."""
        if not self.fails_closed:
            return self.matching(rules, name)
        for rule in rules:
            if rule == name or may_mean(rule, name) or (self.prefix and may_mean(rule, self.prefix + name)):
                return rule
        return None

    def hidden_by(self, name: str) -> str | None:
        allow_field, deny_field, _ = self.field_names
        if (rule := self.restricting(self.deny, name)) is not None:
            return f'{deny_field} "{rule}"'
        if self.allow is not None and self.matching(self.allow, name) is None:
            return f"not in {allow_field}"
        return None

    def idle_rules(self, remote_names: Collection[str]) -> list[Diagnosis]:
        """A warning for each rule that matches no tool as it is written. Give a server's whole list."""
        allow_field, deny_field, approval_field = self.field_names
        either_name = set(remote_names)
        if self.fails_closed:
            either_name.update(self.prefix + name for name in remote_names)
        warnings = []
        for rule in _unmatched(self.allow or (), remote_names, as_globs=self.globs):
            warnings.append(self._idle_allow_rule(allow_field, rule, remote_names))
        # Some other clients take globs in their lists of blocked tools, and Crux cannot always tell whose file it is.
        for rule in _unmatched(self.deny, either_name, as_globs=self.globs or self.written_as is not None):
            warnings.append(self._idle_restriction(deny_field, rule, remote_names))
        for rule in _unmatched(self.require_approval, either_name, as_globs=True):
            warnings.append(self._idle_restriction(approval_field, rule, remote_names))
        return warnings

    def _idle_allow_rule(self, field: str, rule: str, remote_names: Collection[str]) -> Diagnosis:
        bare = rule.removeprefix(self.prefix)
        if bare != rule and not _unmatched([bare], remote_names, as_globs=self.globs):
            fix = f"Write {quote_name(bare)}: {field} takes the server's own names, without the prefix."
        else:
            fix = self._correction(field, rule, remote_names)
        return _problem("rule_unmatched", f"{field} {quote_name(rule)} matches no tool", fix)

    def _idle_restriction(self, field: str, rule: str, remote_names: Collection[str]) -> Diagnosis:
        summary = f"{field} {quote_name(rule)} matches no tool"
        meant = [name for name in remote_names if self.restricting([rule], name) is not None]
        if meant:
            return _problem("rule_unmatched", summary + applied_anyway(meant), self._correction(field, rule, meant))
        return _problem("rule_unmatched", summary, self._correction(field, rule, remote_names))

    def _correction(self, field: str, rule: str, remote_names: Collection[str]) -> str:
        takes_globs = self.globs or (self.written_as is not None and field != self.written_as[0])
        if "*" in rule and not takes_globs:
            return f"Name each tool: {field} takes exact names, not globs."
        return correction(rule.removeprefix(self.prefix), remote_names)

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
                flaw = f"{quote_name(first.definition.name)} is listed twice, with different definitions"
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
        definition = Definition.from_json(raw, paths.local_key())
        name = self.prefix + definition.name
        if rule := self.hidden_by(definition.name):
            return ListedTool(definition, name, hidden_by=rule), raw
        problem = self._name_problem(raw.get("name"))
        if not problem and (flaw := flaw or find_schema_error(raw) or protocol_flaw(definition.input_schema)):
            summary = f"{quote_name(definition.name)} has an invalid schema: {one_line(flaw)[:300]}"
            problem = _problem("invalid_schema", summary, f"Correct the schema in the server, {_LEAVE_OUT}.")
        return ListedTool(definition, name, problem=problem), raw

    def _name_problem(self, remote: Any) -> Diagnosis | None:
        if not remote or not isinstance(remote, str):
            return _problem("invalid_name", "a tool has no name", "Give every tool a name in the server.")
        if self.for_client and (_BAD_CHARACTER.search(remote) or len(remote) > LONGEST_NAME):
            return None  # The name is the server's own, so the client would get it without us too.
        name, fix = self.prefix + remote, "Rename it in the server"
        if bad := _BAD_CHARACTER.search(name):
            flaw = f"{'contains' if bad.start() else 'starts with'} {quote_name(bad[0])}, which model APIs refuse"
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
        return _problem("invalid_name", f"the name {quote_name(name)} {flaw}", f"{fix}, {_LEAVE_OUT}.")


def _unmatched(rules: Iterable[str], names: Collection[str], *, as_globs: bool) -> list[str]:
    if as_globs:
        return [part for rule in dict.fromkeys(rules) for part in unmatched_parts(rule, names)]
    return [rule for rule in dict.fromkeys(rules) if rule not in names]


def with_problems(listing: Listing, problem_of: Callable[[ListedTool], Diagnosis | None]) -> Listing:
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

    def problem_of(tool: ListedTool) -> Diagnosis | None:
        rival = rivals.get(tool.exposed_name)
        return diagnose_collision(server, rival, tool.exposed_name) if rival else None

    return with_problems(listing, problem_of) if rivals else listing


def diagnose_collision(server: str, rival: str, name: str) -> Diagnosis:
    summary = f"the servers {server} and {rival} both expose {quote_name(name)}"
    fix = f"Set a different prefix on {server} or {rival}, {_LEAVE_OUT}."
    return Diagnosis("discover", "name_collision", summary, fix, evidence={"other_server": rival})


def _problem(cause: Cause, summary: str, fix: str) -> Diagnosis:
    return Diagnosis("discover", cause, summary, fix)
