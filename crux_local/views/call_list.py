"""Calls across runs: the list of them, and what they add up to for each tool."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from itertools import chain
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.spans import StepStatus, server_name
from crux_local.store import run_queries
from crux_local.store.call_queries import CallFilter, CallQuery, KindTotals
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.charts import Bucket, Histogram, bucket_edges, histogram_from_buckets, percentile
from crux_local.views.lists import LARGEST_PAGE, PAGE, check_choice, check_texts, fetch_page, time_range
from crux_local.views.reader import Reader

TOP = 6

# The totals of each kind of call, by server and remote name.
KindsByTool = dict[tuple[str | None, str | None], list[KindTotals]]


class ListedCall(Struct):
    run_id: str
    run_name: str
    span_id: str
    server: str | None
    # The tool's name as the model was offered it, and as its server lists it.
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
    # This counts only the calls that reached the tool and ended.
    p95_ms: float | None


class FailureGroup(Struct):
    server: str | None
    tool: str | None
    cause: str | None
    count: int
    first_seen_at: datetime
    last_seen_at: datetime


class CallSummary(Struct):
    """The totals of every call in the range. Only the chart goes by the filter's status and cause."""

    calls: int
    failures: int
    chart: Histogram | None
    # Each list has only its first few rows, and is followed by how many rows there are in all.
    tools: list[ToolFigures]
    tool_count: int
    failure_groups: list[FailureGroup]
    failure_group_count: int


# The orders of the table of tools. All but the order by name put the highest figure first.
SORTS: dict[str, Callable[[ToolFigures], Any]] = {
    "calls": lambda tool: -tool.calls,
    "failures": lambda tool: -tool.failures,
    "failure_rate": lambda tool: (-tool.failure_rate, -tool.calls),
    "p95": lambda tool: -(tool.p95_ms or 0),
    "tool": lambda tool: (tool.tool or "").casefold(),
}


def list_calls(reader: Reader, wanted: CallFilter, cursor: str = "", limit: int = PAGE) -> CallList:
    return _read_page(reader, _build_query(reader, wanted), cursor, limit)


def summarize_calls(reader: Reader, wanted: CallFilter, sort: str = "", top: int = TOP) -> CallSummary:
    return _summarize(_build_query(reader, wanted), wanted, sort, top)


def list_and_summarize_calls(
    reader: Reader, wanted: CallFilter, *, cursor: str, limit: int, sort: str, top: int
) -> tuple[CallList, CallSummary | None]:
    """The two share one query, so that a search is done once. Only the first page has a summary."""
    query = _build_query(reader, wanted)
    calls = _read_page(reader, query, cursor, limit)
    return calls, None if calls.previous else _summarize(query, wanted, sort, top)


def _build_query(reader: Reader, wanted: CallFilter) -> CallQuery:
    check_choice("status", wanted.status, get_args(StepStatus))
    check_texts(server=wanted.server, tool=wanted.tool, cause=wanted.cause, q=wanted.q)
    if wanted.q:
        reader.update_search_index()
    return CallQuery(reader.db, wanted, time_range(wanted.since, wanted.until))


def _read_page(reader: Reader, query: CallQuery, cursor: str, limit: int) -> CallList:
    page = fetch_page(
        query.page, key=lambda call: (call.started, call.run, call.n), key_length=3, cursor=cursor, limit=limit
    )
    runs = run_queries.by_numbers(reader.db, [call.run for call in page.rows])
    calls = [
        ListedCall(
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
        for call in page.rows
    ]
    return CallList(calls, page.next, page.previous)


def _summarize(query: CallQuery, wanted: CallFilter, sort: str, top: int) -> CallSummary:
    check_choice("sort", sort, SORTS)
    top = min(top, LARGEST_PAGE)
    extent = query.extent()
    first, last = extent or (0, 0)
    edges = bucket_edges(first, last)
    kinds = query.totals(edges[0], edges[1] - edges[0])

    by_tool: KindsByTool = defaultdict(list)
    # Ties in the tables stay in this order.
    for each in sorted(kinds, key=lambda each: (each.kind.remote_name or "", server_name(each.kind.server or ""))):
        by_tool[each.kind.server and server_name(each.kind.server), each.kind.remote_name].append(each)
    groups = _failure_groups(query, by_tool)
    return CallSummary(
        calls=_count(kinds),
        failures=_count(kinds, "error"),
        chart=_chart(edges, kinds, wanted) if extent else None,
        tools=_top_tools(query, by_tool, sort or "calls", top),
        tool_count=len(by_tool),
        failure_groups=sorted(groups, key=lambda group: (group.count, group.last_seen_at), reverse=True)[:top],
        failure_group_count=len(groups),
    )


def _count(kinds: list[KindTotals], status: StepStatus | None = None) -> int:
    return sum(each.count for each in kinds if status in (None, each.kind.status))


def _top_tools(query: CallQuery, by_tool: KindsByTool, sort: str, top: int) -> list[ToolFigures]:
    tools = []
    for (server, tool), kinds in by_tool.items():
        calls, failures = _count(kinds), _count(kinds, "error")
        tools.append(ToolFigures(server, tool, calls, failures, failure_rate=failures / calls, p95_ms=None))
    # Reading durations takes long, so it is left for the tools that are shown, unless they are chosen by it.
    if sort != "p95":
        tools = sorted(tools, key=SORTS[sort])[:top]

    timed_kinds = [
        [each.kind_id for each in by_tool[tool.server, tool.tool] if each.kind.status in ("ok", "error")]
        for tool in tools
    ]
    durations = query.durations(list(chain.from_iterable(timed_kinds)))
    for figures, kind_ids in zip(tools, timed_kinds, strict=True):
        of_tool = chain.from_iterable(durations.get(kind_id, ()) for kind_id in kind_ids)
        figures.p95_ms = percentile(sorted(of_tool), 0.95)
    return sorted(tools, key=SORTS[sort])[:top]


def _failure_groups(query: CallQuery, by_tool: KindsByTool) -> list[FailureGroup]:
    by_cause: dict[tuple[str | None, str | None, str | None], list[KindTotals]] = defaultdict(list)
    for (server, tool), kinds in by_tool.items():
        for each in kinds:
            if each.kind.status == "error":
                by_cause[server, tool, each.kind.cause].append(each)
    times = query.failure_times()
    return [
        FailureGroup(
            server=server,
            tool=tool,
            cause=cause,
            count=_count(kinds),
            first_seen_at=to_datetime(min(times[each.kind_id][0] for each in kinds)),
            last_seen_at=to_datetime(max(times[each.kind_id][1] for each in kinds)),
        )
        for (server, tool, cause), kinds in by_cause.items()
    ]


def _chart(edges: list[int], kinds: list[KindTotals], wanted: CallFilter) -> Histogram | None:
    buckets = [Bucket(count=0, failures=0) for _ in range(len(edges) - 1)]
    for each in kinds:
        if wanted.status not in ("", each.kind.status) or wanted.cause not in ("", each.kind.cause):
            continue
        for bar, count in each.count_by_bar.items():
            # A call whose span has no times comes before the first bar.
            if bar >= 0:
                buckets[bar].count += count
                buckets[bar].failures += count if each.kind.status == "error" else 0
    chart = histogram_from_buckets(edges, buckets)
    return chart if chart.count else None
