"""The tap's second process. It reads copies of the traffic on stdin, and writes runs to the database.

It may be as slow as it likes, since the relay never waits for it. What it prints, the relay passes to stderr.
"""

import errno
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.ingest.recorder import Recorder, recorder
from crux_local.privacy.escaping import one_line
from crux_local.privacy.secrets import is_secret_key, remember_issued
from crux_local.privacy.settings import PrivacySettings, parse_capture
from crux_local.project.settings import load_privacy
from crux_local.runs.vocabulary import TAP_SERVICE
from crux_local.runtime.client.launch import StderrTail, find_program, launch_failure, stdout_noise
from crux_local.runtime.failure import Failure
from crux_local.runtime.session_runs import SessionRuns
from crux_local.runtime.tracing import StepPrivacy
from crux_local.runtime.transports import Http, Stdio
from crux_local.store.database import limit_memory
from crux_local.tap import failures
from crux_local.tap.copies import Copy, Inbox
from crux_local.tap.messages import MessageReader
from crux_local.tap.observer import Cleanup, Observer

# An editor runs a tap for each of its servers, all day.
_SQLITE_BYTES = 1_000_000
_TICK_SECONDS = 1.0
_RETRY_SECONDS = 2.0
# Spans take far more memory than the compressed copies that wait in the relay, so few are held at a time.
_COPIES_A_WRITE = 250
# Variables that every process is given. Their values are everyday words and paths, and not worth masking.
_ORDINARY_VARIABLE = re.compile(r"(?:HOME|PATH|PWD|SHELL|TERM|TMPDIR|TE?MP|USER\w*|LOGNAME|LANG|LC_\w+|XDG_\w+|_)")
_SHORTEST_PRIVATE_VALUE = 6


def record(inbox: Inbox) -> None:
    """Records the connection, and returns when the relay has gone and everything is written."""
    copies = inbox.take()
    if not copies:
        return
    _, started, fields = copies[0]
    settings = TapSettings(**fields)
    if settings.state:
        os.environ["CRUX_STATE_DIR"] = settings.state
    limit_memory(_SQLITE_BYTES)
    project_privacy = _ProjectPrivacy(settings)
    try:
        with recorder(settings.database, project_privacy.current(), TAP_SERVICE, lazy=True) as recording:
            reader = _CopyReader(settings, recording, started)
            writer = _BatchWriter(recording, inbox)
            while copies is not None:
                privacy = project_privacy.current()
                recording.pipeline.privacy = privacy
                reader.observer.privacy = replace(reader.observer.privacy, capture=privacy.capture)
                for start in range(0, len(copies), _COPIES_A_WRITE):
                    for copy in copies[start : start + _COPIES_A_WRITE]:
                        reader.take(copy)
                    writer.catch_up()
                copies = inbox.take(_TICK_SECONDS)
                if copies == []:
                    reader.observer.pass_time(time.time_ns())
            reader.relay_has_gone(time.time_ns())
    except CruxError as error:
        _warn(str(error))


@dataclass(frozen=True)
class TapSettings:
    """What `crux tap` was given."""

    id: str
    db: str | None
    capture: str
    state: str | None
    command: list[str]
    url: str | None
    headers: dict[str, str]

    @property
    def database(self) -> Path:
        return paths.database_path(Path(self.db) if self.db else None)

    def transport(self) -> Stdio | Http:
        if self.url:
            return Http("streamable-http", self.url, self.headers)
        # Nothing tells which variables came from the server's entry, so any of them may be private.
        private = {
            name: value
            for name, value in os.environ.items()
            if is_secret_key(name) or (len(value) >= _SHORTEST_PRIVATE_VALUE and not _ORDINARY_VARIABLE.fullmatch(name))
        }
        return Stdio(self.command[0], tuple(self.command[1:]), private)


class _ProjectPrivacy:
    """The privacy settings of the project that has the database, since an editor starts the tap in any folder."""

    def __init__(self, settings: TapSettings) -> None:
        folder = settings.database.parent
        root = folder.parent if folder.name == paths.DATA_FOLDER else paths.project_root()
        self._config = root / paths.CONFIG_NAME
        self._capture = parse_capture(settings.capture)
        self._file_version: tuple[int, int, int] | None = None
        self._settings = PrivacySettings(self._capture)

    def current(self) -> PrivacySettings:
        """Reads the config again if it has changed. A tap runs for days, and capture must stop when turned off."""
        file_version = None
        with suppress(OSError):
            status = self._config.stat()
            file_version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if file_version == self._file_version:
            return self._settings
        self._file_version = file_version
        self._settings = PrivacySettings(self._capture)
        if file_version is not None:
            try:
                self._settings = load_privacy(self._config, self._capture)
            except CruxError as error:
                _warn(f"recording with the default privacy settings: {error}")
        return self._settings


def _warn(text: str) -> None:
    """Prints a line, which the relay passes to its stderr."""
    with suppress(OSError):  # The relay may have exited.
        os.write(1, one_line(text).encode(errors="replace") + b"\n")


def _failure_from_fields(fields: dict[str, Any]) -> Failure:
    return Failure(fields["cause"], fields["summary"], fields["fix"], detail=fields["detail"], **fields["evidence"])


