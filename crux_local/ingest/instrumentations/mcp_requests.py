"""Spans of MCP's own requests: OpenTelemetry's MCP conventions, and the instrumentations of FastMCP, Logfire and
Traceloop. The last two copy each request and its result into the span, and so give the tool list too.
"""

import re
from collections.abc import Container
from typing import Any

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.ingest.catalog_updates import CatalogUpdates
from crux_local.ingest.instrumentations.tool_results import read_result
from crux_local.ingest.instrumentations.values import as_integer, as_text, parse_json
from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.runs.causes import read_error
from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import REPORTED, Fact, Layer, Report
from crux_local.runs.steps import LOST_CONNECTION

_SPAN_KIND_SERVER = 2
_OFFICIAL_SDK_SCOPE = "mcp-python-sdk"
# From this version of the protocol on there are no sessions, and FastMCP makes up a new session id for each request.
_FIRST_STATELESS_VERSION = "2026-07-28"
_PHASES: dict[str, Phase] = {
    "initialize": "connect",
    "server/discover": "connect",
    "tools/list": "discover",
    "tools/call": "call",
}
_TRANSPORTS = {"pipe": "stdio", "tcp": "streamable-http", "quic": "streamable-http"}
_LOGFIRE_SPAN_NAME = re.compile(
    r"MCP (?:(?P<client>request)|server handle request|client handle request): (?P<method>\S+)(?: (?P<tool>.+))?"
)


class _McpServerInfo(Struct):
    name: str | None = None
    version: str | None = None


class _McpInitializeResult(Struct, rename="camel"):
    protocol_version: str
    server_info: _McpServerInfo | None = None


class _McpListToolsResult(Struct, rename="camel"):
    tools: list[dict[str, Any]]
    next_cursor: str | None = None


class _McpCallParams(Struct):
    name: str


class _McpCallRequest(Struct):
    params: _McpCallParams


class _LogfireScrubbedValue(Struct):
    path: list[Any]


def read_conventions(report: Report, catalog: CatalogUpdates) -> None:
    """OpenTelemetry's MCP conventions, which the official Python SDK also follows."""
    detail = report.detail
    get = detail.attributes.get
    layer: Layer = "server" if detail.kind == _SPAN_KIND_SERVER else "client"
    fact = _add_request_fact(report, as_text(get("mcp.method.name")) or "", layer)
    if fact.layer != "chatter":
        fact.request_id = as_integer(get("jsonrpc.request.id"))
    details = fact.details or {}
    if fact.phase == "call":
        _read_conventional_call(report, fact, details)
    elif fact.phase == "connect":
        transport = _TRANSPORTS.get(as_text(get("network.transport")) or "")
        details |= _without_empty(protocol=as_text(get("mcp.protocol.version")), transport=transport)
    if "error.type" in detail.attributes and report.span.status == "unset":
        report.span.status = "error"

    session = as_text(get("mcp.session.id"))
    if session and _has_sessions(fact, as_text(get("mcp.protocol.version"))):
        # Whoever has the id can use the session, so only a digest of it is kept.
        details["session"] = value_digest(local_key(), session)
    if fact.layer == "server":
        service = as_text(detail.origin.resource.get("service.name"))
        if service and not service.startswith("unknown_service"):
            details["service"] = service
    else:
        address = as_text(get("server.address"))
        if address:
            port = as_integer(get("server.port"))
            details["address"] = f"{address}:{port}" if port else address
    fact.details = details or None


def _read_conventional_call(report: Report, fact: Fact, details: dict[str, Any]) -> None:
    span = report.span
    attributes = report.detail.attributes
    # The official SDK's client has the tool's name only in the name of the span.
    fact.tool = as_text(attributes.get("gen_ai.tool.name")) or as_text(span.name.partition("tools/call ")[2])
    if attributes.get("error.type") == "tool_error":
        details["tool_answered"] = True
    elif "gen_ai.tool.call.result" in attributes and span.status != "error":
        outcome = read_result(attributes["gen_ai.tool.call.result"], fact.tool or "")
        if outcome.is_mcp and outcome.failed:
            fact.status = "error"
            details["tool_answered"] = True
    elif report.detail.origin.scope == _OFFICIAL_SDK_SCOPE and fact.layer == "client" and span.status == "unset":
        # The SDK leaves the span as it is when the server dies or the call is cancelled.
        details["unreported"] = LOST_CONNECTION


def _has_sessions(fact: Fact, protocol: str | None) -> bool:
    return protocol < _FIRST_STATELESS_VERSION if protocol else fact.layer != "server"


def read_fastmcp(report: Report, catalog: CatalogUpdates) -> None:
    """FastMCP follows the conventions, and adds the name that a server gives itself."""
    read_conventions(report, catalog)
    name = as_text(report.detail.attributes.get("fastmcp.server.name"))
    if name:
        for fact in report.span.facts or ():
            fact.server = REPORTED + name


