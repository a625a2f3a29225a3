"""OTLP in JSON, which is protobuf's JSON mapping except that ids are hex."""

import base64
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from crux_local import limits
from crux_local.ingest.formats import otlp
from crux_local.ingest.formats.otlp import EncodedResourceSpans, EncodedScopeSpans, OtlpDecoder
from crux_local.ingest.formats.validation import (
    JSON_SPAN_ERRORS,
    ArrayLimit,
    BadRequest,
    BadSpan,
    Receipt,
    SpanTooLarge,
    check_array_lengths,
    check_count,
    check_json_size,
    check_size,
    checked_start_and_end,
    checked_time,
    checked_weight,
    counted_array,
    decode_json,
    describe_json_error,
)
from crux_local.limits import NESTING, TooDeep
from crux_local.runs.spans import Event, Link, Origin, Report, Span, SpanDetail

# OTLP JSON spends up to four JSON values on one value of an attribute.
_MOST_JSON_VALUES = 4 * limits.SPAN_VALUES
_ARRAY_LIMITS = [
    ArrayLimit("resourceSpans", "resources", limits.REQUEST_RESOURCES),
    ArrayLimit("scopeSpans", "scopes", limits.REQUEST_SCOPES),
    ArrayLimit("spans", "spans", limits.REQUEST_SPANS),
]
# The specification asks for numbers, but protobuf's own JSON writers give names, and some senders quote the number.
_ENUM_NUMBERS = {
    "STATUS_CODE_OK": 1,
    "STATUS_CODE_ERROR": 2,
    "SPAN_KIND_INTERNAL": 1,
    "SPAN_KIND_SERVER": 2,
    "SPAN_KIND_CLIENT": 3,
    "SPAN_KIND_PRODUCER": 4,
    "SPAN_KIND_CONSUMER": 5,
    **{str(number): number for number in range(1, 6)},
}
_SPAN_KINDS = 6
_is_hex = re.compile(r"[0-9a-fA-F]*").fullmatch


class _OtlpJsonMessage(Struct, rename="camel", gc=False):
    pass


class _OtlpJsonArray(_OtlpJsonMessage):
    values: "list[_OtlpJsonValue | None] | None" = None


class _OtlpJsonMap(_OtlpJsonMessage):
    values: "list[_OtlpJsonPair] | None" = None


class _OtlpJsonValue(_OtlpJsonMessage):
    string_value: str | None = None
    # JavaScript writes a large whole number with an exponent, which protobuf's JSON allows.
    int_value: int | float | None = None
    bool_value: bool | None = None
    double_value: float | None = None
    bytes_value: str | None = None
    array_value: _OtlpJsonArray | None = None
    kvlist_value: _OtlpJsonMap | None = None


class _OtlpJsonPair(_OtlpJsonMessage):
    key: str = ""
    value: _OtlpJsonValue | None = None


class _OtlpJsonStatus(_OtlpJsonMessage):
    # An unknown name is refused, as it could mean a failure.
    code: int | Literal["STATUS_CODE_UNSET", "STATUS_CODE_OK", "STATUS_CODE_ERROR", "0", "1", "2"] | None = None
    message: str | None = None


class _OtlpJsonEvent(_OtlpJsonMessage):
    name: str | None = None
    time_unix_nano: int | float | None = None
    attributes: list[_OtlpJsonPair] | None = None
    dropped_attributes_count: int | None = None


class _OtlpJsonLink(_OtlpJsonMessage):
    trace_id: str = ""
    span_id: str = ""
    trace_state: str | None = None
    attributes: list[_OtlpJsonPair] | None = None
    dropped_attributes_count: int | None = None


class _OtlpJsonSpan(_OtlpJsonLink):
    """A span has all the fields of a link, and these."""

    parent_span_id: str | None = None
    name: str | None = None
    kind: int | str | None = None
    start_time_unix_nano: int | float | None = None
    end_time_unix_nano: int | float | None = None
    events: list[_OtlpJsonEvent] | None = None
    dropped_events_count: int | None = None
    links: list[_OtlpJsonLink] | None = None
    dropped_links_count: int | None = None
    status: _OtlpJsonStatus | None = None


