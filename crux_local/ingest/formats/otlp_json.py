"""OTLP JSON: protobuf's JSON mapping, except that ids are hex."""

import base64
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from crux_local import limits
from crux_local.ingest.formats import validation
from crux_local.ingest.formats.otlp import add_event_fields, add_link_fields, add_span_fields, origin_of
from crux_local.ingest.formats.otlp_protobuf import STATUSES
from crux_local.ingest.formats.validation import (
    BadRequest,
    BadSpan,
    Receipt,
    check_array_lengths,
    checked_time,
    counted_array,
    decode_json,
    json_error,
    new_span,
)
from crux_local.limits import NESTING, TooDeep
from crux_local.runs.spans import Event, Link, Origin, Report, SpanDetail

# OTLP JSON spends up to four JSON values on one value of an attribute.
_JSON_VALUES = 4 * limits.SPAN_VALUES
_ARRAY_LIMITS = [
    ("resourceSpans", "resources", limits.REQUEST_RESOURCES),
    ("scopeSpans", "scopes", limits.REQUEST_SCOPES),
    ("spans", "spans", limits.REQUEST_SPANS),
]
_UNUSABLE = (BadSpan, TooDeep, ValueError, RecursionError)


class _Message(Struct, rename="camel", gc=False):
    pass


class _Array(_Message):
    values: "list[_Value | None] | None" = None


class _Pairs(_Message):
    values: "list[_Pair] | None" = None


class _Value(_Message):
    string_value: str | None = None
    # JavaScript writes a large whole number with an exponent, which protobuf's JSON allows.
    int_value: int | float | None = None
    bool_value: bool | None = None
    double_value: float | None = None
    bytes_value: str | None = None
    array_value: _Array | None = None
    kvlist_value: _Pairs | None = None


class _Pair(_Message):
    key: str = ""
    value: _Value | None = None


class _Status(_Message):
    # An unknown name is refused, as it could mean a failure.
    code: int | Literal["STATUS_CODE_UNSET", "STATUS_CODE_OK", "STATUS_CODE_ERROR", "0", "1", "2"] | None = None
    message: str | None = None


class _Event(_Message):
    name: str | None = None
    time_unix_nano: int | float | None = None
    attributes: list[_Pair] | None = None
    dropped_attributes_count: int | None = None


class _Link(_Message):
    trace_id: str = ""
    span_id: str = ""
    trace_state: str | None = None
    attributes: list[_Pair] | None = None
    dropped_attributes_count: int | None = None


class _Span(_Link):
    parent_span_id: str | None = None
    name: str | None = None
    kind: int | str | None = None
    start_time_unix_nano: int | float | None = None
    end_time_unix_nano: int | float | None = None
    events: list[_Event] | None = None
    dropped_events_count: int | None = None
    links: list[_Link] | None = None
    dropped_links_count: int | None = None
    status: _Status | None = None


class _Key(_Message):
    key: Raw = Raw(b'""')


# A span with the same fields, none of which is built yet.
_SpanOutline = msgspec.defstruct(
    "_SpanOutline", [(name, Raw, Raw()) for name in _Span.__struct_fields__], rename="camel", omit_defaults=True
)


class _Scope(_Message):
    name: str | None = None


class _ScopeSpans(_Message):
    scope: Raw = Raw(b"null")
    spans: list[Raw] | None = None


class _Resource(_Message):
    attributes: list[_Pair] | None = None


class _ResourceSpans(_Message):
    resource: Raw = Raw(b"null")
    scope_spans: list[_ScopeSpans] | None = None
    # Ignoring these as unknown fields would drop every span in silence.
    snake_case: Raw = msgspec.field(default=Raw(), name="scope_spans")
    instrumentation_library_spans: Raw = Raw()


class _Request(_Message):
    resource_spans: list[_ResourceSpans] | None = None
    snake_case: Raw = msgspec.field(default=Raw(), name="resource_spans")


_decode_span = msgspec.json.Decoder(_Span, strict=False).decode
_decode_scope = msgspec.json.Decoder(_Scope | None, strict=False).decode
_decode_resource = msgspec.json.Decoder(_Resource | None, strict=False).decode
_is_hex = re.compile(r"[0-9a-fA-F]*").fullmatch
# The spec asks for numbers; protobuf's own JSON writers give names.
_ENUMS = {"STATUS_CODE_OK": 1, "STATUS_CODE_ERROR": 2} | {
    f"SPAN_KIND_{name}": n for n, name in enumerate(("INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"), 1)
}


def _enum(value: int | str | None) -> int:
    return _ENUMS.get(value, int(value) if value in tuple("12345") else 0) if isinstance(value, str) else value or 0


