"""The failures of a JSON-RPC exchange, on any transport."""

from collections.abc import Sequence
from typing import Any

from crux_local import limits
from crux_local.runs import advice
from crux_local.runtime.failure import Failure, too_large
from crux_local.runtime.protocol import KNOWN_PROTOCOL_VERSIONS, RpcError


class SessionForgotten(Failure):
    """The server no longer knows the session, and so refused the request."""

    did_not_run = True

    def for_other_requests(self) -> Failure:
        """A request that was already in flight may have run before the server forgot."""
        return Failure(self.cause, self.summary, self.fix, http_status=self.evidence["http_status"])


class ConnectionClosed(Failure):
    """The connection, or over HTTP one request's response, ended before the reply."""


def diagnose_rpc_error(error: RpcError, method: str) -> Failure:
    """For the error with which a server answered a request."""
    found = advice.for_rpc_error(method, error.code, error.data, KNOWN_PROTOCOL_VERSIONS)
    if found.cause != "server_error":
        return Failure.from_advice(found, rpc_code=error.code)
    failure = Failure.from_advice(found, detail=error.message, rpc_code=error.code)
    failure.did_not_run = error.code in advice.RPC_CODES and advice.RPC_CODES[error.code].is_refusal
    failure.reply = error
    return failure


def malformed_reply(method: str, detail: str = "") -> Failure:
    return Failure.from_advice(advice.not_valid_mcp(f"the reply to {method}"), detail=detail)


def protocol_mismatch(server_versions: Sequence[Any]) -> Failure:
    return Failure.from_advice(advice.protocol_mismatch(server_versions, KNOWN_PROTOCOL_VERSIONS))


def connection_closed() -> Failure:
    return ConnectionClosed.from_advice(advice.CONNECTION_CLOSED.with_summary("the server closed the connection"))


def closed_by_client() -> Failure:
    fix = f"This happens when an application ends first, or a gateway gives up on the server. {advice.MAY_HAVE_RUN}"
    return ConnectionClosed("unknown", "Crux closed the connection before the server answered", fix)


def message_too_large() -> Failure:
    return too_large(f"it sent a message over the limit of {limits.MCP_MESSAGE_BYTES // limits.MIB} MiB")


def message_too_deep() -> Failure:
    return too_large(f"it sent a message {limits.TooDeep()}")
