"""Reads request bodies within the limits, and bounds the memory that all of them take together."""

import ctypes
import gc
import gzip
import io
import platform
import threading
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from crux_local.guards.http import RefusedRequest
from crux_local.limits import MIB, REQUEST_BYTES

# This is for all the requests that are being read or written at once. Small ones get through beside the largest.
_BUDGET_BYTES = REQUEST_BYTES + 8 * MIB
# After a request larger than this, freed memory is given back to the system before the next large one.
LARGE_BYTES = 4 * MIB
_GZIP_STEP_BYTES = 64 * 1024
# This step counts compressed bytes, and each of those can inflate to a thousand.
_DEFLATE_STEP_BYTES = 4096


@asynccontextmanager
async def read_body(request: Request) -> AsyncIterator[bytes]:
    """Gives the inflated body, which counts against the budget until the block ends."""
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        fix = "Set the exporter's compression to gzip."
        raise RefusedRequest(415, "the Content-Encoding is not gzip or deflate", fix)
    if int(request.headers.get("content-length", 0)) > REQUEST_BYTES:
        raise _too_large()
    with MemoryReservation() as reservation:
        with io.BytesIO() as received:
            async for chunk in request.stream():
                reservation.resize(reservation.size + len(chunk))
                received.write(chunk)
            body = received.getvalue()
        if encoding != "identity":
            body = _inflate(body, encoding, reservation)
        yield body


class _MemoryBudget:
    def __init__(self) -> None:
        self.reserved = 0
        self.changed = threading.Condition()
        self.has_large_request_ended = False


# HTTP's event loop and gRPC's threads draw on the same budget, since they use the same memory.
_budget = _MemoryBudget()


class MemoryReservation:
    """The part of the budget that one request holds, until its `with` block ends."""

    def __init__(self) -> None:
        self.size = 0

    def __enter__(self) -> "MemoryReservation":
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > LARGE_BYTES:
            _budget.has_large_request_ended = True
        self.resize(0)

    def resize(self, size: int, *, wait_seconds: float = 0) -> None:
        """Raises `RefusedRequest` if the size is past the limit, or if other requests leave no room for it."""
        if size > REQUEST_BYTES:
            raise _too_large()
        growth = size - self.size
        with _budget.changed:
            if not _budget.changed.wait_for(lambda: _budget.reserved + growth <= _BUDGET_BYTES, wait_seconds):
                raise RefusedRequest(503, "too much is being sent at once", "Exporters retry this by themselves.")
            _budget.reserved += growth
            self.size = size
            if growth < 0:
                _budget.changed.notify_all()
        if size > LARGE_BYTES and _budget.has_large_request_ended:
            _budget.has_large_request_ended = False
            free_memory()


def free_memory() -> None:
    """Gives back what a large request has left behind."""
    # An error refers to the body through its traceback, in a cycle that the collector would leave for long.
    gc.collect()
    # Freed memory stays with the thread that used it, and each of gRPC's threads would keep a request's worth.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _inflate(body: bytes, encoding: str, reservation: MemoryReservation) -> bytes:
    # Closing the buffer frees it at once, even while a refusal's traceback still refers to it.
    with io.BytesIO() as inflated:
        try:
            for part in _inflated_parts(body, encoding):
                reservation.resize(max(reservation.size, inflated.tell() + len(part)))
                inflated.write(part)
        except (OSError, EOFError, zlib.error) as error:
            problem = "is cut short" if isinstance(error, EOFError) else "is damaged, or is not compressed"
            fix = "Send Content-Encoding only with a body that is compressed that way."
            raise RefusedRequest(400, f"the {encoding} body {problem}", fix) from None
        return inflated.getvalue()


def _inflated_parts(body: bytes, encoding: str) -> Iterator[bytes]:
    """Inflates a little at a time, so that a body that is too large is refused before it is all in memory."""
    if encoding != "deflate":
        file = gzip.GzipFile(fileobj=io.BytesIO(body))
        yield from iter(lambda: file.read(_GZIP_STEP_BYTES), b"")
        return
    stream = zlib.decompressobj()
    for start in range(0, len(body), _DEFLATE_STEP_BYTES):
        yield stream.decompress(body[start : start + _DEFLATE_STEP_BYTES])
        if stream.eof:
            return
    raise EOFError


def _too_large() -> RefusedRequest:
    reason = f"the body is over the limit of {REQUEST_BYTES // MIB} MiB a request, after inflating"
    return RefusedRequest(413, reason, "Send smaller batches: lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE.")
