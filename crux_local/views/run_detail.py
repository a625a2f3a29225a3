"""Run Detail: a run's verdict, its table of phases, its waterfall and one open span. Also a run to share."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.runs.tokens import Tokens
from crux_local.runs.tree import Node
from crux_local.runs.vocabulary import CLIENT, GATEWAY_SERVICE, TAP_SERVICE
from crux_local.store import run_queries
from crux_local.units import to_datetime
from crux_local.views.call_comparison import CallComparison, compare_with_original
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_index import RunIndex, find_run
from crux_local.views.run_list import RunSummary
from crux_local.views.run_spans import RunSpans, SpanPanel, SpanValues, SpanView
from crux_local.views.run_steps import ServerRow, StepView
from crux_local.views.run_verdict import VerdictView, verdict_view

SHARED_SPANS = 1000
_RELATED_RUNS = 8
_FAILURES_IN_AN_EXCERPT = 50


class RunDetail(RunSummary):
    service: str | None
    verdict: VerdictView
    phases: list[ServerRow]
    tokens: Tokens
    # Other runs in the same trace.
    related: list[RunLink]
    has_more_related: bool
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
    # The values of the span that the verdict names, or else of the run's only call.
    values: SpanValues
    # Set for a run that repeats a call.
    comparison: CallComparison | None
    # For a session with the tap or the gateway, what the editor calls itself.
    client: str | None


class SharedRun(Struct):
    """A run to hand to someone else, without anything that was captured."""

    run: RunDetail
    spans: list[SpanPanel]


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
    row = find_run(reader.db, run_id)
    spans = RunSpans(reader, row, capturing, with_captured=with_captured)
    index = spans.index
    run = index.run
    verdict = verdict_view(reader, index, row.n, spans.steps)
    if not with_captured:
        verdict.captured_reason = None
    phases = spans.steps.server_rows()

    main_node = index.verdict.node or _find_only_call(index) or run.nodes[0]
    # A link to a span that is not there opens the first span.
    place = (index.find_place(span) or 0) if span else run.nodes.index(main_node)
    selected = spans.panel(run.nodes[place])
    first = 0
    after_last = len(run.nodes)
    if window is None:
        nodes = run.nodes
    elif as_excerpt:
        nodes = _choose_excerpt(index, place, window, _linked_spans(verdict, phases))
    else:
        first = place // window * window
        after_last = first + window
        nodes = run.nodes[first:after_last]
    shown = set(nodes)

    traces = [trace for trace in {node.span.trace_id for node in nodes} if trace]
    related = run_queries.sharing_traces(reader.db, row.n, traces, _RELATED_RUNS + 1)
    # The run's stored row can lag behind a large run that is still arriving.
    summary = replace(
        RunSummary.from_row(row),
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
        tokens=index.tokens,
        related=[RunLink.from_row(each) for each in related[:_RELATED_RUNS]],
        has_more_related=len(related) > _RELATED_RUNS,
        steps=[spans.steps.view(step) for step in run.steps if step.node in shown],
        spans=[spans.view(node) for node in nodes],
        spans_before=first,
        earlier=run.nodes[first - 1].span.key if first else None,
        later=run.nodes[after_last].span.key if after_last < len(run.nodes) else None,
        next_failure=_find_next_failure(index, place),
        failure_count=len(index.failure_places),
        selected=selected,
        step_count=len(run.steps),
        values=selected.values if run.nodes[place] is main_node else spans.values(main_node),
        comparison=compare_with_original(reader, spans.calls) if with_captured else None,
        client=_read_client_name(spans),
    )


def shared_run(reader: Reader, run_id: str) -> SharedRun:
    """A run of more than `SHARED_SPANS` spans is cut to those around the span that the verdict names."""
    run = run_detail(reader, run_id, window=SHARED_SPANS, as_excerpt=True, with_captured=False)
    return SharedRun(run, open_spans(reader, run_id, [span.key for span in run.spans], with_captured=False))


def open_spans(reader: Reader, run_id: str, keys: list[str], *, with_captured: bool = True) -> list[SpanPanel]:
    spans = RunSpans(reader, find_run(reader.db, run_id), NO_CAPTURE, with_captured=with_captured)
    wanted = set(keys)
    return [spans.panel(node) for node in spans.index.run.nodes if node.span.key in wanted]


def _find_only_call(index: RunIndex) -> Node | None:
    groups = index.groups_in("call")
    return groups[0][0].node if len(groups) == 1 and len(groups[0]) == 1 else None


def _choose_excerpt(index: RunIndex, middle: int, size: int, linked_keys: set[str]) -> list[Node]:
    """The spans around a place, with the root, the first failures and the spans that have these keys."""
    nodes = index.run.nodes
    first = max(min(middle - size // 2, len(nodes) - size), 0)
    places = {0, *range(first, first + size), *index.failure_places[:_FAILURES_IN_AN_EXCERPT]}
    return [node for place, node in enumerate(nodes) if place in places or node.span.key in linked_keys]


def _linked_spans(verdict: VerdictView, phases: list[ServerRow]) -> set[str]:
    keys = {cell.step.span for row in phases for cell in row.phases if cell.step}
    keys.update(problem.span for problem in verdict.other_problems)
    keys.update(event.span for approval in verdict.approvals for event in approval.events)
    return keys


def _find_next_failure(index: RunIndex, place: int) -> str | None:
    """The key of the first failure after this place. After the last failure comes the first again."""
    others = [each for each in index.failure_places if each != place]
    if not others:
        return None
    following = next((each for each in others if each > place), others[0])
    return index.run.nodes[following].span.key


def _read_client_name(spans: RunSpans) -> str | None:
    run = spans.index.run
    if run.root is None or run.service not in (TAP_SERVICE, GATEWAY_SERVICE):
        return None
    detail = spans.calls.read_detail(run.root)
    name = detail.attributes.get(CLIENT) if detail else None
    return name if isinstance(name, str) else None
