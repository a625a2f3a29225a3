"""Stores redacted reports, and keeps what is derived from each run in step with them."""

from crux_local.catalog.evidence import Discovery, Proof, discoveries_in, proof_of
from crux_local.ingest.placement import Placement
from crux_local.runs.run import Run, assemble
from crux_local.runs.spans import Report, Span
from crux_local.store import evidence, spans, summaries
from crux_local.store.database import Connection, transaction
from crux_local.store.summaries import Stored

# A run is summarised from all of its spans. Doing so for each batch would be quadratic, so a run with more
# than this many reports, and many more than the batch brings, is left for `settle_large_runs`.
_ALWAYS_SETTLED = 128
_GROWTH = 2


def file_reports(db: Connection, reports: list[Report]) -> list[str]:
    """Returns the parts of reports that contradict one already stored."""
    placement = Placement(db, reports)
    maker = spans.RowMaker(db)
    fresh: list[tuple[Stored, list[Span]]] = []
    fresh_rows: list[spans.Row] = []
    reread, contradicted = set(placement.rearranged), []
    for run_id, arrived in placement.arrivals.items():
        run, heads = placement.runs[run_id], [report.span for report in arrived]
        rows = maker.rows(run.n, arrived)
        if not run.report_count and run_id not in reread and len({row[1:3] for row in rows}) == len(rows):
            fresh.append((run, heads))
            fresh_rows += rows
            continue
        inserted = spans.insert(db, rows)
        if inserted < len(rows) and heads[0].wire == "records":
            contradicted += spans.contradicted(db, rows)
        gains_root = run.status in ("incomplete", "running") and any(span.is_root for span in heads)
        if inserted and (gains_root or run.report_count <= _ALWAYS_SETTLED + _GROWTH * inserted):
            reread.add(run_id)
        elif inserted and run_id not in reread:
            summaries.estimate(db, run, heads, inserted)
    spans.insert(db, fresh_rows)
    _settle(db, fresh + [(placement.runs[run_id], spans.heads(db, placement.runs[run_id].n)) for run_id in reread])
    return contradicted


def settle_large_runs(db: Connection) -> None:
    # Looking first spares an idle process from taking the write lock.
    if summaries.unsettled(db):
        with transaction(db):
            for run in summaries.unsettled(db):
                _settle(db, [(run, spans.heads(db, run.n))])


def _settle(db: Connection, runs: list[tuple[Stored, list[Span]]]) -> None:
    if known := [stored.n for stored, _ in runs if stored.report_count]:
        evidence.withdraw(db, known)
    if emptied := [stored.n for stored, heads in runs if not heads]:
        summaries.delete(db, emptied)
    assembled: list[tuple[Stored, Run, int]] = []
    discoveries: list[tuple[int, Discovery]] = []
    proofs: dict[tuple[int, Proof], int] = {}
    for stored, heads in runs:
        if not heads:
            continue
        run = assemble(heads)
        assembled.append((stored, run, len(heads)))
        discoveries += [(stored.n, discovery) for discovery in discoveries_in(run)]
        for step in run.steps:
            if step.phase == "call" and (proof := proof_of(step)):
                key = (stored.n if step.inferred else evidence.NO_RUN, proof)
                proofs[key] = max(step.start, proofs.get(key, 0))
    summaries.save(db, assembled)
    evidence.save(db, discoveries, proofs)
