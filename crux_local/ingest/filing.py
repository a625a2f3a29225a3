"""Stores redacted reports, and keeps what is derived from each run in step with them."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

from crux_local.catalog.evidence import Discovery, Proof, discoveries_in, proof_of
from crux_local.ingest.placement import Placement
from crux_local.runs.run import Run, assemble
from crux_local.runs.spans import Report, Span
from crux_local.store import evidence, spans, summaries
from crux_local.store.database import Connection, transaction
from crux_local.store.shared import encode
from crux_local.store.summaries import Stored

# A run is summarised from all of its spans. Doing so for each batch would be quadratic, so a run with more
# than this many reports, and many more than the batch brings, is left for `catch_up`.
_ALWAYS_SETTLED = 128
_GROWTH = 2


def file_reports(db: Connection, reports: list[Report]) -> None:
    placement = Placement(db, reports)
    arrivals: list[tuple[int, list[Report]]] = []
    settling: list[tuple[Stored, list[Span]]] = []
    for run_id in [*placement.arrivals, *sorted(placement.rearranged - placement.arrivals.keys())]:
        run, arrived = placement.runs[run_id], placement.arrivals[run_id]
        heads, rearranged = [report.span for report in arrived], run_id in placement.rearranged
        if run.report_count > _ALWAYS_SETTLED:
            _note_conflicts(db, run, _seen_before(db, run, arrived))
        if not _settles_at_once(run, heads) and (not rearranged or spans.has_any(db, run.n)):
            summaries.estimate(db, run, heads)
        else:
            stored = spans.heads(db, run.n) if run.report_count or rearranged else []
            if len(set(map(spans.identity, stored + heads))) < len(stored) + len(heads):
                arrived, repeats = _without_repeats(arrived, stored)
                _note_conflicts(db, run, repeats, arrived)
                heads = [report.span for report in arrived]
            if heads or rearranged:
                settling.append((run, stored + heads))
        arrivals.append((run.n, arrived))
    spans.insert(db, arrivals)
    _settle(db, settling)


def _settles_at_once(run: Stored, heads: list[Span]) -> bool:
    if run.report_count <= _ALWAYS_SETTLED + _GROWTH * len(heads):
        return True
    return run.status in ("incomplete", "running") and any(span.is_root for span in heads)


def _without_repeats(arrived: list[Report], stored: list[Span]) -> tuple[list[Report], list[Report]]:
    seen = set(map(spans.identity, stored))
    new: list[Report] = []
    repeats: list[Report] = []
    for report in arrived:
        (repeats if spans.identity(report.span) in seen else new).append(report)
        seen.add(spans.identity(report.span))
    return new, repeats


@lru_cache(maxsize=32)
def _identities(db: Connection, run: int) -> set[int]:
    """Hashed. Read once for a large run, and then added to."""
    return {hash(spans.identity(head)) for head in spans.heads(db, run)}


def _seen_before(db: Connection, run: Stored, arrived: list[Report]) -> list[Report]:
    """The likely repeats among reports whose sender wants to hear of a conflict."""
    asking = [(hash(spans.identity(report.span)), report) for report in arrived if report.on_conflict]
    known = _identities(db, run.n) if asking else set()
    repeats = [report for identity, report in asking if identity in known]
    known.update(identity for identity, _ in asking)
    return repeats


def _note_conflicts(db: Connection, run: Stored, repeats: list[Report], new: Iterable[Report] = ()) -> None:
    if keys := {report.span.key for report in repeats if report.on_conflict}:
        firsts = chain(spans.details(db, run.n, keys), ((report.span, report.detail) for report in new))
        stored = {spans.identity(head): encode((head, detail)) for head, detail in firsts}
        for report in repeats:
            first = stored.get(spans.identity(report.span))
            if report.on_conflict and first not in (None, encode((report.span, report.detail))):
                report.on_conflict()


def catch_up(db: Connection) -> None:
    """The work that is cheaper for many batches at once than for each."""
    # Looking first spares an idle process from taking the write lock.
    if summaries.unsettled(db) or summaries.has_recent_calls(db):
        with transaction(db):
            for run in summaries.unsettled(db):
                heads = spans.heads(db, run.n)
                if len(heads) < run.report_count:
                    spans.drop_repeats(db, run.n)
                _settle(db, [(run, heads)])
            summaries.index_recent_calls(db)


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
