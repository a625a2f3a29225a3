"""The stdio transport.

The SDK's own hides the exit code, leaves grandchildren running, has no size limit, and waits for the timeout
when a grandchild holds a dead child's pipe.
"""

import asyncio
import json
import os
import stat
import sys
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

import anyio
from mcp.client._transport import TransportStreams
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCMessage, jsonrpc_message_adapter

from crux_local import limits
from crux_local.runtime.client.channel import ServerChannel, message_too_deep, message_too_large
from crux_local.runtime.client.launch import (
    StderrTail,
    environment_advice,
    exit_failure,
    find_program,
    launch_failure,
    stdout_noise,
)
from crux_local.runtime.client.shutdown import shut_down, watchdog
from crux_local.runtime.client.streams import PipeStream, as_line
from crux_local.runtime.failure import Failure
from crux_local.runtime.transports import Stdio
from crux_local.surrogates import replace_lone_surrogates

STDIN, STDOUT, STDERR = 0, 1, 2
# How long to wait, after an exit or the end of stdout, for the other and for the last output.
_LAST_WORDS_SECS = 0.25
_LONGEST_NOISE = 16 * 1024
# With more messages than this unread, the child is made to wait.
_BACKLOG = 256
_BACKLOG_SECS = 0.01


def _message(text: str) -> JSONRPCMessage | None:
    try:
        return jsonrpc_message_adapter.validate_python(json.loads(text), by_name=False)
    except ValueError:
        return None


class _Stdin(PipeStream):
    def __init__(self, pipe: Any):
        self._pipe: asyncio.WriteTransport = pipe

    async def send(self, item: SessionMessage, /) -> None:
        if not self._pipe.is_closing():  # otherwise the exit is about to be reported, with its code
            self._pipe.write(as_line(item))


