"""An agent framework's span for a tool call, in the GenAI conventions, OpenInference or the AI SDK's `ai.*`.

An MCP tool reports its failure in a result, and most frameworks end the span of any call that returned as a success.
So the result is read too, but only for the mark that its envelope carries: what the content says is the tool's affair.
"""

import msgspec
from msgspec import Raw, Struct

from crux_local.ingest.instrumentations.reading import text
from crux_local.runs.causes import CONNECTION_CLOSED
from crux_local.runs.spans import Fact, Report
from crux_local.runs.steps import LOST_CONNECTION, TOOL_ERROR

_ABSENT = Raw()
# What OpenInference puts in place of a value that it was told to hide.
_HIDDEN = "__REDACTED__"
# Google ADK gives the class of a tool as its type. The conventions' own `function` is used for MCP tools too.
_TOOL_KINDS = {"McpTool": "mcp", "MCPTool": "mcp", "FunctionTool": "local", "AgentTool": "local"}
# Google ADK adds a span with this tool name after calls that it made in parallel.
_NOT_A_TOOL = "(merged tools)"
# The classes in which the MCP clients raise a protocol error.
_MCP_EXCEPTIONS = ("McpError", "MCPError", "MCPClientError", "ConnectionClosedError")


class _Result(Struct, gc=False):
    """The fields of every envelope that a result comes in. Whatever can be large is left unparsed."""

    type: str | None = None
    # MCP's own, spelled as on the wire or as in the Python SDK.
    content: Raw = _ABSENT
    is_error_on_wire: bool | None = msgspec.field(default=None, name="isError")
    is_error: bool | None = None
    # LangChain's `ToolMessage`, whose fields may be inside `data`.
    status: Raw = _ABSENT
    data: Raw = _ABSENT
    artifact: Raw = _ABSENT
    # LlamaIndex's `ToolOutput`, which holds what the tool returned.
    raw_output: Raw = _ABSENT
    # One block of MCP content, which is all that the OpenAI Agents SDK keeps.
    text: str | None = None


class Outcome(Struct, frozen=True):
    # None where the result has no place for a failure, so that it cannot show a success either.
    failed: bool | None
    is_mcp: bool = False
    # Whether the framework made up the result, because the connection closed.
    is_lost: bool = False


_decode = msgspec.json.Decoder(_Result).decode


def _envelope(json: str | Raw) -> _Result | None:
    try:
        return _decode(json)
    except (ValueError, RecursionError):
        return None


def _mcp_outcome(result: _Result | None) -> Outcome | None:
    if result is None or bytes(result.content)[:1] != b"[":
        return None
    failed = result.is_error if result.is_error_on_wire is None else result.is_error_on_wire
    return None if failed is None else Outcome(failed, is_mcp=True)


def outcome_of(json: object, tool: str) -> Outcome:
    if json is None or json == _HIDDEN:
        return Outcome(None)
    if isinstance(json, dict):
        # The conventions allow a structured value in place of JSON text.
        json = msgspec.json.encode(json).decode()
    if not isinstance(json, str) or not json.startswith("{"):
        return Outcome(False)
    result = _envelope(json)
    if result is None:
        # A limit on the length of attributes cuts off the end, which is where the mark is.
        return Outcome(False if json.endswith("}") else None)
    if result.type == "tool":
        message = _envelope(result.data) or result
        failed = bytes(message.status) == b'"error"'
        is_lost = failed and f"MCP tool '{tool}' failed with ConnectionClosedError" in json
        # Its MCP clients put a result's structured content there.
        has_mcp_artifact = bytes(message.artifact).startswith(b'{"structured_content"')
        return Outcome(failed, is_mcp=is_lost or has_mcp_artifact, is_lost=is_lost)
    if result.raw_output and result.is_error is not None:
        return _mcp_outcome(_envelope(result.raw_output)) or Outcome(result.is_error)
    if result.type == "text" and result.text is not None:
        # The mark was dropped. The servers of the official SDK and of FastMCP begin a failure with the tool's name.
        failed = result.text.startswith((f"Error executing tool {tool}", f"Error calling tool '{tool}'"))
        return Outcome(failed or None)
    return _mcp_outcome(result) or Outcome(False)


