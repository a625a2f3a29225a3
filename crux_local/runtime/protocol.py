"""The constants and types of MCP that the runtime, the gateway and the tap share.

The SDK has the same constants, but takes most of a second to import. A test compares the two.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

from crux_local import __version__
from crux_local.errors import CruxError

Json = dict[str, Any]
# It is given the progress so far, the total if that is known, and a message.
OnProgress = Callable[[float, float | None, str | None], Awaitable[None]]

# The versions that open with the `initialize` handshake, and those that have none. Each list ends with its latest.
HANDSHAKE_PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MODERN_PROTOCOL_VERSIONS = ("2026-07-28",)
KNOWN_PROTOCOL_VERSIONS = (*HANDSHAKE_PROTOCOL_VERSIONS, *MODERN_PROTOCOL_VERSIONS)
LATEST_HANDSHAKE_VERSION = HANDSHAKE_PROTOCOL_VERSIONS[-1]
LATEST_MODERN_VERSION = MODERN_PROTOCOL_VERSIONS[-1]

PROTOCOL_VERSION_META_KEY = "io.modelcontextprotocol/protocolVersion"
CLIENT_INFO_META_KEY = "io.modelcontextprotocol/clientInfo"
CLIENT_CAPABILITIES_META_KEY = "io.modelcontextprotocol/clientCapabilities"
SERVER_INFO_META_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_META_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_ID_META_KEY = "io.modelcontextprotocol/subscriptionId"

MCP_SESSION_ID_HEADER = "mcp-session-id"
MCP_PROTOCOL_VERSION_HEADER = "mcp-protocol-version"
MCP_METHOD_HEADER = "mcp-method"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
UNSUPPORTED_PROTOCOL_VERSION = -32022


class RpcError(CruxError):
    """A JSON-RPC error, from a server or for one."""

    def __init__(self, code: int, message: str, data: Any = None):
        super().__init__(f"JSON-RPC error {code}")
        self.code = code
        self.message = message
        self.data = data

    def as_json(self) -> Json:
        error = {"code": self.code, "message": self.message}
        return error if self.data is None else error | {"data": self.data}


@dataclass(frozen=True)
class ClientIdentity:
    """What a client tells a server about itself."""

    protocol_version: str
    info: Json
    capabilities: Json = field(default_factory=dict)

    def as_meta(self, protocol_version: str) -> Json:
        """What each request of the 2026-07-28 era carries in its `_meta`, in place of a handshake."""
        return {
            PROTOCOL_VERSION_META_KEY: protocol_version,
            CLIENT_INFO_META_KEY: self.info,
            CLIENT_CAPABILITIES_META_KEY: self.capabilities,
        }


@cache
def own_client() -> ClientIdentity:
    """The identity that Crux gives when it does not stand in for another client."""
    return ClientIdentity(LATEST_MODERN_VERSION, {"name": "crux-local", "version": __version__})


class Relay(Protocol):
    """What a connection needs in order to stand in for another client, as the gateway's connections do."""

    client: ClientIdentity

    async def answer(self, method: str, params: Json) -> Json:
        """Returns the client's answer to a server's request. Raises `RpcError`."""

    def take_notification(self, method: str, params: Json) -> None:
        """Notifications are given in the order in which they arrive, and before any reply that follows them.

        This may be called by the event loop itself, outside any task.
        """


def is_complete(result: Json) -> bool:
    """Whether a result is more than a request for input. Some servers write null for each field that they leave out."""
    return result.get("resultType") in (None, "complete")


def is_final(result: Json) -> bool:
    """Whether a result of `tools/call` is the tool's own, and neither a task nor a request for input."""
    return result.get("task") is None and is_complete(result)


def is_past_last_page(cursor: object, entries: list[Any], earlier_entries: list[Any]) -> bool:
    """Whether the entries that a cursor led to show that the page before them was the last.

    An empty cursor is as valid as any. But some servers put one on their last page, and answer it with their first
    page again. Many clients stop at an empty cursor, so those servers work for them.
    """
    return cursor == "" and set(map(repr, entries)) <= set(map(repr, earlier_entries))


def as_object(value: Any) -> Json:
    """The value if it is a JSON object, and otherwise an empty object."""
    return value if isinstance(value, dict) else {}
