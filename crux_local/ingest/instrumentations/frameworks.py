"""Spans of agent frameworks: their tool calls, their agents, and where an agent stopped to wait for a person.

They come in the GenAI conventions, in OpenInference or in the AI SDK's `ai.*` keys. No convention covers a pause, so
each framework has its own sign of one.
"""

import re
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.ingest.catalog_updates import CatalogUpdates
from crux_local.ingest.instrumentations.any_span import suspend
from crux_local.ingest.instrumentations.tool_results import ResultOutcome, read_result
from crux_local.ingest.instrumentations.values import as_integer, as_text, parse_json
from crux_local.runs.causes import CONNECTION_CLOSED
from crux_local.runs.spans import Fact, Report
from crux_local.runs.steps import LOST_CONNECTION, TOOL_ERROR

# `read_other_span` has nothing to say about a span with none of these.
_CONVENTION_KEYS = frozenset(
    ("gen_ai.operation.name", "gen_ai.tool.name", "ai.toolCall.name", "http.request.method", "http.method")
)
_UNDICI_SCOPE = "@opentelemetry/instrumentation-undici"
_OPENAI_AGENTS_SCOPE = "openinference.instrumentation.openai_agents"
_MCP_PATH = re.compile(r"/(?:mcp|sse)/?(?:\?|$)")
# Google ADK gives the class of a tool as its type. The conventions' own `function` is used for MCP tools too.
_TOOL_KINDS = {"McpTool": "mcp", "MCPTool": "mcp", "FunctionTool": "local", "AgentTool": "local"}
# Google ADK adds a span with this tool name after calls that it made in parallel.
_MERGED_TOOLS = "(merged tools)"
# The classes in which the MCP clients raise a protocol error.
_MCP_EXCEPTIONS = ("McpError", "MCPError", "MCPClientError", "ConnectionClosedError")


class _GenAiPart(Struct):
    type: str = ""
    id: str | None = None
    tool_call_id: str | None = None


class _GenAiMessage(Struct):
    parts: list[_GenAiPart] = []
    finish_reason: str | None = None


class _AdkRefusal(Struct, forbid_unknown_fields=True):
    """What Google ADK answers the model with when it caught an exception, or did not run the tool."""

    error: str


class _PydanticAiTool(Struct):
    name: str
    description: str | None = None
    parameters_json_schema: Any = None
    toolset_id: str | None = None
    metadata: dict[str, Any] | None = None


class _PydanticAiRequestParameters(Struct):
    function_tools: list[_PydanticAiTool] = []


class _PydanticAiDeferredRequests(Struct):
    """The output of a run that stopped for approvals, or for calls that the app makes itself."""

    approvals: list[dict[str, Any]]
    calls: list[dict[str, Any]]


def read_other_span(report: Report, catalog: CatalogUpdates) -> None:
    """Reads a span that no other reader claims. It may be a tool call, an agent or an HTTP request to a server."""
    attributes = report.detail.attributes
    if _CONVENTION_KEYS.isdisjoint(attributes):
        return
    tool = _genai_tool_name(attributes)
    if tool:
        _read_genai_call(report, tool)
    elif "ai.toolCall.name" in attributes:
        _read_ai_sdk_call(report)
    elif attributes.get("gen_ai.operation.name") == "invoke_agent":
        _read_agent(report)
    elif report.span.status == "error" or report.detail.origin.scope == _UNDICI_SCOPE:
        _read_http_request(report)


def _genai_tool_name(attributes: dict[str, Any]) -> str | None:
    """The name of the tool, if this is a tool's span in the GenAI conventions."""
    tool = as_text(attributes.get("gen_ai.tool.name"))
    # Older instrumentations name the tool and not the operation.
    is_call = attributes.get("gen_ai.operation.name", "execute_tool") == "execute_tool"
    return tool if is_call and tool != _MERGED_TOOLS else None


