"""Carries copies of the traffic from the relay to the recording process.

The recording has a process of its own, so that no lock, huge message or fault there can hold up a message. The relay
only ever appends to a list. This module imports little, because a server's start waits for it.
"""

import marshal
import os
import subprocess
import sys
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, Literal

from crux_local.subprocesses import python_command

# A copy of kind `client`, `server` or `stderr` holds bytes that were read from there. The other kinds hold:
# `start`         the settings of the recording, as a dict
# `client_left`   how the client ended the connection: `stdin`, or a signal such as `sigterm`
# `server_left`   nothing. The server has closed its stdout or exited, so the client's leaving is no longer the cause.
# `exit`          the server's exit status
# `no_launch`     the errno with which the server could not be started
# `token`         a credential that was sent to the server, and must be masked in what is captured
# `failure`       the id of a request that got no answer over HTTP, and why, as the fields of a `Failure`
# `closed`        how an HTTP session was ended, and the fields of a `Failure` if that failed
# `gap`           nothing. It stands for copies that were dropped.
CopyKind = Literal[
    "client",
    "server",
    "stderr",
    "start",
    "client_left",
    "server_left",
    "exit",
    "no_launch",
    "token",
    "failure",
    "closed",
    "gap",
]
# A copy's kind, its time in Unix nanoseconds, and its value. It is a plain tuple because `marshal` takes no classes.
Copy = tuple[CopyKind, int, Any]

# This much may wait for the recording. Beyond it, copies are dropped and the traffic goes on.
BACKLOG_BYTES = 32 * 1024 * 1024
# Python needs about this much memory for a copy, besides its bytes.
_OVERHEAD_BYTES = 128
# Copies are sent on at once, so that a client that kills the relay after its last call loses nothing. In a burst of
# this many batches within this time, they are gathered for a while, since large batches cost less and compress better.
_BURST_BATCHES = 30
_BURST_SECONDS = 2.0
_GATHER_SECONDS = 0.05
# A recording that needs longer than this to finish does so after the tap has exited.
_LINGER_SECONDS = 1.0


class Copies:
    """The relay's end of the pipe. Any thread may add copies. No method raises, and only `finish` waits."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._lock = threading.Lock()
        self._gathered: list[Copy] = [("start", time.time_ns(), settings)]
        self._gathered_bytes = 0
        self._backlog_bytes = 0
        self._is_finished = False
        self._has_gathered = threading.Event()
        self._has_gathered.set()
        # This holds compressed batches, and None after the last.
        self._batches: SimpleQueue[bytes | None] = SimpleQueue()
        self._recording_ended = threading.Event()

    def start(self) -> None:
        for work in (self._pack_batches, self._deliver_batches):
            threading.Thread(target=work, daemon=True).start()

    def add(self, kind: CopyKind, data: bytes) -> None:
        size = len(data) + _OVERHEAD_BYTES
        with self._lock:
            if self._backlog_bytes + self._gathered_bytes + size <= BACKLOG_BYTES:
                self._gathered.append((kind, time.time_ns(), data))
                self._gathered_bytes += size
            elif not self._gathered or self._gathered[-1][0] != "gap":
                self._gathered.append(("gap", time.time_ns(), None))
        if not self._has_gathered.is_set():
            self._has_gathered.set()

    def note(self, kind: CopyKind, value: Any) -> None:
        """Adds an event, such as the server's exit. Events are rare and small, so they are never dropped."""
        with self._lock:
            self._gathered.append((kind, time.time_ns(), value))
        self._has_gathered.set()

    def finish(self) -> None:
        with self._lock:
            self._is_finished = True
        self._has_gathered.set()
        self._recording_ended.wait(_LINGER_SECONDS)

    def _pack_batches(self) -> None:
        sent_at: deque[float] = deque(maxlen=_BURST_BATCHES)
        is_finished = False
        while not is_finished:
            self._has_gathered.wait()
            self._has_gathered.clear()
            with self._lock:
                copies = self._gathered
                size = self._gathered_bytes
                self._gathered = []
                self._gathered_bytes = 0
                self._backlog_bytes += size
                is_finished = self._is_finished
            batch = _compress(copies)
            del copies
            with self._lock:
                self._backlog_bytes += len(batch) - size
            self._batches.put(batch)
            sent_at.append(time.monotonic())
            is_burst = len(sent_at) == _BURST_BATCHES and sent_at[-1] - sent_at[0] < _BURST_SECONDS
            if is_burst and not self._is_finished:
                time.sleep(_GATHER_SECONDS)
        self._batches.put(None)

    def _deliver_batches(self) -> None:
        try:
            recording = _start_recording()
            assert recording.stdin is not None
            threading.Thread(target=self._pass_on_warnings, args=(recording,), daemon=True).start()
            for batch in iter(self._batches.get, None):
                marshal.dump(batch, recording.stdin)
                recording.stdin.flush()
                with self._lock:
                    self._backlog_bytes -= len(batch)
            recording.stdin.close()
        except OSError:
            log_to_stderr("the recording has stopped. The server is not affected.")
            self._recording_ended.set()
            with self._lock:
                # From here on there is no room for any copy.
                self._backlog_bytes += BACKLOG_BYTES
            for _ in iter(self._batches.get, None):
                pass

    def _pass_on_warnings(self, recording: subprocess.Popen[bytes]) -> None:
        """The recording cannot share the relay's stderr, because a client waits for that to close."""
        for line in recording.stdout or ():
            log_to_stderr(line.decode(errors="replace").strip())
        self._recording_ended.set()
        recording.wait()


