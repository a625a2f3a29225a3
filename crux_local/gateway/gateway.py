"""Puts a gateway together from a config."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path

import anyio
from msgspec.structs import replace

from crux_local import paths
from crux_local.gateway.config import GatewayConfig, chain_through, marked
from crux_local.gateway.hook_runner import HookRunner
from crux_local.gateway.hooks import load_hooks
from crux_local.gateway.server import GatewayServer
from crux_local.gateway.status import GatewayStatus, StatusFile, UpstreamStatus
from crux_local.gateway.withholding import DriftGuard
from crux_local.ingest.recorder import Recorder
from crux_local.privacy.escaping import visible
from crux_local.privacy.settings import Capture
from crux_local.project.config import Config
from crux_local.project.config.crux_toml import read_gateway
from crux_local.project.config_file import ConfigFile
from crux_local.project.lock import LOCK_NAME
from crux_local.project.settings import GatewaySettings
from crux_local.runtime.connection import load_sdk

# What the gateway says on stderr, which most clients keep as the server's log.


class _Inert(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"crux gateway: {visible(record.getMessage())}"


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Inert())
    logging.getLogger("crux_local").addHandler(handler)
    logging.getLogger("crux_local").setLevel(logging.INFO)
    # The libraries log URLs and message bodies, and a hooks file may well turn the root logger on.
    for name in ("crux_local", "mcp", "client", "httpx2", "httpcore2", "sse_starlette", "uvicorn"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False


logger = logging.getLogger(__name__)

_FOLLOW_FILES_SECS = 1


def read_gateway_config(
    config: Config, database: Path, *, only: str | None = None, plan: bool = False, context_budget: int | None = None
) -> GatewayConfig:
    """Reads the lock and runs the hooks file, and raises `CruxError` if either is unusable."""
    servers = config.select([only] if only else ())
    assert config.path is not None
    chain = chain_through(config.path)
    settings = read_gateway(ConfigFile.read(config.path)) if config.tables else GatewaySettings()
    return GatewayConfig(
        servers=[marked(server, chain).for_client() for server in servers],
        settings=replace(settings, context_budget=context_budget or settings.context_budget),
        guard=DriftGuard(_lock_folder(config, database)),
        hooks=load_hooks(config.path.parent / Path(settings.hooks).expanduser()) if settings.hooks else [],
        hook_runner=HookRunner(settings.hook_timeout_secs),
        plan=plan,
        names_by_server=all(server.source.selection.names_by_server for server in servers),
    )


class Gateway:
    """Making one raises `CruxError` as `read_gateway_config` does."""

    def __init__(self, config: Config, database: Path, *, plan: bool = False, context_budget: int | None = None):
        self._setup = read_gateway_config(config, database, plan=plan, context_budget=context_budget)
        self._database = database
        self._skipped = {skipped.id: skipped.message for skipped in config.skipped}
        hooks, guard = self._setup.hooks, self._setup.guard
        self.has_hooks = bool(hooks)
        guarding = "on" if guard.lock else f"off (no {guard.path})"
        self._summary = f"serving {config.path}{' in plan mode' * plan}; hooks: {len(hooks)}; drift guard: {guarding}"

    @asynccontextmanager
    async def open(self, recorder: Recorder, capture: Capture) -> AsyncIterator[GatewayServer]:
        """Gives the server for a transport to serve. Leaving closes every child."""
        load_sdk()
        logger.info("%s", self._summary)
        for message in self._skipped.values():
            logger.warning("%s", message)
        server = GatewayServer(self._setup, recorder.provider, capture)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(report_status, self._database, server, recorder, self._skipped)
                tasks.start_soon(_follow_files, server, self._database)
                tasks.start_soon(server.look_after_sessions)
                with closing(self._setup.hook_runner):
                    yield server
                tasks.cancel_scope.cancel()
        finally:
            await server.close()


def _lock_folder(config: Config, database: Path) -> Path:
    """Another client's config does not decide the project, and a desktop app starts us anywhere. `--db` may tell."""
    by_database = database.parent.parent
    is_elsewhere = database.parent.name == paths.DATA_FOLDER and os.path.lexists(by_database / LOCK_NAME)
    is_native = config.path is not None and config.path.name == paths.CONFIG_NAME
    return by_database if is_elsewhere and not is_native else config.root


async def _follow_files(server: GatewayServer, database: Path) -> None:
    known = None
    while True:
        await anyio.sleep(_FOLLOW_FILES_SECS)
        previous, known = known, _inode(database)
        for session in server.connected:
            session.offer.follow_lock()
            if previous is not None and known != previous:
                # The discoveries went with the old file, and the Catalog would lack these tools until a reconnect.
                session.offer.judge_again()


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


# Keeps the gateway's status file current, and says when spans cannot be recorded.

_LOOK_EVERY_SECS = 0.5


async def report_status(database: Path, server: GatewayServer, recorder: Recorder, skipped: dict[str, str]) -> None:
    """Until cancelled."""
    started_at = datetime.now(UTC)
    trouble, has_warned_of_file = None, False
    with closing(StatusFile(database)) as file:
        while True:
            offers = [session.offer for session in server.connected]
            status = GatewayStatus(
                pid=os.getpid(),
                started_at=started_at,
                client=server.client,
                plan=server.setup.plan,
                deferred=len(offers[-1].deferred) if offers else 0,
                dropped_spans=recorder.dropped,
                trouble=recorder.trouble,
                servers=_statuses(server),
                skipped=skipped,
                warnings=offers[-1].hooks.warnings if offers else [],
                stuck_hooks=server.setup.hook_runner.stuck,
            )
            if status.trouble != trouble:
                trouble = status.trouble
                _log_recording(status)
            try:
                file.write(status)
                has_warned_of_file = False
            except OSError as error:
                if not has_warned_of_file:
                    place = database.parent
                    logger.warning("`crux status` may not show this gateway: %s: %s", place, error.strerror)
                has_warned_of_file = True
            await server.pulse.next(_LOOK_EVERY_SECS)


def _statuses(server: GatewayServer) -> list[UpstreamStatus]:
    """Each client has its own connection to a server. The one that is doing worst is shown, or else the latest."""
    shown = {each.id: UpstreamStatus(each.id, "pending") for each in server.setup.servers}
    statuses = [status for session in server.connected for status in session.offer.statuses]
    for status in sorted(statuses, key=lambda each: each.diagnosis is not None):
        shown[status.id] = status
    return list(shown.values())


def _log_recording(status: GatewayStatus) -> None:
    if status.trouble:
        logger.warning(
            "not recording: %s. Calls carry on; their spans wait in memory, up to a limit.", status.trouble.rstrip(".")
        )
    else:
        logger.warning("recording again; %d spans have been dropped", status.dropped_spans)
