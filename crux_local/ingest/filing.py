"""Stores redacted reports, and keeps what is derived from each run in step with them."""

from collections.abc import Collection
from operator import attrgetter

from crux_local.catalog.evidence import Discovery, Proof, discoveries_in, proof_of
from crux_local.ingest.placement import Placement
from crux_local.runs.run import assemble
from crux_local.runs.spans import Report
from crux_local.store import evidence, runs, spans
from crux_local.store.database import Connection, transaction
from crux_local.store.runs import AssembledRun, StoredRun

# A run is assembled from all of its reports. Doing so for each batch would be quadratic, so a run that has more than
# this many, and many more than the batch brings, is left for `catch_up`.
_SMALL_RUN = 128
_GROWTH = 2

_identity = attrgetter("span.key", "span.part")
_outline = attrgetter("span.parent_id", "span.name", "span.start", "span.end", "span.status")


def file_reports(db: Connection, reports: list[Report]) -> None:
    placement = Placement(db, reports)
    new: dict[int, list[Report]] = {}
    changed: list[tuple[StoredRun, list[Report]]] = []
    for run_id in [*placement.arrivals, *sorted(placement.rearranged - placement.arrivals.keys())]:
        run, arrived = placement.runs[run_id], placement.arrivals[run_id]
        is_rearranged = run_id in placement.rearranged
        if _can_wait(run, arrived) and spans.has_any(db, run.n):
            stored = _stored(db, run.n, {report.span.key for report in arrived})
            new[run.n] = _without_repeats(arrived, stored)
            if new[run.n] or is_rearranged:
                runs.estimate(db, run, [report.span for report in new[run.n]])
        else:
            stored = _stored(db, run.n) if run.report_count or is_rearranged else []
            new[run.n] = _without_repeats(arrived, stored)
            if new[run.n] or is_rearranged:
                changed.append((run, stored + new[run.n]))
    spans.insert(db, new, placement.trace_numbers, placement.loose)
    _derive(db, changed)


def catch_up(db: Connection) -> None:
    """Assembles the large runs that have changed."""
    # Looking first spares an idle process from taking the write lock.
    if runs.behind(db):
        with transaction(db):
            for run in runs.behind(db):
                _derive(db, [(run, _stored(db, run.n))])


def _stored(db: Connection, run: int, keys: Collection[str] | None = None) -> list[Report]:
    return [Report(span, detail) for span, detail in spans.details(db, run, keys)]


def _can_wait(run: StoredRun, arrived: list[Report]) -> bool:
    if run.report_count <= _SMALL_RUN + _GROWTH * len(arrived):
        return False
    # The root gives a run its name and its status.
    return not (run.status in ("incomplete", "running") and any(report.span.is_root for report in arrived))


def _without_repeats(arrived: list[Report], stored: list[Report]) -> list[Report]:
    """The first report with a key and a part stands. The sender of a different one is told."""
    if not stored and len(set(map(_identity, arrived))) == len(arrived):
        return arrived
    firsts = {_identity(report): report for report in stored}
    new = []
    for report in arrived:
        first = firsts.get(_identity(report))
        if first is None:
            firsts[_identity(report)] = report
            new.append(report)
        elif report.on_conflict and _conflict(first, report):
            report.on_conflict()
    return new


def _conflict(first: Report, second: Report) -> bool:
    """A value that only one of them has is no conflict, since what is kept depends on the privacy settings."""
    keys = first.detail.attributes.keys() & second.detail.attributes.keys()
    old, new = (spans.attributes_json({key: each.detail.attributes[key] for key in keys}) for each in (first, second))
    return old != new or _outline(first) != _outline(second)


def _derive(db: Connection, changed: list[tuple[StoredRun, list[Report]]]) -> None:
    known = [stored.n for stored, _ in changed if stored.report_count]
    if known:
        evidence.withdraw(db, known)
    emptied = [stored.n for stored, reports in changed if not reports]
    if emptied:
        runs.delete(db, emptied)

    assembled: list[AssembledRun] = []
    discoveries: list[tuple[int, Discovery]] = []
    proofs: dict[tuple[int, Proof], int] = {}
    for stored, reports in changed:
        if not reports:
            continue
        run = assemble([report.span for report in reports])
        assembled.append(AssembledRun(stored, reports, run))
        discoveries += [(stored.n, discovery) for discovery in discoveries_in(run)]
        for step in run.steps:
            proof = proof_of(step) if step.phase == "call" else None
            if proof:
                key = (stored.n if step.inferred else evidence.NO_RUN, proof)
                proofs[key] = max(step.start, proofs.get(key, 0))
    evidence.save(db, discoveries, proofs)
    runs.save(db, assembled)
