from typing import Any

from crux_local.runs.spans import Origin

# These fields of OTLP are kept as attributes, and so are redacted, searched and shown like any other. The keys are
# those that OpenTelemetry gives them in formats that have no such fields.
TRACE_STATE = "w3c.tracestate"

DROPPED_ATTRIBUTES = "otel.dropped_attributes_count"

DROPPED_EVENTS = "otel.dropped_events_count"

DROPPED_LINKS = "otel.dropped_links_count"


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
