"""The state of one running `crux local`, and its way to read and write the database."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import TypeVar
from zlib import crc32

import msgspec

from crux_local.advised_commands import CommandCompleter
from crux_local.catalog.diff.results import Severity
from crux_local.gateway.status import running_gateways
from crux_local.guards.access import Access
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.store.database import Connection, last_change
from crux_local.views.project import IMPORT_LOCK, Project, make_completer
from crux_local.views.reader import Reader
from crux_local.views.reviews import count_unreviewed
from crux_local.views.server_state import last_known_names
from crux_local.web.notices import Notices

T = TypeVar("T")
# Relative times on a page are written anew this often.
_CLOCK_SECONDS = 10


@dataclass(frozen=True)
class SiteSettings:
    access: Access
    # The ports that take OTLP besides the main port, or zero for none.
    otlp_port: int = 0
    grpc_port: int = 0
    demo: bool = False
    watch: timedelta | None = None
    # This is what `--capture` gave. The config can add to it while the app runs.
    capture: Capture = NO_CAPTURE


class Site:
    def __init__(self, pipeline: Pipeline, project: Project, settings: SiteSettings, notices: Notices) -> None:
        self.pipeline = pipeline
        self.project = project
        self.settings = settings
        self.notices = notices
        self.path = pipeline.writer.path
        # The changes that await review, for the badge on every page. A background task counts them.
        self.unreviewed: dict[Severity, int] = {}
        # When a page was last asked for, by `time.monotonic`, or zero if none has been.
        self.last_viewed = 0.0
        self.reads_under_way = 0
        self._has_made_a_page = False
        self._launch_id = secrets.token_hex(4)
        self._reader = Reader(self.path, lambda: project.declared)
        self._reader_thread = ThreadPoolExecutor(1, "crux-reader")
        project.on_change = self._apply_privacy
        self._apply_privacy()

    def _apply_privacy(self) -> None:
        self.pipeline.privacy = self.project.privacy.also_capturing(self.settings.capture)

    @property
    def commands(self) -> CommandCompleter:
        return make_completer(self.project, self.path)

    async def notice_edits(self) -> None:
        """Reads the config and the lock again if they were saved, so that a page is never behind them."""
        if self.project.was_edited():
            await asyncio.to_thread(self.project.read_again)

    def close(self) -> None:
        self._reader_thread.shutdown(cancel_futures=True)
        self._reader.close()

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Runs the query on the reader's thread, in one snapshot. The writer pauses for it."""

        def on_reader_thread() -> T:
            with self.pipeline.writer.reader_first(), self._reader.snapshot() as reader:
                return query(reader)

        self.reads_under_way += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._reader_thread, on_reader_thread)
        finally:
            self.reads_under_way -= 1
            self._has_made_a_page = self.last_viewed > 0

    @property
    def is_making_first_page(self) -> bool:
        return self.last_viewed > 0 and not self._has_made_a_page

    @property
    def seconds_since_write(self) -> float:
        return self.pipeline.writer.seconds_idle

    async def write(self, work: Callable[[Connection], object]) -> None:
        await asyncio.wrap_future(self.pipeline.writer.submit(work))

    async def count_unreviewed(self) -> None:
        self.unreviewed = await self.read(lambda reader: count_unreviewed(reader, reader.revisions))

    async def read_last_known_names(self) -> dict[str, set[str]]:
        """The tool names of every configured server, among which a discovery looks for collisions."""
        configured = list(self.project.servers.values())
        return await self.read(lambda reader: last_known_names(reader, configured))

    def data_version(self) -> tuple[object, int]:
        """Changes with any process's commit, and with the project's files."""
        return last_change(self.path), self.project.revision

    def version(self) -> str:
        """Changes whenever a page might."""
        parts = [
            self.data_version(),
            self.notices.revision,
            self.unreviewed,
            running_gateways(self.path),
            time.time() // _CLOCK_SECONDS,
        ]
        return f"{self._launch_id}{crc32(msgspec.json.encode(parts)):08x}"


async def import_in_thread(*modules: str) -> None:
    """Loads modules that are slow to import on another thread, so that spans can still arrive meanwhile."""

    def import_all() -> None:
        with IMPORT_LOCK:
            for module in modules:
                import_module(module)

    await asyncio.to_thread(import_all)
