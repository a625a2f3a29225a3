"""The successive lists of a server, and what changed from each to the next."""

from hashlib import blake2b
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff import ListDiff, Severity, ToolDiff, diff_lists, diff_tools
from crux_local.catalog.outline import Entry
from crux_local.store import catalog_queries, listings
from crux_local.store.catalog_queries import DiscoveryRow
from crux_local.views.reader import Reader

Lane = Literal["whole", "selection"]
LANES: tuple[Lane, ...] = ("whole", "selection")
# For each server and scope.
REMEMBERED_LISTS = 200


class Stretch(Struct):
    """An unbroken series of listings that mean the same."""

    lane: Lane
    first: DiscoveryRow
    last: DiscoveryRow
    entries: dict[str, Entry]


class Drift(Struct):
    """The step from one list to the next."""

    server: str
    # Equal whenever the server takes this same step.
    id: str
    before: Stretch
    after: Stretch
    # The remote names whose presence or meaning differs.
    touched: frozenset[str]

    @property
    def at(self) -> int:
        return self.after.first.at


class DriftDiff(Struct):
    lists: ListDiff
    # By new name: what else changed in a tool that was renamed.
    renames: dict[str, ToolDiff]
    added: dict[str, Definition]
    severity: Severity


def _stretches(reader: Reader, server: str, lane: Lane) -> list[Stretch]:
    found: list[Stretch] = []
    for first, last in reversed(list(catalog_queries.stretches(reader.db, server, lane, REMEMBERED_LISTS))):
        listing = reader.outcome(last.outcome).listing
        assert listing is not None
        entries = {entry.remote: entry for entry in reversed(reader.outline(listing.id).entries)}
        # A tool whose schema was scrubbed or left out is taken to be as it last was.
        for remote, earlier in found[-1].entries.items() if found else ():
            if (entry := entries.get(remote)) and not entry.has_schema and not entry.problem:
                entries[remote] = earlier
        found.append(Stretch(lane, first, last, entries))
    return found


def stretches_of(reader: Reader, server: str) -> list[Stretch]:
    """Oldest first within each lane."""
    return reader.remembered(
        server, "stretches", lambda: [s for lane in LANES for s in _stretches(reader, server, lane)]
    )


def _drifts(reader: Reader, server: str) -> list[Drift]:
    found = []
    for before, after in pairwise(stretches_of(reader, server)):
        old, new = before.entries, after.entries
        touched = old.keys() ^ new.keys() | {
            remote
            for remote, entry in new.items()
            if remote in old and entry.digest != old[remote].digest and (old[remote].has_schema or old[remote].problem)
        }
        if touched and before.lane == after.lane:
            step = blake2b(f"{server}\n{before.last.signature}{after.last.signature}".encode(), digest_size=8)
            found.append(Drift(server, step.hexdigest(), before, after, frozenset(touched)))
    return sorted(found, key=lambda drift: -drift.at)


def drifts_of(reader: Reader, server: str) -> list[Drift]:
    """Newest first."""
    return reader.remembered(server, "drifts", lambda: _drifts(reader, server))


def definitions_of(reader: Reader, drift: Drift) -> tuple[list[Definition], list[Definition]]:
    """The lists before and after. Tools that did not change are not read, and have only their names."""
    before, after = drift.before.entries, drift.after.entries
    touched = [side[name].definition for side in (before, after) for name in drift.touched if name in side]
    known = listings.definitions(reader.db, touched)
    old, new = (
        [known[entry.definition] if name in drift.touched else Definition(name) for name, entry in side.items()]
        for side in (before, after)
    )
    return old, new


def _diff(reader: Reader, drift: Drift) -> DriftDiff:
    # One unchanged tool is enough to show that the list is not empty.
    wanted = drift.touched.union(list(drift.after.entries.keys() - drift.touched)[:1])
    old, new = ({tool.name: tool for tool in side if tool.name in wanted} for side in definitions_of(reader, drift))
    lists = diff_lists(list(old.values()), list(new.values()))
    renames = {rename.new: diff_tools(old[rename.old], new[rename.new]) for rename in lists.renamed}
    added = {name: Definition(name, description=new[name].description) for name in lists.added}
    return DriftDiff(lists, renames, added, lists.severity)


def diff_of(reader: Reader, drift: Drift) -> DriftDiff:
    # A search for witnesses is costly, and its answer never changes.
    # The id is not enough: a scrubbed tool stands for whichever definition came before it.
    sides = (drift.before.entries, drift.after.entries)
    compared = frozenset(
        (n, name, side[name].digest) for n, side in enumerate(sides) for name in drift.touched & side.keys()
    )
    return reader.worked_out_once((drift.id, compared), lambda: _diff(reader, drift))
