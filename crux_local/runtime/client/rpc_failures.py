"""What an exception from the SDK means."""

from collections.abc import Iterable
from typing import Any

import httpx2
import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from crux_local.runs import advice
from crux_local.runtime.client.channel import message_too_deep, message_too_large
from crux_local.runtime.client.http import RequestFailed
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.protocol import RpcError


def malformed(what: str, detail: str = "") -> Failure:
    return Failure.from_advice(advice.not_valid_mcp(what), detail=detail)


def protocol_mismatch(offered: Iterable[Any]) -> Failure:
    return Failure.from_advice(advice.protocol_mismatch(list(offered), KNOWN_PROTOCOL_VERSIONS))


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
        return Failure.from_advice(advice.CONNECTION_CLOSED.with_summary("the server closed the connection"))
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
    found = advice.for_rpc_error(method, code, error.data, KNOWN_PROTOCOL_VERSIONS)
    if found.cause != "server_error":
        return Failure.from_advice(found, rpc_code=code)
    failure = Failure.from_advice(found, detail=error.message, rpc_code=code)
    failure.did_not_run = code in advice.RPC_CODES and advice.RPC_CODES[code].is_refusal
    failure.reply = RpcError(code, error.message, error.data)
    return failure
