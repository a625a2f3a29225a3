"""The stdio transport: starts a child process, exchanges lines with it, and ends it and all that it started.

The SDK's own hides the exit code, leaves grandchildren running, has no size limit, and waits for the timeout
when a grandchild holds a dead child's pipe.
"""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec

from crux_local import limits
from crux_local.runtime.client import launch
from crux_local.runtime.client.channel import JsonRpcMessage, ServerChannel
from crux_local.runtime.client.rpc_failures import malformed_reply, message_too_deep, message_too_large
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import Json, as_object
from crux_local.runtime.transports import Stdio
from crux_local.surrogates import replace_lone_surrogates

_STDIN = 0
_STDOUT = 1
_STDERR = 2
# How long each step of ending a child may take.
GRACE_SECS = 1.5
# How long to wait, after an exit or the end of stdout, for the other and for the last output.
_LAST_OUTPUT_SECS = 0.25
_LONGEST_NOISE = 16 * 1024
# `read` returns when this process ends, however it ends, because the system then closes our end of the pipe.
_WATCHDOG = 'read -r nothing; sleep 1; kill -s TERM -- "-$1" && sleep 1 && kill -s KILL -- "-$1"'


class StdioChannel(ServerChannel, asyncio.SubprocessProtocol):
    _process: asyncio.SubprocessTransport
    _stdin: asyncio.WriteTransport

    def __init__(self, transport: Stdio, name: str):
        """`name` is the command in a form that is safe to show."""
        super().__init__()
        self._transport = transport
        self._name = name
        self._line = bytearray()
        self._stderr = launch.StderrTail()
        # The first text on stdout that was no message, until `take_warning` reports it.
        self._noise: str | None = None
        self._open_pipes = {_STDOUT, _STDERR}
        self._exited = asyncio.Event()
        # A second handle on the child's stdin, by which to see what is left in the pipe even after it has exited.
        self._stdin_handle: int | None = None
        self._left_input_unread = True

    async def _run_transport(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._start_process()
        with _watchdog(self._process.get_pid()):
            try:
                if not self._stdin.is_closing():
                    # uvloop gives a child a socket where asyncio gives it a pipe.
                    writing_end = self._stdin.get_extra_info("pipe") or self._stdin.get_extra_info("socket")
                    self._stdin_handle = os.dup(writing_end.fileno())
                await self._stay_open()
            finally:
                self._release_stdin_handle()
                self.ended.set()
                with anyio.CancelScope(shield=True):
                    await self._end_process()

    async def _start_process(self) -> None:
        transport = self._transport
        env = transport.environment()
        if "\0" in "".join([transport.command, transport.cwd or "", *transport.args, *env, *env.values()]):
            summary = "its command, arguments or environment hold a NUL character"
            raise Failure("not_executable", summary, "Remove it. A file saved as UTF-16 is the usual source.")
        program = launch.find_program(transport, self._name, env.get("PATH", os.defpath))
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, program, *transport.args, env=env, cwd=transport.cwd, start_new_session=True
            )
        except OSError as error:
            raise launch.launch_failure(error, program, self._name) from None
        except UnicodeEncodeError as error:
            summary = f"its command, arguments or environment hold a character that {error.encoding} cannot encode"
            raise Failure("not_executable", summary, "Remove it, or run Crux in a UTF-8 locale.") from None

    async def _end_process(self) -> None:
        """Closes stdin, and then signals the process group for as long as any of it runs."""
        group = self._process.get_pid()
        self.cleanup_step = "exited" if self._exited.is_set() else "stdin"
        try:
            self._stdin.close()
            with anyio.move_on_after(GRACE_SECS):
                await self._exited.wait()
            for stop_signal in (signal.SIGTERM, signal.SIGKILL):
                if self._exited.is_set() and not _is_running(group):
                    return
                self.cleanup_step = stop_signal.name.lower()
                _signal_group(group, stop_signal)
                with anyio.move_on_after(GRACE_SECS):
                    await self._exited.wait()
                    while _is_running(group):
                        await anyio.sleep(0.02)
            if _is_running(group):
                fix = f"Look at process group {group}. It may be stuck in the kernel."
                self.cleanup_failure = Failure("timeout", "a process outlived SIGKILL", fix)
        except BaseException:  # The event loop itself is being torn down.
            _signal_group(group, signal.SIGKILL)
            raise
        finally:
            self._process.close()

    async def _send(self, message: Json, input_schema: Any = None) -> None:
        # If the pipe is closed then the exit is about to be reported, with its code.
        if self._stdin.is_closing():
            return
        # Our answers to a server that keeps asking, and never reads, would otherwise fill our memory.
        if "method" not in message and self._stdin.get_write_buffer_size() > limits.MCP_MESSAGE_BYTES:
            return
        self._stdin.write(msgspec.json.encode(message) + b"\n")

    def has_unread_input(self) -> bool:
        if self._stdin_handle is None:
            return self._left_input_unread
        import fcntl  # Windows has neither of these modules.
        import termios

        status = os.fstat(self._stdin_handle)
        if stat.S_ISSOCK(status.st_mode):
            # Only Linux tells how much of what was sent to a socket is still unread.
            return sys.platform == "linux" and any(fcntl.ioctl(self._stdin_handle, termios.TIOCOUTQ, bytes(4)))
        # For the writing end of a pipe, Linux answers FIONREAD and macOS gives a size.
        waiting = fcntl.ioctl(self._stdin_handle, termios.FIONREAD, bytes(4))
        return any(waiting) or status.st_size > 0

    def _release_stdin_handle(self) -> None:
        if self._stdin_handle is not None:
            self._left_input_unread = self.has_unread_input()
            os.close(self._stdin_handle)
            self._stdin_handle = None

    def stderr_tail(self, private_values: Collection[str]) -> str:
        return self._stderr.scrubbed(private_values)

    def take_warning(self) -> Failure | None:
        sample = self._noise
        self._noise = None
        return None if sample is None else launch.stdout_noise(sample)

    def connection_made(self, transport: Any) -> None:
        self._process = transport
        self._stdin = transport.get_pipe_transport(_STDIN)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        """Each message is handled before more is read, so a flood waits in the child and not in our memory."""
        if fd == _STDERR:
            self._stderr.add(data)
            return
        for index, piece in enumerate(data.split(b"\n")):
            if self.ended.is_set():
                return
            if index > 0:
                self._take_line()
            self._line += piece
            if len(self._line) > limits.MCP_MESSAGE_BYTES:
                self._line.clear()
                self.fail(message_too_large())

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        # A line that we cut short by closing is no noise.
        if fd == _STDOUT and not self.ended.is_set():
            self._take_line()
        self._report_exit_soon()

    def process_exited(self) -> None:
        self._exited.set()
        self._report_exit_soon()

    def _take_line(self) -> None:
        line = replace_lone_surrogates(bytes(self._line)).decode(errors="replace").strip()
        self._line.clear()
        try:
            noise, messages = _split_line(line)
            if not messages:
                self._fail_malformed_reply(line)
        except RecursionError:
            self.fail(message_too_deep())
            return
        if noise and self._noise is None:
            self._noise = noise[:_LONGEST_NOISE]
        for message in messages:
            self._receive(message)

    def _fail_malformed_reply(self, line: str) -> None:
        """If the line was meant as the reply to a request, no better reply will come, so the request fails now."""
        if '"jsonrpc"' not in line:
            return
        try:
            reply = as_object(json.loads(line))
        except ValueError:
            return
        pending = self._find_pending(reply.get("id"))
        if pending and "jsonrpc" in reply and "method" not in reply:
            self.settle_request(reply["id"], malformed_reply(pending.method))

    def _report_exit_soon(self) -> None:
        if self._exited.is_set() and not self._open_pipes:
            self._report_exit()
        elif self._exited.is_set() or _STDOUT not in self._open_pipes:
            asyncio.get_running_loop().call_later(_LAST_OUTPUT_SECS, self._report_exit)

    def _report_exit(self) -> None:
        if self.ended.is_set():
            return
        failure = launch.exit_failure(self._process.get_returncode())
        failure.fix += launch.environment_advice(self._transport, self._stderr.scrubbed(()))
        self.fail(failure)


