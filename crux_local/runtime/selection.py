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
from crux_local.runtime.patterns import (
    describe_near_matches,
    glob,
    may_mean,
    quote_name,
    suggest_correction,
    unmatched_parts,
)
from crux_local.runtime.schemas import find_schema_error

LONGEST_NAME = 64
_BAD_CHARACTER = re.compile(r"^[^A-Za-z_]|[^A-Za-z0-9_-]")
_LEAVE_OUT = "or leave the tool out with a filter"

RawTool = dict[str, Any]


@dataclass(frozen=True)
class Selection:
    """A server's prefix and filters. The rules are written with remote names, before the prefix.

    A mistyped rule fails closed. A rule that blocks or asks also applies to a tool that it may have been meant
    for, while a rule that allows admits only what it matches exactly.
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
    # The rules that were written for many servers at once, and so need not match a tool of this one.
    shared_rules: tuple[str, ...] = ()
    # True where the tools go to an MCP client, which adapts names to its model, and not straight to a model API.
    for_client: bool = False
    # False for the rules of Crux for TypeScript, which denies a tool only under its exact remote name.
    fails_closed: bool = True

    @property
    def is_another_clients(self) -> bool:
        """Whether it is from another client's config. That client tells tools apart by server, so none collide."""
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
        if self.globs:
            return next((rule for rule in rules if glob(rule)(name)), None)
        return name if name in rules else None

    def restricting(self, rules: Iterable[str], name: str) -> str | None:
        """The first of the rules that may be meant for the tool with this remote name, under either of its names."""
        if not self.fails_closed:
            return self.matching(rules, name)
        spellings = self._spellings(name)
        for rule in rules:
            if rule == name or any(may_mean(rule, spelling) for spelling in spellings):
                return rule
        return None

    def _spellings(self, name: str) -> set[str]:
        """The names under which an author may know the tool with this remote name."""
        return {name, spell_as_client(name) if self.is_another_clients else self.prefix + name}

    def hidden_by(self, name: str) -> str | None:
        allow_field, deny_field, _ = self.field_names
        rule = self.restricting(self.deny, name)
        if rule is not None:
            return f'{deny_field} "{rule}"'
        if self.allow is not None and self.matching(self.allow, name) is None:
            return f"not in {allow_field}"
        return None

    def unmatched_rules(self, remote_names: Collection[str]) -> list[Diagnosis]:
        """A warning for each rule that matches no tool as it is written. It needs a server's whole listing."""
        allow_field, deny_field, approval_field = self.field_names
        either_name = set(remote_names)
        if self.fails_closed:
            either_name.update(*map(self._spellings, remote_names))
        deny = [rule for rule in self.deny if rule not in self.shared_rules]
        require_approval = [rule for rule in self.require_approval if rule not in self.shared_rules]
        warnings = []
        for rule in _find_unmatched(self.allow or (), remote_names, as_globs=self.globs):
            warnings.append(self._diagnose_allow_rule(allow_field, rule, remote_names))
        # Some other clients take globs in their lists of blocked tools, and Crux cannot always tell whose file it is.
        for rule in _find_unmatched(deny, either_name, as_globs=self.globs or self.is_another_clients):
            warnings.append(self._diagnose_restriction(deny_field, rule, remote_names))
        for rule in _find_unmatched(require_approval, either_name, as_globs=True):
            warnings.append(self._diagnose_restriction(approval_field, rule, remote_names))
        return warnings

    def _diagnose_allow_rule(self, field: str, rule: str, remote_names: Collection[str]) -> Diagnosis:
        bare = rule.removeprefix(self.prefix)
        if bare != rule and not _find_unmatched([bare], remote_names, as_globs=self.globs):
            fix = f"Write {quote_name(bare)}: {field} takes the server's own names, without the prefix."
        else:
            fix = self._suggest_fix(field, rule, remote_names)
        return _problem("rule_unmatched", f"{field} {quote_name(rule)} matches no tool", fix)

    def _diagnose_restriction(self, field: str, rule: str, remote_names: Collection[str]) -> Diagnosis:
        summary = f"{field} {quote_name(rule)} matches no tool"
        meant = [name for name in remote_names if self.restricting([rule], name) is not None]
        if meant:
            summary += describe_near_matches(meant)
        return _problem("rule_unmatched", summary, self._suggest_fix(field, rule, meant or remote_names))

    def _suggest_fix(self, field: str, rule: str, remote_names: Collection[str]) -> str:
        takes_globs = self.globs or (self.written_as is not None and field != self.written_as[0])
        if "*" in rule and not takes_globs:
            return f"Name each tool: {field} takes exact names, not globs."
        return suggest_correction(rule.removeprefix(self.prefix), remote_names)

    def exposed_names(self, remote_names: Iterable[str]) -> set[str]:
        return {self.prefix + name for name in remote_names if self.hidden_by(name) is None}

    def missing_names(self, remote_names: Collection[str]) -> tuple[str, ...]:
        """The exposed names of the tools that `allow` names exactly and the server does not list."""
        if self.globs:
            return ()
        return tuple(self.prefix + name for name in self.allow or () if name not in remote_names)

    def apply(
        self, listed: Iterable[RawTool], find_header_error: Callable[[Any], str | None]
    ) -> tuple[list[ListedTool], dict[str, RawTool]]:
        """Returns the tools, each hidden, exposed or with its problem, and the same tools as sent, by remote name."""
        tools: dict[str, ListedTool] = {}
        raw_tools: dict[str, RawTool] = {}
        for raw in listed:
            is_too_deep = limits.is_too_deep(raw)
            if is_too_deep:
                raw = {key: value for key, value in raw.items() if isinstance(value, str)}
            definition = Definition.from_json(raw, paths.local_key())
            name = definition.name
            if name in tools:
                if tools[name].exposed and raw_tools[name] != raw:
                    summary = f"{quote_name(name)} is listed twice, with different definitions"
                    problem = _problem("name_collision", summary, f"Correct the server, {_LEAVE_OUT}.")
                    tools[name] = replace(tools[name], problem=problem)
                continue
            raw_tools[name] = raw
            hidden_by = self.hidden_by(name)
            if hidden_by:
                tools[name] = ListedTool(definition, self.prefix + name, hidden_by=hidden_by)
            else:
                found = self._find_name_problem(raw.get("name"))
                found = found or _find_schema_problem(raw, find_header_error, is_too_deep=is_too_deep)
                tools[name] = ListedTool(definition, self.prefix + name, problem=found)
        return list(tools.values()), raw_tools

    def _find_name_problem(self, remote_name: Any) -> Diagnosis | None:
        if not remote_name or not isinstance(remote_name, str):
            return _problem("invalid_name", "a tool has no name", "Give every tool a name in the server.")
        if self.for_client and (_BAD_CHARACTER.search(remote_name) or len(remote_name) > LONGEST_NAME):
            return None  # The name is the server's own, so the client would get it without us too.
        name = self.prefix + remote_name
        fix = "Rename it in the server"
        bad_character = _BAD_CHARACTER.search(name)
        if bad_character:
            verb = "contains" if bad_character.start() else "starts with"
            summary = f"{verb} {quote_name(bad_character[0])}, which model APIs refuse"
            if bad_character.start() < len(self.prefix):
                fix = "Use only letters, digits, _ and - in the prefix, starting with a letter"
            elif not _BAD_CHARACTER.search("_" + name):
                fix = "Give the server a prefix"
        elif len(name) > LONGEST_NAME:
            summary = f"is {len(name)} characters long, and model APIs allow {LONGEST_NAME}"
            if len(remote_name) <= LONGEST_NAME:
                fix = f"Shorten the prefix to at most {LONGEST_NAME - len(remote_name)} characters"
        else:
            return None
        return _problem("invalid_name", f"the name {quote_name(name)} {summary}", f"{fix}, {_LEAVE_OUT}.")


