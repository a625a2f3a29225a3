"""Serves one client over stdin and stdout.

The SDK's own transport takes every message through a thread and two tasks, which is most of what a proxy adds.
"""

import asyncio
import io
import logging
import os
import stat
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

import anyio.to_thread
from mcp.server._malformed import check_request_id, error_reply
from mcp.server.lowlevel.server import Server
from mcp.server.runner import serve_loop
from mcp.shared.message import SessionMessage
from mcp_types import INVALID_REQUEST, ErrorData, JSONRPCError, jsonrpc_message_adapter
from pydantic import ValidationError

from crux_local import limits
from crux_local.runtime.wire.streams import PipeStream, as_line

logger = logging.getLogger(__name__)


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
                is_too_long, limit = False, limits.MCP_MESSAGE_BYTES // limits.MIB
                error = ErrorData(code=INVALID_REQUEST, message=f"a message over the limit of {limit} MiB was skipped")
                logger.warning("%s", error.message)
                await replies.send(SessionMessage(JSONRPCError(jsonrpc="2.0", id=None, error=error)))
            else:
                yield line


class _Outgoing(PipeStream, asyncio.Protocol):
    def __init__(self, file: BinaryIO):
        self._file = file
        self._pipe: asyncio.WriteTransport | None = None
        self._drained = asyncio.Event()
        self._drained.set()

    def connection_made(self, transport: Any) -> None:
        self._pipe = transport
        transport.set_write_buffer_limits(0)

    def pause_writing(self) -> None:
        self._drained.clear()

    def resume_writing(self) -> None:
        self._drained.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()

    async def send(self, item: SessionMessage, /) -> None:
        line = as_line(item)
        if self._pipe is None:
            self._file.write(line)
            self._file.flush()
        elif not self._pipe.is_closing():
            self._pipe.write(line)
            await self._drained.wait()


class _Incoming(PipeStream):
    def __init__(self, file: BinaryIO, replies: _Outgoing):
        self._lines = _lines_of_pipe(file, replies) if _is_pipe(file) else _lines_of_file(file)
        self._replies = replies
        self._peeked: list[SessionMessage] = []

    async def opens_with_handshake(self) -> bool:
        if first := await anext(self, None):
            self._peeked.append(first)
        return first is not None and getattr(first.message, "method", None) == "initialize"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        if self._peeked:
            return self._peeked.pop()
        while True:
            line = (await anext(self._lines)).decode(errors="replace")
            try:
                message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                check_request_id(message, line)
                return SessionMessage(message)
            except ValidationError as error:
                if reply := error_reply(line, error):
                    await self._replies.send(SessionMessage(reply))

    receive = __anext__


async def serve_stdio(server: Server[Any], wire: Wire) -> None:
    """Until the client closes stdin."""
    outgoing = _Outgoing(wire.outgoing)
    if _is_pipe(wire.outgoing):
        await asyncio.get_running_loop().connect_write_pipe(lambda: outgoing, wire.outgoing)
    incoming, options = _Incoming(wire.incoming, outgoing), server.create_initialization_options()
    if await incoming.opens_with_handshake():  # `run` serves either era, at the price of relaying each message
        await serve_loop(server, incoming, outgoing, lifespan_state=None, init_options=options)
    else:
        await server.run(incoming, outgoing, options)
