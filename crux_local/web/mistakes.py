"""Recognises the usual ways of pointing an exporter at the wrong thing."""

from crux_local.guards.http import RefusedRequest
from crux_local.web.receiver import TRACES

_TLS_HANDSHAKE = b"\x16\x03"
_HTTP2_PREFACE = b"PRI * HTTP/2"


def wrong_path(path: str, base_url: str) -> RefusedRequest:
    if path.count("/v1/") > 1:
        fix = f"The exporter adds {TRACES} itself: set OTEL_EXPORTER_OTLP_ENDPOINT={base_url}"
        return RefusedRequest(404, "the path is doubled", fix)
    if "/api/observability/" in path or "/api/index/" in path:
        return RefusedRequest(404, "this is not a route of Crux's that is served here", f"Set serverUrl to {base_url}")
    fix = f"Set OTEL_EXPORTER_OTLP_ENDPOINT={base_url}, or where the whole URL is asked for, {base_url}{TRACES}"
    return RefusedRequest(404, f"spans are taken at {TRACES}, not at this path", fix)


def wrong_protocol(opening: bytes, grpc_url: str | None) -> tuple[str, RefusedRequest] | None:
    """What a connection speaks instead of HTTP/1.1, from its first bytes."""
    if opening.startswith(_HTTP2_PREFACE):
        other = f"OTEL_EXPORTER_OTLP_ENDPOINT={grpc_url}" if grpc_url else "start with --otlp-grpc-port 4317"
        fix = f"Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or {other}"
        return "HTTP/2", RefusedRequest(400, "gRPC was sent to an HTTP port", fix)
    if opening.startswith(_TLS_HANDSHAKE):
        fix = "Begin the endpoint with http://, or for gRPC set OTEL_EXPORTER_OTLP_INSECURE=true"
        return "TLS", RefusedRequest(400, "TLS was sent to a port that is not encrypted", fix)
    return None
