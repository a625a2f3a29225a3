"""One run: its verdict, its phases, its waterfall and one opened span."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from crux_local.runs.captured import without_captured
from crux_local.runs.details import merged_detail
from crux_local.runs.spans import ModelCall, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tokens import Tokens
from crux_local.runs.tree import Node
from crux_local.store import run_queries, spans
from crux_local.store.run_queries import RunRow
from crux_local.views.common import NotFound, RunLink, milliseconds, moment
from crux_local.views.evidence import state_of
from crux_local.views.reader import Reader
from crux_local.views.run_list import RunSummary
from crux_local.views.run_steps import ServerRow, Steps, StepView
from crux_local.views.run_verdict import VerdictView, verdict_of
from crux_local.views.withheld import WithheldView, withheld_views

_KINDS = (None, "internal", "server", "client", "producer", "consumer")
_RELATED_RUNS = 8
_OPENED_STEPS = 50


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


def find_run(reader: Reader, run_id: str) -> RunRow:
    if row := run_queries.find(reader.db, run_id):
        return row
    raise NotFound(f"there is no run or trace with the id {run_id!r}")


class _Viewer:
    def __init__(self, reader: Reader, row: RunRow) -> None:
        self.reader, self.row, self.index = reader, row, reader.run_index(row)
        self.run = self.index.run
        self.steps = Steps(reader, self.index, row.n)

    def steps_at(self, node: Node) -> list[Step]:
        """Those for which it is the outermost span."""
        return [step for step in self.index.steps_of.get(id(node), ()) if step.node is node]

    def span(self, node: Node) -> SpanView:
        span, step = node.span, next((each for each in self.steps_at(node) if each.fact.at is None), None)
        subject = step and (step.tool or server_name(step.server or ""))
        return SpanView(
            span.span_id, node.parent.span.span_id if node.parent else span.parent_id, span.name or "span not received",
            span.key, span.trace_id, node.depth, milliseconds(max(node.start - self.run.start, 0)),
            milliseconds(span.end - span.start) if span.start and span.end else None,
            self.steps.state(step) if step else span.status, step.phase if step else None,
            subject if subject and subject not in span.name else None, span.service, span.model,
        )  # fmt: skip

    def opened(self, node: Node, *, with_captured: bool = True) -> OpenSpan:
        reports = list(spans.details(self.reader.db, self.row.n, node.keys))
        detail = merged_detail(reports)
        if not with_captured:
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
            self.span(node), moment(node.start) if node.start else None, _KINDS[detail.kind % 6], detail.message,
            sorted({span.wire for span, _ in reports}), [self.steps.view(step) for step in steps],
            catalogued, detail.attributes, withheld_views(detail.withheld), events, links,
            detail.origin.scope, detail.origin.resource, withheld_views(detail.origin.withheld),
        )  # fmt: skip


def open_spans(reader: Reader, run_id: str, keys: list[str], *, with_captured: bool = True) -> list[OpenSpan]:
    viewer, wanted = _Viewer(reader, find_run(reader, run_id)), set(keys)
    return [viewer.opened(node, with_captured=with_captured) for node in viewer.run.nodes if node.span.key in wanted]


def run_detail(reader: Reader, run_id: str, span: str = "", window: int | None = None) -> RunDetail:
    """With `window`, only that many spans around the selected one are given, and only their steps."""
    viewer = _Viewer(reader, row := find_run(reader, run_id))
    run = viewer.run
    verdict = verdict_of(reader, viewer.index, row.n, viewer.steps)
    place = viewer.index.place_of(span or verdict.span)
    first = 0 if window is None else place // window * window
    nodes = run.nodes[first : None if window is None else first + window]
    steps = run.steps if window is None else [step for node in nodes for step in viewer.steps_at(node)]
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
        phases=viewer.steps.by_server(),
        tokens=viewer.index.tokens,
        related=[RunLink.of(each) for each in run_queries.sharing_traces(reader.db, row.n, traces, _RELATED_RUNS)],
        steps=[viewer.steps.view(step) for step in steps],
        spans=[viewer.span(node) for node in nodes],
        spans_before=first,
        earlier=run.nodes[first - 1].span.key if first else None,
        later=run.nodes[last].span.key if (last := first + len(nodes)) < len(run.nodes) else None,
        next_failure=run.nodes[following[0]].span.key if following else None,
        failure_count=len(failed),
        selected=viewer.opened(run.nodes[place]),
    )
