"""The policies and middleware that an author puts between a model and its tools.

Nothing here reads a server's annotations, so a server cannot switch a check off.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from crux_local.errors import CruxError
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.patterns import (
    describe_near_matches,
    glob,
    may_mean,
    quote_name,
    suggest_correction,
    unmatched_parts,
)
from crux_local.runtime.results import ToolResult
from crux_local.runtime.sources import Source
from crux_local.runtime.tools import Tool, ToolCall

# An exposed name or a glob, which must match whole; or a regular expression, which is searched for.
Match = str | re.Pattern[str]
Action = Literal["allow", "report", "block", "request_approval"]


@dataclass(frozen=True)
class Rewrite:
    """A `before` hook returns this to go on with other arguments."""

    arguments: dict[str, Any]


@dataclass(frozen=True)
class Block:
    """A `before` hook returns this to refuse the call."""

    reason: str = ""


BeforeAnswer = Rewrite | Block | ToolResult | None
When = Callable[[ToolCall], bool | Awaitable[bool]]
Before = Callable[[ToolCall], BeforeAnswer | Awaitable[BeforeAnswer]]
After = Callable[[ToolCall, ToolResult], ToolResult | Awaitable[ToolResult | None] | None]


@dataclass(frozen=True)
class CallRule:
    """What policies and middleware have in common: an id, and the tools that they apply to."""

    id: str
    match: Match
    # The exposed names of tools that `match` misses, but may have been meant for. See `checked_against`.
    near_matches: frozenset[str] = field(default=frozenset(), kw_only=True)

    def __post_init__(self) -> None:
        if not self.id:
            raise CruxError("a policy or middleware needs an id")
        if not isinstance(self.match, str | re.Pattern):
            raise CruxError(f"{self.id}: match must be a name, a glob such as 'crm_{{get,list}}', or a regex")
        self.matches("")  # A glob that cannot be used fails here, and not in the middle of a call.

    def matches(self, name: str) -> bool:
        if name in self.near_matches:
            return True
        return glob(self.match)(name) if isinstance(self.match, str) else self.match.search(name) is not None

    def checked_against(self, remote_names: Mapping[str, str]) -> tuple[Self, list[Diagnosis]]:
        """The rule as it applies to these tools, and a warning if it, or a part of it, matches none.

        `remote_names` has every listed tool, hidden ones included, by exposed name. A pattern that matches none of
        those names fails closed: it is applied to the tools that it may have been meant for.
        """
        meant = set()
        warnings = []
        for part in self._unmatched_parts(remote_names):
            near = [name for name, remote in remote_names.items() if _may_mean(part, name) or _may_mean(part, remote)]
            written = part if isinstance(part, str) else part.pattern
            summary = f"the pattern {quote_name(written)} of {self.id} matches no tool"
            if near:
                summary += describe_near_matches(near)
                fix = f"Match the exposed name, with its prefix, as in {quote_name(near[0])}."
            else:
                fix = suggest_correction(written, remote_names)
            meant.update(near)
            warnings.append(Diagnosis("discover", "rule_unmatched", summary, fix))
        return replace(self, near_matches=frozenset(meant)), warnings

    def _unmatched_parts(self, names: Mapping[str, str]) -> list[Match]:
        if self.match == "*":  # It names no tool, so it cannot be mistaken.
            return []
        if isinstance(self.match, str):
            return [*unmatched_parts(self.match, names)]
        return [] if any(map(self.match.search, names)) else [self.match]

    def identity(self) -> list[Any]:
        """What tells this rule from another. A function's body cannot be compared, so the id stands for it."""
        match = self.match if isinstance(self.match, str) else [self.match.pattern, int(self.match.flags)]
        return [self.id, match]


def _may_mean(pattern: Match, name: str) -> bool:
    if isinstance(pattern, str):
        return may_mean(pattern, name)
    return re.search(pattern.pattern, name, pattern.flags | re.IGNORECASE) is not None


@dataclass(frozen=True)
class Policy(CallRule):
    action: Action
    reason: str = ""
    when: When | None = None

    def identity(self) -> list[Any]:
        return [*super().identity(), self.action, self.reason]

    def covers(self, tool: Tool) -> bool:
        return self.matches(tool.name)


@dataclass(frozen=True)
class _RequireApproval(Policy):
    """A config file's rule, which matches either name of one server's tools."""

    server: str = ""

    def covers(self, tool: Tool) -> bool:
        if tool.server != self.server:
            return False
        return tool.connection.source.selection.restricting([str(self.match)], tool.remote_name) is not None

    def checked_against(self, remote_names: Mapping[str, str]) -> tuple[Self, list[Diagnosis]]:
        """The server's own discovery warns of this kind of rule."""
        return self, []


def approval_policies(sources: Iterable[Source]) -> list[Policy]:
    """The `require_approval` rules of servers from a config file."""
    return [
        _RequireApproval(f"{source.id}.require_approval", rule, "request_approval", server=source.id)
        for source in sources
        for rule in source.selection.require_approval
    ]


@dataclass(frozen=True)
class Middleware(CallRule):
    before: Before | None = None
    after: After | None = None


def tool_policy(*, id: str, match: Match = "*", action: Action, reason: str = "", when: When | None = None) -> Policy:
    """A decision about matching calls. With `when`, which may be async, it applies only where that returns true.

    Order does not matter: any `block` wins, then any `request_approval`.
    """
    if action not in get_args(Action):
        raise CruxError(f"{id}: action must be one of {', '.join(get_args(Action))}")
    return Policy(id, match, action, reason, when)


def tool_middleware(
    *, id: str, match: Match = "*", before: Before | None = None, after: After | None = None
) -> Middleware:
    """Hooks, sync or async, around matching calls. Only what they return counts.

    `before(call)` may return `Rewrite`, `Block` or a `ToolResult` to use in place of the call.
    `after(call, result)` may return another `ToolResult`.
    """
    return Middleware(id, match, before, after)