def _value(value: _Value | None, depth: int = 0) -> Any:
    if value is None:
        return None
    for scalar in (value.string_value, value.int_value, value.bool_value, value.double_value):
        if scalar is not None:
            return scalar
    if value.bytes_value is not None:
        return bytes(len(value.bytes_value.rstrip("=")) * 3 // 4)  # only its size is ever kept
    if depth >= NESTING:
        raise TooDeep
    if value.array_value:
        return [_value(each, depth + 1) for each in value.array_value.values or ()]
    if value.kvlist_value:
        return {pair.key: _value(pair.value, depth + 1) for pair in value.kvlist_value.values or ()}
    return None


def _attributes(pairs: list[_Pair] | None) -> dict[str, Any]:
    return {pair.key: ((value := pair.value) and value.string_value) or _value(value) for pair in pairs or ()}


def _id(text: str, size: int, what: str) -> str:
    if len(text) == 2 * size and _is_hex(text):
        return text.lower()
    if len(text) == len(base64.b64encode(bytes(size))) and text.endswith("="):
        raise BadSpan(f"the {what} is base64; OTLP JSON needs {2 * size} hex digits")
    raise BadSpan(f"the {what} must be {2 * size} hex digits")


def _event(given: _Event) -> Event:
    attributes = add_event_fields(_attributes(given.attributes), given)
    return Event(given.name or "", checked_time(given.time_unix_nano or 0), attributes)


def _link(given: _Link) -> Link:
    attributes = add_link_fields(_attributes(given.attributes), given)
    return Link(_id(given.trace_id, 16, "link's trace id"), _id(given.span_id, 8, "link's span id"), attributes)


def _without_long_attributes(encoded: Raw | bytes) -> tuple[bytes, dict[str, int]]:
    """The rest of a span, and the sizes of the attributes that were taken out, by key."""
    outline: Any = msgspec.json.decode(encoded, type=_SpanOutline)
    attributes = outline.attributes or b"[]"
    msgspec.json.decode(attributes, type=counted_array(partial(validation.check_count, "attributes")))
    short = []
    sizes = {}
    for attribute in msgspec.json.decode(attributes, type=list[Raw] | None) or ():
        if len(attribute) <= validation.LONG_ATTRIBUTE_BYTES:
            short.append(attribute)
        else:
            key = msgspec.json.decode(attribute, type=_Key).key
            validation.check_size(len(key))
            sizes[msgspec.json.decode(key, type=str)[: validation.LONGEST_KEY]] = len(attribute)
    validation.check_size(len(encoded) - len(attributes) + sum(map(len, short)))
    outline.attributes = short
    return msgspec.json.encode(outline), sizes


def _report(encoded: Raw | bytes, origin: Origin, origin_weight: int) -> Report:
    withheld = None
    try:
        validation.check_json(encoded, _JSON_VALUES)
    except validation.TooLarge as why:
        encoded, sizes = _without_long_attributes(encoded)
        withheld = validation.left_out(sizes, why)
        validation.check_json(encoded, _JSON_VALUES)
    given = _decode_span(encoded)
    trace_id, span_id = _id(given.trace_id, 16, "trace id"), _id(given.span_id, 8, "span id")
    if not trace_id.strip("0") or not span_id.strip("0"):
        raise BadSpan("a trace id or span id is all zero")
    parent_id = given.parent_span_id
    parent_id = _id(parent_id, 8, "parent span id") if parent_id and parent_id.strip("0") else None
    status = given.status or _Status()
    attributes = add_span_fields(_attributes(given.attributes), given)
    detail = SpanDetail(origin, attributes, _enum(given.kind) % 6, status.message or "")
    detail.withheld = withheld
    if given.events:
        validation.check_count("events", len(given.events))
        detail.events = [_event(event) for event in given.events]
    if given.links:
        validation.check_count("links", len(given.links))
        detail.links = [_link(link) for link in given.links if link.trace_id and link.span_id]
    start, end = checked_time(given.start_time_unix_nano or 0), checked_time(given.end_time_unix_nano or 0)
    span = new_span(
        trace_id, span_id, parent_id, given.name or "", start, end, status=STATUSES.get(_enum(status.code), "unset")
    )
    return Report(span, detail, weight=origin_weight + validation.weigh(detail, len(encoded)))


def _reports(resource_spans: _ResourceSpans, receipt: Receipt) -> Iterator[Report]:
    scopes = [each for each in resource_spans.scope_spans or () if each.spans]
    if not scopes:
        return
    try:
        validation.check_size(len(resource_spans.resource), limits.RESOURCE_BYTES)
        resource = _attributes((_decode_resource(resource_spans.resource) or _Resource()).attributes)
        validation.check_count("attributes", len(resource))
    except _UNUSABLE as error:
        receipt.reject(f"its resource is unusable: {json_error(error)}", sum(len(each.spans or ()) for each in scopes))
        return
    for scope_spans in scopes:
        spans = scope_spans.spans or ()
        try:
            validation.check_size(len(scope_spans.scope), limits.RESOURCE_BYTES)
            origin = origin_of(resource, (_decode_scope(scope_spans.scope) or _Scope()).name or "")
        except _UNUSABLE as error:
            receipt.reject(f"its scope is unusable: {json_error(error)}", len(spans))
            continue
        # The first span to be kept also carries the weight of this copy of the resource.
        origin_weight = len(resource_spans.resource)
        for encoded in spans:
            try:
                yield _report(encoded, origin, origin_weight)
                origin_weight = 0
            except _UNUSABLE as error:
                receipt.reject(json_error(error))


def _resources(body: bytes) -> list[_ResourceSpans]:
    """Checks the whole request, so that one that is refused gives no span at all."""
    what = "an OTLP JSON trace request"
    check_array_lengths(body, what, _ARRAY_LIMITS)
    request = decode_json(body, _Request, what)
    if request.snake_case and not request.resource_spans:
        raise BadRequest("OTLP JSON spells its keys in lowerCamelCase: resourceSpans, not resource_spans")
    resources = request.resource_spans or []
    for each in resources:
        if not each.scope_spans and (each.snake_case or each.instrumentation_library_spans):
            raise BadRequest("OTLP JSON has its spans under scopeSpans, spelled in lowerCamelCase")
    validation.check_repeated_resources(sum(len(each.resource) * len(each.scope_spans or ()) for each in resources))
    return resources


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    for resource_spans in _resources(body):
        yield from _reports(resource_spans, receipt)
