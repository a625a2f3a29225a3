"""OTLP's replies, in the encoding of the request."""

import msgspec
from google.rpc.code_pb2 import INVALID_ARGUMENT, PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNAUTHENTICATED, UNAVAILABLE
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)

from crux_local.ingest.pipeline import Encoding
from crux_local.ingest.wires.common import Receipt

MEDIA_TYPES: dict[Encoding, str] = {"protobuf": "application/x-protobuf", "json": "application/json"}
_CODES = {401: UNAUTHENTICATED, 403: PERMISSION_DENIED, 413: RESOURCE_EXHAUSTED, 503: UNAVAILABLE}


def success(encoding: Encoding, receipt: Receipt | None = None) -> bytes:
    if receipt is None or not receipt.rejected:
        return b"{}" if encoding == "json" else b""
    count, message = receipt.rejected.total(), receipt.message()
    if encoding == "json":
        return msgspec.json.encode({"partialSuccess": {"rejectedSpans": str(count), "errorMessage": message}})
    partial = ExportTracePartialSuccess(rejected_spans=count, error_message=message)
    return ExportTraceServiceResponse(partial_success=partial).SerializeToString()


def failure(encoding: Encoding, http_status: int, message: str) -> bytes:
    code = _CODES.get(http_status, INVALID_ARGUMENT)
    if encoding == "json":
        return msgspec.json.encode({"code": code, "message": message})
    return bytes(Status(code=code, message=message).SerializeToString())
