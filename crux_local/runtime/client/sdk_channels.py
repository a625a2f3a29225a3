"""Channels over the SDK's transports: their base class, a server in this process, and stdio on Windows."""

import logging
import os
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
from mcp import StdioServerParameters, stdio_client
from mcp.client import Transport
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp.types import jsonrpc_message_adapter

from crux_local.runtime.client.channel import JsonRpcMessage, ServerChannel
from crux_local.runtime.protocol import Json
from crux_local.runtime.transports import Stdio

# The SDK logs reply bodies. Without a handler, Python would print them to the terminal.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class SdkChannel(ServerChannel):
    @abstractmethod
    def _sdk_transport(self) -> Transport: ...

    def _headers_for(self, message: Json, input_schema: Any) -> dict[str, str]:
        return {}

    async def _run_transport(self) -> None:
        async with self._sdk_transport() as (incoming, outgoing):
            self._outgoing = outgoing
            async with outgoing, incoming, anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, incoming)
                await self._stay_open()
                tasks.cancel_scope.cancel()

    async def _read(self, incoming: AsyncIterable[SessionMessage | Exception]) -> None:
        with suppress(anyio.ClosedResourceError):
            async for item in incoming:
                # An exception stands for a message that could not be parsed, and belongs to no request.
                if isinstance(item, SessionMessage):
                    self._receive_from_sdk(item)
        # Requests in flight fail only once the transport has closed, since it may then raise the reason.
        self.ended.set()

    def _receive_from_sdk(self, item: SessionMessage) -> None:
        self._receive(msgspec.convert(item.message, JsonRpcMessage, from_attributes=True))

    async def _send(self, message: Json, input_schema: Any = None) -> None:
        headers = self._headers_for(message, input_schema)
        metadata = ClientMessageMetadata(headers=headers) if headers else None
        parsed = jsonrpc_message_adapter.validate_python(message)
        # If the stream is closed then the channel is ending, which fails the request.
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._outgoing.send(SessionMessage(parsed, metadata))


class InProcessChannel(SdkChannel):
    """Runs a fixture's server object in this process."""

    def __init__(self, server: Any):
        super().__init__()
        self._server = server

    def _sdk_transport(self) -> Transport:
        # This is our only import of a private module of the SDK. An `MCPServer` has no public way to be run on a
        # pair of streams, and `mcp.Client` would parse its replies. The tests of fixtures fail if the class moves.
        from mcp.client._memory import InMemoryTransport

        return InMemoryTransport(self._server)


class WindowsStdioChannel(SdkChannel):
    """Windows has no process groups, so the SDK runs the child there, in a Job Object."""

    # The SDK does not say whether the child has started, or why it ended.
    can_be_probed = False

    def __init__(self, transport: Stdio):
        super().__init__()
        self._transport = transport

    @asynccontextmanager
    async def _sdk_transport(self) -> AsyncIterator[Any]:
        transport = self._transport
        parameters = StdioServerParameters(
            command=transport.command, args=list(transport.args), env=transport.environment(), cwd=transport.cwd
        )
        with Path(os.devnull).open("w") as stderr:
            async with stdio_client(parameters, stderr) as streams:
                yield streams
