"""Cuts a file into the requests that it holds, without reading all of it at once."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from crux_local.errors import CruxError
from crux_local.ingest.wires.common import decode_json
from crux_local.limits import MIB, REQUEST_BYTES

Kind = Literal["protobuf", "spans", "records", "update", "not stored"]

TOO_LARGE = f"larger than the limit of {REQUEST_BYTES // MIB} MiB a request"
_RESOURCE_SPANS = b"\n"
_is_binary = re.compile(rb"[\x00-\x08\x0e-\x1f]").search
_LINES_TRIED = 100


class Piece(Struct):
    """One request. JSON starts at a line, and protobuf at a byte."""

    unit: Literal["line", "byte"]
    start: int
    # None if it is too large.
    body: bytes | None

    def place(self, error: str = "") -> str:
        """Where it is in the file; or, given a JSON syntax error, where that is."""
        offset = re.search(r"\(byte (\d+)\)$", error) if self.unit == "line" else None
        lines = self.body.count(b"\n", 0, int(offset[1])) if offset and self.body else 0
        return f"{self.unit} {self.start + lines}"


class _Envelope(Struct, rename="camel"):
    resource_spans: Raw = Raw()
    snake_case: Raw = msgspec.field(default=Raw(), name="resource_spans")
    records: Raw = Raw()
    update_id: Raw = Raw()
    resource_logs: Raw = Raw()
    resource_metrics: Raw = Raw()
    prompts: Raw = Raw()


_DOCUMENT: Any = _Envelope | list[Raw]


def kind_of(body: bytes) -> Kind:
    """Which wire a JSON document belongs to."""
    envelope: _Envelope | list[Raw] = decode_json(body, _DOCUMENT, "JSON that can be imported")
    if isinstance(envelope, list) and envelope and re.match(rb'\{\s*"(?:resourceSpans|records)"', envelope[0]):
        raise CruxError("the JSON is an array of requests. Put one on each line, as `jq -c '.[]'` does")
    if isinstance(envelope, list) or envelope.resource_spans or envelope.snake_case:
        return "spans"
    if envelope.records or envelope.update_id:
        return "records" if envelope.records else "update"
    if envelope.resource_logs or envelope.resource_metrics or envelope.prompts or body.strip() == b"{}":
        return "not stored"
    raise CruxError("the JSON has no resourceSpans, records or updateId, so it is neither OTLP nor from Crux")


def pieces(stream: io.BufferedReader) -> Iterator[Piece]:
    """Raises `CruxError` where the rest of the file cannot be read."""
    start = stream.peek(512)[:512]
    # A newline starts both a protobuf request and some text files.
    if start.startswith(_RESOURCE_SPANS) and _is_binary(start):
        return _protobuf(stream, prefixed=False)
    if start[:1] == b"\0" and start[4:5] == _RESOURCE_SPANS:
        return _protobuf(stream, prefixed=True)
    return _json(io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape"))


def _field_header(stream: io.BufferedReader) -> tuple[bytes, int]:
    header, size = stream.read(1), 0
    for shift in range(0, 35, 7):
        header += (byte := stream.read(1))
        if not byte or header[:1] != _RESOURCE_SPANS:
            break
        size |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return header, size
    return header, -1


def _protobuf(stream: io.BufferedReader, *, prefixed: bool) -> Iterator[Piece]:
    """Requests that were concatenated are one request. The Collector instead puts its length before each."""
    offset = 0
    while stream.peek(1):
        header, size = (prefix := stream.read(4), int.from_bytes(prefix)) if prefixed else _field_header(stream)
        if size > REQUEST_BYTES:
            raise CruxError(f"at byte {offset} it is damaged, or {TOO_LARGE}")
        if size < 0 or len(body := stream.read(size)) < size:
            raise CruxError(f"at byte {offset} it is cut short, or is not OTLP protobuf")
        yield Piece("byte", offset, body if prefixed else header + body)
        offset += len(header) + size


def _lines(text: io.TextIOWrapper) -> Iterator[bytes | None]:
    while line := text.readline(REQUEST_BYTES + 1):
        if len(line) > REQUEST_BYTES:
            while line and not line.endswith("\n"):
                line = text.readline(MIB)
            yield None
        else:
            encoded, line = line.encode(errors="surrogateescape"), ""
            yield encoded


def _stands_alone(line: bytes | None) -> bool:
    try:
        return line is None or (kind_of(line) is not None and line.startswith((b"{", b"[{")) and line.strip() != b"{}")
    except CruxError:
        return False


def _json(text: io.TextIOWrapper) -> Iterator[Piece]:
    lines, tried = _lines(text), []
    for line in islice(lines, _LINES_TRIED):
        tried.append(line)
        if _stands_alone(line):
            numbered = enumerate(chain(tried, lines), 1)
            yield from (Piece("line", n, each) for n, each in numbered if each is None or not each.isspace())
            return
    yield from _documents(chain(tried, lines))


def _documents(lines: Iterator[bytes | None]) -> Iterator[Piece]:
    """JSON that is spread over lines. Several documents are told apart by their unindented brackets."""
    document, first, closed = bytearray(), 1, False
    for number, line in enumerate(lines, 1):
        if line is None or len(document) + len(line) > REQUEST_BYTES:
            raise CruxError(f"from line {first} it is {TOO_LARGE}. Split it, with one request to a line")
        if closed and line.startswith((b"{", b"[")):
            yield Piece("line", first, bytes(document))
            document, first = bytearray(), number
        closed = line.rstrip() in (b"}", b"]") or (closed and line.isspace())
        document += line
    if not document.strip():
        raise CruxError("it is empty")
    yield Piece("line", first, bytes(document))