def spell_as_client(name: str) -> str:
    """A server's or a tool's name as a client such as Claude Code shows it, and takes it in its own rules."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _find_schema_problem(
    tool: RawTool, find_header_error: Callable[[Any], str | None], *, is_too_deep: bool
) -> Diagnosis | None:
    error: str | None
    if is_too_deep:
        error = f"it is {limits.TooDeep()}"
    else:
        error = find_schema_error(tool) or find_header_error(tool["inputSchema"])
    if error is None:
        return None
    summary = f"{quote_name(tool['name'])} has an invalid schema: {one_line(error)[:300]}"
    return _problem("invalid_schema", summary, f"Correct the schema in the server, {_LEAVE_OUT}.")


def _find_unmatched(rules: Iterable[str], names: Collection[str], *, as_globs: bool) -> list[str]:
    if as_globs:
        return [part for rule in dict.fromkeys(rules) for part in unmatched_parts(rule, names)]
    return [rule for rule in dict.fromkeys(rules) if rule not in names]


def with_problems(listing: Listing, find_problem: Callable[[ListedTool], Diagnosis | None]) -> Listing:
    """The listing, with each exposed tool given the problem found in it, if any."""
    tools = (replace(tool, problem=find_problem(tool)) if tool.exposed else tool for tool in listing.tools)
    return replace(listing, tools=tuple(tools))


def exposed_names(listing: Listing) -> set[str]:
    return {tool.exposed_name for tool in listing.tools if tool.exposed}


def without_collisions(server: str, listing: Listing, names_by_server: Mapping[str, set[str]]) -> Listing:
    """Withholds each tool whose name another server also exposes.

    Neither side wins: a winner would change, silently, whenever it happened to be down.
    """
    names = exposed_names(listing)
    other_servers: dict[str, str] = {}
    for other, other_names in names_by_server.items():
        if other != server:
            other_servers |= dict.fromkeys(names & other_names, other)

    def find_problem(tool: ListedTool) -> Diagnosis | None:
        other = other_servers.get(tool.exposed_name)
        return diagnose_collision(server, other, tool.exposed_name) if other else None

    return with_problems(listing, find_problem) if other_servers else listing


def diagnose_collision(server: str, other: str, name: str) -> Diagnosis:
    summary = f"the servers {server} and {other} both expose {quote_name(name)}"
    fix = f"Set a different prefix on {server} or {other}, {_LEAVE_OUT}."
    return Diagnosis("discover", "name_collision", summary, fix, evidence={"other_server": other})


def _problem(cause: Cause, summary: str, fix: str) -> Diagnosis:
    return Diagnosis("discover", cause, summary, fix)
