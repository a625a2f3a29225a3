"""What the wire formats share: ids, times and errors."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from zlib import crc32

from crux_local.errors import CruxError
from crux_local.limits import REJECTED_SPANS, TooDeep
from crux_local.runs.spans import Origin, Span, SpanFormat, SpanStatus

# These fields of OTLP are kept as attributes, and so are redacted, searched and shown like any other. The keys are
# those that OpenTelemetry gives them in formats that have no such fields.
TRACE_STATE = "w3c.tracestate"
DROPPED_ATTRIBUTES = "otel.dropped_attributes_count"
DROPPED_EVENTS = "otel.dropped_events_count"
DROPPED_LINKS = "otel.dropped_links_count"

_LATEST_TIME = 2**63 - 1


class BadRequest(CruxError):
    """The whole body is unusable."""


class BadSpan(CruxError):
    """One span is unusable. The rest of its batch is kept."""


class Receipt:
    """What could not be kept of a request."""

    def __init__(self) -> None:
        self.spans = 0
        self.rejected: Counter[str] = Counter()

    def reject(self, why: object, spans: int = 1) -> None:
        reason = str(why)[:200]
        self.rejected[reason if len(self.rejected) < 5 or reason in self.rejected else "other faults"] += spans
        if self.rejected.total() > REJECTED_SPANS:
            # Millions of them fit in one request, and would hold up every other sender.
            raise BadRequest(f"more than the limit of {REJECTED_SPANS:,} spans are unusable: {self.message()}")

    def message(self) -> str:
        return "; ".join(f"{count} rejected: {why}" for why, count in self.rejected.most_common())


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """A fault that would cost one span costs the request, where it is in something that all of them need."""
    try:
        yield
    except (BadSpan, TooDeep) as error:
        raise BadRequest(f"{what} is unusable: {error}") from None


def checked_time(nanoseconds: float) -> int:
    if not 0 <= nanoseconds <= _LATEST_TIME:
        raise BadSpan("a time is out of range")
    return int(nanoseconds)


def new_span(
    trace_id: str,
    span_id: str,
    parent_id: str | None,
    name: str,
    start: int,
    end: int,
    status: SpanStatus,
    wire: SpanFormat = "otlp",
) -> Span:
    if not 0 < start <= end <= _LATEST_TIME:
        start = checked_time(start) or checked_time(end) or time.time_ns()
        end = max(start, checked_time(end))
    return Span(trace_id, span_id, parent_id, name, start, end, status, wire=wire)


def own_key(span: Span) -> str:
    """For a span with no Crux id. Span ids need only be unique within a trace, and a run can hold several."""
    return f"{span.span_id}-{crc32(span.trace_id.encode()):x}"


def origin_of(resource: dict[str, Any], scope: str) -> Origin:
    # A copy, as each origin is redacted in place.
    return Origin(scope, dict(resource))


def add_event_fields(attributes: dict[str, Any], event: Any) -> dict[str, Any]:
    """The structs of OTLP JSON name their fields as protobuf's messages do, so this and the next two take either."""
    if event.dropped_attributes_count:
        attributes[DROPPED_ATTRIBUTES] = event.dropped_attributes_count
    return attributes


def add_link_fields(attributes: dict[str, Any], link: Any) -> dict[str, Any]:
    if link.trace_state:
        attributes[TRACE_STATE] = link.trace_state
    return add_event_fields(attributes, link)


def add_span_fields(attributes: dict[str, Any], span: Any) -> dict[str, Any]:
    if span.trace_state:
        attributes[TRACE_STATE] = span.trace_state
    if span.dropped_attributes_count:
        attributes[DROPPED_ATTRIBUTES] = span.dropped_attributes_count
    if span.dropped_events_count:
        attributes[DROPPED_EVENTS] = span.dropped_events_count
    if span.dropped_links_count:
        attributes[DROPPED_LINKS] = span.dropped_links_count
    return attributes
