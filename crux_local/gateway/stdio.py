"""Serves one client over stdin and stdout."""

import asyncio
import io
import logging
import os
import stat
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import anyio.to_thread
import msgspec

from crux_local import limits
from crux_local.gateway.client_connection import ClientConnection
from crux_local.gateway.messages import RequestId, decode_message, error_reply, too_long_error
from crux_local.gateway.session_manager import SessionManager
from crux_local.runtime.protocol import Json, RpcError

logger = logging.getLogger(__name__)

_LAST_REPLY_SECS = 5
_LAST_WRITE_SECS = 2


class _LossyLog(io.FileIO):
    """Stderr, dropping what cannot be written. A full or closed log must not fail a hook that prints."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


@dataclass(frozen=True)
class ClientPipes:
    """The stdin and stdout that the client gave this process."""

    incoming: BinaryIO
    outgoing: BinaryIO

    @classmethod
    def claim(cls) -> "ClientPipes":
        """Takes the pipes over, so that a `print` in a hook goes to stderr and nothing else reads from the client."""
        pipes = cls(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        with open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr = io.TextIOWrapper(
            _LossyLog(2, "w", closefd=False), "utf-8", "backslashreplace", line_buffering=True
        )
        return pipes


def _is_pipe(file: BinaryIO) -> bool:
    mode = os.fstat(file.fileno()).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


class _MessageReceiver(asyncio.Protocol):
    """Hands on each line in the same turn of the event loop in which it arrives. Every turn adds to a call's time."""

    def __init__(self, connection: ClientConnection, sender: "_MessageSender"):
        self.ended = asyncio.Event()
        self.first_request: asyncio.Task[None] | None = None
        self._connection = connection
        self._sender = sender
        self._line = bytearray()
        self._is_too_long = False

    def data_received(self, data: bytes) -> None:
        for index, piece in enumerate(data.split(b"\n")):
            if index:
                self._take_line()
            self._line += piece
            if len(self._line) > limits.MCP_MESSAGE_BYTES:
                self._line.clear()
                self._is_too_long = True

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def _take_line(self) -> None:
        line = bytes(self._line)
        self._line.clear()
        if self._is_too_long:  # This is the end of that line, and no message of its own.
            self._is_too_long = False
            logger.warning("%s", too_long_error().message)
            self._sender.write(error_reply(None, too_long_error()))
            return
        try:
            task = self._connection.receive(decode_message(line))
            if self.first_request is None:
                self.first_request = task
        except RpcError as error:
            # Stray text gets no reply, as from other servers. A request that cannot be read has a client waiting.
            if b'"method"' in line:
                self._sender.write(error_reply(None, error))

    async def read(self, file: BinaryIO) -> None:
        """Reads until the file ends."""
        if not _is_pipe(file):
            while line := await anyio.to_thread.run_sync(file.readline, abandon_on_cancel=True):
                self.data_received(line)
            return
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: self, file)
        with closing(pipe):
            await self.ended.wait()


class _MessageSender(asyncio.Protocol):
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


async def serve_stdio(manager: SessionManager, pipes: ClientPipes) -> None:
    """Serves until the client closes stdin."""
    outgoing = _MessageSender(pipes.outgoing)
    if _is_pipe(pipes.outgoing):
        await asyncio.get_running_loop().connect_write_pipe(lambda: outgoing, pipes.outgoing)
    connection = ClientConnection(manager, outgoing.write)
    try:
        incoming = _MessageReceiver(connection, outgoing)
        await incoming.read(pipes.incoming)
        incoming.data_received(b"\n")  # The last message may lack its line end.
        if incoming.first_request:  # People try a server by piping a handshake into it.
            await asyncio.wait([incoming.first_request], timeout=_LAST_REPLY_SECS)
        with anyio.move_on_after(_LAST_WRITE_SECS):
            await outgoing.drained.wait()
    finally:
        await connection.close()