class _OtlpJsonScope(_OtlpJsonMessage):
    name: str | None = None


class _OtlpJsonResource(_OtlpJsonMessage):
    attributes: list[_OtlpJsonPair] | None = None


class _OtlpJsonScopeSpans(_OtlpJsonMessage):
    scope: Raw = Raw(b"null")
    spans: list[Raw] | None = None


class _OtlpJsonResourceSpans(_OtlpJsonMessage):
    resource: Raw = Raw(b"null")
    scope_spans: list[_OtlpJsonScopeSpans] | None = None
    # Ignoring these two as unknown fields would drop every span in silence.
    snake_case: Raw = msgspec.field(default=Raw(), name="scope_spans")
    instrumentation_library_spans: Raw = Raw()


class _OtlpJsonRequest(_OtlpJsonMessage):
    resource_spans: list[_OtlpJsonResourceSpans] | None = None
    snake_case: Raw = msgspec.field(default=Raw(), name="resource_spans")


class _OtlpJsonRawPair(_OtlpJsonMessage):
    """An attribute whose value is too large to build, and whose key may be."""

    key: Raw = Raw(b'""')


# A span with all of its fields still encoded.
_OtlpJsonRawSpan = msgspec.defstruct(
    "_OtlpJsonRawSpan",
    [(name, Raw, Raw()) for name in _OtlpJsonSpan.__struct_fields__],
    rename="camel",
    omit_defaults=True,
)
_parse_span = msgspec.json.Decoder(_OtlpJsonSpan, strict=False).decode
_parse_scope = msgspec.json.Decoder(_OtlpJsonScope | None, strict=False).decode
_parse_resource = msgspec.json.Decoder(_OtlpJsonResource | None, strict=False).decode


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    return _DECODER.reports(_split_request(body), receipt)


def _split_request(body: bytes) -> list[EncodedResourceSpans]:
    """Checks the whole request, so that one that is refused gives no span at all."""
    what = "an OTLP JSON trace request"
    check_array_lengths(body, what, _ARRAY_LIMITS)
    message = decode_json(body, _OtlpJsonRequest, what)
    if message.snake_case and not message.resource_spans:
        raise BadRequest("OTLP JSON spells its keys in lowerCamelCase: resourceSpans, not resource_spans")
    request = []
    for each in message.resource_spans or ():
        if not each.scope_spans and (each.snake_case or each.instrumentation_library_spans):
            raise BadRequest("OTLP JSON has its spans under scopeSpans, spelled in lowerCamelCase")
        scopes = [EncodedScopeSpans(scope.scope, scope.spans or ()) for scope in each.scope_spans or ()]
        request.append(EncodedResourceSpans(each.resource, scopes))
    return request


def _decode_resource(encoded: Raw) -> dict[str, Any]:
    resource = _parse_resource(encoded) or _OtlpJsonResource()
    attributes = _attributes(resource.attributes)
    check_count("attributes", len(attributes))
    return attributes


def _decode_scope_name(encoded: Raw) -> str:
    scope = _parse_scope(encoded) or _OtlpJsonScope()
    return scope.name or ""


def _decode_span(encoded: Raw | bytes, origin: Origin) -> Report:
    withheld = None
    try:
        check_json_size(encoded, _MOST_JSON_VALUES)
    except SpanTooLarge as error:
        encoded, sizes = _without_long_attributes(encoded)
        withheld = otlp.withhold_long_attributes(sizes, error)
        check_json_size(encoded, _MOST_JSON_VALUES)
    message = _parse_span(encoded)

    trace_id = _hex_id(message.trace_id, 16, "trace id")
    span_id = _hex_id(message.span_id, 8, "span id")
    if not trace_id.strip("0") or not span_id.strip("0"):
        raise BadSpan("a trace id or span id is all zero")
    parent_id = None
    if message.parent_span_id and message.parent_span_id.strip("0"):
        parent_id = _hex_id(message.parent_span_id, 8, "parent span id")

    status = message.status or _OtlpJsonStatus()
    attributes = otlp.add_span_fields(_attributes(message.attributes), message)
    kind = _enum_number(message.kind) % _SPAN_KINDS
    detail = SpanDetail(origin, attributes, kind, status.message or "", withheld=withheld)
    if message.events:
        check_count("events", len(message.events))
        detail.events = [_event(event) for event in message.events]
    if message.links:
        check_count("links", len(message.links))
        detail.links = [_link(link) for link in message.links if link.trace_id and link.span_id]
    start, end = checked_start_and_end(
        checked_time(message.start_time_unix_nano or 0), checked_time(message.end_time_unix_nano or 0)
    )
    span = Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_id=parent_id,
        name=message.name or "",
        start=start,
        end=end,
        status=otlp.STATUSES.get(_enum_number(status.code), "unset"),
    )
    return Report(span, detail, weight=checked_weight(detail, len(encoded)))


