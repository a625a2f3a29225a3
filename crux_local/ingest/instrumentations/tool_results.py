"""Tells from a tool's result, as a framework recorded it, whether the call failed.

An MCP tool reports its failure in a result, and most frameworks end the span of any call that returned as a success.
So the result is read too, but only for the error flag in its envelope. What the content says is up to the tool.
"""

import msgspec
from msgspec import Raw, Struct

_ABSENT = Raw()
# What OpenInference puts in place of a value that it was told to hide.
_HIDDEN = "__REDACTED__"


class ResultOutcome(Struct, frozen=True):
    # None where the result has no place for a failure, so that it cannot show a success either.
    failed: bool | None
    is_mcp: bool = False
    # Whether the framework made up the result because the connection closed.
    is_connection_lost: bool = False


class _ResultEnvelope(Struct, gc=False):
    """The fields of every envelope that a result comes in. Whatever can be large is left unparsed."""

    type: str | None = None
    # MCP's own result, spelled as in the protocol or as in the Python SDK.
    content: Raw = _ABSENT
    is_error_in_protocol: bool | None = msgspec.field(default=None, name="isError")
    is_error: bool | None = None
    # LangChain's `ToolMessage`, whose fields may be inside `data`.
    status: Raw = _ABSENT
    data: Raw = _ABSENT
    artifact: Raw = _ABSENT
    # LlamaIndex's `ToolOutput`, which holds what the tool returned.
    raw_output: Raw = _ABSENT
    # One block of MCP content, which is all that the OpenAI Agents SDK keeps.
    text: str | None = None


_decode_envelope = msgspec.json.Decoder(_ResultEnvelope).decode


def read_result(result: object, tool: str) -> ResultOutcome:
    if result is None or result == _HIDDEN:
        return ResultOutcome(failed=None)
    if isinstance(result, dict):
        # The conventions allow a structured value in place of JSON text.
        result = msgspec.json.encode(result).decode()
    if not isinstance(result, str) or not result.startswith("{"):
        return ResultOutcome(failed=False)
    envelope = _parse_envelope(result)
    if envelope is None:
        # A limit on the length of attributes cuts off the end, which is where the error flag is.
        return ResultOutcome(failed=False if result.endswith("}") else None)
    if envelope.type == "tool":
        return _langchain_outcome(_parse_envelope(envelope.data) or envelope, result, tool)
    if envelope.raw_output and envelope.is_error is not None:
        return _mcp_outcome(_parse_envelope(envelope.raw_output)) or ResultOutcome(failed=envelope.is_error)
    if envelope.type == "text" and envelope.text is not None:
        # The flag was dropped. The servers of the official SDK and of FastMCP begin a failure with the tool's name.
        is_error_text = envelope.text.startswith((f"Error executing tool {tool}", f"Error calling tool '{tool}'"))
        return ResultOutcome(failed=True if is_error_text else None)
    return _mcp_outcome(envelope) or ResultOutcome(failed=False)


def _parse_envelope(json: str | Raw) -> _ResultEnvelope | None:
    try:
        return _decode_envelope(json)
    except (ValueError, RecursionError):
        return None


def _mcp_outcome(envelope: _ResultEnvelope | None) -> ResultOutcome | None:
    """None unless the envelope is MCP's own, with a list of content and an error flag."""
    if envelope is None or bytes(envelope.content)[:1] != b"[":
        return None
    failed = envelope.is_error if envelope.is_error_in_protocol is None else envelope.is_error_in_protocol
    return None if failed is None else ResultOutcome(failed, is_mcp=True)


def _langchain_outcome(message: _ResultEnvelope, json: str, tool: str) -> ResultOutcome:
    failed = bytes(message.status) == b'"error"'
    is_lost = failed and f"MCP tool '{tool}' failed with ConnectionClosedError" in json
    # LangChain's MCP clients put a result's structured content in the artifact.
    has_mcp_artifact = bytes(message.artifact).startswith(b'{"structured_content"')
    return ResultOutcome(failed, is_mcp=is_lost or has_mcp_artifact, is_connection_lost=is_lost)
