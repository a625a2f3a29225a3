"""Keeps one server connected for one client, and knows what it offers now."""

import asyncio
import copy
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Protocol

import anyio

from crux_local.catalog.definitions import Listing
from crux_local.gateway.eras import is_modern
from crux_local.gateway.messages import CAN_NEED_INPUT, CAPABILITY_FOR, ClientRequest, ask_one
from crux_local.gateway.relay import NO_ROOTS, ChangeSignal, ClientSide, ServerRelay
from crux_local.gateway.status import State
from crux_local.gateway.withholding import DriftGuard, report_discovery, vetted
from crux_local.privacy.escaping import one_line
from crux_local.project.config import Server
from crux_local.project.settings import GatewaySettings
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.connection import Connection, LiveDiscovery, ToolPages
from crux_local.runtime.failure import Failure, SourceError, unexpected
from crux_local.runtime.protocol import Json
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tools import Tool, exposed_tools
from crux_local.runtime.tracing import TracedRun

_QUOTED_LINES = 12


def explanation(error: SourceError) -> str:
    """With the server's own words, which are scrubbed, and shown but never kept."""
    diagnosis = error.diagnosis
    lines = [f"{one_line(error.server)} failed: {diagnosis.summary} [{diagnosis.cause}]", f"  Fix: {diagnosis.fix}"]
    for text in (error.detail, error.stderr):
        lines += [f"  │ {line}" for line in text.splitlines()[-_QUOTED_LINES:]]
    return "\n".join(lines)


# How long to wait before the next connection attempt.

LONGEST_WAIT_SECS = 300
# A server that keeps dying just after it starts is treated as one that does not start.
_QUICK_RESTARTS = 3


class Backoff:
    def __init__(self, first_secs: float):
        self._first = self._next = first_secs
        self._short_lives = 0

    def after_failure(self) -> float:
        wait, self._next = self._next, max(min(self._next * 2, LONGEST_WAIT_SECS), self._first)
        return wait

    def after_loss(self, lived_secs: float) -> float:
        self._short_lives = self._short_lives + 1 if lived_secs < self._first else 0
        if self._short_lives > _QUICK_RESTARTS:
            return self.after_failure()
        self._next = self._first
        return 0


logger = logging.getLogger(__name__)

# Bounds the work that a server can cause with a storm of change notices.
_BETWEEN_LISTINGS_SECS = 0.1


class Runs(Protocol):
    """Gives the run that a step belongs in, as `SessionRuns` does."""

    id: str

    def use(self, *, is_call: bool = False) -> AbstractContextManager[TracedRun]: ...


@dataclass(frozen=True)
class Shared:
    """What the upstreams of one client have in common."""

    side: ClientSide
    settings: GatewaySettings
    runs: Runs
    guard: DriftGuard
    pulse: ChangeSignal
    # The exposed names of each server.
    claims: Callable[[], Mapping[str, set[str]]]
    # Gives a server's listing the names that the client is to see.
    named: Callable[[str, Listing], Listing]
    on_change: Callable[[], None]
    # Gets a server's id, and the method and parameters of its notice about prompts or resources.
    on_notice: Callable[[str, str, Json], None]


