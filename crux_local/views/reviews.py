"""How bad each change to a tool list is, and whether it still awaits review."""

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
    harm: int
    lock: LockState
    # When the server next took the same steps.
    repeated_at: int | None = None


def _judge(reader: Reader, server: str) -> list[RankedChange]:
    found = []
    next_time: dict[str, int] = {}
    for change in reversed(read_history(reader, server).changes):
        severity, harm = rank_change(reader, server, change)
        if severity != "cosmetic":
            lock = change_lock(reader, server, change)
            found.append(RankedChange(server, change, severity, harm, lock, repeated_at=next_time.get(change.id)))
            next_time[change.id] = change.at
    return found


def ranked_changes(reader: Reader, server: str) -> list[RankedChange]:
    """Newest first, without the changes in which only noise differs."""
    # A discovery that changes nothing leaves the same list of changes.
    changes = read_history(reader, server).changes
    return reader.remembered(server, "judged", lambda: _judge(reader, server), basis=changes)


class Reviews:
    """What people have accepted."""

    def __init__(self, reader: Reader) -> None:
        self._marks = changes.reviews(reader.db)
        self._format_1_marks = changes.format_1_reviews(reader.db)

    def is_accepted(self, each: RankedChange) -> bool:
        # A report that arrives late can date a change earlier than it was when it was marked.
        marks = self._marks.get(each.change.id, [])
        place = bisect_left(marks, (each.change.at, False))
        if place < len(marks) and (each.repeated_at is None or marks[place][0] < each.repeated_at):
            return marks[place][1]
        return bool(self._format_1_marks) and self._format_1_marks.get(_format_1_id(each), -1) >= each.change.at

    def is_settled(self, each: RankedChange) -> bool:
        return each.lock == "matches" or self.is_accepted(each)


def _format_1_id(each: RankedChange) -> str:
    """Format 1 named a change by the two listings, and a review of it stood for every earlier occurrence too."""
    compared = filter(None, (each.change.previous_in_scope, each.change.discovery))
    listings = [observation.outcome.listing for observation in compared]
    signatures = "".join(f"l{listing.signature}" for listing in listings if listing)
    return blake2b(f"{each.server}\n{signatures}".encode(), digest_size=8).hexdigest()


def count_by_severity(changes: Iterable[RankedChange]) -> dict[Severity, int]:
    """Worst first."""
    counts = Counter(each.severity for each in changes)
    return {severity: counts[severity] for severity in WORST_FIRST if counts[severity]}


def count_unreviewed(reader: Reader, servers: Iterable[str]) -> dict[Severity, int]:
    reviews = Reviews(reader)
    changes = (each for server in servers for each in ranked_changes(reader, server))
    return count_by_severity(each for each in changes if not reviews.is_settled(each))
