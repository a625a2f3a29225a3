"""A running gateway: its start and stop, its log, and the tasks that write its status and watch its files."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path

import anyio

from crux_local.gateway.config import read_gateway_config
from crux_local.gateway.session_manager import SessionManager
from crux_local.gateway.status import GatewayStatus, StatusFile, UpstreamStatus
from crux_local.ingest.recorder import Recorder
from crux_local.privacy.escaping import visible
from crux_local.privacy.settings import Capture
from crux_local.project.config import Config

logger = logging.getLogger(__name__)

_WATCH_FILES_SECS = 1
_WRITE_STATUS_SECS = 0.5


class Gateway:
    """The constructor raises `CruxError` if the config, its hooks or the lock cannot be used."""

    def __init__(self, config: Config, database: Path, *, plan: bool = False, context_budget: int | None = None):
        self._config = read_gateway_config(config, database, plan=plan, context_budget=context_budget)
        self._config_path = config.path
        self._database = database
        self._skipped = {skipped.id: skipped.message for skipped in config.skipped}

    @asynccontextmanager
    async def open(self, recorder: Recorder, capture: Capture) -> AsyncIterator[SessionManager]:
        """Gives the session manager for a transport to use. Leaving the context closes every connection."""
        self._log_start()
        manager = SessionManager(self._config, recorder.provider, capture)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_status_current, manager, recorder)
                tasks.start_soon(self._watch_files, manager)
                tasks.start_soon(manager.watch_sessions)
                with closing(self._config.hook_runner):
                    yield manager
                tasks.cancel_scope.cancel()
        finally:
            await manager.close()

    def _log_start(self) -> None:
        guard = self._config.drift_guard
        mode = " in plan mode" if self._config.plan else ""
        guarding = "on" if guard.lock else f"off (no {guard.path})"
        hook_count = len(self._config.hooks)
        logger.info("serving %s%s; hooks: %d; drift guard: %s", self._config_path, mode, hook_count, guarding)
        for message in self._skipped.values():
            logger.warning("%s", message)

    async def _watch_files(self, manager: SessionManager) -> None:
        """Notices a new lock, sign-in or database file, until it is cancelled."""
        inode = None
        while True:
            await anyio.sleep(_WATCH_FILES_SECS)
            previous_inode = inode
            inode = _read_inode(self._database)
            for session in manager.connected:
                session.group.reload_lock()
                for upstream in session.group.upstreams.values():
                    upstream.retry_if_signed_in()
                if previous_inode is not None and inode != previous_inode:
                    # The discoveries went with the old file, and the Catalog would lack these tools until a reconnect.
                    session.group.rediscover()

    async def _keep_status_current(self, manager: SessionManager, recorder: Recorder) -> None:
        """Writes the status file, and logs when recording stops or resumes, until it is cancelled."""
        started_at = datetime.now(UTC)
        logged_error = None
        has_warned_of_file = False
        with closing(StatusFile(self._database)) as file:
            while True:
                status = self._status(manager, recorder, started_at)
                if status.recording_error != logged_error:
                    logged_error = status.recording_error
                    _log_recording(status)
                try:
                    file.write(status)
                    has_warned_of_file = False
                except OSError as error:
                    if not has_warned_of_file:
                        folder = self._database.parent
                        logger.warning("`crux status` may not show this gateway: %s: %s", folder, error.strerror)
                    has_warned_of_file = True
                await manager.changes.wait(_WRITE_STATUS_SECS)

    def _status(self, manager: SessionManager, recorder: Recorder, started_at: datetime) -> GatewayStatus:
        groups = [session.group for session in manager.connected]
        return GatewayStatus(
            pid=os.getpid(),
            started_at=started_at,
            client=manager.client_name,
            plan=self._config.plan,
            deferred=len(groups[-1].deferred) if groups else 0,
            dropped_spans=recorder.dropped,
            recording_error=recorder.write_error,
            servers=_server_statuses(manager),
            skipped=self._skipped,
            warnings=groups[-1].hooks.warnings if groups else [],
            stuck_hooks=self._config.hook_runner.stuck,
        )


def _read_inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _server_statuses(manager: SessionManager) -> list[UpstreamStatus]:
    """Each client has its own connection to a server. A connection that has failed is shown, or else the latest."""
    shown = {each.id: UpstreamStatus(each.id, "pending") for each in manager.config.servers}
    statuses = [status for session in manager.connected for status in session.group.statuses]
    for status in sorted(statuses, key=lambda each: each.diagnosis is not None):
        shown[status.id] = status
    return list(shown.values())


def _log_recording(status: GatewayStatus) -> None:
    if status.recording_error:
        logger.warning(
            "not recording: %s. Calls carry on; their spans wait in memory, up to a limit.",
            status.recording_error.rstrip("."),
        )
    else:
        logger.warning("recording again; %d spans have been dropped", status.dropped_spans)


class _EscapingFormatter(logging.Formatter):
    """A log line can quote a server, whose control characters must not reach a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return f"crux gateway: {visible(record.getMessage())}"


def log_to_stderr() -> None:
    """Sends the gateway's log to stderr, which most clients keep as the server's log."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    logging.getLogger("crux_local").addHandler(handler)
    logging.getLogger("crux_local").setLevel(logging.INFO)
    # The libraries log URLs and message bodies, and a hooks file may well turn the root logger on.
    for name in ("crux_local", "mcp", "client", "httpx2", "httpcore2", "sse_starlette", "uvicorn"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False
