"""OTLP JSON: protobuf's JSON mapping, except that ids are hex."""

import base64
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from crux_local.ingest.wires.common import (
    BadRequest,
    BadSpan,
    Receipt,
    checked_time,
    decode_json,
    json_error,
    new_span,
    origin_of,
    refusing,
)
from crux_local.ingest.wires.otlp_protobuf import STATUSES
from crux_local.limits import NESTING, TooDeep
from crux_local.runs.spans import Detail, Event, Link, Origin, Report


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


class _Link(_Message):
    trace_id: str = ""
    span_id: str = ""


class _Span(_Link):
    parent_span_id: str | None = None
    name: str | None = None
    kind: int | str | None = None
    start_time_unix_nano: int | float | None = None
    end_time_unix_nano: int | float | None = None
    attributes: list[_Pair] | None = None
    events: list[_Event] | None = None
    links: list[_Link] | None = None
    status: _Status | None = None


class _Scope(_Message):
    name: str | None = None


class _ScopeSpans(_Message):
    scope: _Scope | None = None
    spans: list[Raw] | None = None


class _Resource(_Message):
    attributes: list[_Pair] | None = None


class _ResourceSpans(_Message):
    resource: _Resource | None = None
    scope_spans: list[_ScopeSpans] | None = None
    # Ignoring these as unknown fields would drop every span in silence.
    snake_case: Raw = msgspec.field(default=Raw(), name="scope_spans")
    instrumentation_library_spans: Raw = Raw()


class _Request(_Message):
    resource_spans: list[_ResourceSpans] | None = None
    snake_case: Raw = msgspec.field(default=Raw(), name="resource_spans")


_decode_span = msgspec.json.Decoder(_Span, strict=False).decode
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


def _report(given: _Span, origin: Origin) -> Report:
    trace_id, span_id = _id(given.trace_id, 16, "trace id"), _id(given.span_id, 8, "span id")
    if not trace_id.strip("0") or not span_id.strip("0"):
        raise BadSpan("a trace id or span id is all zero")
    parent_id = given.parent_span_id
    parent_id = _id(parent_id, 8, "parent span id") if parent_id and parent_id.strip("0") else None
    status = given.status or _Status()
    detail = Detail(origin, _attributes(given.attributes), _enum(given.kind) % 6, status.message or "")
    if given.events:
        detail.events = [
            Event(e.name or "", checked_time(e.time_unix_nano or 0), _attributes(e.attributes)) for e in given.events
        ]
    if given.links:
        links = (link for link in given.links if link.trace_id and link.span_id)
        detail.links = [
            Link(_id(k.trace_id, 16, "link's trace id"), _id(k.span_id, 8, "link's span id")) for k in links
        ]
    start, end = checked_time(given.start_time_unix_nano or 0), checked_time(given.end_time_unix_nano or 0)
    return Report(
        new_span(trace_id, span_id, parent_id, given.name or "", start, end, STATUSES.get(_enum(status.code), "unset")),
        detail,
    )


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    request = decode_json(body, _Request, "an OTLP JSON trace request")
    if request.snake_case and not request.resource_spans:
        raise BadRequest("OTLP JSON spells its keys in lowerCamelCase: resourceSpans, not resource_spans")
    for resource_spans in request.resource_spans or ():
        if not resource_spans.scope_spans and (
            resource_spans.snake_case or resource_spans.instrumentation_library_spans
        ):
            raise BadRequest("OTLP JSON has its spans under scopeSpans, spelled in lowerCamelCase")
        with refusing("a resource"):
            resource = _attributes((resource_spans.resource or _Resource()).attributes)
        for scope_spans in resource_spans.scope_spans or ():
            origin = origin_of(resource, (scope_spans.scope and scope_spans.scope.name) or "")
            for encoded in scope_spans.spans or ():
                try:
                    yield _report(_decode_span(encoded), origin)
                except (BadSpan, TooDeep, ValueError, RecursionError) as error:
                    receipt.reject(json_error(error))