def _without_long_attributes(encoded: Raw | bytes) -> tuple[bytes, dict[str, int]]:
    """Returns the rest of a span, and the sizes of the attributes that were taken out, by key."""
    span: Any = msgspec.json.decode(encoded, type=_OtlpJsonRawSpan)
    attributes = span.attributes or b"[]"
    msgspec.json.decode(attributes, type=counted_array(partial(check_count, "attributes")))
    short_attributes = []
    sizes = {}
    for attribute in msgspec.json.decode(attributes, type=list[Raw] | None) or ():
        if len(attribute) <= otlp.LONG_ATTRIBUTE_BYTES:
            short_attributes.append(attribute)
        else:
            key = msgspec.json.decode(attribute, type=_OtlpJsonRawPair).key
            check_size(len(key))
            sizes[msgspec.json.decode(key, type=str)[: otlp.LONGEST_KEY]] = len(attribute)
    check_size(len(encoded) - len(attributes) + sum(map(len, short_attributes)))
    span.attributes = short_attributes
    return msgspec.json.encode(span), sizes


def _event(event: _OtlpJsonEvent) -> Event:
    attributes = otlp.add_event_fields(_attributes(event.attributes), event)
    return Event(event.name or "", checked_time(event.time_unix_nano or 0), attributes)


def _link(link: _OtlpJsonLink) -> Link:
    attributes = otlp.add_link_fields(_attributes(link.attributes), link)
    return Link(_hex_id(link.trace_id, 16, "link's trace id"), _hex_id(link.span_id, 8, "link's span id"), attributes)


def _attributes(pairs: list[_OtlpJsonPair] | None) -> dict[str, Any]:
    attributes = {}
    for pair in pairs or ():
        value = pair.value
        # Most values are text, and taking that here saves a call for each.
        attributes[pair.key] = value.string_value if value and value.string_value else _value(value)
    return attributes


def _value(value: _OtlpJsonValue | None, depth: int = 0) -> Any:
    if value is None:
        return None
    for scalar in (value.string_value, value.int_value, value.bool_value, value.double_value):
        if scalar is not None:
            return scalar
    if value.bytes_value is not None:
        # Only the size of binary data is ever stored, so its base64 is not decoded.
        return bytes(len(value.bytes_value.rstrip("=")) * 3 // 4)
    if depth >= NESTING:
        raise TooDeep
    if value.array_value:
        return [_value(item, depth + 1) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return {pair.key: _value(pair.value, depth + 1) for pair in value.kvlist_value.values or ()}
    return None


def _hex_id(text: str, size: int, what: str) -> str:
    """`size` is in bytes."""
    if len(text) == 2 * size and _is_hex(text):
        return text.lower()
    if len(text) == len(base64.b64encode(bytes(size))) and text.endswith("="):
        raise BadSpan(f"the {what} is base64; OTLP JSON needs {2 * size} hex digits")
    raise BadSpan(f"the {what} must be {2 * size} hex digits")


def _enum_number(value: int | str | None) -> int:
    if isinstance(value, str):
        return _ENUM_NUMBERS.get(value, 0)
    return value or 0


_DECODER = OtlpDecoder(
    resource=_decode_resource,
    scope_name=_decode_scope_name,
    span=_decode_span,
    errors=JSON_SPAN_ERRORS,
    describe_error=describe_json_error,
)
