"""Finds and counts the fields of a large protobuf message in place, without building any of it.

The official parser builds all of a message before anything in it can be counted, and takes about 30 times the size
of one that is made of empty fields: a request of 63 MiB would take over 1.4 GB. So it is given only messages that are
small, or that were counted here. Everything here raises `DecodeError` for bytes that are not protobuf.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from crux_local import limits
from crux_local.ingest.formats.otlp import LONG_ATTRIBUTE_BYTES, LONGEST_KEY
from crux_local.ingest.formats.validation import check_count, check_size

Bytes = bytes | memoryview

# Nothing smaller can pass the limit on values, or take much memory to build.
_UNCOUNTED_BYTES = 2 * limits.SPAN_VALUES

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}

# For each kind of message, the kinds of the messages inside it, by their field numbers in opentelemetry-proto.
_KINDS_INSIDE = {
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
_LIMIT_NAMES = {"attribute": "attributes", "event": "events", "link": "links"}


def split_by_parser(message: Bytes) -> tuple[Sequence[Bytes], Sequence[Bytes]]:
    """Copies out the values of fields 1 and 2, which are all that is read of any message above a span."""
    parsed = _TwoFields.FromString(message)
    return parsed.first, parsed.second


def split_in_place(message: Bytes) -> tuple[Sequence[Bytes], Sequence[Bytes]]:
    """Like `split_by_parser`, but it copies nothing, and stops early if there are more values than any limit allows."""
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


def check_counts(encoded: Bytes, kind: str) -> None:
    """Raises `BadSpan` as soon as a large span or resource is seen to be past a limit."""
    if len(encoded) <= _UNCOUNTED_BYTES:
        return
    check_size(len(encoded))
    counts: Counter[str] = Counter()
    unvisited = [(kind, memoryview(encoded))]
    while unvisited:
        kind, message = unvisited.pop()
        for number, _, start, end in _fields(message):
            inner_kind = _KINDS_INSIDE[kind].get(number)
            if inner_kind:
                _count(inner_kind, counts)
                if end > start:
                    unvisited.append((inner_kind, message[start:end]))


def without_long_attributes(encoded: Bytes) -> tuple[memoryview, dict[str, int]]:
    """Returns the rest of a span, and the sizes of the attributes that were taken out, by key."""
    span = memoryview(encoded)
    rest = bytearray()
    sizes = {}
    copied = 0
    counts: Counter[str] = Counter()
    for number, tag_start, start, end in _fields(span):
        kind = _KINDS_INSIDE["span"].get(number)
        if kind:
            _count(kind, counts)
        if kind == "attribute" and end - start > LONG_ATTRIBUTE_BYTES:
            check_size(len(rest) + tag_start - copied)
            rest += span[copied:tag_start]
            copied = end
            keys, _ = split_in_place(span[start:end])
            key = keys[0][:LONGEST_KEY] if keys else b""
            sizes[str(key, errors="replace")] = end - start
    check_size(len(rest) + len(span) - copied)
    rest += span[copied:]
    return memoryview(rest), sizes


def read_varint(data: Bytes, start: int) -> tuple[int, int]:
    """Returns the number and the place after it. Protobuf's own reader of these is not public."""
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
    """For each field that has a length, yields its number, where its tag starts, and where its value starts and ends.

    These are plain tuples because a message can have thirty million fields.
    """
    end = 0
    length = len(message)
    while end < length:
        tag_start = end
        tag, start = read_varint(message, tag_start)
        number = tag >> 3
        wire_type = tag & 7
        if wire_type == _LENGTH_DELIMITED:
            size, start = read_varint(message, start)
            end = start + size
        elif wire_type == _VARINT:
            _, end = read_varint(message, start)
        elif wire_type in _FIXED_SIZES:
            end = start + _FIXED_SIZES[wire_type]
        else:
            raise DecodeError
        if end > length or number == 0:
            raise DecodeError
        if wire_type == _LENGTH_DELIMITED:
            yield number, tag_start, start, end


def _count(kind: str, counts: Counter[str]) -> None:
    counts[kind] += 1
    check_count(_LIMIT_NAMES.get(kind, "values"), counts[kind])


class _Slices(Sequence[Bytes]):
    """The values of a repeated field, as places in its message. A million `memoryview`s would take 200 MB."""

    def __init__(self, message: memoryview) -> None:
        self._message = message
        self.starts = array("I")
        self.ends = array("I")

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        return self._message[self.starts[index] : self.ends[index]]


def _define_two_fields() -> Any:
    """A protobuf message whose fields 1 and 2 are repeated bytes, so that the parser leaves what is in them encoded."""
    file = descriptor_pb2.FileDescriptorProto(name="two_fields.proto")
    message = file.message_type.add(name="TwoFields")
    for number, name in ((1, "first"), (2, "second")):
        message.field.add(name=name, number=number, type="TYPE_BYTES", label="LABEL_REPEATED")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("TwoFields"))


_TwoFields = _define_two_fields()
