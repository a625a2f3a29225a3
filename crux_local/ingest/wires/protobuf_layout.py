"""Finds and counts the fields of an OTLP protobuf request in place, without building or copying them.

Everything here raises `DecodeError` for bytes that are not protobuf.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from crux_local import limits
from crux_local.ingest.wires import span_limits

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10

# Field numbers, from opentelemetry-proto.
_RESOURCE_SPANS = 1
_RESOURCE, _SCOPE_SPANS = 1, 2
_SCOPE, _SPANS = 1, 2
_SCOPE_NAME = 1
_RESOURCE_ATTRIBUTES = 1
_SPAN_ATTRIBUTES = 9
_KEY = 1
# For each kind of message, the kinds of the messages inside it, by field number.
_INSIDE = {
    "span": {_SPAN_ATTRIBUTES: "attribute", 11: "event", 13: "link"},
    "resource": {_RESOURCE_ATTRIBUTES: "attribute"},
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


def read_varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """Returns the number and the place after it."""
    value = 0
    for place, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError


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


def _values(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (message[start:end] for number, _, start, end in _fields(message) if number == wanted)


@dataclass(slots=True)
class ScopeSpans:
    """A `ScopeSpans` message, and where its spans are."""

    message: memoryview
    scope: memoryview | None = None
    # The start and the end of each span. A million slices would take three times the memory of the request.
    bounds: "array[int]" = field(default_factory=lambda: array("I"))

    def __len__(self) -> int:
        return len(self.bounds) // 2

    def spans(self) -> Iterator[memoryview]:
        places = iter(self.bounds)
        return (self.message[start:end] for start, end in zip(places, places, strict=True))

    def name(self) -> str:
        name = ""
        for encoded in _values(self.scope, _SCOPE_NAME) if self.scope else ():
            name = str(encoded, errors="replace")
        return name


@dataclass(slots=True)
class ResourceSpans:
    """A `ResourceSpans` message, and those of its scopes that have spans."""

    message: memoryview
    resource_size: int = 0
    scopes: list[ScopeSpans] = field(default_factory=list)

    def attributes(self) -> Iterator[bytes]:
        """Raises `BadSpan` if the resource is past a limit."""
        span_limits.check_size(self.resource_size, limits.RESOURCE_BYTES)
        # Protobuf merges a message that is given twice, as it does one that is joined to another.
        resource = bytearray()
        for part in _values(self.message, _RESOURCE):
            resource += part
        check_counts(memoryview(resource), "resource")
        return map(bytes, _values(memoryview(resource), _RESOURCE_ATTRIBUTES))


class _SpanFinder:
    def __init__(self) -> None:
        self._scopes = 0
        self._spans = 0

    def in_resource(self, message: memoryview) -> ResourceSpans:
        found = ResourceSpans(message)
        for number, _, start, end in _fields(message):
            if number == _RESOURCE:
                found.resource_size += end - start
            elif number == _SCOPE_SPANS:
                scope_spans = self._in_scope(message[start:end])
                if scope_spans.bounds:
                    found.scopes.append(scope_spans)
        return found

    def _in_scope(self, message: memoryview) -> ScopeSpans:
        self._scopes += 1
        span_limits.check_request_count("scopes", self._scopes, limits.REQUEST_SCOPES)
        found = ScopeSpans(message)
        for number, _, start, end in _fields(message):
            if number == _SPANS:
                found.bounds.append(start)
                found.bounds.append(end)
                self._spans += 1
                if self._spans > limits.REQUEST_SPANS:
                    span_limits.check_request_count("spans", self._spans, limits.REQUEST_SPANS)
            elif number == _SCOPE:
                found.scope = message[start:end]
        return found


def find_spans(body: bytes) -> list[ResourceSpans]:
    """Goes through the whole request, so that one that is cut short or past a limit gives no span at all."""
    finder = _SpanFinder()
    resources = []
    for count, message in enumerate(_values(memoryview(body), _RESOURCE_SPANS), 1):
        span_limits.check_request_count("resources", count, limits.REQUEST_RESOURCES)
        found = finder.in_resource(message)
        if found.scopes:
            resources.append(found)
    span_limits.check_repeated_resources(sum(each.resource_size * len(each.scopes) for each in resources))
    return resources


def check_counts(message: memoryview, kind: str = "span") -> None:
    """Raises `BadSpan` as soon as a span or resource is seen to be past a limit."""
    if len(message) <= span_limits.SURELY_WITHIN_BYTES:
        return
    span_limits.check_size(len(message))
    counts: Counter[str] = Counter()
    unvisited = [(kind, 0, len(message))]
    while unvisited:
        kind, offset, until = unvisited.pop()
        for number, _, start, end in _fields(message[offset:until]):
            inner_kind = _INSIDE[kind].get(number)
            if inner_kind:
                counts[inner_kind] += 1
                span_limits.check_count(_LIMIT_OF.get(inner_kind, "values"), counts[inner_kind])
                unvisited.append((inner_kind, offset + start, offset + end))


def without_long_attributes(span: memoryview) -> tuple[memoryview, dict[str, int]]:
    """The rest of a span, and the sizes of the attributes that were taken out, by key."""
    rest = bytearray()
    sizes = {}
    copied = 0
    for number, field_start, start, end in _fields(span):
        if number == _SPAN_ATTRIBUTES and end - start > span_limits.LONG_ATTRIBUTE_BYTES:
            span_limits.check_size(len(rest) + field_start - copied)
            rest += span[copied:field_start]
            copied = end
            key = next(_values(span[start:end], _KEY), b"")
            sizes[str(key[: span_limits.LONGEST_KEY], errors="replace")] = end - start
        else:
            span_limits.check_size(len(rest) + end - copied)
    span_limits.check_size(len(rest) + len(span) - copied)
    rest += span[copied:]
    return memoryview(rest), sizes
