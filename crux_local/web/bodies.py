"""Reads request bodies within the limits."""

import gzip
import io
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from crux_local.guards.http import Refused
from crux_local.limits import MIB, REQUEST_BYTES

# For all the requests that are being read or written at once.
_BUDGET = REQUEST_BYTES + 16 * MIB


def _too_large() -> Refused:
    reason = f"the body is over the limit of {REQUEST_BYTES // MIB} MiB a request, after inflating"
    return Refused(413, reason, "Send smaller batches: lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE.")


def _inflate(body: bytes, encoding: str) -> bytes:
    try:
        if encoding != "deflate":
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(REQUEST_BYTES + 1)
        stream = zlib.decompressobj()
        inflated = stream.decompress(body, REQUEST_BYTES + 1)
        if not stream.eof and len(inflated) <= REQUEST_BYTES:
            raise EOFError
        return inflated
    except (OSError, EOFError, zlib.error) as error:
        fault = "is cut short" if isinstance(error, EOFError) else "is damaged, or is not compressed"
        fix = "Send Content-Encoding only with a body that is compressed that way."
        raise Refused(400, f"the {encoding} body {fault}", fix) from None


class Bodies:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", "", "gzip", "x-gzip", "deflate"):
            raise Refused(415, "the Content-Encoding is not gzip or deflate", "Set the exporter's compression to gzip.")
        if int(request.headers.get("content-length", 0)) > REQUEST_BYTES:
            raise _too_large()
        if "upgrade" in request.headers:
            # The HTTP parser drops the body of such a request, which would otherwise pass for an empty batch.
            raise Refused(400, "the request asks to upgrade its protocol", "Set the HTTP client to use HTTP/1.1.")
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._held, held = self._held + size - held, size
            if size > REQUEST_BYTES:
                raise _too_large()
            if self._held > _BUDGET:
                raise Refused(503, "too much is being sent at once", "Exporters retry this by themselves.")

        try:
            received = io.BytesIO()
            async for chunk in request.stream():
                hold(held + len(chunk))
                received.write(chunk)
            body = received.getvalue()
            received.close()
            if encoding not in ("identity", ""):
                body = _inflate(body, encoding)
                hold(len(body))
            yield body
        finally:
            self._held -= held
