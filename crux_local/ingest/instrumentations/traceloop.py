"""Traceloop's OpenLLMetry, for Python and Node."""

from typing import Any

from crux_local.ingest.instrumentations.conventions import request_fact
from crux_local.ingest.instrumentations.reading import Findings, integer, parsed, text
from crux_local.ingest.instrumentations.results import read_handshake, read_listing
from crux_local.runs.causes import read_error
from crux_local.runs.spans import Fact, Report


def read(report: Report, findings: Findings) -> None:
    span, get = report.span, report.detail.attributes.get
    request, result = get("traceloop.entity.input"), get("traceloop.entity.output")
    if span.name == "ResponseStreamWriter":
        # The server's copy has the response, and ids that are not its own to count.
        request_id = None if "mcp.response.value" in report.detail.attributes else integer(get("mcp.request.id"))
        span.facts = [Fact(layer="chatter", request_id=request_id)]
    elif span.name == "mcp.client.session":
        # A command that cannot be started leaves no other span.
        if span.status == "error" and read_error("", report.detail.message).cause in (
            "command_not_found",
            "not_executable",
        ):
            span.facts = [Fact("connect", layer="framework")]
    elif span.name.endswith(".tool"):
        fact = request_fact(report, "tools/call", "client")
        fact.tool = text(get("traceloop.entity.name")) or span.name.removesuffix(".tool")
        if get("error.type") == "tool_error" or (parsed(result, dict[str, Any]) or {}).get("is_error") is True:
            fact.status, fact.details = "error", {"tool_answered": True}
    elif span.name.endswith(".mcp"):
        fact = request_fact(report, span.name.removesuffix(".mcp"), "client")
        if fact.phase == "connect":
            read_handshake(fact, result)
        elif fact.phase == "discover":
            read_listing(fact, request, result, findings)