def log_to_stderr(text: str) -> None:
    """Writes to stderr, which editors keep in the server's log."""
    with suppress(OSError):
        os.write(2, f"crux tap: {text}\n".encode(errors="replace"))


def _start_recording() -> subprocess.Popen[bytes]:
    creation_flags = 0
    if sys.platform == "win32":
        creation_flags = subprocess.CREATE_NO_WINDOW | subprocess.BELOW_NORMAL_PRIORITY_CLASS
    recording = subprocess.Popen(
        python_command("crux_local.tap"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # A client may end our whole process group, and that ending is worth recording.
        start_new_session=True,
        creationflags=creation_flags,
    )
    if sys.platform != "win32":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, recording.pid, os.nice(0) + 10)
    return recording


class Inbox:
    """The recording's end of the pipe. It reads batches as they come, so that they outlive a relay that exits."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.relay_has_gone = threading.Event()
        self._batches: SimpleQueue[bytes | None] = SimpleQueue()
        # Only one thread changes each of these counts, so they need no lock.
        self._received_bytes = 0
        self._taken_bytes = 0
        threading.Thread(target=self._receive, args=(pipe,), daemon=True).start()

    def _receive(self, pipe: IO[bytes]) -> None:
        with suppress(EOFError):
            while True:
                batch = marshal.load(pipe)
                if self._received_bytes - self._taken_bytes > BACKLOG_BYTES:
                    batch = _without_traffic(batch)
                self._received_bytes += len(batch)
                self._batches.put(batch)
        self.relay_has_gone.set()
        self._batches.put(None)

    def take(self, seconds: float | None = None) -> list[Copy] | None:
        """Returns the next batch, an empty list if the time passes first, or None after the relay's last batch."""
        try:
            batch = self._batches.get(timeout=seconds)
        except Empty:
            return []
        if batch is None:
            return None
        self._taken_bytes += len(batch)
        return _decompress(batch)


def _without_traffic(batch: bytes) -> bytes:
    """Keeps the events of a batch, and puts a gap in place of the bytes that were copied."""
    events = [(kind, at, value) for kind, at, value in _decompress(batch) if not isinstance(value, bytes)]
    return _compress([("gap", time.time_ns(), None), *events])


def _compress(copies: list[Copy]) -> bytes:
    """JSON-RPC shrinks to a tenth, so a burst of calls or a locked database costs little memory."""
    return zlib.compress(marshal.dumps(copies), level=1)


def _decompress(batch: bytes) -> list[Copy]:
    copies: list[Copy] = marshal.loads(zlib.decompress(batch))
    return copies
