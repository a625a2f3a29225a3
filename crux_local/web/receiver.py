"""The routes that take data in. Each answers success only after the commit."""

from asyncio import wrap_future
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from crux_local.errors import CruxError
from crux_local.guards.http import RefusedRequest
from crux_local.ingest.pipeline import Encoding, Pipeline
from crux_local.ingest.wires import crux_index, crux_records
from crux_local.ingest.wires.common import Receipt
from crux_local.store.database import StoreUnavailable
from crux_local.web import otlp_replies
from crux_local.web.bodies import read_body
from crux_local.web.notices import Notices

TRACES = "/v1/traces"
RECORDS = "/api/observability/records"
_ENCODINGS: dict[str, Encoding] = {
    "application/x-protobuf": "protobuf",
    "application/protobuf": "protobuf",
    "application/json": "json",
}

Handler = Callable[[Request], Awaitable[Response]]


@contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except StoreUnavailable as error:
        raise RefusedRequest(503, str(error), "Nothing was stored; exporters retry this by themselves.") from None
    except CruxError as error:
        raise RefusedRequest(400, str(error).rstrip("."), "Check what the sender posts to this path.") from None


def note_rejections(notices: Notices, request: str, receipt: Receipt) -> None:
    for reason in receipt.rejected:
        notices.refuse(request, "partial", f"a span was rejected: {reason}", "The rest of its batch was stored.")


def _encoding(request: Request) -> Encoding | None:
    return _ENCODINGS.get(request.headers.get("content-type", "").partition(";")[0].strip().lower())


def _otlp_encoding(request: Request) -> Encoding:
    if encoding := _encoding(request):
        return encoding
    fix = "Send application/x-protobuf or application/json: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
    raise RefusedRequest(415, "the Content-Type is not one of OTLP's", fix)


class Receiver:
    def __init__(self, pipeline: Pipeline, notices: Notices) -> None:
        self._pipeline, self._notices = pipeline, notices
        handlers = {
            TRACES: self._traces,
            RECORDS: self._records,
            "/api/index/runtime-update": self._index_update,
            "/api/index/snapshot": self._snapshot,
            "/v1/logs": self._other_signal,
            "/v1/metrics": self._other_signal,
        }
        self.routes = [Route(path, self._explaining(each), methods=["POST"]) for path, each in handlers.items()]

    def _explaining(self, handler: Handler) -> Handler:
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
        encoding = _encoding(request) or "json"
        body = otlp_replies.failure(encoding, refused.status, f"{refused.reason}. {refused.fix}")
        headers = {"retry-after": "1"} if refused.status == 503 else None
        return Response(body, refused.status, headers, otlp_replies.MEDIA_TYPES[encoding])

    async def _traces(self, request: Request) -> Response:
        encoding = _otlp_encoding(request)
        async with read_body(request) as body:
            receipt = await wrap_future(self._pipeline.traces(body, encoding))
        note_rejections(self._notices, f"POST {TRACES}", receipt)
        return Response(otlp_replies.success(encoding, receipt), media_type=otlp_replies.MEDIA_TYPES[encoding])

    async def _other_signal(self, request: Request) -> Response:
        encoding = _otlp_encoding(request)
        async for _ in request.stream():
            pass
        self._notices.drop(request.scope["path"].removeprefix("/v1/"))
        return Response(otlp_replies.success(encoding), media_type=otlp_replies.MEDIA_TYPES[encoding])

    async def _records(self, request: Request) -> Response:
        async with read_body(request) as body:
            batch = crux_records.decode_batch(body)
            dispositions = await wrap_future(self._pipeline.records(batch, len(body)))
        for reason in {each.message for each in dispositions if each.outcome == "rejected"}:
            fix = "The rest of its batch was stored."
            self._notices.refuse(f"POST {RECORDS}", "partial", f"a record was rejected: {reason}", fix)
        if (health := batch.source_health) and (health.overflow_dropped or health.deadline_dropped):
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
