"""Serves one client over stdin and stdout."""

import asyncio
import io
import logging
import os
import stat
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import anyio.to_thread
import msgspec

from crux_local import limits
from crux_local.gateway.client_connection import ClientConnection
from crux_local.gateway.messages import RequestId, decode, error_reply, too_long
from crux_local.gateway.server import GatewayServer
from crux_local.runtime.relay import Json, RpcError

logger = logging.getLogger(__name__)

_LAST_WRITE_SECS = 2


class _Log(io.FileIO):
    """A log that is full or closed loses lines. It must not fail the hook that prints, and with it the call."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


@dataclass(frozen=True)
class Wire:
    incoming: BinaryIO
    outgoing: BinaryIO

    @classmethod
    def claim(cls) -> "Wire":
        """From now on a `print`, as in a hook, goes to stderr, and nothing else can read the client's messages."""
        wire = cls(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        with open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr = io.TextIOWrapper(
            _Log(2, "w", closefd=False), "utf-8", "backslashreplace", line_buffering=True
        )
        return wire


def _is_pipe(file: BinaryIO) -> bool:
    mode = os.fstat(file.fileno()).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


async def _lines_of_file(file: BinaryIO) -> AsyncIterator[bytes]:
    while line := await anyio.to_thread.run_sync(file.readline, abandon_on_cancel=True):
        yield line


async def _lines_of_pipe(file: BinaryIO, replies: "_Outgoing") -> AsyncIterator[bytes]:
    reader = asyncio.StreamReader(limits.MCP_MESSAGE_BYTES)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), file)
    is_too_long = False
    with suppress(ConnectionError):
        while not reader.at_eof():
            try:
                line = await reader.readuntil()
            except asyncio.IncompleteReadError as end:
                line = end.partial
            except asyncio.LimitOverrunError as overrun:
                await reader.readexactly(overrun.consumed)
                is_too_long = True
                continue
            if is_too_long:  # this is the end of that line, and no message of its own
                is_too_long = False
                logger.warning("%s", too_long().message)
                replies.write(error_reply(None, too_long()))
            else:
                yield line


class _Outgoing(asyncio.Protocol):
    def __init__(self, file: BinaryIO):
        self._file = file
        self._pipe: asyncio.WriteTransport | None = None
        self.drained = asyncio.Event()
        self.drained.set()

    def connection_made(self, transport: Any) -> None:
        self._pipe = transport
        transport.set_write_buffer_limits(0)

    def pause_writing(self) -> None:
        self.drained.clear()

    def resume_writing(self) -> None:
        self.drained.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def write(self, message: Json, _during: RequestId | None = None) -> None:
        line = msgspec.json.encode(message) + b"\n"
        if self._pipe is None:
            with suppress(OSError):  # The client has gone, and the end of stdin follows.
                self._file.write(line)
                self._file.flush()
            return
        # A server's notifications must not fill the memory while the client is not reading.
        has_room = "id" in message or self._pipe.get_write_buffer_size() < limits.MCP_MESSAGE_BYTES
        if has_room and not self._pipe.is_closing():
            self._pipe.write(line)


async def serve_stdio(server: GatewayServer, wire: Wire) -> None:
    """Until the client closes stdin."""
    outgoing = _Outgoing(wire.outgoing)
    if _is_pipe(wire.outgoing):
        await asyncio.get_running_loop().connect_write_pipe(lambda: outgoing, wire.outgoing)
    lines = _lines_of_pipe(wire.incoming, outgoing) if _is_pipe(wire.incoming) else _lines_of_file(wire.incoming)
    connection = ClientConnection(server, outgoing.write)
    try:
        async for line in lines:
            try:
                connection.receive(decode(line))
            except RpcError as error:
                # Stray text gets no reply, as from other servers. A request that cannot be read has a client waiting.
                if b'"method"' in line:
                    outgoing.write(error_reply(None, error))
        with anyio.move_on_after(_LAST_WRITE_SECS):
            await outgoing.drained.wait()
    finally:
        await connection.close()
