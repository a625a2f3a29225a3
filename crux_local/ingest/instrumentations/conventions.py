"""OpenTelemetry's MCP conventions, as the official Python SDK also writes them."""

from crux_local.ingest.instrumentations.reading import Findings, integer, text
from crux_local.ingest.instrumentations.tool_calls import outcome_of
from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import Fact, Layer, Report
from crux_local.runs.steps import LOST_CONNECTION

SERVER_KIND = 2
_OFFICIAL_SDK = "mcp-python-sdk"
# From this version of the protocol on there are no sessions, and FastMCP makes up a new id for each request.
_STATELESS = "2026-07-28"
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


def _has_sessions(fact: Fact, protocol: str | None) -> bool:
    return protocol < _STATELESS if protocol else fact.layer != "server"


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
        elif "gen_ai.tool.call.result" in detail.attributes and span.status != "error":
            outcome = outcome_of(get("gen_ai.tool.call.result"), fact.tool or "")
            if outcome.is_mcp and outcome.failed:
                fact.status, details["tool_answered"] = "error", True
        elif detail.origin.scope == _OFFICIAL_SDK and fact.layer == "client" and span.status == "unset":
            # It leaves the span as it is when the server dies or the call is cancelled.
            details["unreported"] = LOST_CONNECTION
    elif fact.phase == "connect":
        known = {
            "protocol": text(get("mcp.protocol.version")),
            "transport": _TRANSPORTS.get(text(get("network.transport")) or ""),
        }
        details |= {name: value for name, value in known.items() if value}
    if "error.type" in detail.attributes and span.status == "unset":
        span.status = "error"
    session = text(get("mcp.session.id"))
    if session and _has_sessions(fact, text(get("mcp.protocol.version"))):
        # Whoever has the id can use the session, so only a digest of it is kept.
        details["session"] = value_digest(local_key(), session)
    if fact.layer == "server":
        service = text(detail.origin.resource.get("service.name"))
        if service and not service.startswith("unknown_service"):
            details["service"] = service
    elif address := text(get("server.address")):
        details["address"] = f"{address}:{port}" if (port := integer(get("server.port"))) else address
    fact.details = details or None
