"""Imports a file: cuts it into the requests that it holds, and sends each through the pipeline.

The file is never all in memory. A bad request is named by its place in the file, and the rest are kept.
"""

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
from crux_local.ingest.formats.protobuf_fields import read_varint
from crux_local.ingest.formats.validation import Receipt, decode_json
from crux_local.ingest.pipeline import Pipeline
from crux_local.limits import MIB, REQUEST_BYTES
from crux_local.store.database import StoreUnavailable

_JsonKind = Literal["spans", "records", "update", "not stored"]

_TOO_LARGE = f"larger than the limit of {REQUEST_BYTES // MIB} MiB a request"
_MOST_PROBLEMS_NAMED = 100
# Waiting for each group lets small requests share a commit, and leaves gaps in which other writers get the write lock.
_GROUP_BYTES = MIB
_GROUP_REQUESTS = 500
_READ_BYTES = 64 * 1024
_GZIP_START = b"\x1f\x8b"
# The tag of a protobuf request's only field, `resource_spans`. With its length, it takes up to six bytes.
_RESOURCE_SPANS_TAG = b"\n"
_LONGEST_FIELD_HEADER = 6
_LENGTH_PREFIX_BYTES = 4
_REQUEST_OPENINGS = (b"{", b"[{")
_MOST_LINES_TRIED = 100
_is_binary = re.compile(rb"[\x00-\x08\x0e-\x1f]").search
_is_array = re.compile(rb"\s*\[").match
_is_array_of_requests = re.compile(rb'\s*\[\s*\{\s*"(?:resourceSpans|records)"').match
_is_empty_object = re.compile(rb"\s*\{\}\s*").fullmatch
_is_closing_bracket = re.compile(rb"[}\]]\s*").fullmatch


