"""OpenTelemetry's MCP conventions, as the official Python SDK also writes them."""

from crux_local.ingest.dialects.reading import Findings, integer, text
from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import Fact, Layer, Report

SERVER_KIND = 2
_PHASES: dict[str, Phase] = {
    "initialize": "connect",
    "server/discover": "connect",
    "tools/list": "discover",
    "tools/call": "call",
}
_TRANSPORTS = {"pipe": "stdio", "tcp": "streamable-http", "quic": "streamable-http"}


def request_fact(report: Report, method: str, layer: Layer) -> Fact:
    """Notes a request, and returns its fact for the dialect to fill in."""
    phase = _PHASES.get(method)
    fact = Fact(phase, layer="chatter" if method == "notifications/initialized" else layer, details={})
    if phase == "connect":
        fact.details = {"probe": True} if method == "server/discover" else {}
        # A client leaves the status unset both when it is answered and when it never reaches the server.
        fact.status = "unknown" if layer == "client" and report.span.status == "unset" else None
    report.span.facts = [fact]
    return fact


def read(report: Report, findings: Findings) -> None:
    span, detail = report.span, report.detail
    get = detail.attributes.get
    method = text(get("mcp.method.name")) or ""
    fact = request_fact(report, method, "server" if detail.kind == SERVER_KIND else "client")
    fact.request_id = None if fact.layer == "chatter" else integer(get("jsonrpc.request.id"))
    details = fact.details or {}
    if fact.phase == "call":
        # The SDK's client has the tool's name only in the span's.
        fact.tool = text(get("gen_ai.tool.name")) or span.name.partition("tools/call ")[2] or None
        if get("error.type") == "tool_error":
            details["tool_answered"] = True
    elif fact.phase == "connect":
        known = {
            "protocol": text(get("mcp.protocol.version")),
            "transport": _TRANSPORTS.get(text(get("network.transport")) or ""),
        }
        details |= {name: value for name, value in known.items() if value}
    if "error.type" in detail.attributes and span.status == "unset":
        span.status = "error"
    if fact.layer == "server":
        service = text(detail.origin.resource.get("service.name"))
        if service and not service.startswith("unknown_service"):
            details["service"] = service
    elif address := text(get("server.address")):
        details["address"] = f"{address}:{port}" if (port := integer(get("server.port"))) else address
    fact.details = details or None


def read_framework(report: Report, findings: Findings) -> None:
    """A tool call in the GenAI conventions. It counts as MCP only if an MCP request turns up under it."""
    get = report.detail.attributes.get
    if get("gen_ai.operation.name") == "execute_tool" and (tool := text(get("gen_ai.tool.name"))):
        report.span.facts = [Fact("call", tool=tool, layer="framework")]
