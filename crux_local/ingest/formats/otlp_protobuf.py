"""OTLP protobuf.

Parsing is nearly free; touching each attribute from Python is the cost. So attributes are left as bytes by a shallow
copy of the official schema, and an attribute that was seen before is one dict lookup.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from crux_local.ingest.formats import protobuf_layout, validation
from crux_local.ingest.formats.otlp import add_event_fields, add_link_fields, add_span_fields, origin_of
from crux_local.ingest.formats.protobuf_layout import Bytes
from crux_local.ingest.formats.validation import BadRequest, BadSpan, Receipt, checked_time, new_span
from crux_local.limits import RESOURCE_BYTES
from crux_local.runs.spans import Event, Link, Origin, Report, SpanDetail, SpanStatus

STATUSES: dict[Any, SpanStatus] = {1: "ok", 2: "error"}
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_REMEMBERED = 8000
_LONGEST_REMEMBERED = 300
# An array or a map can take thirty times its encoded size.
_LONGEST_REMEMBERED_CONTAINER = 64
_LONGEST_REMEMBERED_RESOURCE = 2048
_MALFORMED = "it is malformed, or passes protobuf's limit on nesting"
_KEY_TAG = 0x0A
_BEFORE_A_STRING = {rest: bytes((0x12, rest - 2, 0x0A, rest - 4)) for rest in range(4, 128)}


def _shallow_parsers() -> list[Any]:
    pool = descriptor_pool.DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in [field for each in (message, *message.nested_type) for field in each.field]:
                if field.name in ("attributes", "status", "entity_refs"):
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
    official = (resource_pb2.Resource, common_pb2.InstrumentationScope, trace_pb2.Span)
    shallow = (pool.FindMessageTypeByName(each.DESCRIPTOR.full_name) for each in official)
    return [message_factory.GetMessageClass(each).FromString for each in shallow]


_parse_resource, _parse_scope, _parse_span = _shallow_parsers()
_parse_attribute = common_pb2.KeyValue.FromString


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
        # Most new attributes are ids: a short key and a short string, laid out as a tag, a length, the key, four bytes
        # of tags and lengths, and the string. Cutting those out takes a fifth off decoding spans that are full of ids.
        key_end = encoded[1] + 2 if 6 < size < 128 and encoded[0] == _KEY_TAG else size
        if encoded[key_end : key_end + 4] == _BEFORE_A_STRING.get(size - key_end) and encoded.isascii():
            text = encoded.decode()
            key, value = text[2:key_end], text[key_end + 4 :]
        else:
            attribute = _parse_attribute(encoded)
            given = attribute.value
            key, value = attribute.key, given.string_value or given.int_value or _value(given)
            if size >= (_LONGEST_REMEMBERED_CONTAINER if type(value) in (list, dict) else _LONGEST_REMEMBERED):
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


def _event(given: Any) -> Event:
    attributes = add_event_fields(dict(map(_attribute, given.attributes)), given)
    return Event(given.name, checked_time(given.time_unix_nano), attributes)


def _link(given: Any) -> Link:
    attributes = add_link_fields(dict(map(_attribute, given.attributes)), given)
    return Link(given.trace_id.hex(), given.span_id.hex(), attributes)


def _report(encoded: Bytes, origin: Origin, origin_weight: int) -> Report:
    given = _parse_span(encoded)
    trace_id, span_id, parent_id = given.trace_id, given.span_id, given.parent_span_id
    if len(trace_id) != 16 or trace_id == _NO_TRACE:
        raise BadSpan("the trace id must be 16 bytes, not all zero")
    if len(span_id) != 8 or span_id == _NO_SPAN:
        raise BadSpan("the span id must be 8 bytes, not all zero")
    if parent_id and len(parent_id) != 8:
        raise BadSpan("the parent span id must be 8 bytes or empty")
    detail = SpanDetail(origin, add_span_fields(dict(map(_attribute, given.attributes[:])), given), given.kind)
    status: SpanStatus = "unset"
    if encoded_status := given.status:
        status, detail.message = _PLAIN_STATUSES.get(encoded_status) or _status(encoded_status)
    if events := given.events:
        validation.check_count("events", len(events))
        detail.events = [_event(event) for event in events]
    if links := given.links:
        validation.check_count("links", len(links))
        detail.links = [_link(link) for link in links if len(link.trace_id) == 16 and len(link.span_id) == 8]
    parent = parent_id.hex() if parent_id and parent_id != _NO_SPAN else None
    span = new_span(
        trace_id.hex(), span_id.hex(), parent, given.name, given.start_time_unix_nano, given.end_time_unix_nano, status
    )
    return Report(span, detail, weight=origin_weight + validation.weigh(detail, len(encoded)))


def _large_report(encoded: Bytes, origin: Origin, origin_weight: int) -> Report:
    withheld = {}
    try:
        protobuf_layout.check_counts(encoded)
    except validation.TooLarge as why:
        encoded, sizes = protobuf_layout.without_long_attributes(encoded)
        withheld = validation.left_out(sizes, why)
        protobuf_layout.check_counts(encoded)
    report = _report(encoded, origin, origin_weight)
    report.detail.withheld = withheld | (report.detail.withheld or {}) or None
    return report


def _reason(error: Exception) -> str:
    return _MALFORMED if isinstance(error, DecodeError) else str(error)


def _resource(encoded: Bytes) -> dict[str, Any]:
    validation.check_size(len(encoded), RESOURCE_BYTES)
    protobuf_layout.check_counts(encoded, "resource")
    attributes = _parse_resource(encoded).attributes
    validation.check_count("attributes", len(attributes))
    return dict(map(_attribute, attributes))


# A sender repeats its resource in every request.
_resource_cached = lru_cache(maxsize=64)(_resource)


def _reports(resource_spans: protobuf_layout.ResourceSpans, receipt: Receipt) -> Iterator[Report]:
    scopes = [each for each in resource_spans.scopes if each.spans]
    if not scopes:
        return
    try:
        given = resource_spans.resource
        resource = _resource_cached(bytes(given)) if len(given) <= _LONGEST_REMEMBERED_RESOURCE else _resource(given)
    except (BadSpan, DecodeError) as error:
        receipt.reject(f"its resource is unusable: {_reason(error)}", sum(len(each.spans) for each in scopes))
        return
    for scope_spans in scopes:
        try:
            validation.check_size(len(scope_spans.scope), RESOURCE_BYTES)
            origin = origin_of(resource, _parse_scope(scope_spans.scope).name)
        except (BadSpan, DecodeError) as error:
            receipt.reject(f"its scope is unusable: {_reason(error)}", len(scope_spans.spans))
            continue
        # The first span to be kept also carries the weight of this copy of the resource.
        origin_weight = len(resource_spans.resource)
        for encoded in scope_spans.spans:
            read = _report if len(encoded) <= validation.SURELY_WITHIN_BYTES else _large_report
            try:
                yield read(encoded, origin, origin_weight)
                origin_weight = 0
            except (BadSpan, DecodeError) as error:
                receipt.reject(_reason(error))


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    try:
        resources = protobuf_layout.find_spans(body)
    except DecodeError:
        is_json = re.match(rb"\s*[{\[]", body)
        hint = " It looks like JSON: send Content-Type: application/json." if is_json else ""
        raise BadRequest(f"the body is not an OTLP protobuf trace request.{hint}") from None
    for resource_spans in resources:
        yield from _reports(resource_spans, receipt)
