"""Stands in for a server on stdio, with the same bytes, environment, signals and exit status.

This module imports little, because the server's start waits for it.
"""

import errno
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NoReturn

from crux_local.tap.copies import Copies, CopyKind, log_to_stderr

_CHUNK_BYTES = 64 * 1024
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_OTHER_SIGNALS = ("SIGUSR1", "SIGUSR2")
# A process that the server left behind may hold its output open. The output is read for this many more ticks.
_LAST_TICKS = 20
_TICK_SECONDS = 0.025
_PR_SET_PDEATHSIG = 1


def relay(command: list[str], copies: Copies) -> NoReturn:
    """Starts the server, passes bytes until it exits, and exits in the same way."""
    try:
        server = _launch(command)
    except OSError as error:
        log_to_stderr(f"cannot start {command[0]}: {error.strerror}")
        copies.note("no_launch", error.errno)
        copies.start()
        copies.finish()
        # A shell exits with 127 for a missing command, and with 126 for a command that it cannot run.
        _exit_like(127 if error.errno == errno.ENOENT else 126)

    _forward_signals(server, copies)
    if sys.platform != "win32":
        for descriptor in (0, 1, 2):
            with suppress(OSError):
                os.set_blocking(descriptor, True)
    requests = _Pump("client", source=0, target=_descriptor(server.stdin), copies=copies)
    answers = _Pump("server", source=_descriptor(server.stdout), target=1, copies=copies)
    log = _Pump("stderr", source=_descriptor(server.stderr), target=2, copies=copies)
    for pump in (requests, answers, log):
        pump.start()
    copies.start()

    status = server.wait()
    copies.note("server_left", None)
    answers.drain()
    log.drain()
    _close_pipe(1)
    copies.note("exit", status)
    copies.finish()
    _exit_like(status)


class _Pump(threading.Thread):
    """Passes bytes one way. When either end closes it closes the other, so that the two ends act as one pipe."""

    def __init__(self, kind: CopyKind, source: int, target: int, copies: Copies) -> None:
        super().__init__(daemon=True)
        self._kind: CopyKind = kind
        self._source = source
        self._target = target
        self._copies = copies
        self._is_writing = False

    def run(self) -> None:
        with suppress(OSError):
            while data := os.read(self._source, _CHUNK_BYTES):
                self._is_writing = True
                # The copy comes first, so that a request is always recorded before its answer.
                self._copies.add(self._kind, data)
                while data:
                    data = data[os.write(self._target, data) :]
                self._is_writing = False
            if self._kind == "client":
                self._copies.note("client_left", "stdin")
            elif self._kind == "server":
                self._copies.note("server_left", None)
        _close_pipe(self._source)
        # The recording may still have a warning to print on stderr.
        if self._kind != "stderr":
            _close_pipe(self._target)

    def drain(self) -> None:
        """Waits for the server's last output, however slowly the client reads it."""
        ticks = 0
        while self.is_alive() and ticks < _LAST_TICKS:
            self.join(_TICK_SECONDS)
            if not self._is_writing:
                ticks += 1


def _close_pipe(descriptor: int) -> None:
    """Closes a pipe but keeps its number taken, so that nothing else is ever written to by mistake."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, descriptor, inheritable=False)
    os.close(nowhere)


def _original_environment() -> dict[bytes, bytes] | None:
    """Python adds LC_CTYPE where no locale is set, as is usual under an editor. Linux keeps the original."""
    try:
        with open("/proc/self/environ", "rb") as file:  # noqa: PTH123 - pathlib is slow to import
            pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return None
    return {name: value for name, equals, value in pairs if equals}


def _die_with_the_tap() -> None:
    """Runs in the server's process, on Linux. SIGKILL is the one signal that the tap cannot pass on."""
    with suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def batch_command_line(script: str, arguments: list[str]) -> str:
    """Windows runs a script such as npx.cmd through cmd.exe, which would act on `&` or `%` in an argument."""

    def quoted(word: str) -> str:
        # An empty slice of a variable keeps cmd.exe from pairing one percent sign with the next.
        word = word.replace("%", "%%cd:~,%")
        # Backslashes are special only before a quote, and each piece here is followed by one.
        pieces = [piece + piece[len(piece.rstrip("\\")) :] for piece in word.split('"')]
        return '"' + '""'.join(pieces) + '"'

    words = " ".join(map(quoted, [script, *arguments]))
    return f'cmd.exe /d /e:on /v:off /s /c "{words}"'


def _launch(command: list[str]) -> subprocess.Popen[bytes]:
    line: str | list[str] = command
    program = None
    if sys.platform == "win32":
        import shutil

        # Windows itself looks only for .exe files, where editors also find .cmd and .bat.
        found = shutil.which(command[0]) or command[0]
        if found.lower().endswith((".cmd", ".bat")):
            line = batch_command_line(found, command[1:])
            program = os.environ.get("COMSPEC")
        else:
            line = [found, *command[1:]]
    try:
        # It stays in our process group, and inherits any further descriptors that the client passed.
        return subprocess.Popen(
            line,
            executable=program,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_original_environment(),
            close_fds=sys.platform == "win32",
            preexec_fn=_die_with_the_tap if sys.platform == "linux" else None,
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC or sys.platform == "win32":
            raise
    # Editors start programs with execvp, which gives a script that has no #! line to the shell.
    return _launch(["/bin/sh", "-c", 'exec "$@"', "sh", *command])


def _forward_signals(server: subprocess.Popen[bytes], copies: Copies) -> None:
    if sys.platform == "win32":
        # On Windows, Ctrl-C reaches every process on the console, and no other signal can be caught.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return

    # A signal can interrupt the handler of another, and would then wait for ever for a lock of `copies`.
    noting = threading.Lock()

    def make_handler(name: str) -> Callable[[int, object], None]:
        def forward(number: int, _frame: object) -> None:
            if server.returncode is not None:
                _exit_like(server.returncode)
            if name in _STOP_SIGNALS and noting.acquire(blocking=False):
                copies.note("client_left", name.lower())
                noting.release()
            with suppress(ProcessLookupError):
                os.kill(server.pid, number)

        return forward

    for name in (*_STOP_SIGNALS, *_OTHER_SIGNALS):
        signal.signal(signal.Signals[name], make_handler(name))


def _exit_like(status: int) -> NoReturn:
    """Exits as the server did. A negative status is a signal, as `subprocess` gives it."""
    if sys.platform == "win32":
        # An exit code on Windows has 32 bits, which C takes as signed.
        os._exit(status - 2**32 if status >= 2**31 else status)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def _descriptor(pipe: IO[bytes] | None) -> int:
    assert pipe is not None
    return pipe.fileno()