class StdioChannel(ServerChannel, asyncio.SubprocessProtocol):
    _process: asyncio.SubprocessTransport

    def __init__(self, transport: Stdio, name: str):
        super().__init__()
        self._transport, self._name = transport, name
        self._line, self._stderr = bytearray(), StderrTail()
        self._noise: str | None = None
        self._open_pipes = {STDOUT, STDERR}
        self._exited = asyncio.Event()
        # A second handle on the child's stdin, by which to see what is left in the pipe even after it has exited.
        self._stdin_handle: int | None = None
        self._left_input_unread = True

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[TransportStreams]:
        transport = self._transport
        if sys.platform == "win32":  # no process groups there; the SDK uses a Job Object
            parameters = StdioServerParameters(
                command=transport.command, args=list(transport.args), env=transport.environment(), cwd=transport.cwd
            )
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                async with stdio_client(parameters, nowhere) as streams:
                    yield streams
            return
        self._inbox, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](inf)
        with self._inbox, incoming:
            with anyio.CancelScope(shield=True):
                await self._start()
            stdin: Any = self._process.get_pipe_transport(STDIN)
            with watchdog(self._process.get_pid()):
                try:
                    if not stdin.is_closing():
                        # uvloop gives a child a socket where asyncio gives it a pipe.
                        writing_end = stdin.get_extra_info("pipe") or stdin.get_extra_info("socket")
                        self._stdin_handle = os.dup(writing_end.fileno())
                    yield incoming, _Stdin(stdin)
                finally:
                    self._release_stdin_handle()
                    with anyio.CancelScope(shield=True):
                        self.ended.set()
                        self.cleanup_step, self.cleanup_failure = await shut_down(self._process, self._exited)

    async def _start(self) -> None:
        transport = self._transport
        env = transport.environment()
        if "\0" in "".join([transport.command, transport.cwd or "", *transport.args, *env, *env.values()]):
            summary = "its command, arguments or environment hold a NUL character"
            raise Failure("not_executable", summary, "Remove it. A file saved as UTF-16 is the usual source.")
        program = find_program(transport, self._name, env.get("PATH", os.defpath))
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, program, *transport.args, env=env, cwd=transport.cwd, start_new_session=True
            )
        except OSError as error:
            raise launch_failure(error, program, self._name) from None
        except UnicodeEncodeError as error:
            summary = f"its command, arguments or environment hold a character that {error.encoding} cannot encode"
            raise Failure("not_executable", summary, "Remove it, or run Crux in a UTF-8 locale.") from None

    def has_unread_input(self) -> bool:
        if self._stdin_handle is None:
            return self._left_input_unread
        import fcntl  # Windows has neither.
        import termios

        status = os.fstat(self._stdin_handle)
        if stat.S_ISSOCK(status.st_mode):
            # Only Linux tells how much of what was sent to a socket is still unread.
            return sys.platform == "linux" and any(fcntl.ioctl(self._stdin_handle, termios.TIOCOUTQ, bytes(4)))
        # Linux answers the first for a pipe's writing end, and macOS the second.
        waiting = fcntl.ioctl(self._stdin_handle, termios.FIONREAD, bytes(4))
        return any(waiting) or status.st_size > 0

    def _release_stdin_handle(self) -> None:
        if self._stdin_handle is not None:
            self._left_input_unread = self.has_unread_input()
            os.close(self._stdin_handle)
            self._stdin_handle = None

    def connection_made(self, transport: Any) -> None:
        self._process = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == STDERR:
            self._stderr.add(data)
            return
        for index, piece in enumerate(data.split(b"\n")):
            if self.failure or self.ended.is_set():
                return
            if index:
                self._take_line()
            self._line += piece
            if len(self._line) > limits.MCP_MESSAGE_BYTES:
                self._line.clear()
                self.fail(message_too_large())
        self._hold_back()

    def _hold_back(self) -> None:
        """Reads stdout only as fast as the session takes it, or a flood of messages would fill the memory."""
        pipe: Any = self._process.get_pipe_transport(STDOUT)
        is_live = not (self._exited.is_set() or self.ended.is_set())
        if is_live and self._inbox.statistics().current_buffer_used > _BACKLOG:
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(_BACKLOG_SECS, self._hold_back)
        else:
            pipe.resume_reading()

    def _take_line(self) -> None:
        line = replace_lone_surrogates(bytes(self._line)).decode(errors="replace").strip()
        self._line.clear()
        if "{" not in line:
            self._noise = self._noise or line[:_LONGEST_NOISE] or None
            return
        try:
            message = _message(line)
            if message is None:
                # Text printed without a newline ends up in front of the next message.
                starts = sorted(line.find(f'{{"{key}"') for key in ("jsonrpc", "result", "id", "method"))
                found = ((start, _message(line[start:])) for start in starts if start > 0)
                start, message = next((pair for pair in found if pair[1]), (len(line), None))
                self._noise = self._noise or line[:start][:_LONGEST_NOISE]
        except RecursionError:
            self.fail(message_too_deep())
            return
        if message is not None:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                self._inbox.send_nowait(SessionMessage(message))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        # A line that we cut short by closing is no noise.
        if fd == STDOUT and not (self.failure or self.ended.is_set()):
            self._take_line()
        self._report_exit_soon()

    def process_exited(self) -> None:
        self._exited.set()
        self._report_exit_soon()

    def _report_exit_soon(self) -> None:
        if self._exited.is_set() and not self._open_pipes:
            self._report_exit()
        elif self._exited.is_set() or STDOUT not in self._open_pipes:
            asyncio.get_running_loop().call_later(_LAST_WORDS_SECS, self._report_exit)

    def _report_exit(self) -> None:
        if self.ended.is_set():
            return
        failure = exit_failure(self._process.get_returncode())
        failure.fix += environment_advice(self._transport, self._stderr.scrubbed(()))
        self.fail(failure)

    def fail(self, failure: Failure) -> None:
        # The session ends when it has read what arrived before this, which may be a reply.
        self.failure = self.failure or failure
        self._inbox.close()

    def stderr_tail(self, private_values: Collection[str]) -> str:
        return self._stderr.scrubbed(private_values)

    def take_warning(self) -> Failure | None:
        sample, self._noise = self._noise, None
        return None if sample is None else stdout_noise(sample)
