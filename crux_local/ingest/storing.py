"""Stores redacted reports, and keeps what is derived from each run in step with them."""

from collections.abc import Iterable
from operator import attrgetter

from crux_local.catalog.discoveries import CalledTool, Discovery, find_called_tool, find_discoveries
from crux_local.ingest.placement import Placement
from crux_local.runs.run import assemble
from crux_local.runs.spans import Report, Span, SpanDetail
from crux_local.store import runs
from crux_local.store.database import Connection, transaction
from crux_local.store.discoveries import NO_RUN, save, withdraw
from crux_local.store.reports import attributes_json, has_any, insert, reports_of_run, spans_of_run
from crux_local.store.runs import AssembledRun, StoredRun

# A run is assembled from all of its reports. Doing so for each batch would be quadratic, so a run that has more than
# this many, and many more than the batch brings, is left for `catch_up`.
_SMALL_RUN = 128
_GROWTH = 2
# One batch can touch thousands of stored runs. They are saved whenever this many spans and steps are in memory.
_ASSEMBLED_AT_ONCE = 10_000

_identity = attrgetter("span.key", "span.part")
_outline = attrgetter("span.parent_id", "span.name", "span.start", "span.end", "span.status")


def file_reports(db: Connection, reports: list[Report]) -> None:
    placement = Placement(db, reports)
    new: dict[int, list[Report]] = {}
    # Each with its spans, if those are all at hand.
    changed: list[tuple[StoredRun, list[Span] | None]] = []
    for run_id in [*placement.arrivals, *sorted(placement.rearranged - placement.arrivals.keys())]:
        run, arrived = placement.runs[run_id], placement.arrivals[run_id]
        is_rearranged = run_id in placement.rearranged
        has_stored = run.report_count > 0 or is_rearranged
        stored = reports_of_run(db, run.n, {report.span.key for report in arrived}) if has_stored else ()
        new[run.n] = _without_repeats(arrived, stored)
        heads = [report.span for report in new[run.n]]
        if not heads and not is_rearranged:
            continue
        if _can_wait(run, heads) and has_any(db, run.n):
            runs.estimate(db, run, heads)
        else:
            changed.append((run, None if has_stored else heads))
    insert(db, new, placement.trace_numbers, placement.loose)
    _derive(db, changed)


def catch_up(db: Connection) -> None:
    """Assembles the large runs that have changed."""
    # Looking first spares an idle process from taking the write lock.
    if runs.behind(db):
        with transaction(db):
            _derive(db, [(run, None) for run in runs.behind(db)])


def _can_wait(run: StoredRun, arrived: list[Span]) -> bool:
    if run.report_count <= _SMALL_RUN + _GROWTH * len(arrived):
        return False
    # The root gives a run its name and its status.
    return not (run.status in ("incomplete", "running") and any(span.is_root for span in arrived))


def _without_repeats(arrived: list[Report], stored: Iterable[tuple[Span, SpanDetail]]) -> list[Report]:
    """The first report with a key and a part stands. The sender of a different one is told."""
    if not stored and len(set(map(_identity, arrived))) == len(arrived):
        return arrived
    by_identity: dict[tuple[str, str], list[Report]] = {}
    for report in arrived:
        by_identity.setdefault(_identity(report), []).append(report)
    for span, detail in stored:
        _tell_conflicts(Report(span, detail), by_identity.pop((span.key, span.part), ()))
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
    old, new = (attributes_json({key: each.detail.attributes[key] for key in keys}) for each in (first, second))
    return old != new or _outline(first) != _outline(second)


def _derive(db: Connection, changed: list[tuple[StoredRun, list[Span] | None]]) -> None:
    known = [stored.n for stored, _ in changed if stored.report_count]
    if known:
        withdraw(db, known)
    assembled: list[AssembledRun] = []
    size = 0
    for stored, at_hand in changed:
        heads = at_hand or spans_of_run(db, stored.n)
        if not heads:
            runs.delete(db, [stored.n])
            continue
        run = assemble(heads)
        assembled.append(AssembledRun(stored, len(heads), run))
        size += len(heads) + len(run.steps)
        if size > _ASSEMBLED_AT_ONCE:
            _save(db, assembled)
            assembled, size = [], 0
    _save(db, assembled)


def _save(db: Connection, assembled: list[AssembledRun]) -> None:
    discoveries: list[tuple[int, Discovery]] = []
    called_tools: dict[tuple[int, CalledTool], int] = {}
    for each in assembled:
        stored, run = each.stored, each.run
        discoveries += [(stored.n, discovery) for discovery in find_discoveries(run)]
        for step in run.steps:
            called = find_called_tool(step) if step.phase == "call" else None
            if called:
                key = (stored.n if step.inferred else NO_RUN, called)
                called_tools[key] = max(step.start, called_tools.get(key, 0))
    save(db, discoveries, called_tools)
    runs.save(db, assembled)
