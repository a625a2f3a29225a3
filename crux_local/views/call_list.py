"""Calls across runs: the list of them, and what they add up to for each tool."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.spans import StepStatus, server_name
from crux_local.store import run_queries
from crux_local.store.call_queries import CallFilter, CallQuery, KindTotals, StoredCall, bar_mark
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.charts import BUCKETS, Bucket, Histogram, bucket_edges, histogram_from_buckets, percentile
from crux_local.views.lists import LARGEST_PAGE, PAGE, check_choice, check_texts, fetch_page, time_range
from crux_local.views.reader import Reader

TOP = 6


class ListedCall(Struct):
    run_id: str
    run_name: str
    span_id: str
    server: str | None
    # As the model was offered it, and as its server lists it.
    tool: str | None
    remote_name: str | None
    status: StepStatus
    cause: str | None
    started_at: datetime
    duration_ms: float | None
    server_inferred: bool
    is_mcp: bool


class CallList(Struct):
    calls: list[ListedCall]
    next: str | None
    previous: str | None


class ToolFigures(Struct):
    server: str | None
    # The remote name, whatever prefix its callers gave it.
    tool: str | None
    calls: int
    failures: int
    failure_rate: float
    # Of the calls that reached the tool and ended.
    p95_ms: float | None


class FailureGroup(Struct):
    server: str | None
    tool: str | None
    cause: str | None
    count: int
    first_seen_at: datetime
    last_seen_at: datetime


class CallSummary(Struct):
    """Of every call in the range. Only the chart goes by the filter's status and cause."""

    calls: int
    failures: int
    chart: Histogram | None
    # The first few of each, and how many there are.
    tools: list[ToolFigures]
    tool_count: int
    failure_groups: list[FailureGroup]
    failure_group_count: int


# Each puts the worst first, but for the order of names.
SORTS: dict[str, Callable[[ToolFigures], Any]] = {
    "calls": lambda tool: -tool.calls,
    "failures": lambda tool: -tool.failures,
    "failure_rate": lambda tool: (-tool.failure_rate, -tool.calls),
    "p95": lambda tool: -(tool.p95_ms or 0),
    "tool": lambda tool: (tool.tool or "").casefold(),
}


def _query(reader: Reader, wanted: CallFilter) -> CallQuery:
    check_choice("status", wanted.status, get_args(StepStatus))
    check_texts(server=wanted.server, tool=wanted.tool, cause=wanted.cause, q=wanted.q)
    if wanted.q:
        reader.update_search_index()
    return CallQuery(reader.db, wanted, time_range(wanted.since, wanted.until))


def list_calls(reader: Reader, wanted: CallFilter, cursor: str = "", limit: int = PAGE) -> CallList:
    def listed(call: StoredCall) -> ListedCall:
        return ListedCall(
            run_id=runs[call.run].id,
            run_name=runs[call.run].name,
            span_id=call.span_id,
            server=call.kind.server and server_name(call.kind.server),
            tool=call.kind.tool,
            remote_name=call.kind.remote_name,
            status=call.kind.status,
            cause=call.kind.cause,
            started_at=to_datetime(call.started),
            duration_ms=None if call.duration is None else to_milliseconds(call.duration),
            server_inferred=bool(call.kind.is_inferred),
            is_mcp=bool(call.kind.is_mcp),
        )

    fetch = _query(reader, wanted).page
    page = fetch_page(
        fetch, key=lambda call: (call.started, call.run, call.n), key_length=3, cursor=cursor, limit=limit
    )
    runs = run_queries.by_numbers(reader.db, [call.run for call in page.rows])
    return CallList([listed(call) for call in page.rows], page.next, page.previous)


def _count(kinds: list[KindTotals], status: StepStatus | None = None) -> int:
    return sum(len(each.bars) for each in kinds if status in (None, each.kind.status))


def _tool_figures(server: str | None, tool: str | None, kinds: list[KindTotals]) -> ToolFigures:
    durations: list[int] = []
    for each in kinds:
        if each.kind.status in ("ok", "error"):
            durations += each.durations
    durations.sort()
    calls, failures = _count(kinds), _count(kinds, "error")
    return ToolFigures(server, tool, calls, failures, failures / calls, percentile(durations, 0.95))


def _failure_groups(server: str | None, tool: str | None, kinds: list[KindTotals]) -> list[FailureGroup]:
    by_cause: dict[str | None, list[KindTotals]] = defaultdict(list)
    for each in kinds:
        if each.kind.status == "error":
            by_cause[each.kind.cause].append(each)
    return [
        FailureGroup(
            server=server,
            tool=tool,
            cause=cause,
            count=_count(alike),
            first_seen_at=to_datetime(min(each.first for each in alike)),
            last_seen_at=to_datetime(max(each.last for each in alike)),
        )
        for cause, alike in by_cause.items()
    ]


def _chart(edges: list[int], kinds: list[KindTotals], wanted: CallFilter) -> Histogram | None:
    drawn = [
        each for each in kinds if wanted.status in ("", each.kind.status) and wanted.cause in ("", each.kind.cause)
    ]
    calls = "".join(each.bars for each in drawn)
    failures = "".join(each.bars for each in drawn if each.kind.status == "error")
    marks = map(bar_mark, range(BUCKETS))
    chart = histogram_from_buckets(edges, [Bucket(calls.count(mark), failures.count(mark)) for mark in marks])
    return chart if chart.count else None


def summarize_calls(reader: Reader, wanted: CallFilter, sort: str = "", top: int = TOP) -> CallSummary:
    check_choice("sort", sort, SORTS)
    top = min(top, LARGEST_PAGE)
    query = _query(reader, wanted)
    extent = query.extent()
    edges = bucket_edges(*extent or (0, 0))
    kinds = query.totals(edges[0], edges[1] - edges[0])

    by_tool: dict[tuple[str | None, str | None], list[KindTotals]] = defaultdict(list)
    for each in kinds:
        by_tool[each.kind.server and server_name(each.kind.server), each.kind.remote_name].append(each)
    by_name = sorted(by_tool.items(), key=lambda pair: (pair[0][1] or "", pair[0][0] or ""))
    tools = [_tool_figures(server, tool, alike) for (server, tool), alike in by_name]
    groups = [group for (server, tool), alike in by_name for group in _failure_groups(server, tool, alike)]
    return CallSummary(
        calls=_count(kinds),
        failures=_count(kinds, "error"),
        chart=_chart(edges, kinds, wanted) if extent else None,
        tools=sorted(tools, key=SORTS[sort or "calls"])[:top],
        tool_count=len(tools),
        failure_groups=sorted(groups, key=lambda group: (group.count, group.last_seen_at), reverse=True)[:top],
        failure_group_count=len(groups),
    )
