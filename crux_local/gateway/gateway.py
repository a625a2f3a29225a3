"""Puts a gateway together from a config."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anyio
from msgspec.structs import replace

from crux_local import home
from crux_local.gateway.calls import Calls
from crux_local.gateway.drift_guard import DriftGuard
from crux_local.gateway.hook_rules import Hooks
from crux_local.gateway.hooks import load_hooks
from crux_local.gateway.nesting import chain_through, marked
from crux_local.gateway.offer import Offer
from crux_local.gateway.reporter import report_status
from crux_local.gateway.runs import Runs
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


class Gateway:
    """Making one reads the lock and runs the hooks file, and raises `CruxError` if either is unusable."""

    def __init__(self, config: Config, database: Path, *, plan: bool = False, context_budget: int | None = None):
        servers = config.select()
        assert config.path is not None
        chain = chain_through(config.path)
        self._servers = [marked(server, chain) for server in servers]
        settings = read_gateway(Document.read(config.path)) if config.tables else GatewaySettings()
        self._settings = replace(settings, context_budget=context_budget or settings.context_budget)
        self._database, self._plan = database, plan
        self._skipped = {skipped.id: skipped.message for skipped in config.skipped}
        self._guard = DriftGuard(_lock_folder(config, database))
        hooks = load_hooks(config.path.parent / Path(settings.hooks).expanduser()) if settings.hooks else []
        self._hooks = Hooks(hooks, settings.hook_timeout_secs)
        self.has_hooks = bool(hooks)
        guard = "on" if self._guard.lock else f"off (no {self._guard.path})"
        self._summary = f"serving {config.path}{' in plan mode' * plan}; hooks: {len(hooks)}; drift guard: {guard}"

    @asynccontextmanager
    async def open(self, recorder: Recorder, capture: Capture) -> AsyncIterator[GatewayServer]:
        """Starts connecting, and gives the server for a transport to serve. Leaving closes every child."""
        load_sdk()
        logger.info("%s", self._summary)
        for message in self._skipped.values():
            logger.warning("%s", message)
        runs, approval_secs = Runs(recorder.provider, capture), self._settings.approval_timeout_secs
        offer = Offer(
            self._servers, settings=self._settings, runs=runs, guard=self._guard, hooks=self._hooks, plan=self._plan
        )
        server = GatewayServer(offer, Calls(offer, runs, approval_secs), approval_secs)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(report_status, self._database, offer, server, recorder, self._skipped)
            tasks.start_soon(_follow_files, offer, self._database)
            for upstream in offer.upstreams.values():
                tasks.start_soon(upstream.keep_connected)
            with closing(self._hooks.runner):
                yield server
            tasks.cancel_scope.cancel()


def _lock_folder(config: Config, database: Path) -> Path:
    """Another client's config does not decide the project, and a desktop app starts us anywhere. `--db` may tell."""
    by_database = database.parent.parent
    is_elsewhere = database.parent.name == home.DATA_FOLDER and os.path.lexists(by_database / LOCK_NAME)
    is_native = config.path is not None and config.path.name == home.CONFIG_NAME
    return by_database if is_elsewhere and not is_native else config.root


async def _follow_files(offer: Offer, database: Path) -> None:
    known = None
    while True:
        await anyio.sleep(_FOLLOW_FILES_SECS)
        offer.follow_lock()
        previous, known = known, _inode(database)
        if previous is not None and known != previous:
            # The discoveries went with the old file, and the Catalog would lack these tools until a reconnect.
            for upstream in offer.upstreams.values():
                upstream.judge_again()


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
