"""Finds the spans in an OTLP protobuf request, and counts what a large one holds, without building any of it.

The official parser copies and builds all of a message at once, however many fields it has. So the fields of a large
message are found here, in place. Everything raises `DecodeError` for bytes that are not protobuf.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from msgspec import Struct

from crux_local import limits
from crux_local.ingest.formats import validation

Bytes = bytes | memoryview

# Up to this size the official parser splits a request. It takes a fifth off the time to decode ordinary spans.
PARSED_WHOLE_BYTES = limits.MIB
# Nothing smaller can pass the limit on values, or take much memory to build.
_UNCOUNTED_BYTES = 2 * limits.SPAN_VALUES
_MOST_PARTS_MERGED = 100

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

# For each kind of message, the kinds of the messages inside it, by their field numbers in opentelemetry-proto.
_INSIDE = {
    "span": {9: "attribute", 11: "event", 13: "link"},
    "resource": {1: "attribute"},
    "event": {3: "attribute"},
    "link": {4: "attribute"},
    "attribute": {2: "value"},
    "value": {5: "array", 6: "map"},
    "array": {1: "value"},
    "map": {1: "entry"},
    "entry": {2: "value"},
}
# The limit that each kind is held to. All others are held to the limit on values.
_LIMIT_OF = {"attribute": "attributes", "event": "events", "link": "links"}


def read_varint(data: Bytes, start: int) -> tuple[int, int]:
    """Returns the number and the place after it."""
    value = shift = 0
    try:
        while data[start] >= 0x80:
            value |= (data[start] & 0x7F) << shift
            shift += 7
            start += 1
            if shift > 63:
                raise DecodeError
    except IndexError:
        raise DecodeError from None
    return value | data[start] << shift, start + 1


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """For each field that has a length: its number, where it starts, and where its value starts and ends."""
    end, length = 0, len(message)
    while end < length:
        start = end
        tag, value_start = read_varint(message, start)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _LENGTH_DELIMITED:
            size, value_start = read_varint(message, value_start)
            end = value_start + size
        elif wire_type == _VARINT:
            _, end = read_varint(message, value_start)
        elif wire_type in _FIXED_SIZES:
            end = value_start + _FIXED_SIZES[wire_type]
        else:
            raise DecodeError
        if end > length or number == 0:
            raise DecodeError
        if wire_type == _LENGTH_DELIMITED:
            yield number, start, value_start, end


class Repeated(Protocol):
    """The encoded values of a repeated field."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Bytes]: ...


class _Slices:
    """A repeated field, in place. A million slices would take three times the memory of the largest request."""

    def __init__(self, message: memoryview) -> None:
        self._message = message
        self.starts = array("I")
        self.ends = array("I")

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Bytes]:
        return (self._message[start:end] for start, end in zip(self.starts, self.ends, strict=True))


def _split_in_place(message: Bytes) -> tuple[Repeated, Repeated]:
    """Fields 1 and 2 of a message. It stops early if there are more of either than any limit allows."""
    view = memoryview(message)
    found = {1: _Slices(view), 2: _Slices(view)}
    for number, _, start, end in _fields(view):
        if number in found:
            slices = found[number]
            slices.starts.append(start)
            slices.ends.append(end)
            if len(slices.starts) > limits.REQUEST_SPANS:
                break
    return found[1], found[2]


def _two_fields_message() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="two_fields.proto")
    message = file.message_type.add(name="TwoFields")
    for number, name in ((1, "first"), (2, "second")):
        message.field.add(name=name, number=number, type="TYPE_BYTES", label="LABEL_REPEATED")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("TwoFields"))


_parse_two_fields = _two_fields_message().FromString


def _split(message: Bytes) -> tuple[Repeated, Repeated]:
    """Fields 1 and 2 of a small message. In every message above a span, those are all that we read."""
    parsed = _parse_two_fields(message)
    return parsed.first, parsed.second


def _merged(parts: Repeated) -> Bytes:
    """Protobuf merges a message that is given more than once, just as if its parts were joined."""
    if len(parts) == 1:
        [whole] = parts
        return whole
    if len(parts) > _MOST_PARTS_MERGED:
        raise DecodeError
    return b"".join(parts)


class ScopeSpans(Struct):
    scope: Bytes
    spans: Repeated


class ResourceSpans(Struct):
    resource: Bytes
    scopes: list[ScopeSpans]


def find_spans(body: bytes) -> list[ResourceSpans]:
    """Goes through the whole request, so that one that is cut short or past a limit gives no span at all."""
    fields_of = _split if len(body) <= PARSED_WHOLE_BYTES else _split_in_place
    found = []
    scope_count = span_count = resource_bytes = 0
    all_resource_spans, _ = fields_of(body)
    validation.check_request_count("resources", len(all_resource_spans), limits.REQUEST_RESOURCES)
    for resource_spans in all_resource_spans:
        resource, all_scope_spans = fields_of(resource_spans)
        scope_count += len(all_scope_spans)
        validation.check_request_count("scopes", scope_count, limits.REQUEST_SCOPES)
        scopes = []
        for scope_spans in all_scope_spans:
            scope, spans = fields_of(scope_spans)
            span_count += len(spans)
            validation.check_request_count("spans", span_count, limits.REQUEST_SPANS)
            scopes.append(ScopeSpans(_merged(scope), spans))
        found.append(ResourceSpans(_merged(resource), scopes))
        resource_bytes += len(found[-1].resource) * len(scopes)
    validation.check_repeated_resources(resource_bytes)
    return found


def _count(kind: str, counts: Counter[str]) -> None:
    counts[kind] += 1
    validation.check_count(_LIMIT_OF.get(kind, "values"), counts[kind])


def check_counts(encoded: Bytes, kind: str = "span") -> None:
    """Raises `BadSpan` as soon as a large span or resource is seen to be past a limit."""
    if len(encoded) <= _UNCOUNTED_BYTES:
        return
    message = memoryview(encoded)
    validation.check_size(len(message))
    counts: Counter[str] = Counter()
    unvisited = [(kind, 0, len(message))]
    while unvisited:
        kind, offset, until = unvisited.pop()
        for number, _, start, end in _fields(message[offset:until]):
            inner_kind = _INSIDE[kind].get(number)
            if inner_kind:
                _count(inner_kind, counts)
                unvisited.append((inner_kind, offset + start, offset + end))


def without_long_attributes(encoded: Bytes) -> tuple[memoryview, dict[str, int]]:
    """The rest of a span, and the sizes of the attributes that were taken out, by key."""
    span = memoryview(encoded)
    rest = bytearray()
    sizes = {}
    copied = 0
    counts: Counter[str] = Counter()
    for number, field_start, start, end in _fields(span):
        kind = _INSIDE["span"].get(number)
        if kind:
            _count(kind, counts)
        if kind == "attribute" and end - start > validation.LONG_ATTRIBUTE_BYTES:
            validation.check_size(len(rest) + field_start - copied)
            rest += span[copied:field_start]
            copied = end
            keys, _ = _split_in_place(span[start:end])
            key = next(iter(keys), b"")
            sizes[str(key[: validation.LONGEST_KEY], errors="replace")] = end - start
    validation.check_size(len(rest) + len(span) - copied)
    rest += span[copied:]
    return memoryview(rest), sizes
