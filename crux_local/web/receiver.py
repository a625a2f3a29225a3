"""The HTTP routes that take data in, OTLP's replies, and advice for a sender that is pointed at the wrong thing.

A route answers success only after the commit.
"""

from asyncio import wrap_future
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import msgspec
from google.rpc.code_pb2 import INVALID_ARGUMENT, PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNAUTHENTICATED, UNAVAILABLE
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from crux_local.errors import CruxError
from crux_local.guards.http import RefusedRequest
from crux_local.ingest.formats import crux_index, crux_records
from crux_local.ingest.formats.validation import Receipt
from crux_local.ingest.pipeline import Encoding, Pipeline
from crux_local.store.database import StoreUnavailable
from crux_local.web.notices import Notices
from crux_local.web.request_bodies import read_body

TRACES = "/v1/traces"
RECORDS = "/api/observability/records"
_ENCODINGS: dict[str, Encoding] = {
    "application/x-protobuf": "protobuf",
    "application/protobuf": "protobuf",
    "application/json": "json",
}
_MEDIA_TYPES: dict[Encoding, str] = {"protobuf": "application/x-protobuf", "json": "application/json"}
_RPC_CODES = {401: UNAUTHENTICATED, 403: PERMISSION_DENIED, 413: RESOURCE_EXHAUSTED, 503: UNAVAILABLE}
_REST_WAS_STORED = "The rest of its batch was stored."
# The first bytes of connections that are not HTTP/1.1.
_TLS_HANDSHAKE = b"\x16\x03"
_HTTP2_PREFACE = b"PRI * HTTP/2"

Handler = Callable[[Request], Awaitable[Response]]


