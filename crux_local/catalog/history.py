"""What a server has listed over time, whoever reported it and under whatever prefix.

This is a pure function of its observations in time order. A tool is known by its remote name, and neither a prefix
nor a rule that hides it makes any difference here. A server may list a tool only to clients that declare some
capability, so a list is judged by what was listed before for the same capabilities.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from hashlib import blake2b
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.definitions import Definition, ListingEntry, Scope
from crux_local.catalog.digest import entry_digest
from crux_local.catalog.discoveries import IndexedListing, ResolvedDiscovery, ResolvedOutcome
from crux_local.catalog.selections import Selections, Succession, ToolNames
from crux_local.runs.vocabulary import Capabilities

# Crux's devtools send neither a tool's title nor its `_meta`, and no annotations but these.
_SENT_ANNOTATIONS = ("title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")


def trim_to_selection_fields(definition: Definition) -> Definition:
    """The part of a definition that every wire reports."""
    annotations = definition.annotations
    if isinstance(annotations, dict):
        annotations = {key: annotations[key] for key in _SENT_ANNOTATIONS if key in annotations}
    return replace(definition, title=None, meta_digest=None, meta_in_lock=None, annotations=annotations)


class DefinitionParts(Struct, frozen=True):
    """A definition in two parts, for comparing what different wires report."""

    # The digest of `trim_to_selection_fields`.
    common: str
    # What only a whole listing has.
    rest: object

    @classmethod
    def of(cls, definition: Definition, digest: str) -> "DefinitionParts":
        common = trim_to_selection_fields(definition)
        annotations = definition.annotations if common.annotations != definition.annotations else None
        return cls(
            digest if common == definition else entry_digest(common),
            (definition.title, definition.meta_digest, annotations),
        )


class ToolVersion(Struct, eq=False):
    """One definition of a tool, from when it was first listed until it was replaced or removed."""

    # From 1. A definition that comes back is a new version.
    number: int
    # The fullest report of it so far, and the scope of the listing that held that.
    entry: ListingEntry
    scope: Scope
    first: ResolvedDiscovery
    ended_at: int | None = None

    @property
    def has_definition(self) -> bool:
        return _has_definition(self.entry)


class VersionChange(Struct):
    """A tool that was added, changed or removed."""

    old: ToolVersion | None
    new: ToolVersion | None
    # What makes this step the same as another. It is fixed when the step is first seen.
    identity: str


class ListChange(Struct, eq=False):
    """Everything that one observation showed to have changed."""

    observation: ResolvedDiscovery
    # The last comparable observation before it, and the last of those with the same scope.
    previous: ResolvedDiscovery
    previous_in_scope: ResolvedDiscovery | None
    # By remote name.
    steps: dict[str, VersionChange]
    # How many other tools the server is known to have.
    unchanged_count: int
    # Equal whenever the server takes these same steps. With `at`, it names one change.
    id: str = ""

    @property
    def at(self) -> int:
        return self.observation.at


class ServerHistory(Struct, eq=False):
    # The observations that matter, oldest first. Of those that repeat between two changes, the first and the last.
    observations: list[ResolvedDiscovery]
    # Oldest first.
    changes: list[ListChange]
    # By remote name, oldest first.
    versions: dict[str, list[ToolVersion]]
    # By the observation's key: tools that left every selection there, and that no whole listing vouches for.
    dropped: dict[tuple[int, str], ToolNames]
    # What has been found since anything was last learned, with the first time of each. Finding it again adds nothing.
    settled: dict[ResolvedOutcome, int]
    # By remote name: the capabilities whose last whole list lacked the tool, though others may still be listed it.
    not_listed_to: dict[str, set[Capabilities]]

    def current(self, remote: str) -> ToolVersion | None:
        versions = self.versions.get(remote)
        return versions[-1] if versions and versions[-1].ended_at is None else None

    def current_for(self, remote: str, capabilities: Capabilities) -> ToolVersion | None:
        return None if capabilities in self.not_listed_to.get(remote, ()) else self.current(remote)

    def had(self, remote: str, observation: ResolvedDiscovery) -> bool:
        """Whether the server had the tool just after the observation, for any client."""
        for version in reversed(self.versions.get(remote, ())):
            if version.first.key <= observation.key:
                return version.ended_at is None or version.ended_at > observation.at
        return False


def _has_definition(entry: ListingEntry) -> bool:
    """False where a sender scrubbed the schema or left it out."""
    return entry.has_schema or entry.problem is not None


def _step(old: ToolVersion | None, new: ToolVersion | None) -> VersionChange:
    return VersionChange(old, new, f"{old.entry.digest if old else ''}>{new.entry.digest if new else ''}")


class _Replay:
    def __init__(self, parts_of: Callable[[ListingEntry], DefinitionParts], selections: Selections) -> None:
        self._parts_of = parts_of
        self._selections = selections
        self.changes: list[ListChange] = []
        self.versions: dict[str, list[ToolVersion]] = defaultdict(list)
        self.dropped: dict[tuple[int, str], ToolNames] = {}
        self._current: dict[str, ToolVersion] = {}
        # For each scope, the definition id that is known to stand for each tool's current version.
        self._agreeing: dict[Scope, dict[str, str]] = defaultdict(dict)
        # The step that brought each tool's current version.
        self._arrivals: dict[str, VersionChange] = {}
        # Removals that only a selection showed. Another consumer can yet show that the tool never left.
        self._unconfirmed: dict[str, ListChange] = {}
        # Removals that only the first whole list for some capabilities showed. Another client can show the same.
        self._unconfirmed_by_others: dict[str, ListChange] = {}
        # How many tools the last whole list for each set of capabilities had.
        self._whole_counts: dict[Capabilities, int] = {}
        # The tools in that list, and in any selection since.
        self._listed_to: dict[Capabilities, ToolNames] = {}
        self.not_listed_to: dict[str, set[Capabilities]] = {}

    def observe(
        self, observation: ResolvedDiscovery, listed: IndexedListing, latest: dict[Scope, ResolvedDiscovery]
    ) -> bool:
        """Returns whether it taught us anything. `latest` has the last earlier observation of each scope."""
        succession = self._selections.follow(observation, listed) if listed.scope == "selection" else None
        has_taught = succession is not None
        succession = succession or Succession()
        is_whole = observation.names_every_tool
        capabilities = observation.outcome.capabilities
        is_as_large = observation.tool_count in self._whole_counts.values()
        if is_as_large and self._current.keys() >= succession.added:
            # The last whole list accounts for the server's size, so it is the filter that changed.
            succession = Succession()
        steps: dict[str, VersionChange] = {}

        agreeing = self._agreeing[listed.scope]
        for entry in [each for each in listed.entries.values() if agreeing.get(each.remote) != each.definition]:
            before = self._current.get(entry.remote)
            if step := self._compare(observation, listed.scope, entry, succession):
                steps[entry.remote] = self._arrivals[entry.remote] = step
            agreeing[entry.remote] = entry.definition
            has_taught |= self._current[entry.remote] is not before

        listed_before = self._listed_to.get(capabilities, frozenset())
        missing = self._current.keys() - listed.names if is_whole else self._current.keys() & succession.removed
        # A client that was not listed a tool last time either cannot tell whether the server still has it.
        gone = missing & listed_before if is_whole and capabilities in self._whole_counts else missing
        has_taught |= self._note_who_is_listed(observation, listed, missing)
        for remote in gone:
            steps[remote] = _step(self._end(remote, observation), None)

        if steps:
            previous = max(latest.values(), key=attrgetter("key"))
            unchanged_count = len(self._current) - sum(step.new is not None for step in steps.values())
            change = ListChange(observation, previous, latest.get(listed.scope), steps, unchanged_count)
            self.changes.append(change)
            self._unconfirmed |= dict.fromkeys(gone, change)
            if is_whole:
                self._unconfirmed_by_others |= dict.fromkeys(gone - listed_before, change)
        if is_whole:
            self._unconfirmed.clear()
            self._whole_counts[capabilities] = len(listed.names)
        elif succession.dropped and not self._whole_counts:
            self.dropped[observation.key] = succession.dropped
        return has_taught or bool(steps)

    def _note_who_is_listed(self, observation: ResolvedDiscovery, listed: IndexedListing, missing: set[str]) -> bool:
        """Returns whether any of it is news."""
        capabilities = observation.outcome.capabilities
        before = self._listed_to.get(capabilities, frozenset())
        now = listed.names if observation.names_every_tool else (before - missing) | listed.names
        is_news = now != self._listed_to.get(capabilities)
        self._listed_to[capabilities] = now
        for remote in now - before:
            self.not_listed_to.get(remote, set()).discard(capabilities)
        for remote in before - now:
            self._unconfirmed_by_others.pop(remote, None)
        if observation.names_every_tool:
            for remote in missing:
                lacking = self.not_listed_to.setdefault(remote, set())
                is_news |= capabilities not in lacking
                lacking.add(capabilities)
        return is_news

    def _compare(
        self, observation: ResolvedDiscovery, scope: Scope, entry: ListingEntry, succession: Succession
    ) -> VersionChange | None:
        remote = entry.remote
        old = self._current.get(remote) or self._take_back_removal(observation, remote, succession)
        if old is None:
            was_absent = bool(self._whole_counts) or remote in self.versions or remote in succession.added
            if remote not in self._listed_to.get(observation.outcome.capabilities, ()):
                # It was gone for this client too, so who lacked it then says nothing of who is listed it now.
                self.not_listed_to.pop(remote, None)
            new = self._begin(observation, scope, entry)
            return _step(None, new) if was_absent else None
        if not _has_definition(entry):
            return None
        if not old.has_definition or (scope == old.scope and entry.digest == old.entry.digest):
            old.entry, old.scope = entry, scope
            return None
        if scope == old.scope or not self._agree(old.entry, entry):
            self._end(remote, observation)
            return _step(old, self._begin(observation, scope, entry))
        if scope == "whole":
            self._complete(old, entry)
        return None

    def _agree(self, one: ListingEntry, other: ListingEntry) -> bool:
        if one.digest == other.digest:
            return True
        return self._parts_of(one).common == self._parts_of(other).common

    def _complete(self, version: ToolVersion, entry: ListingEntry) -> None:
        """A whole listing has shown the rest of a version that only a selection had reported."""
        version.entry, version.scope = entry, "whole"
        arrival = self._arrivals.get(entry.remote)
        if arrival is None or arrival.old is None or arrival.old.scope != "whole":
            return
        if self._parts_of(arrival.old.entry).rest != self._parts_of(entry).rest:
            # More changed than the selection showed, so an acceptance of that must not stand for this.
            arrival.identity += f">{entry.digest}"

    def _take_back_removal(
        self, observation: ResolvedDiscovery, remote: str, succession: Succession
    ) -> ToolVersion | None:
        if remote in self._unconfirmed:
            change = self._unconfirmed.pop(remote)
            counts = (change.observation.tool_count, observation.tool_count)
            has_come_back = remote in succession.added if None in counts else counts[0] != counts[1]
        elif remote in self._unconfirmed_by_others:
            change = self._unconfirmed_by_others.pop(remote)
            has_come_back = observation.outcome.capabilities == change.observation.outcome.capabilities
        else:
            return None
        if has_come_back:
            return None
        del change.steps[remote]
        version = self._current[remote] = self.versions[remote][-1]
        version.ended_at = None
        return version

    def _begin(self, observation: ResolvedDiscovery, scope: Scope, entry: ListingEntry) -> ToolVersion:
        versions = self.versions[entry.remote]
        versions.append(ToolVersion(len(versions) + 1, entry, scope, observation))
        self._current[entry.remote] = versions[-1]
        return versions[-1]

    def _end(self, remote: str, observation: ResolvedDiscovery) -> ToolVersion:
        for agreeing in self._agreeing.values():
            agreeing.pop(remote, None)
        version = self._current.pop(remote)
        version.ended_at = observation.at
        return version


def build_history(
    server: str,
    observations: Iterable[ResolvedDiscovery],
    parts_of: Callable[[ListingEntry], DefinitionParts],
    taking_turns: set[frozenset[ToolNames]],
) -> ServerHistory:
    """Takes observations oldest first.

    Replaying `History.observations` with the same `taking_turns` gives the same history again, so a caller that has
    new observations can pass those in place of all the old ones.
    """
    observations = list(observations)
    state = _Replay(parts_of, Selections(observations, taking_turns))
    kept: list[ResolvedDiscovery] = []
    # The findings since the last that taught us anything, each with its latest repeat.
    repeats: dict[ResolvedOutcome, ResolvedDiscovery | None] = {}
    settled: dict[ResolvedOutcome, int] = {}
    latest: dict[Scope, ResolvedDiscovery] = {}
    for observation in observations:
        listed = observation.found.comparable
        if observation.found in repeats:
            repeats[observation.found] = observation
        else:
            if listed is not None and state.observe(observation, listed, latest):
                kept += filter(None, repeats.values())
                repeats.clear()
                settled.clear()
            kept.append(observation)
            repeats[observation.found] = None
            settled[observation.found] = observation.at
        if listed is not None:
            latest[listed.scope] = observation
    kept += filter(None, repeats.values())
    kept.sort(key=attrgetter("at", "attempt"))

    changes = [change for change in state.changes if change.steps]
    for change in changes:
        steps = sorted((remote, step.identity) for remote, step in change.steps.items())
        change.id = blake2b(ascii((server, steps)).encode(), digest_size=8).hexdigest()
    return ServerHistory(kept, changes, dict(state.versions), state.dropped, settled, state.not_listed_to)
