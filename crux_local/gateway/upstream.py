"""Keeps one server connected, and knows what it offers now."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NoReturn

import anyio

from crux_local.catalog.definitions import Listing
from crux_local.gateway.backoff import LONGEST_WAIT_SECS, Backoff
from crux_local.gateway.drift_guard import DriftGuard
from crux_local.gateway.findings import report_discovery
from crux_local.gateway.log import explanation
from crux_local.gateway.pulse import Pulse
from crux_local.gateway.runs import Runs
from crux_local.gateway.status import State
from crux_local.gateway.vetting import vetted
from crux_local.project.config import Server
from crux_local.project.config.native import GatewaySettings
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.connection import Connection, Discovery, Pages
from crux_local.runtime.failure import SourceError, unexpected
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tools import Tool, exposed_tools
from crux_local.runtime.tracing import Run

logger = logging.getLogger(__name__)

# Bounds the work that a server can cause with a storm of change notices.
_BETWEEN_LISTINGS_SECS = 0.1


@dataclass(frozen=True)
class Surroundings:
    """What the upstreams share."""

    settings: GatewaySettings
    runs: Runs
    guard: DriftGuard
    pulse: Pulse
    # The exposed names of each server.
    claims: Callable[[], Mapping[str, set[str]]]
    on_change: Callable[[], None]


class Upstream:
    def __init__(self, server: Server, around: Surroundings):
        self.server, self.id = server, server.id
        self.state: State = "pending"
        self.diagnosis: Diagnosis | None = None
        self.next_retry_at: datetime | None = None
        self.run_id: str | None = None
        # From the last listing that worked, and kept through an outage. `vetted` knows nothing of collisions.
        self.discovery: Discovery | None = None
        self.vetted = Listing(())
        self.tools: dict[str, Tool] = {}
        self._around = around
        self._backoff = Backoff(around.settings.retry_secs)
        self._run: Run | None = None
        self._calls: set[asyncio.Future[None]] = set()
        self._wake = asyncio.Event()
        # How often the list has been put in doubt, and how many of those doubts a later listing has settled.
        self._doubts = self._settled = 0
        self._must_record = False

    @property
    def is_starting(self) -> bool:
        return self.state == "pending" and self.diagnosis is None

    @property
    def is_in_doubt(self) -> bool:
        return self.state == "connected" and self._settled < self._doubts

    @property
    def _is_alive(self) -> bool:
        return self.discovery is not None and not self.discovery.connection.has_ended

    def check_soon(self) -> None:
        self._wake.set()

    def doubt(self) -> None:
        """List again, and hold calls until that is done."""
        self._doubts += 1
        self.check_soon()

    def judge_again(self) -> None:
        """As `doubt`, for when the verdict on a tool may change though the tool has not."""
        self._must_record = True
        self.doubt()

    async def ready(self) -> None:
        """Wait for a listing that is due, and briefly for a connection attempt."""
        doubts, around = self._doubts, self._around
        await around.pulse.until(lambda: self.state != "connected" or (self._settled >= doubts and self._is_alive))
        await around.pulse.until(lambda: self.state != "pending", around.settings.startup_wait_secs)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._calls.add(finished)
        try:
            yield
        finally:
            self._calls.remove(finished)
            finished.set_result(None)

    async def keep_connected(self) -> None:
        """Until cancelled, which closes the connection; or until the first failure, without `auto_reconnect`."""
        while (retry_at := await self._live_once()) is not None:
            await anyio.sleep_until(retry_at)
            self._become("pending", self.diagnosis)

    async def _live_once(self) -> float | None:
        """One connection, from its attempt to its cleanup. Gives the clock time of the next, if there is one."""
        connection = Connection(self.server.source, self.doubt)
        connected_at, failure = None, None
        try:
            run = self._open_run("connect")
            await connection.connect(run)
            self._settled, self._must_record = self._doubts, False
            await self._adopt(run, await connection.discover(run))
            connected_at = time.monotonic()
            await self._watch(connection)
        except Exception as raised:  # whatever one server provokes must not take the others down
            error = raised if isinstance(raised, SourceError) else _own_fault(connection, raised)
            failure = error.diagnosis.summary
            retry_at = self._fail(error, connected_at)
            await self._let_calls_finish()
            return retry_at
        finally:
            run, self._run = self._run or self._around.runs.start("close"), None
            if failure is None:  # the gateway is stopping, perhaps in the middle of an attempt
                run.root.update_name(f"close {self.id}")
            try:
                await connection.close(run)
            finally:
                run.end(failure)

    async def _watch(self, connection: Connection) -> NoReturn:
        """Raises `SourceError` when the connection ends or a listing fails."""
        lost = asyncio.ensure_future(connection.lost())
        lost.add_done_callback(lambda _: self.check_soon())
        try:
            while True:
                with anyio.move_on_after(self._around.settings.check_secs if self.server.auto_reconnect else None):
                    await self._wake.wait()
                self._wake.clear()
                await self._check(connection)
                await asyncio.wait([lost], timeout=_BETWEEN_LISTINGS_SECS)
        finally:
            lost.cancel()

    async def _check(self, connection: Connection) -> None:
        """A listing proves more than a ping, and finds changes that were not announced. Only news is recorded."""
        doubts, must_record, self._must_record = self._doubts, self._must_record, False
        pages = await connection.list_tools()
        if pages.failure and pages.failure.cause == "timeout" and self._calls:
            await self._let_calls_finish()  # a server that does one thing at a time is busy, not dead
            pages = await connection.list_tools()
        if connection.has_ended:
            raise connection.record_loss(self._open_run("lost"), await connection.lost())
        if must_record or pages.failure or self._is_news(pages):
            run = self._open_run("rediscover", pages.started)
            await self._adopt(run, await connection.discover(run, pages))
        self._settled = doubts
        self._around.pulse.fire()

    def _is_news(self, pages: Pages) -> bool:
        assert self.discovery is not None
        return _by_name(pages) != _by_name(self.discovery.pages)

    async def _adopt(self, run: Run, discovery: Discovery) -> None:
        if discovery.error:
            discovery.record({})
            raise discovery.error
        self.vetted = discovery.listing = await asyncio.to_thread(vetted, discovery, self._around.guard)
        discovery.record(self._around.claims())
        report_discovery(run, discovery, self.discovery)
        self.discovery, self.tools, self._run = discovery, exposed_tools(discovery), None
        run.end()
        self._become("connected")

    def _fail(self, error: SourceError, connected_at: float | None) -> float | None:
        if error.diagnosis != self.diagnosis:  # a server can be down for days
            logger.warning("%s", explanation(error))
        if not self.server.auto_reconnect:
            self.tools = {}
            self._become("failed", error.diagnosis)
            return None
        backoff = self._backoff
        wait = backoff.after_failure() if connected_at is None else backoff.after_loss(time.monotonic() - connected_at)
        self._become("failed" if wait else "pending", error.diagnosis, wait)
        return anyio.current_time() + wait

    async def _let_calls_finish(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls, timeout=self.server.source.call_timeout_secs or LONGEST_WAIT_SECS)

    def _open_run(self, doing: str, started: int | None = None) -> Run:
        self._run = self._around.runs.start(f"{doing} {self.id}", started)
        self._run.keeps_cancelled_steps = False  # some clients start a gateway, ask its version and stop it
        self.run_id = self._run.id
        return self._run

    def _become(self, state: State, diagnosis: Diagnosis | None = None, retry_in: float = 0) -> None:
        self.state, self.diagnosis = state, diagnosis
        self.next_retry_at = datetime.now(UTC) + timedelta(seconds=retry_in) if retry_in else None
        self._around.on_change()


def _by_name(pages: Pages) -> list[RawTool]:
    return sorted(pages.tools, key=lambda tool: str(tool.get("name")))


def _own_fault(connection: Connection, error: Exception) -> SourceError:
    failure = unexpected("reading its tools", error)
    return connection.error(failure.diagnosis("discover"), failure)
