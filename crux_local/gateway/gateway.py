"""Puts a gateway together from a config."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anyio
from msgspec.structs import replace

from crux_local import paths
from crux_local.gateway.drift_guard import DriftGuard
from crux_local.gateway.hook_runner import HookRunner
from crux_local.gateway.hooks import load_hooks
from crux_local.gateway.nesting import chain_through, marked
from crux_local.gateway.offer import Setup
from crux_local.gateway.reporter import report_status
from crux_local.gateway.server import GatewayServer
from crux_local.ingest.recorder import Recorder
from crux_local.privacy.capture import Capture
from crux_local.project.config import Config
from crux_local.project.config.files import Document
from crux_local.project.config.native import GatewaySettings, read_gateway
from crux_local.project.lock import LOCK_NAME
from crux_local.runtime.connection import load_sdk

logger = logging.getLogger(__name__)

_FOLLOW_FILES_SECS = 1


def read_setup(
    config: Config, database: Path, *, only: str | None = None, plan: bool = False, context_budget: int | None = None
) -> Setup:
    """Reads the lock and runs the hooks file, and raises `CruxError` if either is unusable."""
    servers = config.select([only] if only else ())
    assert config.path is not None
    chain = chain_through(config.path)
    settings = read_gateway(Document.read(config.path)) if config.tables else GatewaySettings()
    return Setup(
        servers=[marked(server, chain).for_client() for server in servers],
        settings=replace(settings, context_budget=context_budget or settings.context_budget),
        guard=DriftGuard(_lock_folder(config, database)),
        hooks=load_hooks(config.path.parent / Path(settings.hooks).expanduser()) if settings.hooks else [],
        hook_runner=HookRunner(settings.hook_timeout_secs),
        plan=plan,
        names_by_server=all(server.source.selection.names_by_server for server in servers),
    )


class Gateway:
    """Making one raises `CruxError` as `read_setup` does."""

    def __init__(self, config: Config, database: Path, *, plan: bool = False, context_budget: int | None = None):
        self._setup = read_setup(config, database, plan=plan, context_budget=context_budget)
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
