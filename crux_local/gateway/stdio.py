"""Serves one client over stdin and stdout.

The SDK's default goes through a thread for each read and write, which doubles the time that a call gains.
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
from typing import Any, BinaryIO

import anyio
import anyio.to_thread
from mcp.server.lowlevel.server import Server
from mcp.server.stdio import stdio_server

from crux_local import limits

logger = logging.getLogger(__name__)

_LAST_WRITE_SECS = 2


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
        sys.stdout = sys.stderr
        return wire


def _is_pollable(file: BinaryIO) -> bool:
    mode = os.fstat(file.fileno()).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


async def _lines_from_thread(file: BinaryIO) -> AsyncIterator[str]:
    """For a terminal or a file. A read that waits cannot be interrupted, so it is left behind on the way out."""
    while line := await anyio.to_thread.run_sync(file.readline, abandon_on_cancel=True):
        yield line.decode(errors="replace")


async def _lines(file: BinaryIO) -> AsyncIterator[str]:
    reader = asyncio.StreamReader(limits.MCP_MESSAGE_BYTES)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), file)
    with suppress(ConnectionError):
        while not reader.at_eof():
            try:
                line = await reader.readline()
            except ValueError:
                limit = limits.MCP_MESSAGE_BYTES // limits.MIB
                logger.warning("the client sent a message over the limit of %d MiB, which was skipped", limit)
                continue
            if line.strip():
                yield line.decode(errors="replace")


class _PipeWriter(asyncio.Protocol):
    """With the two methods of a file that the SDK uses."""

    def __init__(self) -> None:
        self._drained = asyncio.Event()
        self._drained.set()

    def connection_made(self, transport: Any) -> None:
        self._pipe: asyncio.WriteTransport = transport
        self._pipe.set_write_buffer_limits(0)

    def pause_writing(self) -> None:
        self._drained.clear()

    def resume_writing(self) -> None:
        self._drained.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()

    async def write(self, text: str) -> None:
        if not self._pipe.is_closing():
            self._pipe.write(text.encode())

    async def flush(self) -> None:
        await self._drained.wait()


async def serve_stdio(server: Server[Any], wire: Wire) -> None:
    """Until the client closes stdin."""
    stdin: Any = (_lines if _is_pollable(wire.incoming) else _lines_from_thread)(wire.incoming)
    stdout: Any
    if _is_pollable(wire.outgoing):
        _, stdout = await asyncio.get_running_loop().connect_write_pipe(_PipeWriter, wire.outgoing)
    else:
        stdout = anyio.wrap_file(io.TextIOWrapper(wire.outgoing, "utf-8", newline="\n"))
    with anyio.CancelScope() as scope:
        async with stdio_server(stdin, stdout) as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
            scope.deadline = anyio.current_time() + _LAST_WRITE_SECS  # a client that has left may read no more
