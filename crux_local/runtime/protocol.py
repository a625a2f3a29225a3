"""What a connection needs in order to stand in for another client, as each of the gateway's does."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from crux_local.errors import CruxError

Json = dict[str, Any]


class RpcError(CruxError):
    """A JSON-RPC error on its way from one side to the other."""

    def __init__(self, code: int, message: str, data: Any = None):
        super().__init__(f"JSON-RPC error {code}")
        self.code, self.message, self.data = code, message, data

    def as_json(self) -> Json:
        error = {"code": self.code, "message": self.message}
        return error if self.data is None else error | {"data": self.data}


@dataclass(frozen=True)
class ClientIdentity:
    """What a client says of itself. A server is told the same."""

    protocol_version: str
    info: Json
    capabilities: Json = field(default_factory=dict)


class Relay(Protocol):
    client: ClientIdentity

    async def answer(self, method: str, params: Json) -> Json:
        """The client's answer to a server's request. Raises `RpcError`."""

    def take_notification(self, method: str, params: Json) -> None:
        """Called in the order in which they arrive, and before any reply that follows them."""