class Receiver:
    def __init__(self, pipeline: Pipeline, notices: Notices) -> None:
        self._pipeline = pipeline
        self._notices = notices
        handlers = {
            TRACES: self._traces,
            RECORDS: self._records,
            "/api/index/runtime-update": self._index_update,
            "/api/index/snapshot": self._snapshot,
            "/v1/logs": self._other_signal,
            "/v1/metrics": self._other_signal,
        }
        self.routes = [
            Route(path, self._with_refusals(handler), methods=["POST"]) for path, handler in handlers.items()
        ]

    def _with_refusals(self, handler: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            try:
                with as_refusal():
                    return await handler(request)
            except ClientDisconnect:
                return Response(status_code=400)
            except RefusedRequest as refused:
                return self.refuse(request, refused)

        return endpoint

    def refuse(self, request: Request, refused: RefusedRequest) -> Response:
        self._notices.refuse(f"{request.method} {request.scope['path']}", refused.status, refused.reason, refused.fix)
        encoding = _find_encoding(request) or "json"
        body = _encode_failure(encoding, refused.status, f"{refused.reason}. {refused.fix}")
        headers = {"retry-after": "1"} if refused.status == 503 else None
        return Response(body, refused.status, headers, _MEDIA_TYPES[encoding])

    async def _traces(self, request: Request) -> Response:
        encoding = _require_encoding(request)
        async with read_body(request) as body:
            receipt = await wrap_future(self._pipeline.traces(body, encoding))
        note_rejections(self._notices, f"POST {TRACES}", receipt)
        return Response(encode_success(encoding, receipt), media_type=_MEDIA_TYPES[encoding])

    async def _other_signal(self, request: Request) -> Response:
        """Logs and metrics are accepted and dropped, so that an SDK that sends every signal does not log errors."""
        encoding = _require_encoding(request)
        async for _ in request.stream():
            pass
        self._notices.drop(request.scope["path"].removeprefix("/v1/"))
        return Response(encode_success(encoding), media_type=_MEDIA_TYPES[encoding])

    async def _records(self, request: Request) -> Response:
        async with read_body(request) as body:
            batch = crux_records.decode_batch(body)
            dispositions = await wrap_future(self._pipeline.records(batch, len(body)))
        for reason in {each.message for each in dispositions if each.outcome == "rejected"}:
            self._notices.refuse(f"POST {RECORDS}", "partial", f"a record was rejected: {reason}", _REST_WAS_STORED)
        health = batch.source_health
        if health and (health.overflow_dropped or health.deadline_dropped):
            fix = "Some of its runs may be incomplete. Start Crux Local before the app."
            self._notices.refuse(f"POST {RECORDS}", "partial", "the sender says that it has dropped records", fix)
        return Response(msgspec.json.encode({"dispositions": dispositions}), 202, media_type="application/json")

    async def _index_update(self, request: Request) -> Response:
        async with read_body(request) as body:
            await wrap_future(self._pipeline.index_update(body))
        return Response(status_code=204)

    async def _snapshot(self, request: Request) -> Response:
        async with read_body(request) as body:
            crux_index.check_snapshot(body)
        return Response(status_code=204)


@contextmanager
def as_refusal() -> Iterator[None]:
    """Turns our own errors into refusals that tell the sender whether to try again."""
    try:
        yield
    except StoreUnavailable as error:
        raise RefusedRequest(503, str(error), "Nothing was stored; exporters retry this by themselves.") from None
    except CruxError as error:
        raise RefusedRequest(400, str(error).rstrip("."), "Check what the sender posts to this path.") from None


def note_rejections(notices: Notices, request: str, receipt: Receipt) -> None:
    for reason in receipt.rejected:
        notices.refuse(request, "partial", f"a span was rejected: {reason}", _REST_WAS_STORED)


def _find_encoding(request: Request) -> Encoding | None:
    media_type = request.headers.get("content-type", "").partition(";")[0]
    return _ENCODINGS.get(media_type.strip().lower())


def _require_encoding(request: Request) -> Encoding:
    encoding = _find_encoding(request)
    if encoding is None:
        fix = "Send application/x-protobuf or application/json: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
        raise RefusedRequest(415, "the Content-Type is not one of OTLP's", fix)
    return encoding


def encode_success(encoding: Encoding, receipt: Receipt | None = None) -> bytes:
    if receipt is None or not receipt.rejected:
        return b"{}" if encoding == "json" else b""
    count = receipt.rejected.total()
    message = receipt.message()
    if encoding == "json":
        return msgspec.json.encode({"partialSuccess": {"rejectedSpans": str(count), "errorMessage": message}})
    partial = ExportTracePartialSuccess(rejected_spans=count, error_message=message)
    return ExportTraceServiceResponse(partial_success=partial).SerializeToString()


def _encode_failure(encoding: Encoding, http_status: int, message: str) -> bytes:
    code = _RPC_CODES.get(http_status, INVALID_ARGUMENT)
    if encoding == "json":
        return msgspec.json.encode({"code": code, "message": message})
    return bytes(Status(code=code, message=message).SerializeToString())


def wrong_path(path: str, base_url: str) -> RefusedRequest:
    """The refusal for a POST to a path that takes nothing, with the setting that is most likely at fault."""
    if path.count("/v1/") > 1:
        fix = f"The exporter adds {TRACES} itself: set OTEL_EXPORTER_OTLP_ENDPOINT={base_url}"
        return RefusedRequest(404, "the path is doubled", fix)
    if "/api/observability/" in path or "/api/index/" in path:
        return RefusedRequest(404, "this is not a route of Crux's that is served here", f"Set serverUrl to {base_url}")
    fix = f"Set OTEL_EXPORTER_OTLP_ENDPOINT={base_url}, or where the whole URL is asked for, {base_url}{TRACES}"
    return RefusedRequest(404, f"spans are taken at {TRACES}, not at this path", fix)


def wrong_protocol(opening: bytes, grpc_url: str | None) -> tuple[str, RefusedRequest] | None:
    """Tells from the first bytes of a connection what it speaks instead of HTTP/1.1, and how to refuse it."""
    if opening.startswith(_HTTP2_PREFACE):
        other = f"OTEL_EXPORTER_OTLP_ENDPOINT={grpc_url}" if grpc_url else "start with --otlp-grpc-port 4317"
        fix = f"Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or {other}"
        return "HTTP/2", RefusedRequest(400, "gRPC was sent to an HTTP port", fix)
    if opening.startswith(_TLS_HANDSHAKE):
        fix = "Begin the endpoint with http://, or for gRPC set OTEL_EXPORTER_OTLP_INSECURE=true"
        return "TLS", RefusedRequest(400, "TLS was sent to a port that is not encrypted", fix)
    return None
