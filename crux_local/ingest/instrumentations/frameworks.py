"""A span that no other dialect claims: an agent or a tool in the GenAI conventions or `ai.*`, or an HTTP request."""

import re

from crux_local.ingest.instrumentations import pauses, tool_calls
from crux_local.ingest.instrumentations.reading import Findings, integer, text
from crux_local.runs.spans import Fact, Report

_TELLING_KEYS = frozenset(
    ("gen_ai.operation.name", "gen_ai.tool.name", "ai.toolCall.name", "http.request.method", "http.method")
)
_UNDICI = "@opentelemetry/instrumentation-undici"
_MCP_PATH = re.compile(r"/(?:mcp|sse)/?(?:\?|$)")


def read(report: Report, findings: Findings) -> None:
    attributes = report.detail.attributes
    if _TELLING_KEYS.isdisjoint(attributes):
        return
    tool = tool_calls.genai_tool(report)
    if tool:
        tool_calls.read_genai(report, tool)
    elif "ai.toolCall.name" in attributes:
        tool_calls.read_ai_sdk(report)
    elif attributes.get("gen_ai.operation.name") == "invoke_agent":
        if report.span.parent_id:
            report.span.facts = [Fact(layer="agent")]
        pauses.read_agent(report)
    elif report.span.status == "error" or report.detail.origin.scope == _UNDICI:
        _read_http(report)


def _read_http(report: Report) -> None:
    get = report.detail.attributes.get
    address = text(get("url.path") or get("url.full") or get("http.url") or get("http.target")) or ""
    if not _MCP_PATH.search(address):
        return
    # A server may decline the optional event stream, and the request to end a session, with this status.
    method = get("http.request.method") or get("http.method")
    is_declined = (
        method in ("GET", "DELETE") and integer(get("http.response.status_code") or get("http.status_code")) == 405
    )
    if is_declined:
        report.span.status = "unset"
    # In Node, the notification and the event stream that follow a handshake have no parent.
    if is_declined or report.detail.origin.scope == _UNDICI:
        report.span.facts = [Fact(layer="chatter")]
