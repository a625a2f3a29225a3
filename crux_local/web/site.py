"""What one running `crux local` holds."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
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
from crux_local.views.project import Project
from crux_local.views.reader import Reader
from crux_local.views.reviews import count_unreviewed
from crux_local.web.notices import Notices

T = TypeVar("T")
# Relative times on a page are written anew this often.
_CLOCK_SECONDS = 10


@dataclass(frozen=True)
class SiteSettings:
    access: Access
    # Where OTLP/HTTP is taken besides the main port, and OTLP/gRPC. Zero for none.
    otlp_port: int = 0
    grpc_port: int = 0
    demo: bool = False
    watch: timedelta | None = None
    # From `--capture`. The config can add to it while we run.
    capture: Capture = NO_CAPTURE


class Site:
    def __init__(self, pipeline: Pipeline, project: Project, settings: SiteSettings, notices: Notices) -> None:
        self.pipeline, self.project, self.settings, self.notices = pipeline, project, settings, notices
        self.path = pipeline.writer.path
        # Changes that await review, for the badge on every page. Kept up in the background.
        self.unreviewed: dict[Severity, int] = {}
        self.last_viewed = 0.0
        self.reads_under_way = 0
        self._has_made_a_page = False
        self._launch = secrets.token_hex(4)
        self._reader = Reader(self.path, lambda: project.authorship)
        self._reading = ThreadPoolExecutor(1, "crux-reader")
        project.on_change = self._apply_privacy
        self._apply_privacy()

    def _apply_privacy(self) -> None:
        self.pipeline.privacy = self.project.privacy.also_capturing(self.settings.capture)

    @property
    def commands(self) -> CommandCompleter:
        return CommandCompleter(self.path, self.project.config_path, self.project.root)

    async def notice_edits(self) -> None:
        if self.project.was_edited():
            await asyncio.to_thread(self.project.read_again)

    def close(self) -> None:
        self._reading.shutdown(cancel_futures=True)
        self._reader.close()

    async def read(self, query: Callable[[Reader], T]) -> T:
        def on_reader_thread() -> T:
            with self.pipeline.writer.reader_first(), self._reader.snapshot() as reader:
                return query(reader)

        self.reads_under_way += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._reading, on_reader_thread)
        finally:
            self.reads_under_way -= 1
            self._has_made_a_page = self.last_viewed > 0

    @property
    def is_making_first_page(self) -> bool:
        return self.last_viewed > 0 and not self._has_made_a_page

    async def write(self, work: Callable[[Connection], object]) -> None:
        await asyncio.wrap_future(self.pipeline.writer.submit(work))

    async def count_unreviewed(self) -> None:
        self.unreviewed = await self.read(lambda reader: count_unreviewed(reader, reader.revisions))

    def evidence_version(self) -> tuple[object, int]:
        """Changes with any process's commit, and with the project's files."""
        return last_change(self.path), self.project.revision

    def version(self) -> str:
        """Changes whenever a page might."""
        parts = (
            self.evidence_version(), self.notices.revision, self.unreviewed, running_gateways(self.path),
            time.time() // _CLOCK_SECONDS,
        )  # fmt: skip
        return f"{self._launch}{crc32(msgspec.json.encode(parts)):08x}"
