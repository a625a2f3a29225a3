"""What a server has listed over time, whoever reported it and under whatever prefix.

A history is a pure function of the server's discoveries in time order. A tool is known by its remote name, and neither
a prefix nor a rule that hides it makes any difference here. A server may list a tool only to clients that declare some
capability, so a listing is compared with what was listed before for the same capabilities.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from hashlib import blake2b
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.definitions import Definition, ListingEntry, Scope
from crux_local.catalog.digest import entry_digest
from crux_local.catalog.discoveries import DiscoveryKey, IndexedListing, ResolvedDiscovery, ResolvedOutcome, ToolNames
from crux_local.catalog.selections import SelectionChange, SelectionTracker
from crux_local.runs.vocabulary import Capabilities

# Crux's devtools send neither a tool's title nor its `_meta`, and no annotations but these.
_ANNOTATIONS_IN_A_SELECTION = ("title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")


class ToolVersion(Struct, eq=False):
    """One definition of a tool, from when it was first listed until it was replaced or removed."""

    # The fullest report of the definition so far, and the scope of the listing that held that report.
    entry: ListingEntry
    scope: Scope
    first: ResolvedDiscovery
    ended_at: int | None = None
    # Versions count from 1. A tool that was removed and returns unchanged has the number that it had before. A
    # definition that comes back after a different one has a new number.
    number: int = 1

    @property
    def has_definition(self) -> bool:
        return self.entry.has_definition


class VersionChange(Struct):
    """A tool that was added, changed or removed."""

    old: ToolVersion | None
    new: ToolVersion | None
    # Equal whenever a tool makes this same change. Reviews are stored under a digest of it.
    identity: str


class ListChange(Struct, eq=False):
    """Everything that one discovery showed to have changed."""

    discovery: ResolvedDiscovery
    # The last comparable discovery before this one, and the last that also had the same scope.
    previous: ResolvedDiscovery
    previous_in_scope: ResolvedDiscovery | None
    # By remote name.
    tools: dict[str, VersionChange]
    # How many other tools the server is known to have.
    unchanged_count: int
    # Equal whenever the server makes these same changes. With `at`, it identifies one change.
    id: str = ""

    @property
    def at(self) -> int:
        return self.discovery.at


class ServerHistory(Struct, eq=False):
    # Oldest first. Of the discoveries that repeat an outcome between two changes, only the first and the last are here.
    discoveries: list[ResolvedDiscovery]
    # Oldest first.
    changes: list[ListChange]
    # By remote name, oldest first.
    versions: dict[str, list[ToolVersion]]
    # The tools that left every selection at a discovery, while no whole listing had shown what the server has.
    dropped: dict[DiscoveryKey, ToolNames]
    # The outcomes since the history last changed, with the first time of each. A later repeat of one changes nothing.
    settled: dict[ResolvedOutcome, int]
    # By remote name: the capabilities whose last whole listing lacked the tool, though other clients may still get it.
    not_listed_to: dict[str, set[Capabilities]]

    def current(self, remote: str) -> ToolVersion | None:
        versions = self.versions.get(remote)
        return versions[-1] if versions and versions[-1].ended_at is None else None

    def current_for(self, remote: str, capabilities: Capabilities) -> ToolVersion | None:
        return None if capabilities in self.not_listed_to.get(remote, ()) else self.current(remote)

    def had_tool_after(self, remote: str, discovery: ResolvedDiscovery) -> bool:
        """Whether the server had the tool just after the discovery, for any client."""
        for version in reversed(self.versions.get(remote, ())):
            if version.first.key <= discovery.key:
                return version.ended_at is None or version.ended_at > discovery.at
        return False


class DefinitionParts(Struct, frozen=True):
    """A definition in two parts, so that a selection can be compared with a whole listing."""

    # The digest of the fields that both report.
    selection_digest: str
    # The fields that only a whole listing reports.
    other_fields: object

    @classmethod
    def from_definition(cls, definition: Definition, digest: str) -> "DefinitionParts":
        trimmed = trim_to_selection_fields(definition)
        annotations = definition.annotations if trimmed.annotations != definition.annotations else None
        return cls(
            selection_digest=digest if trimmed == definition else entry_digest(trimmed),
            other_fields=(definition.title, definition.meta_digest, annotations),
        )


def trim_to_selection_fields(definition: Definition) -> Definition:
    """The part of a definition that a selection reports."""
    annotations = definition.annotations
    if isinstance(annotations, dict):
        annotations = {key: annotations[key] for key in _ANNOTATIONS_IN_A_SELECTION if key in annotations}
    return replace(definition, title=None, meta_digest=None, meta_in_lock=None, annotations=annotations)


def build_history(
    server: str,
    discoveries: Iterable[ResolvedDiscovery],
    read_parts: Callable[[ListingEntry], DefinitionParts],
    taking_turns: set[frozenset[ToolNames]],
) -> ServerHistory:
    """Takes the discoveries oldest first.

    `ServerHistory.discoveries` with the same `taking_turns` gives the same history again. So a caller that has new
    discoveries can put them after those, and need not read all the old discoveries.
    """
    discoveries = list(discoveries)
    builder = _HistoryBuilder(read_parts, SelectionTracker(discoveries, taking_turns))
    kept: list[ResolvedDiscovery] = []
    settled: dict[ResolvedOutcome, int] = {}
    last_repeats: dict[ResolvedOutcome, ResolvedDiscovery] = {}
    latest_by_scope: dict[Scope, ResolvedDiscovery] = {}
    for discovery in discoveries:
        listed = discovery.resolved.comparable
        if discovery.resolved in settled:
            last_repeats[discovery.resolved] = discovery
        else:
            if listed is not None and builder.add_listing(discovery, listed, latest_by_scope):
                kept += last_repeats.values()
                last_repeats.clear()
                settled.clear()
            kept.append(discovery)
            settled[discovery.resolved] = discovery.at
        if listed is not None:
            latest_by_scope[listed.scope] = discovery
    kept += last_repeats.values()
    kept.sort(key=attrgetter("at", "attempt"))

    builder.number_versions()
    changes = [change for change in builder.changes if change.tools]
    for change in changes:
        identities = sorted((remote, tool.identity) for remote, tool in change.tools.items())
        change.id = blake2b(ascii((server, identities)).encode(), digest_size=8).hexdigest()
    return ServerHistory(
        discoveries=kept,
        changes=changes,
        versions=dict(builder.versions),
        dropped=builder.dropped,
        settled=settled,
        not_listed_to=builder.not_listed_to,
    )


class _HistoryBuilder:
    def __init__(self, read_parts: Callable[[ListingEntry], DefinitionParts], selections: SelectionTracker) -> None:
        self.changes: list[ListChange] = []
        self.versions: dict[str, list[ToolVersion]] = defaultdict(list)
        self.dropped: dict[DiscoveryKey, ToolNames] = {}
        self.not_listed_to: dict[str, set[Capabilities]] = {}
        self._read_parts = read_parts
        self._selections = selections
        self._current: dict[str, ToolVersion] = {}
        # For each scope and tool, the id of a definition that is already known to be the current version.
        self._known_definitions: dict[Scope, dict[str, str]] = defaultdict(dict)
        # The change that began each tool's current version.
        self._latest_changes: dict[str, VersionChange] = {}
        # Removals that only a selection showed. Another consumer can yet show that the tool never left.
        self._removed_from_selection: dict[str, ListChange] = {}
        # Removals that only the first whole listing for some capabilities showed. Another client can yet show that too.
        self._removed_for_new_client: dict[str, ListChange] = {}
        # How many tools the last whole listing for each set of capabilities had.
        self._whole_listing_sizes: dict[Capabilities, int] = {}
        # The tools in that listing, and in any selection since.
        self._listed_to: dict[Capabilities, ToolNames] = {}

    def add_listing(
        self, discovery: ResolvedDiscovery, listed: IndexedListing, latest_by_scope: dict[Scope, ResolvedDiscovery]
    ) -> bool:
        """Returns whether the listing showed anything new. `latest_by_scope` has the discoveries before it."""
        selection_change = self._selections.add(discovery, listed) if listed.scope == "selection" else None
        is_new = selection_change is not None
        if selection_change is None or self._is_change_of_filter(discovery, selection_change):
            selection_change = SelectionChange()

        changed_tools: dict[str, VersionChange] = {}
        known = self._known_definitions[listed.scope]
        for entry in [entry for entry in listed.entries.values() if known.get(entry.remote) != entry.definition]:
            version_before = self._current.get(entry.remote)
            version_change = self._add_entry(discovery, listed.scope, entry, selection_change)
            if version_change:
                changed_tools[entry.remote] = version_change
                self._latest_changes[entry.remote] = version_change
            known[entry.remote] = entry.definition
            is_new |= self._current[entry.remote] is not version_before

        is_whole = discovery.names_every_tool
        capabilities = discovery.outcome.capabilities
        listed_before = self._listed_to.get(capabilities, frozenset())
        missing = self._current.keys() - listed.names if is_whole else self._current.keys() & selection_change.removed
        # If the server did not list a tool to this client last time either, it may still have the tool for others.
        removed = missing & listed_before if is_whole and capabilities in self._whole_listing_sizes else missing
        is_new |= self._update_listed_to(discovery, listed, missing)
        for remote in removed:
            changed_tools[remote] = _make_version_change(self._end_version(remote, discovery), None)

        if changed_tools:
            change = ListChange(
                discovery=discovery,
                previous=max(latest_by_scope.values(), key=attrgetter("key")),
                previous_in_scope=latest_by_scope.get(listed.scope),
                tools=changed_tools,
                unchanged_count=len(self._current) - sum(tool.new is not None for tool in changed_tools.values()),
            )
            self.changes.append(change)
            self._removed_from_selection |= dict.fromkeys(removed, change)
            if is_whole:
                self._removed_for_new_client |= dict.fromkeys(removed - listed_before, change)
        if is_whole:
            self._removed_from_selection.clear()
            self._whole_listing_sizes[capabilities] = len(listed.names)
        elif selection_change.dropped and not self._whole_listing_sizes:
            self.dropped[discovery.key] = selection_change.dropped
        return is_new or bool(changed_tools)

    def number_versions(self) -> None:
        """This comes last, since a later listing can fill in a definition or show that a tool never left."""
        for versions in self.versions.values():
            previous: ToolVersion | None = None
            for version in versions:
                if previous:
                    version.number = previous.number + 1 if self._differ(previous, version) else previous.number
                if version.has_definition:
                    previous = version

    def _differ(self, one: ToolVersion, other: ToolVersion) -> bool:
        if not other.has_definition:
            return False
        if one.scope == other.scope:
            return one.entry.digest != other.entry.digest
        return not self._agree_in_selection_fields(one.entry, other.entry)

    def _is_change_of_filter(self, discovery: ResolvedDiscovery, change: SelectionChange) -> bool:
        """Whether the last whole listing already accounts for the server's size and for the tools that were added."""
        return discovery.tool_count in self._whole_listing_sizes.values() and self._current.keys() >= change.added

    def _update_listed_to(self, discovery: ResolvedDiscovery, listed: IndexedListing, missing: set[str]) -> bool:
        """Notes which tools the server lists for the client's capabilities. Returns whether any of that is new."""
        capabilities = discovery.outcome.capabilities
        before = self._listed_to.get(capabilities, frozenset())
        now = listed.names if discovery.names_every_tool else (before - missing) | listed.names
        is_new = now != self._listed_to.get(capabilities)
        self._listed_to[capabilities] = now
        for remote in now - before:
            self.not_listed_to.get(remote, set()).discard(capabilities)
        for remote in before - now:
            self._removed_for_new_client.pop(remote, None)
        if discovery.names_every_tool:
            for remote in missing:
                lacking = self.not_listed_to.setdefault(remote, set())
                is_new |= capabilities not in lacking
                lacking.add(capabilities)
        return is_new

    def _add_entry(
        self, discovery: ResolvedDiscovery, scope: Scope, entry: ListingEntry, selection_change: SelectionChange
    ) -> VersionChange | None:
        """Makes the entry the tool's current version. Returns the change, if the server made one."""
        remote = entry.remote
        old = self._current.get(remote)
        if old is None:
            old = self._undo_mistaken_removal(discovery, remote, selection_change)
        if old is None:
            was_absent = bool(self._whole_listing_sizes) or remote in self.versions or remote in selection_change.added
            if remote not in self._listed_to.get(discovery.outcome.capabilities, ()):
                # The tool was gone for this client too, so which clients lacked it then says nothing about now.
                self.not_listed_to.pop(remote, None)
            new = self._begin_version(discovery, scope, entry)
            return _make_version_change(None, new) if was_absent else None
        if not entry.has_definition:
            return None
        if not old.has_definition or (scope == old.scope and entry.digest == old.entry.digest):
            old.entry, old.scope = entry, scope
            return None
        if scope == old.scope or not self._agree_in_selection_fields(old.entry, entry):
            self._end_version(remote, discovery)
            return _make_version_change(old, self._begin_version(discovery, scope, entry))
        if scope == "whole":
            self._complete_version(old, entry)
        return None

    def _agree_in_selection_fields(self, one: ListingEntry, other: ListingEntry) -> bool:
        if one.digest == other.digest:
            return True
        return self._read_parts(one).selection_digest == self._read_parts(other).selection_digest

    def _complete_version(self, version: ToolVersion, entry: ListingEntry) -> None:
        """A whole listing has shown the other fields of a version that only a selection had reported."""
        version.entry, version.scope = entry, "whole"
        change = self._latest_changes.get(entry.remote)
        if change is None or change.old is None or change.old.scope != "whole":
            return
        if self._read_parts(change.old.entry).other_fields != self._read_parts(entry).other_fields:
            # More changed than the selection showed, so accepting what it showed must not count as accepting this.
            change.identity += f">{entry.digest}"

    def _undo_mistaken_removal(
        self, discovery: ResolvedDiscovery, remote: str, selection_change: SelectionChange
    ) -> ToolVersion | None:
        """For a tool that is listed again. If it seems never to have left the server, returns its restored version."""
        if remote in self._removed_from_selection:
            change = self._removed_from_selection.pop(remote)
            if change.discovery.tool_count is None or discovery.tool_count is None:
                was_really_removed = remote in selection_change.added
            else:
                was_really_removed = change.discovery.tool_count != discovery.tool_count
        elif remote in self._removed_for_new_client:
            change = self._removed_for_new_client.pop(remote)
            was_really_removed = discovery.outcome.capabilities == change.discovery.outcome.capabilities
        else:
            return None
        if was_really_removed:
            return None
        del change.tools[remote]
        version = self.versions[remote][-1]
        version.ended_at = None
        self._current[remote] = version
        return version

    def _begin_version(self, discovery: ResolvedDiscovery, scope: Scope, entry: ListingEntry) -> ToolVersion:
        version = ToolVersion(entry=entry, scope=scope, first=discovery)
        self.versions[entry.remote].append(version)
        self._current[entry.remote] = version
        return version

    def _end_version(self, remote: str, discovery: ResolvedDiscovery) -> ToolVersion:
        for known in self._known_definitions.values():
            known.pop(remote, None)
        version = self._current.pop(remote)
        version.ended_at = discovery.at
        return version


def _make_version_change(old: ToolVersion | None, new: ToolVersion | None) -> VersionChange:
    old_digest = old.entry.digest if old else ""
    new_digest = new.entry.digest if new else ""
    return VersionChange(old, new, identity=f"{old_digest}>{new_digest}")