def _read_genai_call(report: Report, tool: str) -> None:
    attributes = report.detail.attributes
    stated_status = attributes.get("gen_ai.tool.status")
    if stated_status == "error" or "error.type" in attributes:
        report.span.status = "error"
    tool_kind = _TOOL_KINDS.get(as_text(attributes.get("gen_ai.tool.type")) or "")
    if stated_status is not None:
        _add_call_fact(report, tool, ResultOutcome(failed=False), tool_kind)
    elif "gcp.vertex.agent.event_id" in attributes:
        _read_google_adk_call(report, tool, tool_kind)
    else:
        _add_call_fact(report, tool, read_result(attributes.get("gen_ai.tool.call.result"), tool), tool_kind)


def _read_google_adk_call(report: Report, tool: str, tool_kind: str | None) -> None:
    # Only the first version of ADK's spans has the result, and there `{}` stands for a result that is hidden.
    result = as_text(report.detail.attributes.get("gcp.vertex.agent.tool_response")) or "{}"
    is_hidden = result == "{}"
    try:
        refusal = msgspec.json.decode(result, type=_AdkRefusal).error
    except (ValueError, RecursionError):
        refusal = ""
    fact = _add_call_fact(report, tool, read_result(None if is_hidden else result, tool), tool_kind)
    if refusal.startswith("This tool call requires confirmation"):
        report.span.status = "suspended"
    elif tool_kind == "mcp" and refusal:
        report.span.status = "error"
        report.detail.message = report.detail.message or refusal
    elif tool_kind == "mcp" and fact.details and "unreported" in fact.details:
        # ADK marks the span for an error that the tool reports, and not for an error that the client raises.
        fact.details["unreported"] = LOST_CONNECTION
    elif tool_kind == "local" and is_hidden and tool != "exit_loop":
        # A call that waits for a person looks the same. `runs.step_status` goes by whether the agent went on.
        fact.status = "unknown"


def _read_ai_sdk_call(report: Report) -> None:
    attributes = report.detail.attributes
    tool = as_text(attributes["ai.toolCall.name"])
    if tool:
        result = attributes.get("ai.toolCall.result", attributes.get("ai.toolCall.output"))
        _add_call_fact(report, tool, read_result(result, tool))


def _read_agent(report: Report) -> None:
    """Strands and the AI SDK end an agent's span normally, and say in its output that it waits."""
    if report.span.parent_id:
        report.span.facts = [Fact(layer="agent")]
    parts = (report.detail, *(report.detail.events or ()))
    if report.span.status != "error" and any(_output_waits(part.attributes) for part in parts):
        suspend(report)


def _output_waits(attributes: dict[str, Any]) -> bool:
    if attributes.get("finish_reason") == "interrupt":
        return True
    output = as_text(attributes.get("gen_ai.output.messages")) or ""
    if "tool_approval_request" not in output and "interrupt" not in output:
        return False
    messages = parse_json(output, list[_GenAiMessage]) or []
    parts = [part for message in messages for part in message.parts]
    # A rule of the app's may have answered a request at once, and then the call has its response.
    answered = {part.id for part in parts if part.type == "tool_call_response"}
    asks = any(part.type == "tool_approval_request" and part.tool_call_id not in answered for part in parts)
    return asks or any(message.finish_reason == "interrupt" for message in messages)


def _read_http_request(report: Report) -> None:
    get = report.detail.attributes.get
    address = as_text(get("url.path") or get("url.full") or get("http.url") or get("http.target")) or ""
    if not _MCP_PATH.search(address):
        return
    method = get("http.request.method") or get("http.method")
    http_status = as_integer(get("http.response.status_code") or get("http.status_code"))
    # A server may decline the optional event stream, and the request to end a session, with this status.
    is_declined = method in ("GET", "DELETE") and http_status == 405
    if is_declined:
        report.span.status = "unset"
    # In Node, the notification and the event stream that follow a handshake have no parent.
    if is_declined or report.detail.origin.scope == _UNDICI_SCOPE:
        report.span.facts = [Fact(layer="chatter")]


