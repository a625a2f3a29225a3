"""Cuts a file into the requests that it holds, without reading all of it at once."""

import io
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Literal

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Raw, Struct

from crux_local.errors import CruxError
from crux_local.ingest.wires.json_input import decode_json
from crux_local.ingest.wires.protobuf_layout import read_varint
from crux_local.limits import MIB, REQUEST_BYTES

Kind = Literal["protobuf", "spans", "records", "update", "not stored"]

TOO_LARGE = f"larger than the limit of {REQUEST_BYTES // MIB} MiB a request"
_RESOURCE_SPANS = b"\n"
_is_binary = re.compile(rb"[\x00-\x08\x0e-\x1f]").search
_is_array = re.compile(rb"\s*\[").match
_is_array_of_requests = re.compile(rb'\s*\[\s*\{\s*"(?:resourceSpans|records)"').match
_is_empty_object = re.compile(rb"\s*\{\}\s*").fullmatch
_is_closing_bracket = re.compile(rb"[}\]]\s*").fullmatch
_REQUEST_OPENINGS = (b"{", b"[{")
_LINES_TRIED = 100
# A tag of one byte, and a length of up to five.
_LONGEST_HEADER = 6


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


def kind_of(body: bytes) -> Kind:
    """Which wire a JSON document belongs to."""
    what = "JSON that can be imported"
    if _is_array(body):
        decode_json(body, Raw, what)
        if _is_array_of_requests(body):
            raise CruxError("the JSON is an array of requests. Put one on each line, as `jq -c '.[]'` does")
        return "spans"
    envelope = decode_json(body, _Envelope, what)
    if envelope.resource_spans or envelope.snake_case:
        return "spans"
    if envelope.records or envelope.update_id:
        return "records" if envelope.records else "update"
    if envelope.resource_logs or envelope.resource_metrics or envelope.prompts or _is_empty_object(body):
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
    """The tag and length of the next `resource_spans` field, as they are written; and that length."""
    header = stream.read(2)
    while header[-1] >= 0x80 and len(header) < _LONGEST_HEADER and stream.peek(1):
        header += stream.read(1)
    if not header.startswith(_RESOURCE_SPANS):
        raise DecodeError
    return header, read_varint(header, 1)[0]


def _protobuf(stream: io.BufferedReader, *, prefixed: bool) -> Iterator[Piece]:
    """Requests that were concatenated are one request. The Collector instead puts its length before each."""
    offset = 0
    while stream.peek(1):
        damaged = f"at byte {offset} it is cut short, or is not OTLP protobuf"
        if prefixed:
            header = stream.read(4)
            size = int.from_bytes(header)
        else:
            try:
                header, size = _field_header(stream)
            except DecodeError:
                raise CruxError(damaged) from None
        if size > REQUEST_BYTES:
            raise CruxError(f"at byte {offset} it is damaged, or {TOO_LARGE}")
        body = stream.read(size)
        if len(body) < size:
            raise CruxError(damaged)
        if not prefixed:
            body = header + body
        yield Piece("byte", offset, body)
        offset += len(header) + size


def _read_line(text: io.TextIOWrapper) -> bytes | None:
    """The next line in UTF-8: empty at the end of the file, and None if it is too large."""
    line = io.BytesIO()
    size = 0
    # A long line is read in parts, since as one string it could take four times its size.
    for part in iter(lambda: text.readline(MIB), ""):
        encoded = part.encode(errors="surrogateescape")
        size += len(encoded)
        if size <= REQUEST_BYTES:
            line.write(encoded)
        if part.endswith("\n"):
            break
    return line.getvalue() if size <= REQUEST_BYTES else None


def _stands_alone(line: bytes) -> bool:
    if not line.startswith(_REQUEST_OPENINGS) or _is_empty_object(line):
        return False
    try:
        kind_of(line)
    except CruxError:
        return False
    return True


def _is_json_lines(lines: Iterator[bytes | None], tried: deque[bytes | None]) -> bool:
    """Looks for a line that is a whole request. The lines that it reads are left in `tried`."""
    size = 0
    for line in lines:
        tried.append(line)
        size += len(line or b"")
        if line is None or _stands_alone(line):
            return True
        if size > REQUEST_BYTES:
            # They are too large to be one document, so the best hope is that they are requests with faults.
            return line.startswith(_REQUEST_OPENINGS)
        if len(tried) == _LINES_TRIED:
            break
    return False


def _json(text: io.TextIOWrapper) -> Iterator[Piece]:
    lines: Iterator[bytes | None] = iter(lambda: _read_line(text), b"")
    tried: deque[bytes | None] = deque()
    is_json_lines = _is_json_lines(lines, tried)
    # Taking each line out of `tried` frees it once it has been imported.
    lines = chain((tried.popleft() for _ in range(len(tried))), lines)
    if not is_json_lines:
        yield from _documents(lines)
        return
    for number, line in enumerate(lines, 1):
        if line is None or not line.isspace():
            yield Piece("line", number, line)


def _documents(lines: Iterator[bytes | None]) -> Iterator[Piece]:
    """JSON that is spread over lines. Several documents are told apart by their unindented brackets."""
    document = io.BytesIO()
    first = number = 1
    closed = False
    for line in lines:
        if closed and line and line.startswith((b"{", b"[")):
            yield Piece("line", first, document.getvalue())
            document, first = io.BytesIO(), number
        if line is None or document.tell() + len(line) > REQUEST_BYTES:
            raise CruxError(f"from line {first} it is {TOO_LARGE}. Split it, with one request to a line")
        closed = bool(_is_closing_bracket(line)) or (closed and line.isspace())
        document.write(line)
        number += 1
        # The last line can be nearly all of the document, and must not stay as a second copy.
        del line
    body = document.getvalue()
    if not body or body.isspace():
        raise CruxError("it is empty")
    yield Piece("line", first, body)
