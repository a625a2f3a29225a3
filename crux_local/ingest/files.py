"""Sends the requests in a file through the pipeline. A bad one is named, and the rest are kept."""

import gc
import gzip
import io
import json
import re
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain
from typing import Any, BinaryIO, Literal, cast

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Raw, Struct

from crux_local.errors import CruxError
from crux_local.ingest.formats import crux_records
from crux_local.ingest.formats.protobuf_layout import read_varint
from crux_local.ingest.formats.validation import Receipt, decode_json
from crux_local.ingest.pipeline import Pipeline
from crux_local.limits import MIB, REQUEST_BYTES
from crux_local.store.database import StoreUnavailable

# Cuts a file into the requests that it holds, without reading all of it at once.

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


_GZIP = b"\x1f\x8b"
# Waiting for each group lets small requests share a commit, and leaves gaps in which other writers get the lock.
_GROUP_BYTES = MIB
_GROUP_REQUESTS = 500
_PROBLEMS_NAMED = 100
_READ_BYTES = 64 * 1024


class _Unzipping(gzip.GzipFile):
    def readinto(self, buffer: Any) -> int:
        # A read that filled the buffer would lose the good part of it on meeting damage.
        return self.readinto1(buffer)


class ImportSummary(Struct):
    """Counts include what the database already had."""

    file: str
    spans: int = 0
    records: int = 0
    index_updates: int = 0
    # Requests with logs, metrics or Crux's prompts.
    not_stored: int = 0
    problem_count: int = 0
    # The first of them, each starting with its place in the file.
    problems: list[str] = []

    def note(self, problem: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _PROBLEMS_NAMED:
            self.problems.append(problem)


def _submit(pipeline: Pipeline, piece: Piece) -> Future[Any]:
    """For a piece that is not sent, the result is its kind or its fault."""
    unsent: Future[Kind] = Future()
    try:
        if (body := piece.body) is None:
            raise CruxError(f"it is {TOO_LARGE}")
        match kind_of(body) if piece.unit == "line" else "protobuf":
            case "protobuf":
                return pipeline.traces(body, "protobuf")
            case "spans":
                return pipeline.traces(body, "json")
            case "records":
                return pipeline.records(crux_records.decode_batch(body), len(body))
            case "update":
                return pipeline.index_update(body)
            case kind:
                unsent.set_result(kind)
    except CruxError as error:
        unsent.set_exception(error)
    return unsent


def _tally(imported: ImportSummary, where: str, result: object) -> None:
    match result:
        case Receipt():
            imported.spans += result.spans
            if result.rejected:
                imported.note(f"{where}: {result.message()}")
        case list():
            imported.records += sum(each.outcome == "accepted" for each in result)
            for why, count in Counter(each.message for each in result if each.outcome == "rejected").items():
                imported.note(f"{where}: {count} rejected: {why}")
        case "not stored":
            imported.not_stored += 1
        case _:
            imported.index_updates += 1


def _unzipped(file: BinaryIO) -> io.BufferedReader:
    stream = io.BufferedReader(cast(io.RawIOBase, file), _READ_BYTES)
    if stream.peek(2).startswith(_GZIP):
        stream = io.BufferedReader(cast(io.RawIOBase, _Unzipping(fileobj=stream)), _READ_BYTES)
    return cast(io.BufferedReader, stream)


def _groups(file: BinaryIO, imported: ImportSummary) -> Iterator[list[Piece]]:
    group, size, fault = [], 0, None
    try:
        for piece in pieces(_unzipped(file)):
            group.append(piece)
            size += len(piece.body or b"")
            if size >= _GROUP_BYTES or len(group) >= _GROUP_REQUESTS:
                yield group
                group, size = [], 0
    except CruxError as error:
        fault = str(error)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        fault = f"the rest cannot be read: {error}"
    yield group
    if fault:
        imported.note(fault)


def import_file(pipeline: Pipeline, name: str, file: BinaryIO) -> ImportSummary:
    """Raises `StoreUnavailable` if the database cannot be written. Importing again is then safe."""
    imported = ImportSummary(name)
    for group in _groups(file, imported):
        for piece, sent in [(piece, _submit(pipeline, piece)) for piece in group]:
            try:
                _tally(imported, piece.place(), sent.result())
            except StoreUnavailable:
                raise
            except CruxError as error:
                imported.note(f"{piece.place(str(error))}: {error}")
        if any(len(piece.body or b"") > _GROUP_BYTES for piece in group):
            # An error refers to its request through its traceback, in a cycle that the collector would leave for long.
            gc.collect()
    return imported
