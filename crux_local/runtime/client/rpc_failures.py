"""What an exception from the SDK means."""

from collections.abc import Iterable
from typing import Any

import httpx2
import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from crux_local.privacy.escaping import one_line
from crux_local.runs.advice import RPC_CODES
from crux_local.runs.causes import READ_THE_SERVERS_MESSAGE
from crux_local.runtime.client.channel import message_too_deep, message_too_large
from crux_local.runtime.client.http import RequestFailed
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.protocol import RpcError


def malformed(what: str, detail: str = "") -> Failure:
    fix = "Check that the command or URL is an MCP server, and update the server if it is."
    return Failure("not_mcp", f"{what} is not valid MCP", fix, detail=detail)


def protocol_mismatch(offered: Iterable[Any], **evidence: int) -> Failure:
    theirs = ", ".join(one_line(str(version))[:16] for version in list(offered)[:8])
    ours = " or ".join(KNOWN_PROTOCOL_VERSIONS[-2:])
    if theirs:
        summary = f"the server speaks protocol {theirs}, and Crux asked for {ours}"
    else:
        summary = f"the server does not speak protocol {ours}, and does not say which it speaks"
    fix = f"Update whichever side is older. Crux speaks {', '.join(KNOWN_PROTOCOL_VERSIONS)}."
    return Failure("protocol_mismatch", summary, fix, detail="", **evidence)


def explained(error: BaseException, method: str) -> Failure:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Failure):
        return error
    if isinstance(error, RequestFailed):
        return error.failure
    if isinstance(error, ValidationError):
        return malformed(f"the reply to {method}", str(error))
    if isinstance(error, httpx2.SSEError):  # the content type has been checked, so this is the size limit
        return message_too_large()
    if isinstance(error, ConnectionClosedError):
        fix = "Look at the server's logs. A call that was in flight may or may not have run."
        return Failure("server_error", "the server closed the connection", fix)
    return _from_reply(error, method) if isinstance(error, MCPError) else unexpected("the MCP client", error)


def _from_reply(error: MCPError, method: str) -> Failure:
    code = error.code
    # The SDK reports these as if the server had.
    if code == types.CONNECTION_CLOSED and error.message.startswith("SSE stream failed"):
        return message_too_large()
    if error.message.startswith("Failed to parse") and "recursion limit exceeded" in error.message:
        return message_too_deep()
    if error.message.startswith(("Failed to parse", "Unexpected content type", "server answered a request")):
        return malformed(f"the reply to {method}", error.message)
    supported = error.data.get("supported") if isinstance(error.data, dict) else None
    if code == types.UNSUPPORTED_PROTOCOL_VERSION or (method == "initialize" and isinstance(supported, list)):
        return protocol_mismatch(supported if isinstance(supported, list) else (), rpc_code=code)
    if code == types.METHOD_NOT_FOUND and method == "initialize":
        fix = "Check that the command or URL is an MCP server, not another JSON-RPC service."
        return Failure("not_mcp", "the server does not know the MCP handshake", fix, rpc_code=code)
    summary, fix = f"the server answered {method} with JSON-RPC error {code}", READ_THE_SERVERS_MESSAGE
    meaning = RPC_CODES.get(code)
    if meaning:
        summary, fix = f"{summary}: {meaning.summary}", meaning.fix
    if code == types.INVALID_PARAMS and method == "tools/call":
        fix = "The tool may have changed since it was listed. Discover the server again and compare."
    if code == types.METHOD_NOT_FOUND and method == "tools/list":
        summary = f"the server does not know tools/list (JSON-RPC error {code})"
        fix = "Have the server register its tools. If it has none, its capabilities must leave tools out."
    failure = Failure("server_error", summary, fix, detail=error.message, rpc_code=code)
    failure.did_not_run = meaning is not None and meaning.is_refusal
    failure.reply = RpcError(code, error.message, error.data)
    return failure
