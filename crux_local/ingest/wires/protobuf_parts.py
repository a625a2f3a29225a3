"""Cuts a large OTLP protobuf request into small ones, since parsing a message copies all of it."""

from collections.abc import Iterator

from crux_local.limits import MIB

PART_BYTES = 4 * MIB
# The repeated fields that lead to a span: resource_spans, scope_spans, spans.
_TO_SPANS = (b"\x0a", b"\x12", b"\x12")
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Walking millions of tiny fields would take far longer than parsing them, and a real span is never this small.
_SMALLEST_MEAN_FIELD = 32


class _Uncuttable(Exception):
    pass


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for n, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * n
        if byte < 0x80:
            return value, at + n + 1
    raise _Uncuttable


def _fields(message: memoryview) -> Iterator[tuple[int, int, int]]:
    """Where each starts, where its value starts, and where it ends."""
    end = count = 0
    while (start := end) < len(message):
        tag, value = _varint(message, start)
        if tag & 7 == _DELIMITED:
            size, value = _varint(message, value)
        elif tag & 7 == _VARINT:
            size = _varint(message, value)[1] - value
        else:
            size = _FIXED_SIZES.get(tag & 7, len(message))
        end, count = value + size, count + 1
        if end > len(message) or count * _SMALLEST_MEAN_FIELD > len(message):
            raise _Uncuttable
        yield start, value, end


def _length(size: int) -> bytes:
    return bytes([size]) if size < 0x80 else bytes([size & 0x7F | 0x80]) + _length(size >> 7)


def parts(message: memoryview, path: tuple[bytes, ...] = _TO_SPANS) -> Iterator[bytes | memoryview]:
    """Together they hold the same spans. What cannot be cut is left whole, for the parser to judge."""
    if len(message) <= PART_BYTES or not path:
        yield message
        return
    tag = path[0]
    try:
        # The resource or the scope, which every part needs.
        common = b"".join(message[start:end] for start, _, end in _fields(message) if message[start] != tag[0])
    except _Uncuttable:
        yield message
        return
    part = bytearray()
    for start, value, end in _fields(message):
        if message[start] == tag[0]:
            for inner in parts(message[value:end], path[1:]):
                part += b"".join((tag, _length(len(inner)), inner))
                if len(part) >= max(PART_BYTES // 2, len(common)):
                    yield common + part
                    part.clear()
    if part:
        yield common + part
