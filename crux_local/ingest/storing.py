"""Stores redacted reports, and keeps what is derived from each run in step with them."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from crux_local.catalog.discoveries import CalledTool, Discovery, find_called_tool, find_discoveries
from crux_local.ingest.placement import Placement
from crux_local.runs.run import assemble
from crux_local.runs.spans import Report, Span, SpanDetail
from crux_local.store import discoveries, reports, runs
from crux_local.store.database import Connection, transaction
from crux_local.store.runs import AssembledRun, StoredRun

# A run is assembled from all of its reports. Doing so for each batch would take quadratic time, so a run is left for
# `catch_up` if it has more than this many reports, plus `_GROWTH` times as many as the batch brings.
_SMALL_RUN = 128
_GROWTH = 2
# One batch can touch thousands of stored runs. They are saved whenever this many spans and steps are in memory.
_ASSEMBLED_AT_ONCE = 10_000

_identity = attrgetter("span.key", "span.part")
_compared_fields = attrgetter("span.parent_id", "span.name", "span.start", "span.end", "span.status")


class _ChangedRun(Struct, gc=False):
    stored: StoredRun
    # All of the run's spans, if they all came in this batch. Otherwise they are read from the database.
    spans: list[Span] | None = None


def store_reports(db: Connection, batch: list[Report]) -> None:
    placement = Placement(db, batch)
    new_by_run: dict[int, list[Report]] = {}
    changed: list[_ChangedRun] = []
    for run_id in [*placement.arrivals, *sorted(placement.rearranged - placement.arrivals.keys())]:
        run = placement.runs[run_id]
        arrived = placement.arrivals[run_id]
        is_rearranged = run_id in placement.rearranged
        has_stored = run.report_count > 0 or is_rearranged
        stored = reports.reports_of_run(db, run.n, {report.span.key for report in arrived}) if has_stored else None
        new_by_run[run.n] = _without_repeats(arrived, stored)
        new_spans = [report.span for report in new_by_run[run.n]]
        if not new_spans and not is_rearranged:
            continue
        if _can_wait(run, new_spans) and reports.has_any(db, run.n):
            runs.estimate(db, run, new_spans)
        else:
            changed.append(_ChangedRun(run, None if has_stored else new_spans))
    reports.insert(db, new_by_run, placement.trace_numbers, placement.ids_without_run_id)
    _assemble_and_save(db, changed)


def catch_up(db: Connection) -> None:
    """Assembles the large runs that have changed."""
    # Looking first spares an idle process from taking the write lock.
    if runs.behind(db):
        with transaction(db):
            _assemble_and_save(db, [_ChangedRun(run) for run in runs.behind(db)])


def _can_wait(run: StoredRun, new_spans: list[Span]) -> bool:
    """Whether assembling the run can be left for `catch_up`."""
    if run.report_count <= _SMALL_RUN + _GROWTH * len(new_spans):
        return False
    # The root gives a run its name and its status, which should show at once.
    gains_root = run.status in ("incomplete", "running") and any(span.is_root for span in new_spans)
    return not gains_root


def _without_repeats(arrived: list[Report], stored: Iterable[tuple[Span, SpanDetail]] | None) -> list[Report]:
    """Of the reports with one key and part, the first stands. The sender of any that differs from it is told."""
    if stored is None and len(set(map(_identity, arrived))) == len(arrived):
        return arrived
    by_identity: dict[tuple[str, str], list[Report]] = {}
    for report in arrived:
        by_identity.setdefault(_identity(report), []).append(report)
    for span, detail in stored or ():
        _report_conflicts(Report(span, detail), by_identity.pop((span.key, span.part), ()))
    for first, *repeats in by_identity.values():
        _report_conflicts(first, repeats)
    return [same[0] for same in by_identity.values()]


def _report_conflicts(first: Report, repeats: Iterable[Report]) -> None:
    for report in repeats:
        if report.on_conflict and _are_in_conflict(first, report):
            report.on_conflict()


def _are_in_conflict(first: Report, second: Report) -> bool:
    """An attribute that only one of them has is no conflict, since what is kept depends on the privacy settings."""
    if _compared_fields(first) != _compared_fields(second):
        return True
    keys = first.detail.attributes.keys() & second.detail.attributes.keys()
    first_json = reports.attributes_json({key: first.detail.attributes[key] for key in keys})
    second_json = reports.attributes_json({key: second.detail.attributes[key] for key in keys})
    return first_json != second_json


def _assemble_and_save(db: Connection, changed: list[_ChangedRun]) -> None:
    saved_before = [each.stored.n for each in changed if each.stored.report_count]
    if saved_before:
        discoveries.withdraw(db, saved_before)
    assembled: list[AssembledRun] = []
    size = 0
    for each in changed:
        spans = each.spans or reports.spans_of_run(db, each.stored.n)
        if not spans:
            # All of its spans have moved to other runs.
            runs.delete(db, [each.stored.n])
            continue
        run = assemble(spans)
        assembled.append(AssembledRun(each.stored, len(spans), run))
        size += len(spans) + len(run.steps)
        if size > _ASSEMBLED_AT_ONCE:
            _save(db, assembled)
            assembled = []
            size = 0
    _save(db, assembled)


def _save(db: Connection, assembled: list[AssembledRun]) -> None:
    found: list[tuple[int, Discovery]] = []
    called_tools: dict[tuple[int, CalledTool], int] = {}
    for each in assembled:
        found += [(each.stored.n, discovery) for discovery in find_discoveries(each.run)]
        for step in each.run.steps:
            called = find_called_tool(step) if step.phase == "call" else None
            if called:
                # An inferred call is tied to its run, so that it is withdrawn if more of the run changes the inference.
                key = (each.stored.n if step.inferred else discoveries.NO_RUN, called)
                called_tools[key] = max(step.start, called_tools.get(key, 0))
    discoveries.save(db, found, called_tools)
    runs.save(db, assembled)