def read_openinference(report: Report, catalog: CatalogUpdates) -> None:
    """OpenInference traces LangGraph, LlamaIndex, the OpenAI Agents SDK and more. It never names a tool's server."""
    span = report.span
    attributes = report.detail.attributes
    kind = attributes["openinference.span.kind"]
    tool = as_text(attributes.get("tool.name"))
    output = attributes.get("output.value")
    is_openai_agents = report.detail.origin.scope == _OPENAI_AGENTS_SCOPE
    # The OpenAI Agents SDK's handoffs are of kind TOOL too, and have no tool's name.
    if tool is None and kind == "TOOL" and not is_openai_agents:
        tool = span.name
    # Under LangChain, anything with "agent" in its name is of kind AGENT, even a tool.
    if tool and kind in ("TOOL", "AGENT"):
        fact = _add_call_fact(report, tool, read_result(output, tool))
        if is_openai_agents and output is None and "input.value" in attributes and span.status != "error":
            # The call waits for approval, or it returned None. `runs.step_status` goes by what the agent did next.
            fact.status = "pending"
    elif kind == "AGENT" and span.parent_id:
        span.facts = [Fact(layer="agent")]
    elif span.name == "mcp_tools":
        fact = Fact("discover", layer="framework")
        span.facts = [fact]
        names = parse_json(output, list[str])
        if names:
            # These are the names that are left after the agent's own filter.
            catalog.add_tools(fact, [Definition(name) for name in names], PARTIAL)


def read_pydantic_ai(report: Report, catalog: CatalogUpdates) -> None:
    """pydantic-ai is the only framework that ties each tool to the id that the app's author gave its server."""
    attributes = report.detail.attributes
    tool = _genai_tool_name(attributes)
    if tool:
        # It marks every failure on the span, and its result is the tool's own data, with no envelope to read.
        _add_call_fact(report, tool, ResultOutcome(failed=False))
    else:
        read_other_span(report, catalog)
    if "pydantic_ai.tool.deferral.name" in attributes or _has_deferred_calls(attributes.get("final_result")):
        suspend(report)
    elif report.span.status == "error" and "Client failed to connect" in report.detail.message[:200]:
        report.span.facts = [Fact("connect", layer="framework")]
    else:
        parameters = parse_json(attributes.get("model_request_parameters"), _PydanticAiRequestParameters)
        if parameters:
            report.span.facts = _listing_facts(parameters.function_tools, catalog) or None


def _has_deferred_calls(final_result: object) -> bool:
    if not isinstance(final_result, str) or '"approvals"' not in final_result:
        return False
    deferred = parse_json(final_result, _PydanticAiDeferredRequests)
    return deferred is not None and any("tool_call_id" in call for call in deferred.approvals + deferred.calls)


def _listing_facts(tools: list[_PydanticAiTool], catalog: CatalogUpdates) -> list[Fact]:
    """A fact for each server whose tools were given to the model."""
    by_server = defaultdict(list)
    for tool in tools:
        # Only an MCP toolset passes on a server's annotations. A toolset that is wrapped, as by a prefix, has no id.
        if "annotations" in (tool.metadata or ()):
            definition = Definition(tool.name, description=tool.description, input_schema=tool.parameters_json_schema)
            by_server[tool.toolset_id or None].append(definition)
    facts = []
    for server, definitions in by_server.items():
        fact = Fact(server=server, layer="framework")
        catalog.add_tools(fact, definitions, PARTIAL)
        facts.append(fact)
    return facts


def _add_call_fact(report: Report, tool: str, outcome: ResultOutcome, tool_kind: str | None = None) -> Fact:
    """Notes that the span is a call of the tool. `tool_kind` is `mcp` or `local`, where the sender says which."""
    span = report.span
    fact = Fact("call", tool=tool, layer="framework")
    details: dict[str, str | bool] = {}
    if outcome.is_connection_lost:
        fact.status = "error"
        details["stage"] = CONNECTION_CLOSED
    elif outcome.failed:
        fact.status = "error"
        details["tool_answered"] = True
    elif outcome.failed is None and span.status != "error":
        details["unreported"] = TOOL_ERROR
    if tool_kind is None and (outcome.is_mcp or _failed_in_mcp_client(report)):
        tool_kind = "mcp"
    if tool_kind:
        details["tool_kind"] = tool_kind
    fact.details = details or None
    span.facts = [fact]
    return fact


def _failed_in_mcp_client(report: Report) -> bool:
    if report.span.status != "error":
        return False
    classes = (as_text(event.attributes.get("exception.type")) or "" for event in report.detail.events or ())
    return any(name.endswith(_MCP_EXCEPTIONS) and "websockets" not in name for name in classes)
