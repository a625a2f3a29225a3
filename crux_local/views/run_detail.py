"""One run: its verdict, its phases, its waterfall and one opened span."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from crux_local.errors import NotFound
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.runs.tokens import Tokens
from crux_local.store import run_queries
from crux_local.store.run_queries import RunRow
from crux_local.units import to_datetime
from crux_local.views.call_comparison import CallComparison, compare_with_original
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_list import RunSummary
from crux_local.views.run_spans import RunSpans, SpanPanel, SpanValues, SpanView
from crux_local.views.run_steps import ServerRow, StepView
from crux_local.views.run_verdict import VerdictView, verdict_view

_RELATED_RUNS = 8


class RunDetail(RunSummary):
    service: str | None
    verdict: VerdictView
    phases: list[ServerRow]
    tokens: Tokens
    # Other runs in the same trace.
    related: list[RunLink]
    steps: list[StepView]
    spans: list[SpanView]
    # How many spans come before those in `spans`, when that is a window.
    spans_before: int
    # The keys of the spans just outside the window, and of the failure that follows the selected span.
    earlier: str | None
    later: str | None
    next_failure: str | None
    failure_count: int
    selected: SpanPanel
    step_count: int
    # Of the span that the verdict names, or else of the run's only call.
    values: SpanValues
    # For a run that repeats a call.
    comparison: CallComparison | None
    # For a session with the tap or the gateway: what the editor calls itself.
    client: str | None


def find_run(reader: Reader, run_id: str) -> RunRow:
    if row := run_queries.find(reader.db, run_id):
        return row
    raise NotFound(f"there is no run or trace with the id {run_id!r}")


def _linked_spans(verdict: VerdictView, phases: list[ServerRow]) -> set[str]:
    keys = {cell.step.span for row in phases for cell in row.phases if cell.step}
    keys.update(problem.span for problem in verdict.other_problems)
    return keys | {event.span for approval in verdict.approvals for event in approval.events if event.span}


def open_spans(reader: Reader, run_id: str, keys: list[str], *, with_captured: bool = True) -> list[SpanPanel]:
    viewer = RunSpans(reader, find_run(reader, run_id), NO_CAPTURE, with_captured=with_captured)
    wanted = set(keys)
    return [viewer.opened(node) for node in viewer.run.nodes if node.span.key in wanted]


def run_detail(
    reader: Reader,
    run_id: str,
    span: str = "",
    window: int | None = None,
    *,
    as_excerpt: bool = False,
    capturing: Capture = NO_CAPTURE,
    with_captured: bool = True,
) -> RunDetail:
    """With `window`, only that many spans are given, and only their steps.

    They are the page of the waterfall that has the selected span. An excerpt is for a reader who cannot turn the page:
    it has that span in its middle, and also every span that the verdict or the table of phases points to.
    `capturing` is what the project captures now, on which the advice for a missing value depends.
    """
    row = find_run(reader, run_id)
    viewer = RunSpans(reader, row, capturing, with_captured=with_captured)
    run = viewer.run
    verdict = verdict_view(reader, viewer.index, row.n, viewer.steps)
    if not with_captured:
        verdict.captured_reason = None
    phases = viewer.steps.by_server()
    main_place = viewer.index.place_of(verdict.span or viewer.only_call())
    place = viewer.index.place_of(span) if span else main_place
    first = 0 if window is None or as_excerpt else place // window * window
    if window is None:
        nodes = run.nodes
    elif as_excerpt:
        nodes = viewer.excerpt(place, window, _linked_spans(verdict, phases))
    else:
        nodes = run.nodes[first : first + window]
    shown = set(map(id, nodes))
    steps = [step for step in run.steps if id(step.node) in shown]
    selected = viewer.opened(run.nodes[place])
    last = len(run.nodes) if as_excerpt else first + len(nodes)
    failed = viewer.index.failures
    following = [n for n in failed if n > place] or [n for n in failed if n < place]
    traces = [trace for trace in {node.span.trace_id for node in nodes} if trace]
    # The list's row can lag behind a large run that is still arriving.
    summary = replace(
        RunSummary.of(row),
        name=run.name,
        status=run.status,
        span_count=len(run.nodes),
        started_at=to_datetime(run.start),
    )
    return RunDetail(
        **asdict(summary),
        service=run.service,
        verdict=verdict,
        phases=phases,
        tokens=viewer.index.tokens,
        related=[RunLink.of(each) for each in run_queries.sharing_traces(reader.db, row.n, traces, _RELATED_RUNS)],
        steps=[viewer.steps.view(step) for step in steps],
        spans=[viewer.span(node) for node in nodes],
        spans_before=first,
        earlier=run.nodes[first - 1].span.key if first else None,
        later=run.nodes[last].span.key if last < len(run.nodes) else None,
        next_failure=run.nodes[following[0]].span.key if following else None,
        failure_count=len(failed),
        selected=selected,
        step_count=len(run.steps),
        values=selected.values if place == main_place else viewer.values(run.nodes[main_place]),
        comparison=compare_with_original(reader, viewer.calls) if with_captured else None,
        client=viewer.client(),
    )


# A run to hand to someone else: without whatever was captured.

SHARED_SPANS = 1000


class SharedRun(Struct):
    run: RunDetail
    spans: list[SpanPanel]


def shared_run(reader: Reader, run_id: str) -> SharedRun:
    """Of a larger run, the thousand spans around the one that the verdict names."""
    run = run_detail(reader, run_id, window=SHARED_SPANS, as_excerpt=True, with_captured=False)
    return SharedRun(run, open_spans(reader, run_id, [span.key for span in run.spans], with_captured=False))