def _split_line(line: str) -> tuple[str, list[JsonRpcMessage]]:
    """Returns the stray text of a line, and its messages. Text printed without a newline runs into a message."""
    if "{" not in line:
        return line, []
    messages = _parse_messages(line)
    if messages:
        return "", messages
    starts = [line.find(f'{{"{key}"') for key in ("jsonrpc", "result", "id", "method")]
    for start in sorted(start for start in starts if start > 0):
        messages = _parse_messages(line[start:])
        if messages:
            return line[:start], messages
    return line, []


def _parse_messages(text: str) -> list[JsonRpcMessage]:
    """Returns no messages for text that is not JSON-RPC. MCP 2025-03-26 lets a server send several as a batch."""
    try:
        # Unlike msgspec's parser, `json` takes the NaN and Infinity that Python servers write.
        value = json.loads(text)
    except ValueError:
        return []
    messages = []
    for member in value if isinstance(value, list) else [value]:
        try:
            messages.append(msgspec.convert(member, JsonRpcMessage, strict=False))
        except msgspec.ValidationError:
            continue  # One malformed member must not cost the rest of its batch.
    return messages


@contextmanager
def _watchdog(group: int) -> Iterator[None]:
    """Ends the process group if this process dies inside the block, as by SIGKILL, with no chance to end it itself.

    Linux's PR_SET_PDEATHSIG would not do. It misses grandchildren, such as the server under `npx`, and it fires
    when the thread that started the child ends.
    """
    try:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "crux-watchdog", str(group)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            # In our own process group, the shell would be killed along with us.
            start_new_session=True,
        )
    except OSError:  # Some containers have no shell, and a server is still of use there.
        shell = None
    try:
        yield
    finally:
        if shell:
            shell.kill()
            shell.communicate()


def _signal_group(group: int, number: int) -> bool:
    """Returns whether the group exists."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS raises the latter for a group of zombies.
        return False
    return True


def _is_running(group: int) -> bool:
    if not _signal_group(group, 0):
        return False
    # Linux counts zombies as members of the group, and in a container nothing may ever reap an orphan.
    states = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError, ValueError):
            # The state, the parent and the group follow the program's name, which is in parentheses.
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[2]) == group:
                states.add(fields[0])
    return states != {b"Z"}
