"""Sends the requests in a file through the pipeline. A bad one is named, and the rest are kept."""

import gc
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, BinaryIO, cast

from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.ingest.framing import TOO_LARGE, Kind, Piece, kind_of, pieces
from crux_local.ingest.pipeline import Pipeline
from crux_local.ingest.wires import crux_records
from crux_local.ingest.wires.common import Receipt
from crux_local.limits import MIB
from crux_local.store.database import StoreUnavailable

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


class Imported(Struct):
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


def _tally(imported: Imported, where: str, result: object) -> None:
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


def _groups(file: BinaryIO, imported: Imported) -> Iterator[list[Piece]]:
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


def import_file(pipeline: Pipeline, name: str, file: BinaryIO) -> Imported:
    """Raises `StoreUnavailable` if the database cannot be written. Importing again is then safe."""
    imported = Imported(name)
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
