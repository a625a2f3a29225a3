"""A discovery as the Catalog reads it: once, however many wires reported it, and with the tools that it showed."""

from functools import lru_cache

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, Scope
from crux_local.catalog.discoveries import Outcome
from crux_local.catalog.outline import Entry, Outline


@lru_cache(maxsize=1024)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """Most of a server's listings have the same names. One set then serves them all, and compares at once."""
    return names


class Listed(Struct, eq=False):
    """The tools of one listing. Many observations share one."""

    scope: Scope
    complete: bool
    # By remote name.
    entries: dict[str, Entry]
    names: frozenset[str]
    # None when no tool shows it.
    prefix: str | None

    @classmethod
    def of(cls, outline: Outline) -> "Listed":
        # Of two tools with one name, the first is the one that counts.
        entries = {entry.remote: entry for entry in reversed(outline.entries)}
        first = next(iter(outline.entries), None)
        prefix = first.name.removesuffix(first.remote) if first and first.name.endswith(first.remote) else None
        return cls(outline.scope, outline.complete, entries, _shared(frozenset(entries)), prefix)

    def exposed_only(self) -> "Listed":
        """What the fingerprint of a whole listing stands for: the exposed tools, and not all of their definitions."""
        return Listed.of(Outline(PARTIAL, True, [entry for entry in self.entries.values() if entry.exposed]))


class Finding(Struct, eq=False):
    """What a discovery found. Discoveries that found exactly the same share one."""

    outcome: Outcome
    # None for a failure that listed nothing, and for a fingerprint whose list was never reported.
    listed: Listed | None
    failed: bool
    # The listing, if drift can be judged from it: it is as the server sent it, and it did not break off.
    comparable: Listed | None
    # How many tools the server listed, selected or not. None where that was not reported.
    tool_count: int | None
    # True for a whole listing, and for a selection that left nothing out.
    names_every_tool: bool

    @classmethod
    def of(cls, outcome: Outcome, listed: Listed | None) -> "Finding":
        failed = outcome.kind == "failed"
        comparable = listed if listed and listed.complete and not failed and listed.scope != PARTIAL else None
        tool_count = len(listed.entries) if listed and listed.scope == "whole" else outcome.tool_count
        names_every_tool = comparable is not None and tool_count == len(comparable.entries)
        return cls(outcome, listed, failed, comparable, tool_count, names_every_tool)


class Observation(Struct, frozen=True, gc=False):
    at: int
    attempt: str
    # The number of its run, or 0 if there is none.
    run: int
    found: Finding

    @property
    def key(self) -> tuple[int, str]:
        return self.at, self.attempt

    @property
    def outcome(self) -> Outcome:
        return self.found.outcome

    @property
    def listed(self) -> Listed | None:
        return self.found.listed

    @property
    def failed(self) -> bool:
        return self.found.failed

    @property
    def comparable(self) -> Listed | None:
        return self.found.comparable

    @property
    def tool_count(self) -> int | None:
        return self.found.tool_count

    @property
    def names_every_tool(self) -> bool:
        return self.found.names_every_tool
