"""A discovery as the Catalog reads it: once, however many wires reported it, and with the tools that it showed."""

from msgspec import Struct

from crux_local.catalog.definitions import Scope
from crux_local.catalog.evidence import Outcome
from crux_local.catalog.outline import Entry, Outline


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
        return cls(outline.scope, outline.complete, entries, frozenset(entries), prefix)

    def exposed_only(self) -> "Listed":
        """What the fingerprint of a whole listing stands for: the exposed tools, and not all of their definitions."""
        return Listed.of(Outline("glimpse", True, [entry for entry in self.entries.values() if entry.exposed]))


class Observation(Struct, gc=False):
    at: int
    attempt: str
    # The number of its run, or 0 if there is none.
    run: int
    # Where its outcome is stored. Equal for observations that say exactly the same.
    outcome_key: tuple[int, int]
    outcome: Outcome
    # None for a failure that listed nothing, and for a fingerprint whose list was never reported.
    listed: Listed | None

    @property
    def key(self) -> tuple[int, str]:
        return self.at, self.attempt

    @property
    def failed(self) -> bool:
        return self.outcome.kind == "failed"

    @property
    def comparable(self) -> Listed | None:
        """The listing, if drift can be judged from it: it is as the server sent it, and it did not break off."""
        listed = self.listed
        if listed is None or self.failed or not listed.complete or listed.scope == "glimpse":
            return None
        return listed

    @property
    def tool_count(self) -> int | None:
        """How many tools the server listed, selected or not. None where that was not reported."""
        if self.listed and self.listed.scope == "whole":
            return len(self.listed.entries)
        return self.outcome.tool_count

    @property
    def names_every_tool(self) -> bool:
        """True for a whole listing, and for a selection that left nothing out."""
        listed = self.comparable
        return listed is not None and self.tool_count == len(listed.entries)
