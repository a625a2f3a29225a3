"""Which tools a server has. A pure function of its history and its calls, in the order of their times."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, ListingEntry, Scope
from crux_local.catalog.discoveries import CalledTool, IndexedListing, ResolvedDiscovery, ResolvedOutcome
from crux_local.catalog.history import ServerHistory
from crux_local.runs.vocabulary import Capabilities

Availability = Literal["active", "stale", "removed", "expected"]
StaleReason = Literal["failed", "incomplete", "unseen", "unselected"]


class ToolState(Struct, gc=False):
    remote: str
    # What it was last called in a listing or a call. Each consumer may call it something else.
    name: str
    availability: Availability = "active"
    stale_reason: StaleReason | None = None
    # When it was last shown to exist.
    seen_at: int = 0
    # The observation that showed it to be gone.
    removed_in: ResolvedDiscovery | None = None
    # The latest listing entry. After an unknown list it may be out of date; `call` then has the fingerprints.
    listed: ListingEntry | None = None
    scope: Scope | None = None
    call: CalledTool | None = None
    # The capabilities of the clients that the server does not list it to, while it does to others.
    not_listed_to: tuple[Capabilities, ...] = ()


class _Tools:
    def __init__(self, history: ServerHistory, calls: list[CalledTool]) -> None:
        self.by_remote: dict[str, ToolState] = {}
        self._history = history
        self._removals = _removals(history)
        self._calls_by_list: dict[str, list[CalledTool]] = defaultdict(list)
        for call in calls:
            self._calls_by_list[call.list_fingerprint].append(call)

    def observed(self, observation: ResolvedDiscovery) -> None:
        if observation.listed is not None:
            self._listed(observation, observation.listed)
        elif observation.failed:
            self._go_stale("failed")
        else:
            self._go_stale("unseen")
            for call in self._calls_by_list.get(observation.outcome.fingerprint or "none", ()):
                self.called(observation.at, call)

    def called(self, at: int, call: CalledTool) -> None:
        tool = self._shown(call.remote, call.tool, at)
        if call.input_fingerprint:
            tool.call = call

    def _shown(self, remote: str, name: str, at: int) -> ToolState:
        if remote not in self.by_remote:
            self.by_remote[remote] = ToolState(remote, name)
        tool = self.by_remote[remote]
        tool.name, tool.seen_at = name, at
        tool.availability, tool.stale_reason, tool.removed_in = "active", None, None
        return tool

    def _go_stale(self, reason: StaleReason) -> None:
        for tool in self.by_remote.values():
            if tool.availability != "removed":
                tool.availability, tool.stale_reason = "stale", reason

    def _listed(self, observation: ResolvedDiscovery, listed: IndexedListing) -> None:
        is_complete = listed.complete and not observation.failed
        for remote, entry in listed.entries.items():
            known = self.by_remote.get(remote)
            if known and not is_complete:
                continue
            # What a model was shown is the least exact source, so it fills in for the others and never replaces them.
            if known and listed.scope == PARTIAL and known.scope not in (None, PARTIAL):
                self._shown(remote, known.name, observation.at)
            else:
                tool = self._shown(remote, entry.name, observation.at)
                tool.listed, tool.scope, tool.call = entry, listed.scope, None
        if not is_complete:
            self._go_stale("incomplete")
            return

        if observation.names_every_tool:
            gone = self.by_remote.keys() - listed.names
        else:
            gone = self.by_remote.keys() & self._removals.get(observation.key, ())
        for tool in (self.by_remote[remote] for remote in gone):
            if tool.availability == "removed":
                continue
            if self._history.had(tool.remote, observation):
                # It is listed only to other clients, and the server is answering.
                tool.availability, tool.stale_reason = "active", None
            else:
                tool.availability, tool.stale_reason, tool.removed_in = "removed", None, observation
        for remote in self.by_remote.keys() & self._history.dropped.get(observation.key, ()):
            self.by_remote[remote].availability, self.by_remote[remote].stale_reason = "stale", "unselected"


def _removals(history: ServerHistory) -> dict[tuple[int, str], set[str]]:
    return {
        change.observation.key: {remote for remote, step in change.steps.items() if step.new is None}
        for change in history.changes
    }


def _still_telling(history: ServerHistory, observations: list[ResolvedDiscovery]) -> list[ResolvedDiscovery]:
    """Those of the observations whose word on some tool no later one has replaced."""
    taking_away = {key: names for key, names in (history.dropped | _removals(history)).items() if names}
    times = {at for at, _ in taking_away}
    taken_away: set[str] = set()
    shown: dict[object, set[str]] = {}
    findings_met: set[ResolvedOutcome] = set()
    telling = []
    for observation in reversed(observations):
        found, is_telling = observation.found, False
        if observation.at in times and not taken_away.issuperset(taking_away.get(observation.key, ())):
            taken_away.update(taking_away[observation.key])
            is_telling = True
        if found not in findings_met:
            findings_met.add(found)
            listed = found.listed
            of_list = (listed.scope, listed.complete, found.names_every_tool) if listed else found.outcome.fingerprint
            kind, names = (found.failed, of_list), listed.names if listed else frozenset()
            if kind not in shown or not names <= shown[kind]:
                shown.setdefault(kind, set()).update(names)
                is_telling = True
        if is_telling:
            telling.append(observation)
    return telling[::-1]


def replay_availability(
    history: ServerHistory, calls: dict[CalledTool, int], in_full_from: int | None = None
) -> Iterator[tuple[ResolvedDiscovery | None, dict[str, ToolState]]]:
    """The tools after each observation or call. `calls` has the time of the latest call of each kind.

    Before the time `in_full_from`, observations that later ones make redundant are skipped.
    """
    every = history.observations
    earlier = every if in_full_from is None else [each for each in every if each.at < in_full_from]
    observations = _still_telling(history, earlier) + every[len(earlier) :]
    ordered_calls = sorted(calls, key=lambda call: (calls[call], call.remote, call.tool, call.input_fingerprint))
    tools = _Tools(history, ordered_calls)

    reported = {each.outcome.fingerprint for each in every}
    events: list[tuple[int, ResolvedDiscovery | CalledTool]] = [(each.at, each) for each in observations]
    # A call that names a reported list says what that list held, and nothing about when.
    events += [(calls[call], call) for call in ordered_calls if call.list_fingerprint not in reported]
    for at, event in sorted(events, key=lambda pair: pair[0]):
        if isinstance(event, CalledTool):
            tools.called(at, event)
            yield None, tools.by_remote
        else:
            tools.observed(event)
            yield event, tools.by_remote


def current_tool_states(history: ServerHistory, calls: dict[CalledTool, int]) -> dict[str, ToolState]:
    """The tools as they are now, by remote name."""
    last = deque(replay_availability(history, calls), maxlen=1)
    tools = last[0][1] if last else {}
    for remote, tool in tools.items():
        # A selection lacks a tool's title, which an earlier whole listing of the same version had.
        version = history.versions[remote][-1] if remote in history.versions else None
        if version and tool.scope == "selection" and version.scope == "whole":
            tool.listed, tool.scope = version.entry, "whole"
        if history.current(remote):
            tool.not_listed_to = tuple(sorted(history.not_listed_to.get(remote, ())))
    return tools