def read_logfire(report: Report, catalog: CatalogUpdates) -> None:
    """Logfire's `instrument_mcp()`."""
    name = _LOGFIRE_SPAN_NAME.fullmatch(report.span.name)
    if name is None:
        return
    get = report.detail.attributes.get
    fact = _add_request_fact(report, name["method"], "client" if name["client"] else "server")
    if fact.phase == "connect":
        _read_initialize_result(fact, get("response"))
    elif fact.phase == "discover":
        paths = [each.path for each in parse_json(get("logfire.scrubbed"), list[_LogfireScrubbedValue]) or ()]
        scrubbed = [path[3] for path in paths if len(path) > 3 and path[1:3] == ["response", "tools"]]
        _read_list_result(fact, catalog, request=get("request"), result=get("response"), scrubbed=scrubbed)
    elif fact.phase == "call":
        request = parse_json(get("request"), _McpCallRequest)
        fact.tool = as_text(request.params.name) if request else name["tool"]
        _read_call_result(fact, report, result=get("response"), error_field="isError")


def read_traceloop(report: Report, catalog: CatalogUpdates) -> None:
    """Traceloop's OpenLLMetry, for Python and Node."""
    span = report.span
    attributes = report.detail.attributes
    result = attributes.get("traceloop.entity.output")
    if span.name == "ResponseStreamWriter":
        # A server writes this span too, with its response. The id there is the client's, and must not count twice.
        is_from_server = "mcp.response.value" in attributes
        request_id = None if is_from_server else as_integer(attributes.get("mcp.request.id"))
        span.facts = [Fact(layer="chatter", request_id=request_id)]
    elif span.name == "mcp.client.session":
        # A command that cannot be started leaves no other span.
        cause = read_error("", report.detail.message).cause if span.status == "error" else None
        if cause in ("command_not_found", "not_executable"):
            span.facts = [Fact("connect", layer="framework")]
    elif span.name.endswith(".tool"):
        fact = _add_request_fact(report, "tools/call", "client")
        fact.tool = as_text(attributes.get("traceloop.entity.name")) or span.name.removesuffix(".tool")
        _read_call_result(fact, report, result=result, error_field="is_error")
    elif span.name.endswith(".mcp"):
        fact = _add_request_fact(report, span.name.removesuffix(".mcp"), "client")
        if fact.phase == "connect":
            _read_initialize_result(fact, result)
        elif fact.phase == "discover":
            _read_list_result(fact, catalog, request=attributes.get("traceloop.entity.input"), result=result)


def _add_request_fact(report: Report, method: str, layer: Layer) -> Fact:
    """Notes that the span is an MCP request, and returns the fact for the caller to fill in."""
    phase = _PHASES.get(method)
    fact = Fact(phase, layer="chatter" if method == "notifications/initialized" else layer, details={})
    if method == "server/discover":
        fact.details = {"probe": True}
    if phase == "connect" and layer == "client" and report.span.status == "unset":
        # A client leaves the status unset both when it is answered and when it never reaches the server.
        fact.status = "unknown"
    report.span.facts = [fact]
    return fact


def _read_initialize_result(fact: Fact, result: object) -> None:
    parsed = parse_json(result, _McpInitializeResult)
    if parsed is None:
        return
    info = parsed.server_info or _McpServerInfo()
    details = _without_empty(protocol=parsed.protocol_version, reported_name=info.name, reported_version=info.version)
    fact.details = (fact.details or {}) | details
    fact.status = "ok"
    fact.server = REPORTED + info.name if info.name else None


def _read_call_result(fact: Fact, report: Report, *, result: object, error_field: str) -> None:
    is_marked = report.detail.attributes.get("error.type") == "tool_error"
    if is_marked or (parse_json(result, dict[str, Any]) or {}).get(error_field) is True:
        fact.status = "error"
        fact.details = {"tool_answered": True}


def _read_list_result(
    fact: Fact, catalog: CatalogUpdates, *, request: object, result: object, scrubbed: Container[int] = ()
) -> None:
    """`scrubbed` has the places of the tools in which the sender masked something. Only their names are believed."""
    page = parse_json(result, _McpListToolsResult)
    if page is None:
        return
    definitions = []
    for place, tool in enumerate(page.tools):
        name = as_text(tool.get("name"))
        if name and not name.startswith("[Scrubbed"):
            definitions.append(Definition(name) if place in scrubbed else _definition_as_listed(tool))
    request_fields = parse_json(request, dict[str, Any]) or {}
    params = request_fields.get("params", request_fields)
    is_later_page = isinstance(params, dict) and params.get("cursor") is not None
    is_partial = is_later_page or page.next_cursor is not None or len(definitions) < len(page.tools)
    catalog.add_tools(fact, definitions, PARTIAL if is_partial else "whole")


def _definition_as_listed(tool: dict[str, Any]) -> Definition:
    """The span has Pydantic's dump of the tool, which adds nulls and spells `_meta` without its underscore."""
    annotations = tool.get("annotations")
    if isinstance(annotations, dict):
        annotations = {name: value for name, value in annotations.items() if value is not None}
    listed = tool | {"_meta": tool.get("_meta") or tool.get("meta"), "annotations": annotations}
    return Definition.from_json(listed, local_key())


def _without_empty(**details: str | None) -> dict[str, str]:
    return {name: value for name, value in details.items() if value}
