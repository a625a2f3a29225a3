"""A run's spans as pages show them: a row of the waterfall for each, and the panel of the span that is open."""

import re
from datetime import datetime
from typing import Any

from msgspec import Struct, field

from crux_local.privacy.secrets import MASK
from crux_local.privacy.settings import Capture
from crux_local.privacy.withheld import REASONS, ReasonText, WithheldValue
from crux_local.runs.call_values import CallValue
from crux_local.runs.captured import without_captured
from crux_local.runs.spans import ModelCall, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node, merge_details
from crux_local.store.reports import reports_of_run
from crux_local.store.run_queries import RunRow
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.call_detail import CallDetail, RunCalls, capture_advice, find_remote_name
from crux_local.views.reader import Reader
from crux_local.views.run_steps import StepView

# OTLP's span kinds, by number.
_SPAN_KINDS = {1: "internal", 2: "server", 3: "client", 4: "producer", 5: "consumer"}
_MASKED_PART = re.compile(rf"{MASK}\d*")


class SpanView(Struct, gc=False):
    """A row of the waterfall."""

    span_id: str
    parent_id: str | None
    name: str
    key: str
    trace_id: str
    depth: int
    offset_ms: float
    duration_ms: float | None
    # The state of its step if it is a step, or else the span's own status.
    status: str
    phase: str | None
    # Its step's tool or server, where the span's name does not have that.
    subject: str | None
    service: str | None
    model: ModelCall | None


class WithheldView(Struct):
    """Why a value was withheld, and the setting that would keep it."""

    key: str
    why: str
    shape: str | None
    # The kind of capture that would keep it.
    capture: str | None
    # The item of the `keep` list in `crux.toml` that would keep this key alone.
    keep: str | None = None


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
    """What a panel leads with: the span's error message and, for a call, its arguments and result."""

    # None where the span did not fail, or its failure is known to have had no text.
    message: CallValue | None = None
    call: CallDetail | None = None
    # Why any of these values are missing, and what would keep them.
    advice: list[str] = []


class SpanPanel(Struct):
    span: SpanView
    started_at: datetime | None
    kind: str | None
    message: str
    # The formats in which the span was reported. Releases serve these as `wires`.
    formats: list[str] = field(name="wires")
    steps: list[StepView]
    # The tools of its steps that have a page in the Catalog. Releases serve these as `catalogued`.
    tools_in_catalog: list[str] = field(name="catalogued")
    attributes: dict[str, Any]
    withheld: list[WithheldView]
    events: list[EventView]
    links: list[LinkView]
    scope: str
    resource: dict[str, Any]
    resource_withheld: list[WithheldView]
    values: SpanValues


class RunSpans:
    """Makes the views of one run's spans. `capturing` is what the project captures now."""

    def __init__(self, reader: Reader, row: RunRow, capturing: Capture, *, with_captured: bool) -> None:
        self._reader = reader
        self._row = row
        self._capturing = capturing
        self._with_captured = with_captured
        self.calls = RunCalls(reader, row, with_captured=with_captured)
        self.index = self.calls.index
        self.steps = self.calls.steps

    def view(self, node: Node) -> SpanView:
        span = node.span
        # The end of a running span is only the time of its latest report.
        end = None if span.status == "running" else span.end
        view = SpanView(
            span_id=span.span_id,
            parent_id=node.parent.span.span_id if node.parent else span.parent_id,
            name=span.name or "span not received",
            key=span.key,
            trace_id=span.trace_id,
            depth=node.depth,
            offset_ms=to_milliseconds(max(node.start - self.index.run.start, 0)),
            duration_ms=to_milliseconds(end - span.start) if span.start and end else None,
            status=span.status,
            phase=None,
            subject=None,
            service=span.service,
            model=span.model,
        )
        for step in self.index.steps_at(node):
            # Only the outermost span of a step stands for it, and a step that is an event has no row.
            if step.node is node and step.fact.at is None:
                view.status = self.steps.state(step)
                view.phase = step.phase
                subject = step.tool or server_name(step.server or "")
                view.subject = None if subject in span.name else subject
                break
        return view

    def values(self, node: Node) -> SpanValues:
        step = self.calls.find_call_step(node)
        if step is None:
            values = SpanValues(message=self.calls.find_message(node))
            by_name = {"message": values.message}
        else:
            call = self.calls.view(step)
            if self._with_captured:
                call.repeats = self.calls.find_repeats(step)
            values = SpanValues(message=call.message, call=call)
            by_name = {"message": call.message, "arguments": call.arguments, "result": call.result}
        if self._with_captured:
            values.advice = capture_advice(by_name, self._capturing)
        return values

    def panel(self, node: Node) -> SpanPanel:
        reports = list(reports_of_run(self._reader.db, self._row.n, node.keys))
        detail = merge_details(reports)
        if not self._with_captured:
            detail = without_captured(detail)
        steps = self.index.steps_at(node)
        events = [
            EventView(
                name=event.name,
                offset_ms=to_milliseconds(max(event.at - node.start, 0)),
                attributes=event.attributes,
                withheld=withheld_views(event.withheld),
            )
            for event in detail.events or ()
        ]
        links = [
            LinkView(link.trace_id, link.span_id, link.attributes, withheld_views(link.withheld))
            for link in detail.links or ()
        ]
        return SpanPanel(
            span=self.view(node),
            started_at=to_datetime(node.start) if node.start else None,
            kind=_SPAN_KINDS.get(detail.kind),
            message=detail.message,
            formats=sorted({span.format for span, _ in reports}),
            steps=[self.steps.view(step) for step in steps],
            tools_in_catalog=[step.tool for step in steps if step.tool and self._has_page(step, step.tool)],
            attributes=detail.attributes,
            withheld=withheld_views(detail.withheld),
            events=events,
            links=links,
            scope=detail.origin.scope,
            resource=detail.origin.resource,
            resource_withheld=withheld_views(detail.origin.withheld),
            values=self.values(node),
        )

    def _has_page(self, step: Step, tool: str) -> bool:
        server = self.steps.find_server(step)
        return server is not None and find_remote_name(self._reader, server, tool) is not None


def withheld_views(withheld: dict[str, WithheldValue] | None) -> list[WithheldView]:
    views = []
    for key, value in (withheld or {}).items():
        reason = REASONS.get(value.reason, ReasonText(""))
        keep = _suggest_keep_item(key, value.reason)
        views.append(WithheldView(key=key, why=reason.why, shape=value.shape, capture=reason.capture, keep=keep))
    return views


def _suggest_keep_item(key: str, reason: str) -> str | None:
    # A masked part of a key becomes a wildcard, unless the pattern would begin with `*` and so keep far too much.
    if reason == "unknown_key" and not key.startswith(MASK):
        return _MASKED_PART.sub("*", key)
    # A pattern keeps only short values, so a long value needs its exact key.
    return key if reason == "unrecognised" and MASK not in key else None
