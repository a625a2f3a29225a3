"""What a session needs from a transport."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from typing import Any

from mcp.client._memory import InMemoryTransport
from mcp.client._transport import TransportStreams

from crux_local import limits
from crux_local.runtime.failure import Failure, too_large


def message_too_large() -> Failure:
    return too_large(f"it sent a message over the limit of {limits.MCP_MESSAGE_BYTES // limits.MIB} MiB")


def message_too_deep() -> Failure:
    return too_large(f"it sent a message {limits.TooDeep()}")


class ServerChannel(ABC):
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        # Why it ended, unless we ended it.
        self.failure: Failure | None = None
        self.cleanup_step: str | None = None
        self.cleanup_failure: Failure | None = None

    @abstractmethod
    def streams(self) -> AbstractAsyncContextManager[TransportStreams]: ...

    def fail(self, failure: Failure) -> None:
        """End the connection, and every request in flight with it."""
        self.failure = self.failure or failure
        self.ended.set()

    def has_unread_input(self) -> bool:
        """Whether a child has yet to read what it was sent, or ended without reading it."""
        return False

    def stderr_tail(self, private_values: Collection[str]) -> str:
        return ""

    def take_warning(self) -> Failure | None:
        return None


class InProcessChannel(ServerChannel):
    def __init__(self, server: Any):
        super().__init__()
        self._server = server

    def streams(self) -> AbstractAsyncContextManager[TransportStreams]:
        return InMemoryTransport(self._server)
