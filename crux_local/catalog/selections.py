"""What can be learned about a server from apps that report only their selection of its tools.

A tool that is missing from a selection may be gone from the server, or may be filtered out. Two selections of one
server may be one app's before and after, or two prompts that take turns. The evidence, from the strongest: the
number of tools that the server listed, the prompt's id, the prefix, and the order in which the selections recur.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from crux_local.catalog.discoveries import IndexedListing, ResolvedDiscovery

ToolNames = frozenset[str]


class Selected(Struct, eq=False):
    """One consumer's latest selection."""

    prompt: str | None
    listed: IndexedListing
    tool_count: int | None


class Succession(Struct):
    """How a selection differs from the one that it replaces."""

    # What the server seems to have removed and added.
    removed: ToolNames = frozenset()
    added: ToolNames = frozenset()
    # What no selection holds any more, though nothing shows that the server removed it.
    dropped: ToolNames = frozenset()


class Selections:
    """Feed it the observations of selections, oldest first."""

    def __init__(self, every: Iterable[ResolvedDiscovery], taking_turns: set[frozenset[ToolNames]]) -> None:
        """`taking_turns` has the pairs of selections that are known to be in use side by side, and is added to."""
        self._current: list[Selected] = []
        self._taking_turns = taking_turns
        self._times: dict[ToolNames, list[int]] = defaultdict(list)
        for observation in every:
            listed = observation.found.listed
            if listed is not None and listed.scope == "selection":
                self._times[listed.names].append(observation.at)

    def follow(self, observation: ResolvedDiscovery, listed: IndexedListing) -> Succession | None:
        """None if the selection was already known just as it is."""
        new = Selected(observation.outcome.prompt, listed, observation.tool_count)
        if any(_says_the_same(known, new) for known in self._current):
            return None
        candidates = [known for known in self._current if self._may_precede(known, new)]
        # The most alike, and of those the latest.
        old = max(reversed(candidates), key=lambda known: _likeness(known.listed, listed), default=None)
        self._current = [*(known for known in self._current if known is not old), new]
        if old is None:
            return Succession()
        removed, added = _server_s_part(old, new)
        unexplained = old.listed.names - listed.names - removed
        dropped = unexplained.difference(*(known.listed.names for known in self._current))
        return Succession(removed, added, dropped)

    def _may_precede(self, old: Selected, new: Selected) -> bool:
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
        return _likeness(old.listed, new.listed) > 0 or not old.listed.names or not new.listed.names

    def _take_turns(self, one: ToolNames, other: ToolNames) -> bool:
        """Whether they recur as A, B, A, B. Where each has tools that the other lacks, A, B, A is enough."""
        pair = frozenset((one, other))
        if pair not in self._taking_turns:
            first, second = sorted((self._times[one], self._times[other]))
            comeback = bisect(first, second[0])
            if comeback < len(first):
                one_contains_the_other = one <= other or other <= one
                if not one_contains_the_other or first[comeback] < second[-1]:
                    self._taking_turns.add(pair)
        return pair in self._taking_turns


def _says_the_same(known: Selected, new: Selected) -> bool:
    return (
        new.prompt in (None, known.prompt)
        and new.tool_count in (None, known.tool_count)
        and (known.listed.prefix, known.listed.names) == (new.listed.prefix, new.listed.names)
    )


def _renamed(old: IndexedListing, new: IndexedListing) -> tuple[ToolNames, ToolNames]:
    """The old and new names of tools that have kept their definition under another name."""
    gone = {name: old.entries[name].digest for name in old.names - new.names}
    come = {name: new.entries[name].digest for name in new.names - old.names}
    # Tools that one selection holds side by side can share a definition, which then shows nothing.
    digests = [entry.digest for listed in (old, new) for entry in listed.entries.values()]
    kept = {digest for digest in set(gone.values()) & set(come.values()) if digests.count(digest) == 2}
    return (
        frozenset(name for name, digest in gone.items() if digest in kept),
        frozenset(name for name, digest in come.items() if digest in kept),
    )


def _likeness(old: IndexedListing, new: IndexedListing) -> float:
    shared = len(old.names & new.names) or len(_renamed(old, new)[0])
    return shared / max(len(old.names | new.names), 1)


def _server_s_part(old: Selected, new: Selected) -> tuple[ToolNames, ToolNames]:
    """The removals and additions that a change of filter does not explain."""
    gone, come = old.listed.names - new.listed.names, new.listed.names - old.listed.names
    if old.tool_count is None or new.tool_count is None:
        return gone, come
    if old.tool_count == len(old.listed.names) and new.tool_count == len(new.listed.names):
        return gone, come
    renamed_away, renamed_to = _renamed(old.listed, new.listed)
    return (
        gone if new.tool_count < old.tool_count else renamed_away,
        come if new.tool_count > old.tool_count else renamed_to,
    )