class Upstream:
    def __init__(self, server: Server, shared: Shared):
        self.server, self.id = server, server.id
        self.relay = ServerRelay(
            shared.side,
            timeout_secs=server.source.call_timeout_secs,
            on_change=partial(shared.on_notice, server.id),
            ping=partial(self.tell, "ping", {}),
        )
        # The latest that got through its handshake.
        self.connection: Connection | None = None
        self.error: SourceError | None = None
        self.state: State = "pending"
        self.next_retry_at: datetime | None = None
        self.run_id: str | None = None
        # From the last listing that worked, and kept through an outage. `vetted` knows nothing of collisions.
        self.discovery: LiveDiscovery | None = None
        self.vetted = Listing(())
        self.tools: dict[str, Tool] = {}
        self._shared = shared
        self._backoff = Backoff(shared.settings.retry_secs)
        self._turn = asyncio.Lock()
        self._must_reconnect = False
        self._calls: set[asyncio.Future[None]] = set()
        self._wake = asyncio.Event()
        # How often the list has been put in doubt, and how many of those doubts a later listing has settled.
        self._doubts = self._settled = 0
        self._must_record = False

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.error.diagnosis if self.error else None

    @property
    def is_starting(self) -> bool:
        return self.state == "pending" and self.error is None

    @property
    def capabilities(self) -> Json:
        """As the server last gave them."""
        return self.connection.session.capabilities if self.connection else {}

    @property
    def is_modern(self) -> bool:
        return self.connection is not None and self.connection.session.is_modern

    @property
    def needs_turns(self) -> bool:
        """Whether the server may send requests of its own, which the client's era does not have."""
        client = self.relay.client
        is_older = is_modern(client) and not self.is_modern
        return is_older and any(capability in client.capabilities for capability in CAPABILITY_FOR.values())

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
        doubts, shared = self._doubts, self._shared
        await shared.pulse.until(lambda: self.state != "connected" or (self._settled >= doubts and self._is_alive))
        await shared.pulse.until(lambda: self.state != "pending", shared.settings.startup_wait_secs)
        await self.relay.until_roots_apply()

    @asynccontextmanager
    async def turn(self, request: ClientRequest) -> AsyncIterator[None]:
        """Gives a server of the older era the roots of a client of the newer one, which has no session to keep them.

        Clients that cannot be told apart go one at a time, so that a question reaches the one that caused it.
        """
        if not self.needs_turns:
            yield
            return
        is_shared = self._shared.side.is_shared
        await self._roots_for(request)  # Others need not wait while this client answers.
        async with self._turn if is_shared else nullcontext():
            roots = await self._roots_for(request)
            # A new connection is the only way to be sure that nothing of the last roots or request remains.
            if roots != self.relay.roots or (is_shared and self.relay.has_abandoned_request):
                self.relay.roots = roots
                self._reconnect()
            await self._shared.pulse.until(lambda: not self.is_starting)
            yield

    async def _roots_for(self, request: ClientRequest) -> Json | None:
        if self.relay.roots is None:  # The server has shown no interest.
            return None
        if request.method not in CAN_NEED_INPUT:
            return NO_ROOTS if self._shared.side.is_shared else self.relay.roots
        if request.roots is None:
            request.roots = await ask_one(request.channel, "roots/list", {}, key="roots")
        return request.roots

    def _reconnect(self) -> None:
        if self.state != "failed":
            self._must_reconnect = True
            self._become("pending")
            self.check_soon()

    async def tell(self, method: str, params: Json) -> None:
        """Sends a request of the gateway's own, whose reply or failure makes no difference."""
        if self.connection:
            with suppress(Failure), anyio.move_on_after(self.server.source.timeout_secs):
                await self.connection.session.request(method, params)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._calls.add(finished)
        try:
            yield
        finally:
            self._calls.remove(finished)
            finished.set_result(None)

    def pause(self) -> None:
        """For when `keep_connected` has been cancelled, and may be started again."""
        self._become("pending")

    async def keep_connected(self) -> None:
        """Until cancelled, which closes the connection; or until the first failure, without `auto_reconnect`."""
        while (retry_at := await self._live_once()) is not None:
            await anyio.sleep_until(retry_at)
            self._become("pending", self.error)

    async def _live_once(self) -> float | None:
        """One connection, from its attempt to its cleanup. Gives the clock time of the next, if there is one."""
        connection = Connection(self.server.source, self.doubt, self.relay)
        self._must_reconnect = self.relay.has_abandoned_request = False
        connected_at = None
        try:
            with self._recording() as run:
                await connection.connect(run)
                self.connection = connection
                self._shared.pulse.fire()
                self._settled, self._must_record = self._doubts, False
                await self._adopt(run, await connection.discover(run))
            connected_at = time.monotonic()
            await self._watch(connection)
            await self._let_calls_finish()
            return anyio.current_time()
        except Exception as raised:  # whatever one server provokes must not take the others down
            error = raised if isinstance(raised, SourceError) else _own_fault(connection, raised)
            retry_at = self._fail(error, connected_at)
            await self._let_calls_finish()
            return retry_at
        finally:
            with self._shared.runs.use() as run:
                await connection.close(run)

    async def _watch(self, connection: Connection) -> None:
        """Until a new connection is wanted. Raises `SourceError` when this one ends or a listing fails."""
        lost = asyncio.ensure_future(connection.lost())
        lost.add_done_callback(lambda _: self.check_soon())
        try:
            while not self._must_reconnect:
                with anyio.move_on_after(self._shared.settings.check_secs if self.server.auto_reconnect else None):
                    await self._wake.wait()
                self._wake.clear()
                if not self._must_reconnect:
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
            with self._recording() as run:
                raise connection.record_loss(run, await connection.lost())
        if must_record or pages.failure or self._is_news(pages):
            with self._recording() as run:
                await self._adopt(run, await connection.discover(run, pages))
        self._settled = doubts
        self._shared.pulse.fire()

    def _is_news(self, pages: ToolPages) -> bool:
        assert self.discovery is not None
        return _by_name(pages) != _by_name(self.discovery.pages)

    async def _adopt(self, run: TracedRun, discovery: LiveDiscovery) -> None:
        if discovery.error:
            discovery.record({})
            raise discovery.error
        self.vetted = await asyncio.to_thread(vetted, discovery, self._shared.guard)
        discovery.listing = self._shared.named(self.id, self.vetted)
        discovery.record(self._shared.claims())
        report_discovery(run, discovery, self.discovery)
        self.discovery, self.tools = discovery, exposed_tools(discovery)
        self._become("pending" if self._must_reconnect else "connected")

    def _fail(self, error: SourceError, connected_at: float | None) -> float | None:
        if error.diagnosis != self.diagnosis:  # a server can be down for days
            logger.warning("%s", explanation(error))
        if not self.server.auto_reconnect:
            self.tools = {}
            self._become("failed", error)
            return None
        backoff = self._backoff
        wait = backoff.after_failure() if connected_at is None else backoff.after_loss(time.monotonic() - connected_at)
        self._become("failed" if wait else "pending", error, wait)
        return anyio.current_time() + wait

    async def _let_calls_finish(self) -> None:
        if self._calls:
            # A call that has a time limit ends by itself, unless progress or a question keeps it alive.
            await asyncio.wait(self._calls, timeout=None if self.server.source.call_timeout_secs else LONGEST_WAIT_SECS)

    @contextmanager
    def _recording(self) -> Iterator[TracedRun]:
        with self._shared.runs.use() as run:
            self.run_id = run.id
            # Some clients start a gateway, ask its version and stop it, which says nothing against a server.
            # The run's cancelled calls are still kept.
            for_connecting = copy.copy(run)
            for_connecting.keeps_cancelled_steps = False
            yield for_connecting

    def _become(self, state: State, error: SourceError | None = None, retry_in: float = 0) -> None:
        self.state, self.error = state, error
        self.next_retry_at = datetime.now(UTC) + timedelta(seconds=retry_in) if retry_in else None
        self._shared.on_change()


def _by_name(pages: ToolPages) -> list[RawTool]:
    return sorted(pages.tools, key=lambda tool: str(tool.get("name")))


def _own_fault(connection: Connection, error: Exception) -> SourceError:
    failure = unexpected("reading its tools", error)
    return connection.error(failure.diagnosis("discover"), failure)
