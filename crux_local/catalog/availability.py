"""Which tools a server has now. This is a pure function of its history and its calls, in the order of their times."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, ListingEntry, Scope
from crux_local.catalog.discoveries import CalledTool, DiscoveryKey, IndexedListing, ResolvedDiscovery, ResolvedOutcome
from crux_local.catalog.history import ServerHistory
from crux_local.runs.vocabulary import Capabilities

Availability = Literal["active", "stale", "removed", "expected"]
StaleReason = Literal["failed", "incomplete", "unseen", "unselected"]


class ToolState(Struct, gc=False):
    remote: str
    # What the tool was last called in a listing or a call. Each consumer may call it something else.
    name: str
    availability: Availability = "active"
    stale_reason: StaleReason | None = None
    # When the tool was last shown to exist.
    seen_at: int = 0
    # The discovery that showed the tool to be gone.
    removed_in: ResolvedDiscovery | None = None
    # The latest listing entry. It may be out of date after a listing that was not reported.
    listed: ListingEntry | None = None
    scope: Scope | None = None
    # A call since that entry, which has the fingerprints of the tool's schemas.
    call: CalledTool | None = None
    # The capabilities of the clients that the server does not list the tool to, while it does list it to others.
    not_listed_to: tuple[Capabilities, ...] = ()

    def mark_active(self) -> None:
        self.availability = "active"
        self.stale_reason = None
        self.removed_in = None

    def mark_stale(self, reason: StaleReason) -> None:
        self.availability = "stale"
        self.stale_reason = reason

    def mark_removed(self, discovery: ResolvedDiscovery) -> None:
        self.availability = "removed"
        self.stale_reason = None
        self.removed_in = discovery


def current_tool_states(history: ServerHistory, calls: dict[CalledTool, int]) -> dict[str, ToolState]:
    """The tools as they are now, by remote name."""
    tools: dict[str, ToolState] = {}
    for _, tools_so_far in replay_availability(history, calls):
        tools = tools_so_far
    for remote, tool in tools.items():
        # A selection lacks a tool's title, which an earlier whole listing of the same version had.
        version = history.versions[remote][-1] if remote in history.versions else None
        if version and tool.scope == "selection" and version.scope == "whole":
            tool.listed, tool.scope = version.entry, "whole"
        if history.current(remote):
            tool.not_listed_to = tuple(sorted(history.not_listed_to.get(remote, ())))
    return tools


def replay_availability(
    history: ServerHistory, calls: dict[CalledTool, int], in_full_from: int | None = None
) -> Iterator[tuple[ResolvedDiscovery | None, dict[str, ToolState]]]:
    """The tools after each discovery or call. `calls` has the time of the latest call of each kind.

    Before the time `in_full_from`, discoveries that later discoveries supersede are skipped.
    """
    earlier = history.discoveries
    if in_full_from is not None:
        earlier = [discovery for discovery in earlier if discovery.at < in_full_from]
    discoveries = _skip_superseded(history, earlier) + history.discoveries[len(earlier) :]
    ordered_calls = sorted(calls, key=lambda call: (calls[call], call.remote, call.tool, call.input_fingerprint))
    tracker = _AvailabilityTracker(history, ordered_calls)

    reported_lists = {discovery.outcome.fingerprint for discovery in history.discoveries}
    events: list[tuple[int, ResolvedDiscovery | CalledTool]] = [(discovery.at, discovery) for discovery in discoveries]
    # A call that names a reported listing says what that listing held, and nothing about the time of the call.
    events += [(calls[call], call) for call in ordered_calls if call.list_fingerprint not in reported_lists]
    for at, event in sorted(events, key=lambda pair: pair[0]):
        if isinstance(event, CalledTool):
            tracker.add_call(at, event)
            yield None, tracker.tools
        else:
            tracker.add_discovery(event)
            yield event, tracker.tools


class _AvailabilityTracker:
    def __init__(self, history: ServerHistory, calls: list[CalledTool]) -> None:
        # By remote name.
        self.tools: dict[str, ToolState] = {}
        self._history = history
        self._removals = _find_removals(history)
        self._calls_by_list_fingerprint: dict[str, list[CalledTool]] = defaultdict(list)
        for call in calls:
            self._calls_by_list_fingerprint[call.list_fingerprint].append(call)

    def add_discovery(self, discovery: ResolvedDiscovery) -> None:
        if discovery.listed is not None:
            self._add_listing(discovery, discovery.listed)
        elif discovery.failed:
            self._mark_all_stale("failed")
        else:
            self._mark_all_stale("unseen")
            if discovery.outcome.fingerprint:
                for call in self._calls_by_list_fingerprint.get(discovery.outcome.fingerprint, ()):
                    self.add_call(discovery.at, call)

    def add_call(self, at: int, call: CalledTool) -> None:
        tool = self._mark_seen(call.remote, call.tool, at)
        if call.input_fingerprint:
            tool.call = call

    def _add_listing(self, discovery: ResolvedDiscovery, listed: IndexedListing) -> None:
        is_complete = listed.complete and not discovery.failed
        for remote, entry in listed.entries.items():
            known = self.tools.get(remote)
            if known and not is_complete:
                continue
            # A partial listing is the least exact, so it fills in for other listings and never replaces them.
            if known and listed.scope == PARTIAL and known.scope not in (None, PARTIAL):
                self._mark_seen(remote, known.name, discovery.at)
            else:
                tool = self._mark_seen(remote, entry.name, discovery.at)
                tool.listed = entry
                tool.scope = listed.scope
                tool.call = None
        if is_complete:
            self._mark_missing_tools(discovery, listed)
        else:
            self._mark_all_stale("incomplete")

    def _mark_missing_tools(self, discovery: ResolvedDiscovery, listed: IndexedListing) -> None:
        if discovery.names_every_tool:
            missing = self.tools.keys() - listed.names
        else:
            missing = self.tools.keys() & self._removals.get(discovery.key, ())
        for remote in missing:
            tool = self.tools[remote]
            if tool.availability == "removed":
                continue
            if self._history.had_tool_after(remote, discovery):
                # The server lists the tool only to other clients, and it is answering.
                tool.mark_active()
            else:
                tool.mark_removed(discovery)
        for remote in self.tools.keys() & self._history.dropped.get(discovery.key, ()):
            self.tools[remote].mark_stale("unselected")

    def _mark_seen(self, remote: str, name: str, at: int) -> ToolState:
        if remote not in self.tools:
            self.tools[remote] = ToolState(remote, name)
        tool = self.tools[remote]
        tool.name, tool.seen_at = name, at
        tool.mark_active()
        return tool

    def _mark_all_stale(self, reason: StaleReason) -> None:
        for tool in self.tools.values():
            if tool.availability != "removed":
                tool.mark_stale(reason)


def _find_removals(history: ServerHistory) -> dict[DiscoveryKey, set[str]]:
    return {
        change.discovery.key: {remote for remote, tool in change.tools.items() if tool.new is None}
        for change in history.changes
    }


def _skip_superseded(history: ServerHistory, discoveries: list[ResolvedDiscovery]) -> list[ResolvedDiscovery]:
    """Keeps a discovery only if it is the last to take some tool away, or the last of its kind to list some tool."""
    losses = {key: names for key, names in (history.dropped | _find_removals(history)).items() if names}
    times_of_losses = {at for at, _ in losses}
    lost_later: set[str] = set()
    listed_later: dict[object, set[str]] = {}
    later_outcomes: set[ResolvedOutcome] = set()
    kept = []
    for discovery in reversed(discoveries):
        is_needed = False
        if discovery.at in times_of_losses and not lost_later.issuperset(losses.get(discovery.key, ())):
            lost_later.update(losses[discovery.key])
            is_needed = True
        outcome = discovery.resolved
        if outcome not in later_outcomes:
            later_outcomes.add(outcome)
            kind = _classify_outcome(outcome)
            names = outcome.listed.names if outcome.listed else frozenset()
            if kind not in listed_later or not names <= listed_later[kind]:
                listed_later.setdefault(kind, set()).update(names)
                is_needed = True
        if is_needed:
            kept.append(discovery)
    return kept[::-1]


def _classify_outcome(outcome: ResolvedOutcome) -> object:
    """A key that is equal for outcomes which affect a tool's state in the same way."""
    if outcome.listed is None:
        return outcome.failed, outcome.outcome.fingerprint
    return outcome.failed, outcome.listed.scope, outcome.listed.complete, outcome.names_every_tool
