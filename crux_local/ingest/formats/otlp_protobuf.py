"""OTLP in protobuf. The official parser decodes each resource, scope and span, once it is known to be small enough."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from crux_local import limits
from crux_local.ingest.formats import otlp, protobuf_fields
from crux_local.ingest.formats.otlp import EncodedResourceSpans, EncodedScopeSpans, OtlpDecoder
from crux_local.ingest.formats.protobuf_fields import Bytes
from crux_local.ingest.formats.validation import (
    SMALL_SPAN_BYTES,
    BadRequest,
    BadSpan,
    Receipt,
    SpanTooLarge,
    check_count,
    check_request_count,
    checked_start_and_end,
    checked_time,
    checked_weight,
)
from crux_local.runs.spans import Event, Link, Origin, Report, Span, SpanDetail

_ZERO_TRACE_ID = bytes(16)
_ZERO_SPAN_ID = bytes(8)
# The official parser splits a request more quickly, but only up to this size can its copies be afforded.
_SMALL_REQUEST_BYTES = limits.MIB
_MOST_PARTS_MERGED = 100
_parse_span: Any = trace_pb2.Span.FromString


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    try:
        request = _split_request(body)
    except DecodeError:
        is_json = re.match(rb"\s*[{\[]", body)
        hint = " It looks like JSON: send Content-Type: application/json." if is_json else ""
        raise BadRequest(f"the body is not an OTLP protobuf trace request.{hint}") from None
    return _DECODER.reports(request, receipt)


def _split_request(body: bytes) -> list[EncodedResourceSpans]:
    """Goes through the whole request, so that one that is cut short or past a limit gives no span at all."""
    split = protobuf_fields.split_by_parser if len(body) <= _SMALL_REQUEST_BYTES else protobuf_fields.split_in_place
    request = []
    scope_count = span_count = 0
    all_resource_spans, _ = split(body)
    check_request_count("resources", len(all_resource_spans), limits.REQUEST_RESOURCES)
    for resource_spans in all_resource_spans:
        resource, all_scope_spans = split(resource_spans)
        scope_count += len(all_scope_spans)
        check_request_count("scopes", scope_count, limits.REQUEST_SCOPES)
        scopes = []
        for scope_spans in all_scope_spans:
            scope, spans = split(scope_spans)
            span_count += len(spans)
            check_request_count("spans", span_count, limits.REQUEST_SPANS)
            scopes.append(EncodedScopeSpans(_merge(scope), spans))
        request.append(EncodedResourceSpans(_merge(resource), scopes))
    return request


def _merge(parts: Sequence[Bytes]) -> Bytes:
    """Protobuf merges a message that is given more than once, just as if its parts were joined."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS_MERGED:
        raise DecodeError
    return b"".join(parts)


def _decode_resource(encoded: Bytes) -> dict[str, Any]:
    protobuf_fields.check_counts(encoded, "resource")
    pairs = resource_pb2.Resource.FromString(bytes(encoded)).attributes
    check_count("attributes", len(pairs))
    return _attributes(pairs)


def _decode_scope_name(encoded: Bytes) -> str:
    return common_pb2.InstrumentationScope.FromString(bytes(encoded)).name


def _decode_span(encoded: Bytes, origin: Origin) -> Report:
    withheld = None
    if len(encoded) > SMALL_SPAN_BYTES:
        try:
            protobuf_fields.check_counts(encoded, "span")
        except SpanTooLarge as error:
            encoded, sizes = protobuf_fields.without_long_attributes(encoded)
            withheld = otlp.withhold_long_attributes(sizes, error)
            protobuf_fields.check_counts(encoded, "span")
    message = _parse_span(encoded)

    trace_id = message.trace_id
    span_id = message.span_id
    parent_id = message.parent_span_id
    if len(trace_id) != 16 or trace_id == _ZERO_TRACE_ID:
        raise BadSpan("the trace id must be 16 bytes, not all zero")
    if len(span_id) != 8 or span_id == _ZERO_SPAN_ID:
        raise BadSpan("the span id must be 8 bytes, not all zero")
    if parent_id and len(parent_id) != 8:
        raise BadSpan("the parent span id must be 8 bytes or empty")

    status = message.status
    attributes = otlp.add_span_fields(_attributes(message.attributes), message)
    detail = SpanDetail(origin, attributes, message.kind, status.message, withheld=withheld)
    if message.events:
        check_count("events", len(message.events))
        detail.events = [_event(event) for event in message.events]
    if message.links:
        check_count("links", len(message.links))
        detail.links = [_link(link) for link in message.links if len(link.trace_id) == 16 and len(link.span_id) == 8]
    start, end = checked_start_and_end(message.start_time_unix_nano, message.end_time_unix_nano)
    span = Span(
        trace_id=trace_id.hex(),
        span_id=span_id.hex(),
        parent_id=parent_id.hex() if parent_id and parent_id != _ZERO_SPAN_ID else None,
        name=message.name,
        start=start,
        end=end,
        status=otlp.STATUSES.get(status.code, "unset"),
    )
    return Report(span, detail, weight=checked_weight(detail, len(encoded)))


def _event(event: trace_pb2.Span.Event) -> Event:
    attributes = otlp.add_event_fields(_attributes(event.attributes), event)
    return Event(event.name, checked_time(event.time_unix_nano), attributes)


def _link(link: trace_pb2.Span.Link) -> Link:
    attributes = otlp.add_link_fields(_attributes(link.attributes), link)
    return Link(link.trace_id.hex(), link.span_id.hex(), attributes)


def _attributes(pairs: Sequence[common_pb2.KeyValue]) -> dict[str, Any]:
    attributes = {}
    # Protobuf copies a repeated field into a list more quickly than it iterates over one.
    for pair in pairs[:]:
        value = pair.value
        # Nearly every value is text or an integer, and trying those is quicker than asking which kind it is.
        attributes[pair.key] = value.string_value or value.int_value or _value(value)
    return attributes


def _value(value: common_pb2.AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case kind:
            return getattr(value, kind)


def _describe_error(error: Exception) -> str:
    if isinstance(error, DecodeError):
        return "it is malformed, or passes protobuf's limit on nesting"
    return str(error)


_DECODER = OtlpDecoder(
    resource=_decode_resource,
    scope_name=_decode_scope_name,
    span=_decode_span,
    errors=(BadSpan, DecodeError),
    describe_error=_describe_error,
)