def _raised_by_mcp_client(report: Report) -> bool:
    raised = (text(event.attributes.get("exception.type")) or "" for event in report.detail.events or ())
    return any(name.endswith(_MCP_EXCEPTIONS) and "websockets" not in name for name in raised)


def note_call(report: Report, tool: str, outcome: Outcome, tool_kind: str | None = None) -> Fact:
    """`tool_kind` is `mcp` or `local`, where the sender says which."""
    span = report.span
    details: dict[str, str | bool] = {}
    fact = Fact("call", tool=tool, layer="framework")
    if outcome.is_lost:
        fact.status, details["stage"] = "error", CONNECTION_CLOSED
    elif outcome.failed:
        fact.status, details["tool_answered"] = "error", True
    elif outcome.failed is None and span.status != "error":
        details["unreported"] = TOOL_ERROR
    if tool_kind is None and (outcome.is_mcp or (span.status == "error" and _raised_by_mcp_client(report))):
        tool_kind = "mcp"
    if tool_kind:
        details["tool_kind"] = tool_kind
    fact.details = details or None
    span.facts = [fact]
    return fact


def genai_tool(report: Report) -> str | None:
    """The name of the tool, if this is a tool's span in the GenAI conventions."""
    attributes = report.detail.attributes
    tool = text(attributes.get("gen_ai.tool.name"))
    # The name of the operation came later than that of the tool.
    if tool and tool != _NOT_A_TOOL and attributes.get("gen_ai.operation.name", "execute_tool") == "execute_tool":
        return tool
    return None


def read_genai(report: Report, tool: str) -> None:
    span, attributes = report.span, report.detail.attributes
    stated = attributes.get("gen_ai.tool.status")
    if stated == "error" or "error.type" in attributes:
        span.status = "error"
    tool_kind = _TOOL_KINDS.get(text(attributes.get("gen_ai.tool.type")) or "")
    if stated is not None:
        note_call(report, tool, Outcome(False), tool_kind)
    elif "gcp.vertex.agent.event_id" in attributes:
        _read_google_adk(report, tool, tool_kind)
    else:
        note_call(report, tool, outcome_of(attributes.get("gen_ai.tool.call.result"), tool), tool_kind)


class _AdkRefusal(Struct, forbid_unknown_fields=True):
    """What Google ADK answers the model with when it caught an exception, or did not run the tool."""

    error: str


def _read_google_adk(report: Report, tool: str, tool_kind: str | None) -> None:
    attributes = report.detail.attributes
    # Only the first version of its spans has the result, and there `{}` stands for one that is hidden.
    result = text(attributes.get("gcp.vertex.agent.tool_response")) or "{}"
    try:
        refusal = msgspec.json.decode(result, type=_AdkRefusal).error
    except (ValueError, RecursionError):
        refusal = ""
    fact = note_call(report, tool, outcome_of(None if result == "{}" else result, tool), tool_kind)
    if refusal.startswith("This tool call requires confirmation"):
        report.span.status = "suspended"
    elif tool_kind == "mcp" and refusal:
        report.span.status, report.detail.message = "error", report.detail.message or refusal
    elif tool_kind == "mcp" and fact.details and "unreported" in fact.details:
        # It marks the span for an error that the tool reports, and not for one that the client raises.
        fact.details["unreported"] = LOST_CONNECTION
    elif tool_kind == "local" and result == "{}" and tool != "exit_loop":
        # A call that waits for a person looks the same. `runs.step_status` goes by whether the agent went on.
        fact.status = "unknown"


def read_ai_sdk(report: Report) -> None:
    attributes = report.detail.attributes
    tool = text(attributes.get("ai.toolCall.name"))
    if tool:
        result = attributes.get("ai.toolCall.result", attributes.get("ai.toolCall.output"))
        note_call(report, tool, outcome_of(result, tool))