class _CopyReader:
    """Gives each copy to the observer, and works out who ended the connection."""

    def __init__(self, settings: TapSettings, recording: Recorder, started: int) -> None:
        self._transport = settings.transport()
        private_values = frozenset(self._transport.private_values())
        self._stderr = StderrTail()
        attributes = {
            "crux.sourceKind": "mcp",
            "crux.serverId": settings.id,
            "crux.transport": self._transport.kind,
            "crux.endpoint": self._transport.facts().get("endpoint"),
        }
        self.observer = Observer(
            runs=SessionRuns(settings.id, recording.provider),
            attributes=attributes,
            privacy=StepPrivacy(private_values=private_values, stderr=lambda: self._stderr.scrubbed(private_values)),
            started=started,
        )
        self._messages = {
            "client": MessageReader(),
            "server": MessageReader(on_noise=lambda sample: self.observer.warn(stdout_noise(sample))),
        }
        self._cleanup: Cleanup | None = None
        self._has_server_left = False
        self._is_closed = False
        self._has_warned = False

    def take(self, copy: Copy) -> None:
        try:
            self._take(copy)
        except Exception as error:
            # One message that we cannot handle must not cost the record of those that follow.
            if not self._has_warned:
                _warn(f"a message was passed on but not recorded: reading it raised {type(error).__name__}")
            self._has_warned = True

    def _take(self, copy: Copy) -> None:
        kind, at, value = copy
        if self._is_closed:
            return
        if kind == "client" or kind == "server":
            # Messages that were read together keep their order, a nanosecond apart.
            for time_of_message, message in enumerate(self._messages[kind].read(value), start=at):
                self.observer.see(kind, message, time_of_message)
        elif kind == "stderr":
            self._stderr.add(value)
        elif kind == "gap":
            for messages in self._messages.values():
                messages.skip()
            # Half a secret would not be recognised.
            self._stderr = StderrTail(was_cut=True)
            self.observer.note_gap(at)
        elif kind == "token":
            remember_issued(value)
        elif kind == "failure":
            request_id, fields = value
            self.observer.fail(request_id, _failure_from_fields(fields), at)
        elif kind == "client_left" and not self._has_server_left:
            self._cleanup = Cleanup(self._cleanup_start(at), step=value)
        elif kind == "server_left":
            self._has_server_left = True
        elif kind == "exit":
            self._close(self._classify_exit(status=value), at)
        elif kind == "no_launch":
            self._close(failures.not_started(self._launch_failure(value)), at)
        elif kind == "closed":
            step, fields = value
            failure = _failure_from_fields(fields) if fields else None
            self._close(Cleanup(self._cleanup_start(at), step, failure), at)

    def _cleanup_start(self, now: int) -> int:
        """A client may close stdin and then send signals. The cleanup began with the first of these."""
        return self._cleanup.started if self._cleanup else now

    def _classify_exit(self, status: int) -> Failure | Cleanup:
        """The server's exit is a cleanup if the client asked for it, and otherwise a failure."""
        if self._cleanup is None:
            return failures.exited(status)
        # A script closes stdin as soon as it has written its requests. That does not excuse a server that then fails.
        was_signalled = self._cleanup.step != "stdin"
        is_unfinished = self.observer.is_waiting or not self.observer.is_connected
        if status != 0 and is_unfinished and not was_signalled:
            return failures.exited(status)
        return self._cleanup

    def _launch_failure(self, code: int | None) -> Failure:
        assert isinstance(self._transport, Stdio)
        name = self._transport.facts()["executable"]
        try:
            program = find_program(Stdio(self._transport.command), name, os.environ.get("PATH", os.defpath))
        except Failure as failure:
            return failure
        return launch_failure(OSError(code or errno.EIO, ""), program, name)

    def _close(self, ending: Failure | Cleanup, at: int) -> None:
        self._is_closed = True
        self.observer.close(ending, at)

    def relay_has_gone(self, at: int) -> None:
        """A relay that did not say how the connection ended was killed."""
        if not self._is_closed:
            self._close(Cleanup(self._cleanup_start(at), step="sigkill"), at)


class _BatchWriter:
    """Holds up the recording while the database cannot be written, so that copies wait compressed, not as spans."""

    def __init__(self, recording: Recorder, inbox: Inbox) -> None:
        self._recording = recording
        self._inbox = inbox
        self._reported_error: str | None = None

    def catch_up(self) -> None:
        """Raises `CruxError` if the connection is over and the database still cannot be written."""
        while not self._inbox.relay_has_gone.is_set():
            if self._recording.force_flush():
                return
            if self._recording.write_error != self._reported_error:
                self._reported_error = self._recording.write_error
                _warn(f"the recording is waiting, and the server is not affected: {self._reported_error}")
            self._inbox.relay_has_gone.wait(_RETRY_SECONDS)
        try:
            self._recording.drain()
        except CruxError:
            # The recorder's own message counts only the few spans that it holds, and not the copies behind them.
            raise CruxError(f"the rest of this connection was not recorded: {self._recording.write_error}") from None
