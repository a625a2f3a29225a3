"""OTLP protobuf.

Parsing is nearly free; touching each attribute from Python is the cost. So spans and attributes are left as
bytes by a shallow copy of the official schema, and an attribute that was seen before is one dict lookup.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from crux_local.ingest.wires.common import BadRequest, BadSpan, Receipt, checked_time, new_span, origin_of
from crux_local.ingest.wires.protobuf_parts import parts
from crux_local.runs.spans import Detail, Event, Link, Origin, Report, SpanStatus

STATUSES: dict[Any, SpanStatus] = {1: "ok", 2: "error"}
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_REMEMBERED = 8000
_LONGEST_REMEMBERED = 300
_KEY_TAG = 0x0A
_BEFORE_A_STRING = {rest: bytes((0x12, rest - 2, 0x0A, rest - 4)) for rest in range(4, 128)}


def _shallow_messages() -> tuple[Any, Any]:
    pool = descriptor_pool.DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in [field for each in (message, *message.nested_type) for field in each.field]:
                if field.name in ("attributes", "spans", "status"):
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
    # `TracesData` has the same fields as the export request.
    traces, span = (
        pool.FindMessageTypeByName(f"opentelemetry.proto.trace.v1.{name}") for name in ("TracesData", "Span")
    )
    return message_factory.GetMessageClass(traces), message_factory.GetMessageClass(span)


_Traces, _Span = _shallow_messages()
_parse_span, _parse_attribute = _Span.FromString, common_pb2.KeyValue.FromString


def _value(value: common_pb2.AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(each) for each in value.array_value.values]
        case "kvlist_value":
            return {each.key: _value(each.value) for each in value.kvlist_value.values}
        case kind:
            return getattr(value, kind)


class _Attributes(dict[bytes, tuple[str, Any]]):
    def __init__(self) -> None:
        # One object for each key makes every later lookup of it quicker.
        self._keys: dict[str, str] = {}

    def __missing__(self, encoded: bytes) -> tuple[str, Any]:
        value: Any
        size = len(encoded)
        # Most new attributes are ids: a short key and a short string, which can be cut out without parsing.
        key_end = encoded[1] + 2 if 6 < size < 128 and encoded[0] == _KEY_TAG else size
        if encoded[key_end : key_end + 4] == _BEFORE_A_STRING.get(size - key_end) and encoded.isascii():
            text = encoded.decode()
            key, value = text[2:key_end], text[key_end + 4 :]
        else:
            attribute = _parse_attribute(encoded)
            given = attribute.value
            key, value = attribute.key, given.string_value or given.int_value or _value(given)
        if size >= _LONGEST_REMEMBERED:
            return key, value
        if len(self) > _REMEMBERED:
            self.clear()
            self._keys.clear()
        pair = self[encoded] = (self._keys.setdefault(key, key), value)
        return pair


_attribute = _Attributes().__getitem__
_PLAIN_STATUSES = {trace_pb2.Status(code=code).SerializeToString(): (name, "") for code, name in STATUSES.items()}


def _status(encoded: bytes) -> tuple[SpanStatus, str]:
    status = trace_pb2.Status.FromString(encoded)
    return STATUSES.get(status.code, "unset"), status.message


def _report(encoded: bytes, origin: Origin) -> Report:
    given = _parse_span(encoded)
    trace_id, span_id, parent_id = given.trace_id, given.span_id, given.parent_span_id
    if len(trace_id) != 16 or trace_id == _NO_TRACE:
        raise BadSpan("the trace id must be 16 bytes, not all zero")
    if len(span_id) != 8 or span_id == _NO_SPAN:
        raise BadSpan("the span id must be 8 bytes, not all zero")
    if parent_id and len(parent_id) != 8:
        raise BadSpan("the parent span id must be 8 bytes or empty")
    detail = Detail(origin, dict(map(_attribute, given.attributes[:])), given.kind)
    status: SpanStatus = "unset"
    if encoded_status := given.status:
        status, detail.message = _PLAIN_STATUSES.get(encoded_status) or _status(encoded_status)
    if events := given.events:
        detail.events = [
            Event(e.name, checked_time(e.time_unix_nano), dict(map(_attribute, e.attributes))) for e in events
        ]
    if links := given.links:
        detail.links = [
            Link(k.trace_id.hex(), k.span_id.hex()) for k in links if len(k.trace_id) + len(k.span_id) == 24
        ]
    parent = parent_id.hex() if parent_id and parent_id != _NO_SPAN else None
    span = new_span(
        trace_id.hex(), span_id.hex(), parent, given.name, given.start_time_unix_nano, given.end_time_unix_nano, status
    )
    return Report(span, detail)


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    requests = map(_Traces.FromString, parts(memoryview(body)))
    try:
        for resource_spans in (each for request in requests for each in request.resource_spans):
            resource = dict(map(_attribute, resource_spans.resource.attributes))
            for scope_spans in resource_spans.scope_spans:
                origin = origin_of(resource, scope_spans.scope.name)
                for encoded in scope_spans.spans:
                    try:
                        yield _report(encoded, origin)
                    except BadSpan as error:
                        receipt.reject(error)
                    except DecodeError:
                        receipt.reject("the span is malformed, or passes protobuf's limit on nesting")
    except DecodeError:
        hint = " It looks like JSON: send Content-Type: application/json." if body.lstrip()[:1] in b"{[" else ""
        raise BadRequest(f"the body is not an OTLP protobuf trace request.{hint}") from None
