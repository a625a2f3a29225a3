"""One run: its verdict, its phases, its waterfall and one opened span."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from crux_local.catalog.discoveries import GATEWAY_SERVICE
from crux_local.privacy.capture import NO_CAPTURE, Capture
from crux_local.runs.call_values import Recorded
from crux_local.runs.captured import without_captured
from crux_local.runs.details import merged_detail
from crux_local.runs.spans import ModelCall, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tokens import Tokens
from crux_local.runs.tree import Node
from crux_local.runs.vocabulary import CLIENT, TAP_SERVICE
from crux_local.store import run_queries
from crux_local.store.reports import reports_of_run
from crux_local.store.run_queries import RunRow
from crux_local.views.call_comparison import CallComparison, compare_with_original
from crux_local.views.call_detail import CallDetail, RunCalls
from crux_local.views.call_words import capture_advice
from crux_local.views.common import NotFound, RunLink, milliseconds, moment
from crux_local.views.reader import Reader
from crux_local.views.run_list import RunSummary
from crux_local.views.run_steps import ServerRow, StepView
from crux_local.views.run_verdict import VerdictView, verdict_of
from crux_local.views.server_state import state_of
from crux_local.views.withheld import WithheldView, withheld_views

_KINDS = (None, "internal", "server", "client", "producer", "consumer")
_RELATED_RUNS = 8
_OPENED_STEPS = 50
_FAILURES_IN_AN_EXCERPT = 50


class SpanView(Struct, gc=False):
    span_id: str
    parent_id: str | None
    name: str
    key: str
    trace_id: str
    depth: int
    offset_ms: float
    duration_ms: float | None
    # That of its step where it is one, else its own.
    status: str
    phase: str | None
    # Its step's tool or server, where the name does not say.
    subject: str | None
    service: str | None
    model: ModelCall | None


class EventView(Struct):
    name: str
    offset_ms: float
    attributes: dict[str, Any]
    withheld: list[WithheldView]


class LinkView(Struct):
    trace_id: str
    span_id: str
    attributes: dict[str, Any]
    withheld: list[WithheldView]


class SpanValues(Struct):
    """What a person opens a span for."""

    # The text of its failure. None where it did not fail, or is known to have had no text.
    message: Recorded | None = None
    call: CallDetail | None = None
    # For what is missing of these: why, and what would keep it.
    advice: list[str] = []


class OpenSpan(Struct):
    span: SpanView
    started_at: datetime | None
    kind: str | None
    message: str
    wires: list[str]
    steps: list[StepView]
    # Of its steps' tools, those that the Catalog has a page for.
    catalogued: list[str]
    attributes: dict[str, Any]
    withheld: list[WithheldView]
    events: list[EventView]
    links: list[LinkView]
    scope: str
    resource: dict[str, Any]
    resource_withheld: list[WithheldView]
    values: SpanValues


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
    selected: OpenSpan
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


class _Viewer:
    def __init__(self, reader: Reader, row: RunRow, capturing: Capture, *, with_captured: bool) -> None:
        self.reader, self.row = reader, row
        self._capturing, self._with_captured = capturing, with_captured
        self.calls = RunCalls(reader, row, with_captured=with_captured)
        self.index, self.steps = self.calls.index, self.calls.steps
        self.run = self.index.run

    def steps_at(self, node: Node) -> list[Step]:
        """Those for which it is the outermost span."""
        return [step for step in self.index.steps_of.get(id(node), ()) if step.node is node]

    def span(self, node: Node) -> SpanView:
        span, step = node.span, next((each for each in self.steps_at(node) if each.fact.at is None), None)
        subject = step and (step.tool or server_name(step.server or ""))
        # A running span's end is only when it was last heard of.
        end = None if span.status == "running" else span.end
        return SpanView(
            span.span_id, node.parent.span.span_id if node.parent else span.parent_id, span.name or "span not received",
            span.key, span.trace_id, node.depth, milliseconds(max(node.start - self.run.start, 0)),
            milliseconds(end - span.start) if span.start and end else None,
            self.steps.state(step) if step else span.status, step.phase if step else None,
            subject if subject and subject not in span.name else None, span.service, span.model,
        )  # fmt: skip

    def values(self, node: Node) -> SpanValues:
        step = self.calls.step_at(node)
        if step is None:
            found = SpanValues(self.calls.message_at(node))
            wanted = {"message": found.message}
        else:
            call = self.calls.with_repeats(step) if self._with_captured else self.calls.view(step)
            found = SpanValues(call.message, call)
            wanted = {"message": call.message, "arguments": call.arguments, "result": call.result}
        if self._with_captured:
            found.advice = capture_advice(wanted, self._capturing)
        return found

    def client(self) -> str | None:
        if self.run.root is None or self.run.service not in (TAP_SERVICE, GATEWAY_SERVICE):
            return None
        detail = merged_detail(list(reports_of_run(self.reader.db, self.row.n, self.run.root.keys)))
        name = detail.attributes.get(CLIENT)
        return name if isinstance(name, str) else None

    def opened(self, node: Node) -> OpenSpan:
        reports = list(reports_of_run(self.reader.db, self.row.n, node.keys))
        detail = merged_detail(reports)
        if not self._with_captured:
            detail = without_captured(detail)
        steps = self.index.steps_of.get(id(node), [])[:_OPENED_STEPS]
        catalogued = [
            step.tool
            for step in steps
            if step.tool and (server := self.steps.server_of(step)) and self.reader.knows(server)
            if state_of(self.reader, server).remote_of(step.tool) is not None
        ]
        events = [
            EventView(
                event.name,
                milliseconds(max(event.at - node.start, 0)),
                event.attributes,
                withheld_views(event.withheld),
            )
            for event in detail.events or ()
        ]
        links = [
            LinkView(link.trace_id, link.span_id, link.attributes, withheld_views(link.withheld))
            for link in detail.links or ()
        ]
        return OpenSpan(
            span=self.span(node),
            started_at=moment(node.start) if node.start else None,
            kind=_KINDS[detail.kind % 6],
            message=detail.message,
            wires=sorted({span.wire for span, _ in reports}),
            steps=[self.steps.view(step) for step in steps],
            catalogued=catalogued,
            attributes=detail.attributes,
            withheld=withheld_views(detail.withheld),
            events=events,
            links=links,
            scope=detail.origin.scope,
            resource=detail.origin.resource,
            resource_withheld=withheld_views(detail.origin.withheld),
            values=self.values(node),
        )

    def only_call(self) -> str | None:
        """The key of its span."""
        calls = [steps for (phase, *_), steps in self.index.alike.items() if phase == "call"]
        return calls[0][0].node.span.key if len(calls) == 1 and len(calls[0]) == 1 else None

    def excerpt(self, place: int, size: int, linked: set[str]) -> list[Node]:
        """The spans around one, with the root, the first failures and those that have these keys."""
        nodes = self.run.nodes
        first = max(min(place - size // 2, len(nodes) - size), 0)
        places = {0, *range(first, first + size), *self.index.failures[:_FAILURES_IN_AN_EXCERPT]}
        return [node for n, node in enumerate(nodes) if n in places or node.span.key in linked]


def _linked_spans(verdict: VerdictView, phases: list[ServerRow]) -> set[str]:
    keys = {cell.step.span for row in phases for cell in row.phases if cell.step}
    keys.update(problem.span for problem in verdict.other_problems)
    return keys | {event.span for approval in verdict.approvals for event in approval.events if event.span}


def open_spans(reader: Reader, run_id: str, keys: list[str], *, with_captured: bool = True) -> list[OpenSpan]:
    viewer = _Viewer(reader, find_run(reader, run_id), NO_CAPTURE, with_captured=with_captured)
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
    viewer = _Viewer(reader, row, capturing, with_captured=with_captured)
    run = viewer.run
    verdict = verdict_of(reader, viewer.index, row.n, viewer.steps)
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
        RunSummary.of(row), name=run.name, status=run.status, span_count=len(run.nodes), started_at=moment(run.start)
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
