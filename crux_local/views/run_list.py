"""The Runs page: the runs that match a filter, a page at a time, and their chart."""

import time
from datetime import datetime
from typing import Self, get_args

from msgspec import Struct

from crux_local.runs import approvals
from crux_local.runs.diagnosis import Phase
from crux_local.runs.run import SILENCE_NS, RunStatus
from crux_local.runs.spans import StepStatus, server_name
from crux_local.runs.verdict import WENT_SILENT
from crux_local.store import run_queries
from crux_local.store.approvals import requests_of_runs
from crux_local.store.run_queries import MatchedRun, MatchedStep, RunFilter, RunQuery, RunRow
from crux_local.store.steps import WENT_WRONG, Position
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.charts import Bucket, Histogram, bucket_edges, histogram, histogram_from_buckets
from crux_local.views.lists import LARGEST_PAGE, PAGE, check_choice, check_texts, fetch_page, time_range
from crux_local.views.reader import Reader

# Counting many more of the runs that match a step or a search would take too long.
CHARTED_RUNS = LARGEST_PAGE
STATUSES = (*get_args(RunStatus), "waiting")
OUTCOMES = (WENT_WRONG, *get_args(StepStatus))


class StepMatch(Struct):
    """The step by which a run matches the filter."""

    span_id: str
    phase: Phase
    status: StepStatus
    server: str | None
    tool: str | None
    cause: str | None
    duration_ms: float | None
    # How many more of the run's steps match.
    others: int

    @classmethod
    def from_step(cls, step: MatchedStep) -> "StepMatch":
        kind = step.kind
        return cls(
            span_id=step.span_id,
            phase=kind.phase,
            status=kind.status,
            server=kind.server and server_name(kind.server),
            tool=kind.tool,
            cause=kind.cause,
            duration_ms=None if step.duration is None else to_milliseconds(step.duration),
            others=step.count - 1,
        )


class RunSummary(Struct):
    id: str
    name: str
    status: RunStatus
    started_at: datetime
    duration_ms: float
    span_count: int
    # Why it is not `ok`.
    headline: str | None

    @classmethod
    def from_row(cls, row: RunRow) -> Self:
        went_silent = row.status == "running" and row.ended < time.time_ns() - SILENCE_NS
        return cls(
            id=row.id,
            name=row.name,
            status="incomplete" if went_silent else row.status,
            started_at=to_datetime(row.started),
            duration_ms=to_milliseconds(max(row.ended - row.started, 0)) if row.started else 0,
            span_count=row.span_count,
            headline=WENT_SILENT if went_silent else row.headline,
        )


class ListedRun(RunSummary):
    servers: list[str] = []
    # For a suspended run, what became of its requests for approval.
    approval: approvals.ApprovalState | None = None
    step: StepMatch | None = None
    # Whether it is an editor's session that had a failure, and also calls that succeeded.
    partly_failed: bool = False

    @property
    def state(self) -> str:
        """What a list shows in place of the status."""
        return "partly_failed" if self.partly_failed else self.approval or self.status


class RunList(Struct):
    runs: list[ListedRun]
    next: str | None
    previous: str | None
    # Only the first page has a chart.
    chart: Histogram | None
    # If more runs match than the chart can count, the start of the oldest run that it has.
    chart_since: datetime | None


def list_runs(reader: Reader, wanted: RunFilter, cursor: str = "", limit: int = PAGE) -> RunList:
    _check_filter(wanted)
    if wanted.q:
        reader.update_search_index()
    query = RunQuery(reader.db, wanted, time_range(wanted.since, wanted.until))
    # Where the matching runs cannot be counted quickly, the chart is of the latest that match.
    latest: list[MatchedRun] = []

    def fetch(position: Position | None, count: int) -> list[MatchedRun]:
        if position or query.is_simple:
            return query.page(position, count)
        # The first page and its chart share one query.
        latest.extend(query.page(None, CHARTED_RUNS + 1))
        return latest[:count]

    page = fetch_page(fetch, key=lambda run: (run.started, run.n), key_length=2, cursor=cursor, limit=limit)
    if query.is_simple and page.rows and not page.previous:
        chart = _chart_all_matches(query, newest=page.rows[0].started)
    else:
        chart = histogram([(run.started, run.status == "error", None) for run in latest[:CHARTED_RUNS] if run.started])
    return RunList(
        runs=_read_runs(reader, query, [run.n for run in page.rows]),
        next=page.next,
        previous=page.previous,
        chart=chart,
        chart_since=to_datetime(latest[CHARTED_RUNS - 1].started) if len(latest) > CHARTED_RUNS else None,
    )


def _check_filter(wanted: RunFilter) -> None:
    check_choice("status", wanted.status, STATUSES)
    # A phase may be given as in `call:failed`, but that ending is no phase by itself.
    check_choice("phase", wanted.phase.removesuffix(":failed") or wanted.phase, get_args(Phase))
    check_choice("outcome", wanted.outcome, OUTCOMES)
    check_texts(server=wanted.server, tool=wanted.tool, q=wanted.q)


def _read_runs(reader: Reader, query: RunQuery, numbers: list[int]) -> list[ListedRun]:
    rows = run_queries.by_numbers(reader.db, numbers)
    servers = run_queries.server_names_by_run(reader.db, numbers)
    steps = query.matched_steps(numbers)
    requests = requests_of_runs(reader.db, [number for number in numbers if rows[number].status == "suspended"])
    failed = [number for number in numbers if rows[number].status == "error"]
    partly_failed = run_queries.sessions_that_worked(reader.db, failed)
    runs = []
    for number in numbers:
        run = ListedRun.from_row(rows[number])
        run.servers = servers.get(number, [])
        run.partly_failed = number in partly_failed
        if number in steps:
            run.step = StepMatch.from_step(steps[number])
        if number in requests:
            run.approval = approvals.overall_state([request.outcome for request in requests[number]])
            run.headline = approvals.describe_requests(requests[number])
        runs.append(run)
    return runs


def _chart_all_matches(query: RunQuery, newest: int) -> Histogram | None:
    # A run whose spans have no times starts at 0, and is not drawn.
    oldest = query.page(Position((1, 0), newer=True), 1)
    if not oldest:
        return None
    edges = bucket_edges(oldest[0].started, newest)
    return histogram_from_buckets(edges, [Bucket(count, failures) for count, failures in query.counts(edges)])
