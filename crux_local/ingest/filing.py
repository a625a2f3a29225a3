"""Stores redacted reports, and keeps what is derived from each run in step with them."""

from collections.abc import Iterable
from operator import attrgetter

from crux_local.catalog.evidence import Discovery, Proof, discoveries_in, proof_of
from crux_local.ingest.placement import Placement
from crux_local.limits import MIB
from crux_local.runs.run import assemble
from crux_local.runs.spans import Report
from crux_local.store import evidence, runs, spans
from crux_local.store.database import Connection, transaction
from crux_local.store.runs import AssembledRun, StoredRun

# A run is assembled from all of its reports. Doing so for each batch would be quadratic, so a run that has more than
# this many, and many more than the batch brings, is left for `catch_up`.
_SMALL_RUN = 128
_GROWTH = 2
# How much of what is already stored one batch reads into memory. Decoded, it takes over ten times as much.
_LOADED_BYTES = 2 * MIB

_identity = attrgetter("span.key", "span.part")
_outline = attrgetter("span.parent_id", "span.name", "span.start", "span.end", "span.status")


def file_reports(db: Connection, reports: list[Report]) -> None:
    placement = Placement(db, reports)
    new: dict[int, list[Report]] = {}
    changed: list[tuple[StoredRun, list[Report]]] = []
    changed_and_large: list[StoredRun] = []
    room = _LOADED_BYTES
    for run_id in [*placement.arrivals, *sorted(placement.rearranged - placement.arrivals.keys())]:
        run, arrived = placement.runs[run_id], placement.arrivals[run_id]
        is_rearranged = run_id in placement.rearranged
        is_long = run.report_count > _SMALL_RUN + _GROWTH * len(arrived) and spans.has_any(db, run.n)
        size = spans.stored_size(db, run.n) if not is_long and (run.report_count or is_rearranged) else 0
        if is_long or size > room:
            stored_alike = spans.StoredReports(db, run.n).under({report.span.key for report in arrived})
            new[run.n] = _without_repeats(arrived, stored_alike)
            can_wait = (is_long or size > _LOADED_BYTES) and not _brings_root(run, arrived)
            if can_wait and (new[run.n] or is_rearranged):
                runs.estimate(db, run, [report.span for report in new[run.n]])
            elif new[run.n] or is_rearranged:
                changed_and_large.append(run)
        else:
            room -= size
            stored = [Report(span, detail) for span, detail in spans.details(db, run.n)] if size else []
            new[run.n] = _without_repeats(arrived, stored)
            if new[run.n] or is_rearranged:
                changed.append((run, stored + new[run.n]))
    spans.insert(db, new, placement.trace_numbers, placement.loose)
    emptied = [run for run, reports in changed if not reports]
    assembled = [
        AssembledRun(run, reports, assemble([report.span for report in reports])) for run, reports in changed if reports
    ]
    _derive(db, assembled, emptied)
    for run in changed_and_large:
        _derive_large(db, run)


def catch_up(db: Connection) -> None:
    """Assembles the large runs that have changed."""
    # Looking first spares an idle process from taking the write lock.
    if runs.behind(db):
        with transaction(db):
            for run in runs.behind(db):
                _derive_large(db, run)


def _derive_large(db: Connection, run: StoredRun) -> None:
    """Leaves the attributes and events of the run in the database, to be read one report at a time."""
    heads = spans.heads(db, run.n)
    if heads:
        _derive(db, [AssembledRun(run, spans.StoredReports(db, run.n), assemble(heads))], [])
    else:
        _derive(db, [], [run])


def _brings_root(run: StoredRun, arrived: list[Report]) -> bool:
    """The root gives a run its name and its status, which should not wait."""
    return run.status in ("incomplete", "running") and any(report.span.is_root for report in arrived)


def _without_repeats(arrived: list[Report], stored: Iterable[Report]) -> list[Report]:
    """The first report with a key and a part stands. The sender of a different one is told."""
    if not stored and len(set(map(_identity, arrived))) == len(arrived):
        return arrived
    by_identity: dict[tuple[str, str], list[Report]] = {}
    for report in arrived:
        by_identity.setdefault(_identity(report), []).append(report)
    for first in stored:
        _tell_conflicts(first, by_identity.pop(_identity(first), ()))
    for first, *repeats in by_identity.values():
        _tell_conflicts(first, repeats)
    return [first for first, *_ in by_identity.values()]


def _tell_conflicts(first: Report, repeats: Iterable[Report]) -> None:
    for report in repeats:
        if report.on_conflict and _conflict(first, report):
            report.on_conflict()


def _conflict(first: Report, second: Report) -> bool:
    """A value that only one of them has is no conflict, since what is kept depends on the privacy settings."""
    keys = first.detail.attributes.keys() & second.detail.attributes.keys()
    old, new = (spans.attributes_json({key: each.detail.attributes[key] for key in keys}) for each in (first, second))
    return old != new or _outline(first) != _outline(second)


def _derive(db: Connection, assembled: list[AssembledRun], emptied: list[StoredRun]) -> None:
    known = [stored.n for stored in (*(each.stored for each in assembled), *emptied) if stored.report_count]
    if known:
        evidence.withdraw(db, known)
    if emptied:
        runs.delete(db, [stored.n for stored in emptied])

    discoveries: list[tuple[int, Discovery]] = []
    proofs: dict[tuple[int, Proof], int] = {}
    for each in assembled:
        stored, run = each.stored, each.run
        discoveries += [(stored.n, discovery) for discovery in discoveries_in(run)]
        for step in run.steps:
            proof = proof_of(step) if step.phase == "call" else None
            if proof:
                key = (stored.n if step.inferred else evidence.NO_RUN, proof)
                proofs[key] = max(step.start, proofs.get(key, 0))
    evidence.save(db, discoveries, proofs)
    runs.save(db, assembled)
