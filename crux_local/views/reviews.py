"""The severity of each change to a tool list, and whether it still awaits review."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from hashlib import blake2b

from msgspec import Struct

from crux_local.catalog.diff.results import WORST_FIRST, Severity
from crux_local.catalog.history import ListChange
from crux_local.store import changes
from crux_local.views.diffs import rank_change
from crux_local.views.history import read_history
from crux_local.views.lock_status import LockState, change_lock
from crux_local.views.reader import Reader


class RankedChange(Struct, gc=False):
    server: str
    change: ListChange
    severity: Severity
    priority: int
    lock: LockState
    # When the server next made the same change.
    repeated_at: int | None = None


class Reviews:
    """The changes that people have accepted."""

    def __init__(self, reader: Reader) -> None:
        self._marks = changes.reviews(reader.db)
        self._format_1_marks = changes.format_1_reviews(reader.db)

    def is_accepted(self, ranked: RankedChange) -> bool:
        # A report that arrives late can make a change earlier than it was when it was marked. So the mark that counts
        # is the first from the time of the change on, unless it belongs to a later occurrence.
        marks = self._marks.get(ranked.change.id, [])
        place = bisect_left(marks, (ranked.change.at, False))
        if place < len(marks):
            marked_at, is_accepted = marks[place]
            if ranked.repeated_at is None or marked_at < ranked.repeated_at:
                return is_accepted
        return bool(self._format_1_marks) and self._format_1_marks.get(_format_1_id(ranked), -1) >= ranked.change.at

    def is_settled(self, ranked: RankedChange) -> bool:
        """Whether the change no longer awaits review."""
        return ranked.lock == "matches" or self.is_accepted(ranked)


def ranked_changes(reader: Reader, server: str) -> list[RankedChange]:
    """The newest comes first. Changes that are only cosmetic are left out."""
    # A discovery that changes nothing leaves the same list of changes.
    basis = read_history(reader, server).changes
    return reader.cache_for_server(server, "ranked changes", lambda: _rank_changes(reader, server), basis=basis)


def count_unreviewed(reader: Reader, servers: Iterable[str]) -> dict[Severity, int]:
    reviews = Reviews(reader)
    ranked = (each for server in servers for each in ranked_changes(reader, server))
    return count_by_severity(each for each in ranked if not reviews.is_settled(each))


def count_by_severity(ranked: Iterable[RankedChange]) -> dict[Severity, int]:
    """The worst severity comes first."""
    counts = Counter(each.severity for each in ranked)
    return {severity: counts[severity] for severity in WORST_FIRST if counts[severity]}


def _rank_changes(reader: Reader, server: str) -> list[RankedChange]:
    ranked = []
    next_time: dict[str, int] = {}
    for change in reversed(read_history(reader, server).changes):
        severity, priority = rank_change(reader, server, change)
        if severity != "cosmetic":
            lock = change_lock(reader, server, change)
            ranked.append(RankedChange(server, change, severity, priority, lock, repeated_at=next_time.get(change.id)))
            next_time[change.id] = change.at
    return ranked


def _format_1_id(ranked: RankedChange) -> str:
    """Format 1 named a change by the two listings, and a review of it stood for every earlier occurrence too."""
    compared = filter(None, (ranked.change.previous_in_scope, ranked.change.discovery))
    listings = [discovery.outcome.listing for discovery in compared]
    signatures = "".join(f"l{listing.signature}" for listing in listings if listing)
    return blake2b(f"{ranked.server}\n{signatures}".encode(), digest_size=8).hexdigest()
