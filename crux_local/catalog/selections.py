"""What can be learned about a server from apps that report only their selection of its tools.

A tool that is missing from a selection may be gone from the server, or may be filtered out. Two selections of one
server may be one app's before and after, or two prompts that take turns. These decide it, strongest first: the
number of tools that the server listed, the prompt's id, the prefix, and the order in which the selections recur.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from crux_local.catalog.discoveries import IndexedListing, ResolvedDiscovery, ToolNames


class _SelectionInUse(Struct, eq=False):
    """One consumer's latest selection."""

    prompt: str | None
    listed: IndexedListing
    # How many tools the server listed, where that was reported.
    tool_count: int | None


class SelectionChange(Struct):
    """How a selection differs from the selection that it replaces."""

    # The tools that the server seems to have removed, and to have added.
    removed: ToolNames = frozenset()
    added: ToolNames = frozenset()
    # The tools that no selection holds any more, though nothing shows that the server removed them.
    dropped: ToolNames = frozenset()


class SelectionTracker:
    """Follows the selections that are in use for one server."""

    def __init__(self, discoveries: Iterable[ResolvedDiscovery], taking_turns: set[frozenset[ToolNames]]) -> None:
        """`taking_turns` has the pairs of selections that are known to be in use side by side. More are added to it."""
        self._in_use: list[_SelectionInUse] = []
        self._taking_turns = taking_turns
        self._times_seen: dict[ToolNames, list[int]] = defaultdict(list)
        for discovery in discoveries:
            listed = discovery.resolved.listed
            if listed is not None and listed.scope == "selection":
                self._times_seen[listed.names].append(discovery.at)

    def add(self, discovery: ResolvedDiscovery, listed: IndexedListing) -> SelectionChange | None:
        """Takes each selection in turn, oldest first. Returns None if it was already known just as it is."""
        new = _SelectionInUse(discovery.outcome.prompt, listed, discovery.tool_count)
        if any(_repeats(known, new) for known in self._in_use):
            return None
        candidates = [known for known in self._in_use if self._may_replace(known, new)]
        # It replaces the most similar selection, and of equally similar selections the latest.
        old = max(reversed(candidates), key=lambda known: _similarity(known.listed, listed), default=None)
        self._in_use = [*(known for known in self._in_use if known is not old), new]
        if old is None:
            return SelectionChange()
        removed, added = _find_server_changes(old, new)
        unexplained = old.listed.names - listed.names - removed
        dropped = unexplained.difference(*(known.listed.names for known in self._in_use))
        return SelectionChange(removed, added, dropped)

    def _may_replace(self, old: _SelectionInUse, new: _SelectionInUse) -> bool:
        """Whether the two may be one consumer's before and after."""
        prefixes = {old.listed.prefix, new.listed.prefix} - {None}
        if old.prompt is not None and new.prompt is not None:
            if old.prompt != new.prompt:
                return False
        elif len(prefixes) > 1:
            return False
        if old.listed.names == new.listed.names:
            return old.prompt is None or new.prompt is not None

        if old.tool_count is not None and new.tool_count is not None and old.tool_count != new.tool_count:
            return old.prompt == new.prompt
        if self._take_turns(old.listed.names, new.listed.names):
            return False
        if new.prompt is not None:
            return old.prompt == new.prompt
        return _similarity(old.listed, new.listed) > 0 or not old.listed.names or not new.listed.names

    def _take_turns(self, one: ToolNames, other: ToolNames) -> bool:
        """Whether two selections recur as A, B, A, B. Where each has tools that the other lacks, A, B, A is enough."""
        pair = frozenset((one, other))
        if pair not in self._taking_turns:
            times_of_a, times_of_b = sorted((self._times_seen[one], self._times_seen[other]))
            return_of_a = bisect(times_of_a, times_of_b[0])
            if return_of_a < len(times_of_a):
                one_contains_the_other = one <= other or other <= one
                if not one_contains_the_other or times_of_a[return_of_a] < times_of_b[-1]:
                    self._taking_turns.add(pair)
        return pair in self._taking_turns


def _repeats(known: _SelectionInUse, new: _SelectionInUse) -> bool:
    """Whether the new selection says nothing that the known selection did not."""
    return (
        new.prompt in (None, known.prompt)
        and new.tool_count in (None, known.tool_count)
        and known.listed.prefix == new.listed.prefix
        and known.listed.names == new.listed.names
    )


def _similarity(old: IndexedListing, new: IndexedListing) -> float:
    shared = old.names & new.names
    if not shared:
        shared, _ = _find_renamed(old, new)
    return len(shared) / max(len(old.names | new.names), 1)


def _find_server_changes(old: _SelectionInUse, new: _SelectionInUse) -> tuple[ToolNames, ToolNames]:
    """The removals and the additions that a change of filter does not explain."""
    removed = old.listed.names - new.listed.names
    added = new.listed.names - old.listed.names
    if old.tool_count is None or new.tool_count is None:
        return removed, added
    if old.tool_count == len(old.listed.names) and new.tool_count == len(new.listed.names):
        return removed, added
    old_names, new_names = _find_renamed(old.listed, new.listed)
    return (
        removed if new.tool_count < old.tool_count else old_names,
        added if new.tool_count > old.tool_count else new_names,
    )


def _find_renamed(old: IndexedListing, new: IndexedListing) -> tuple[ToolNames, ToolNames]:
    """The old names and the new names of tools that have kept their definition under another name."""
    removed = {name: old.entries[name].digest for name in old.names - new.names}
    added = {name: new.entries[name].digest for name in new.names - old.names}
    # Several tools of one selection can share a definition, and such a definition is no sign of a rename.
    uses = Counter(entry.digest for listed in (old, new) for entry in listed.entries.values())
    kept = {digest for digest in set(removed.values()) & set(added.values()) if uses[digest] == 2}
    return (
        frozenset(name for name, digest in removed.items() if digest in kept),
        frozenset(name for name, digest in added.items() if digest in kept),
    )
