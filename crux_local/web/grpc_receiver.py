"""OTLP/gRPC. Messages stay as bytes, so they take the same way in as over HTTP."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NoReturn

import grpc

from crux_local.errors import CruxError
from crux_local.guards.access import Access
from crux_local.guards.http import RefusedRequest
from crux_local.ingest.pipeline import Pipeline
from crux_local.limits import MIB, REQUEST_BYTES
from crux_local.web.notices import Notices
from crux_local.web.receiver import as_refusal, encode_success, note_rejections
from crux_local.web.request_bodies import LARGE_BYTES, MemoryReservation, free_memory

_WORKERS = 4
_LONGEST_WAIT_SECONDS = 10
_STATUS_CODES = {401: grpc.StatusCode.UNAUTHENTICATED, 503: grpc.StatusCode.UNAVAILABLE}
_SERVICES = {"traces": "trace.v1.TraceService", "logs": "logs.v1.LogsService", "metrics": "metrics.v1.MetricsService"}


class GrpcReceiver:
    def __init__(self, pipeline: Pipeline, notices: Notices, access: Access) -> None:
        self._pipeline = pipeline
        self._notices = notices
        self._access = access
        options = [
            ("grpc.max_receive_message_length", REQUEST_BYTES),
            # By default gRPC would share a port that another collector holds, and take half of its spans.
            ("grpc.so_reuseport", 0),
            # Probing widens the window until a call that is still waiting for its turn can send its whole message.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", MIB),
        ]
        # A unary call is a stream of one message. Taking it as a stream lets us choose when that message is read.
        handlers = [
            grpc.method_handlers_generic_handler(
                f"opentelemetry.proto.collector.{service}",
                {"Export": grpc.stream_unary_rpc_method_handler(partial(self._export, signal))},
            )
            for signal, service in _SERVICES.items()
        ]
        self._server = grpc.server(ThreadPoolExecutor(_WORKERS, "crux-grpc"), handlers, options=options)

    def start(self, addresses: list[str]) -> None:
        for address in addresses:
            try:
                self._server.add_insecure_port(address)
            except RuntimeError:
                raise CruxError(f"cannot listen for gRPC on {address}") from None
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=2).wait()

    def _export(self, signal: str, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        request = f"gRPC {signal}"
        try:
            authorization = dict(context.invocation_metadata()).get("authorization")
            if not self._access.accepts_header(authorization if isinstance(authorization, str) else None):
                fix = "Set OTEL_EXPORTER_OTLP_HEADERS=authorization=Bearer%20TOKEN"
                raise RefusedRequest(401, "the token is missing or wrong", fix)
            with MemoryReservation() as reservation, as_refusal():
                # gRPC gives a message's size only once it is all in memory, so room is made for the largest.
                reservation.resize(REQUEST_BYTES, wait_seconds=_LONGEST_WAIT_SECONDS)
                body = next(messages, None)
                if body is None:
                    fix = "Check the sender's batch size."
                    raise RefusedRequest(400, "the call has no message that can be read", fix)
                reservation.resize(len(body))
                if len(body) > LARGE_BYTES:
                    # gRPC has made two other copies on the way.
                    free_memory()
                if signal != "traces":
                    self._notices.drop(signal)
                    return encode_success("protobuf")
                receipt = self._pipeline.traces(body, "protobuf").result()
        except RefusedRequest as refused:
            self._abort(request, refused, context)
        note_rejections(self._notices, request, receipt)
        return encode_success("protobuf", receipt)

    def _abort(self, request: str, refused: RefusedRequest, context: grpc.ServicerContext) -> NoReturn:
        code = _STATUS_CODES.get(refused.status, grpc.StatusCode.INVALID_ARGUMENT)
        self._notices.refuse(request, code.name, refused.reason, refused.fix)
        context.abort(code, f"{refused.reason}. {refused.fix}")
