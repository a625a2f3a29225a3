import re
from datetime import datetime
from typing import Any

from msgspec import Struct

from crux_local.catalog.discoveries import GATEWAY_SERVICE
from crux_local.privacy.secrets import MASK
from crux_local.privacy.settings import Capture
from crux_local.privacy.withheld import REASONS, ReasonText, WithheldValue
from crux_local.runs.call_values import CallValue
from crux_local.runs.captured import without_captured
from crux_local.runs.spans import ModelCall, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node, merge_details
from crux_local.runs.vocabulary import CLIENT, TAP_SERVICE
from crux_local.store.reports import reports_of_run
from crux_local.store.run_queries import RunRow
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.call_detail import CallDetail, RunCalls
from crux_local.views.call_words import capture_advice
from crux_local.views.reader import Reader
from crux_local.views.run_steps import StepView
from crux_local.views.server_state import read_server_state

# A withheld value as a page shows it: why it was withheld, and the setting that would keep it.

_MASKED_PART = re.compile(rf"{MASK}\d*")


class WithheldView(Struct):
    key: str
    why: str
    shape: str | None
    # The kind of capture that would keep it.
    capture: str | None
    # The item of the `keep` list in `crux.toml` that would keep this key alone.
    keep: str | None = None


def _keep_item(key: str, reason: str) -> str | None:
    # A pattern keeps only short values, and one that begins with `*` would keep far more than was asked.
    if reason == "unknown_key" and not key.startswith(MASK):
        return _MASKED_PART.sub("*", key)
    return key if reason == "unrecognised" and MASK not in key else None


def withheld_views(withheld: dict[str, WithheldValue] | None) -> list[WithheldView]:
    views = []
    for key, each in (withheld or {}).items():
        explanation = REASONS.get(each.reason, ReasonText(""))
        keep = _keep_item(key, each.reason)
        views.append(WithheldView(key, explanation.why, each.shape, explanation.capture, keep))
    return views


_KINDS = (None, "internal", "server", "client", "producer", "consumer")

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
    message: CallValue | None = None
    call: CallDetail | None = None
    # For what is missing of these: why, and what would keep it.
    advice: list[str] = []


class SpanPanel(Struct):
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


class RunSpans:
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
            span.key, span.trace_id, node.depth, to_milliseconds(max(node.start - self.run.start, 0)),
            to_milliseconds(end - span.start) if span.start and end else None,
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
        detail = merge_details(list(reports_of_run(self.reader.db, self.row.n, self.run.root.keys)))
        name = detail.attributes.get(CLIENT)
        return name if isinstance(name, str) else None

    def opened(self, node: Node) -> SpanPanel:
        reports = list(reports_of_run(self.reader.db, self.row.n, node.keys))
        detail = merge_details(reports)
        if not self._with_captured:
            detail = without_captured(detail)
        steps = self.index.steps_of.get(id(node), [])[:_OPENED_STEPS]
        catalogued = [
            step.tool
            for step in steps
            if step.tool and (server := self.steps.server_of(step)) and self.reader.knows(server)
            if read_server_state(self.reader, server).remote_of(step.tool) is not None
        ]
        events = [
            EventView(
                event.name,
                to_milliseconds(max(event.at - node.start, 0)),
                event.attributes,
                withheld_views(event.withheld),
            )
            for event in detail.events or ()
        ]
        links = [
            LinkView(link.trace_id, link.span_id, link.attributes, withheld_views(link.withheld))
            for link in detail.links or ()
        ]
        return SpanPanel(
            span=self.span(node),
            started_at=to_datetime(node.start) if node.start else None,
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