class ImportSummary(Struct):
    """The counts include what the database already had."""

    file: str
    spans: int = 0
    records: int = 0
    index_updates: int = 0
    # Requests with logs, metrics or Crux's prompts.
    not_stored: int = 0
    problem_count: int = 0
    # The first of the problems, each starting with its place in the file.
    problems: list[str] = []

    def add_problem(self, problem: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _MOST_PROBLEMS_NAMED:
            self.problems.append(problem)


class _FileRequest(Struct):
    """One request in a file. JSON starts at a line, and protobuf at a byte."""

    unit: Literal["line", "byte"]
    start: int
    # None if the request is too large.
    body: bytes | None

    @property
    def size(self) -> int:
        return len(self.body or b"")

    def place(self, error: str = "") -> str:
        """Where the request is in the file or, given a JSON syntax error, where that is."""
        offset = re.search(r"\(byte (\d+)\)$", error) if self.unit == "line" else None
        lines = self.body.count(b"\n", 0, int(offset[1])) if offset and self.body else 0
        return f"{self.unit} {self.start + lines}"


class _TopLevelKeys(Struct, rename="camel"):
    """The keys by which the kinds of JSON request are told apart."""

    resource_spans: Raw = Raw()
    snake_case: Raw = msgspec.field(default=Raw(), name="resource_spans")
    records: Raw = Raw()
    update_id: Raw = Raw()
    resource_logs: Raw = Raw()
    resource_metrics: Raw = Raw()
    prompts: Raw = Raw()


class _GzipReader(gzip.GzipFile):
    def readinto(self, buffer: Any) -> int:
        # A read that tried to fill the buffer would lose the good part of it on meeting damage.
        return self.readinto1(buffer)


def import_file(pipeline: Pipeline, name: str, file: BinaryIO) -> ImportSummary:
    """Raises `StoreUnavailable` if the database cannot be written. Importing again is then safe."""
    summary = ImportSummary(name)
    for group in _request_groups(file, summary):
        futures = [_submit(pipeline, request) for request in group]
        for request, future in zip(group, futures, strict=True):
            try:
                _count_result(summary, request.place(), future.result())
            except StoreUnavailable:
                raise
            except CruxError as error:
                summary.add_problem(f"{request.place(str(error))}: {error}")
        futures.clear()
        if any(request.size > _GROUP_BYTES for request in group):
            # An error refers to its request through its traceback, in a cycle that the collector would leave for long.
            gc.collect()
    return summary


def _request_groups(file: BinaryIO, summary: ImportSummary) -> Iterator[list[_FileRequest]]:
    """If the rest of the file cannot be read, that is noted after the last group."""
    group = []
    size = 0
    problem = None
    try:
        for request in _read_requests(file):
            group.append(request)
            size += request.size
            if size >= _GROUP_BYTES or len(group) >= _GROUP_REQUESTS:
                yield group
                group = []
                size = 0
    except CruxError as error:
        problem = str(error)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        problem = f"the rest cannot be read: {error}"
    yield group
    if problem:
        summary.add_problem(problem)


def _submit(pipeline: Pipeline, request: _FileRequest) -> Future[Any]:
    """For a request that is not sent, the future has its error or "not stored"."""
    body = request.body
    unsent: Future[_JsonKind] = Future()
    try:
        if body is None:
            raise CruxError(f"it is {_TOO_LARGE}")
        if request.unit == "byte":
            return pipeline.traces(body, "protobuf")
        match _json_kind(body):
            case "spans":
                return pipeline.traces(body, "json")
            case "records":
                return pipeline.records(crux_records.decode_batch(body), len(body))
            case "update":
                return pipeline.index_update(body)
            case "not stored":
                unsent.set_result("not stored")
    except CruxError as error:
        unsent.set_exception(error)
    return unsent


def _count_result(summary: ImportSummary, place: str, result: object) -> None:
    match result:
        case Receipt():
            summary.spans += result.spans
            if result.rejected:
                summary.add_problem(f"{place}: {result.message()}")
        case list():
            summary.records += sum(each.outcome == "accepted" for each in result)
            for why, count in Counter(each.message for each in result if each.outcome == "rejected").items():
                summary.add_problem(f"{place}: {count} rejected: {why}")
        case "not stored":
            summary.not_stored += 1
        case _:
            summary.index_updates += 1


def _json_kind(body: bytes) -> _JsonKind:
    what = "JSON that can be imported"
    if _is_array(body):
        decode_json(body, Raw, what)
        if _is_array_of_requests(body):
            raise CruxError("the JSON is an array of requests. Put one on each line, as `jq -c '.[]'` does")
        return "spans"
    keys = decode_json(body, _TopLevelKeys, what)
    if keys.resource_spans or keys.snake_case:
        return "spans"
    if keys.records:
        return "records"
    if keys.update_id:
        return "update"
    if keys.resource_logs or keys.resource_metrics or keys.prompts or _is_empty_object(body):
        return "not stored"
    raise CruxError("the JSON has no resourceSpans, records or updateId, so it is neither OTLP nor from Crux")


def _read_requests(file: BinaryIO) -> Iterator[_FileRequest]:
    """Raises `CruxError` where the rest of the file cannot be read."""
    stream: Any = io.BufferedReader(cast(io.RawIOBase, file), _READ_BYTES)
    if stream.peek(2).startswith(_GZIP_START):
        stream = io.BufferedReader(cast(io.RawIOBase, _GzipReader(fileobj=stream)), _READ_BYTES)
    start = stream.peek(512)[:512]
    # The tag is a newline, with which some text files start too.
    if start.startswith(_RESOURCE_SPANS_TAG) and _is_binary(start):
        return _read_concatenated_protobuf(stream)
    if start.startswith(b"\0") and start.startswith(_RESOURCE_SPANS_TAG, _LENGTH_PREFIX_BYTES):
        return _read_prefixed_protobuf(stream)
    return _read_json(io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape"))


def _read_prefixed_protobuf(stream: BinaryIO) -> Iterator[_FileRequest]:
    """The OpenTelemetry Collector writes the length of each request before it."""
    offset = 0
    while prefix := stream.read(_LENGTH_PREFIX_BYTES):
        size = int.from_bytes(prefix)
        yield _FileRequest("byte", offset, _read_exactly(stream, size, offset))
        offset += len(prefix) + size


def _read_concatenated_protobuf(stream: BinaryIO) -> Iterator[_FileRequest]:
    """Requests that were concatenated are one request, and each of its `resource_spans` is a request too."""
    offset = 0
    # What has been read of the file from `offset` on.
    ahead = stream.read(_LONGEST_FIELD_HEADER)
    while ahead:
        try:
            size, header_size = read_varint(ahead, 1)
        except DecodeError:
            raise _damaged_at(offset) from None
        if not ahead.startswith(_RESOURCE_SPANS_TAG):
            raise _damaged_at(offset)
        end = header_size + size
        yield _FileRequest("byte", offset, ahead[:end] + _read_exactly(stream, max(0, end - len(ahead)), offset))
        offset += end
        ahead = ahead[end:]
        ahead += stream.read(_LONGEST_FIELD_HEADER - len(ahead))


def _read_exactly(stream: BinaryIO, size: int, offset: int) -> bytes:
    """`offset` is where the request starts, for the error."""
    if size > REQUEST_BYTES:
        raise CruxError(f"at byte {offset} it is damaged, or {_TOO_LARGE}")
    data = stream.read(size)
    if len(data) < size:
        raise _damaged_at(offset)
    return data


def _damaged_at(offset: int) -> CruxError:
    return CruxError(f"at byte {offset} it is cut short, or is not OTLP protobuf")


def _read_json(text: io.TextIOWrapper) -> Iterator[_FileRequest]:
    lines: Iterator[bytes | None] = iter(lambda: _read_line(text), b"")
    tried: deque[bytes | None] = deque()
    is_json_lines = _is_json_lines(lines, tried)
    # Taking each line out of `tried` frees it once it has been imported.
    lines = chain((tried.popleft() for _ in range(len(tried))), lines)
    if not is_json_lines:
        yield from _read_documents(lines)
        return
    for number, line in enumerate(lines, 1):
        if line is None or not line.isspace():
            yield _FileRequest("line", number, line)


def _read_line(text: io.TextIOWrapper) -> bytes | None:
    """The next line in UTF-8: empty at the end of the file, and None if it is too large."""
    line = io.BytesIO()
    size = 0
    # A long line is read in parts, since as one string it could take four times its size.
    while part := text.readline(MIB):
        encoded = part.encode(errors="surrogateescape")
        size += len(encoded)
        if size <= REQUEST_BYTES:
            line.write(encoded)
        if part.endswith("\n"):
            break
    return line.getvalue() if size <= REQUEST_BYTES else None


def _is_json_lines(lines: Iterator[bytes | None], tried: deque[bytes | None]) -> bool:
    """Looks for a line that is a whole request. The lines that it reads are left in `tried`."""
    size = 0
    for line in lines:
        tried.append(line)
        if line is None or _is_whole_request(line):
            return True
        size += len(line)
        if size > REQUEST_BYTES:
            # The lines are too large to be one document, so the best hope is that each is a damaged request.
            return line.startswith(_REQUEST_OPENINGS)
        if len(tried) == _MOST_LINES_TRIED:
            break
    return False


def _is_whole_request(line: bytes) -> bool:
    if not line.startswith(_REQUEST_OPENINGS) or _is_empty_object(line):
        return False
    try:
        _json_kind(line)
    except CruxError:
        return False
    return True


def _read_documents(lines: Iterator[bytes | None]) -> Iterator[_FileRequest]:
    """Reads JSON that is spread over lines. Several documents are told apart by their unindented brackets."""
    document = io.BytesIO()
    first_line = number = 1
    is_closed = False
    for line in lines:
        if is_closed and line and line.startswith((b"{", b"[")):
            yield _FileRequest("line", first_line, document.getvalue())
            document = io.BytesIO()
            first_line = number
        if line is None or document.tell() + len(line) > REQUEST_BYTES:
            raise CruxError(f"from line {first_line} it is {_TOO_LARGE}. Split it, with one request to a line")
        if not line.isspace():
            is_closed = _is_closing_bracket(line) is not None
        document.write(line)
        number += 1
        # The last line can be nearly all of the document, and must not stay as a second copy.
        del line
    body = document.getvalue()
    if not body or body.isspace():
        raise CruxError("it is empty")
    yield _FileRequest("line", first_line, body)
