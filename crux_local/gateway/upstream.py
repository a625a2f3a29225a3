"""The gateway's connection to one server for one client: connecting, listing again, and reconnecting with backoff."""

import asyncio
import copy
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Protocol

import anyio

from crux_local.catalog.definitions import Listing
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.eras import is_modern
from crux_local.gateway.messages import CAN_NEED_INPUT, CAPABILITY_FOR, ClientRequest, ask_one
from crux_local.gateway.relay import NO_ROOTS, ClientSide, ServerRelay
from crux_local.gateway.status import UpstreamState
from crux_local.gateway.withholding import check_tools, log_discovery, record_drift
from crux_local.privacy.escaping import one_line
from crux_local.privacy.names import safe_method_name
from crux_local.project.config import Server
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.connection import Connection, LiveDiscovery, ToolPages
from crux_local.runtime.failure import Failure, SourceError, unexpected
from crux_local.runtime.oauth.saved import SignIn
from crux_local.runtime.protocol import METHOD_NOT_FOUND, Json, RpcError
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tools import Tool, exposed_tools
from crux_local.runtime.tracing import StepPrivacy, TracedRun

logger = logging.getLogger(__name__)

# This pause bounds the work that a server can cause with a storm of change notifications.
_BETWEEN_LISTINGS_SECS = 0.1
_LONGEST_WAIT_SECS = 300
# A server that dies soon after its start more often than this is treated as a server that does not start.
_QUICK_RESTARTS = 3
_LOGGED_LINES = 12


class RunProvider(Protocol):
    """Gives the run that a step belongs in, as `SessionRuns` does."""

    id: str

    def use(self, *, is_call: bool = False) -> AbstractContextManager[TracedRun]: ...


class ChangeSignal:
    """Lets tasks wait for shared state to change. Whoever changes the state calls `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float | None = None) -> None:
        """Returns at the next change, or when the time is up."""
        await self.wait_until(self._event.is_set, seconds)

    async def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Returns when the condition holds, or when the time is up."""
        if condition():
            return
        with anyio.move_on_after(seconds):
            while not condition():
                await self._event.wait()


@dataclass(frozen=True)
class UpstreamContext:
    """What the upstreams of one client share. The callbacks are those of their `UpstreamGroup`."""

    config: GatewayConfig
    side: ClientSide
    runs: RunProvider
    changes: ChangeSignal
    # Returns the exposed names of each server's tools.
    names_by_server: Callable[[], Mapping[str, set[str]]]
    # Returns an upstream's listing with the names that the client is to see, given `names_by_server`.
    rename_tools: Callable[["Upstream", Mapping[str, set[str]]], Listing]
    on_state_change: Callable[[], None]
    # Gets a server's id, and the method and parameters of its notification about prompts or resources.
    on_notification: Callable[[str, str, Json], None]


class Upstream:
    def __init__(self, server: Server, context: UpstreamContext):
        self.server = server
        self.id = server.id
        self.prefix = server.source.selection.prefix
        self.relay = ServerRelay(
            context.side,
            timeout_secs=server.source.call_timeout_secs,
            on_change=partial(context.on_notification, server.id),
            ping=partial(self.request_quietly, "ping", {}),
            record_question=self._record_question,
        )
        # The latest connection that got through its handshake.
        self.connection: Connection | None = None
        self.error: SourceError | None = None
        self.state: UpstreamState = "pending"
        self.next_retry_at: datetime | None = None
        self.run_id: str | None = None
        # These three come from the last discovery that worked, and are kept through an outage.
        self.discovery: LiveDiscovery | None = None
        self.tools: dict[str, Tool] = {}
        # The listing before its names are compared with those of the other servers.
        self.own_listing = Listing(())
        self._context = context
        self._settings = context.config.settings
        self._backoff = Backoff(self._settings.retry_secs)
        self._turn = asyncio.Lock()
        self._must_reconnect = False
        self._calls: set[asyncio.Future[None]] = set()
        self._check_wanted = asyncio.Event()
        # How often a new listing has been asked for, and how many of those requests a later listing has met.
        self._listings_requested = 0
        self._listings_done = 0
        self._must_record = False
        self._sign_in_at_last_attempt: SignIn | None = None

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.error.diagnosis if self.error else None

    @property
    def is_starting(self) -> bool:
        return self.state == "pending" and self.error is None

    @property
    def capabilities(self) -> Json:
        """The capabilities that the server last declared."""
        return self.connection.session.capabilities if self.connection else {}

    @property
    def is_modern(self) -> bool:
        return self.connection is not None and self.connection.session.is_modern

    @property
    def needs_turns(self) -> bool:
        """Whether requests go through `take_turn`, since the server may have questions for a client with no session."""
        client = self.relay.client
        if self.is_modern or not is_modern(client):
            return False
        return any(capability in client.capabilities for capability in CAPABILITY_FOR.values())

    @property
    def is_listing_due(self) -> bool:
        return self.state == "connected" and self._listings_done < self._listings_requested

    def check_soon(self) -> None:
        """Has the tools listed again, without holding up calls."""
        self._check_wanted.set()

    def request_listing(self) -> None:
        """Has the tools listed again, and holds calls until that is done."""
        self._listings_requested += 1
        self.check_soon()

    def rediscover(self) -> None:
        """As `request_listing`, but the listing is checked and recorded even if the server's tools are the same."""
        self._must_record = True
        self.request_listing()

    def retry_if_signed_in(self) -> None:
        """Ends the wait for the next attempt, if a person has run `crux login` since the last attempt began."""
        if self.state == "failed" and self._read_sign_in() not in (None, self._sign_in_at_last_attempt):
            self.set_state("pending", self.error)

    def _read_sign_in(self) -> SignIn | None:
        folder = self._context.config.sign_in_folders.get(self.id)
        return folder.sign_in() if folder else None

    async def wait_until_ready(self) -> None:
        """Waits for a listing that is due, briefly for a connection attempt, and for the client's roots to apply."""
        self.retry_if_signed_in()
        requested = self._listings_requested

        def is_current() -> bool:
            is_alive = self.discovery is not None and not self.discovery.connection.has_ended
            return is_alive and self._listings_done >= requested

        changes = self._context.changes
        await changes.wait_until(lambda: self.state != "connected" or is_current())
        await changes.wait_until(lambda: self.state != "pending", self._settings.startup_wait_secs)
        await self.relay.wait_for_roots()

    def outage(self) -> Failure:
        """The failure of a request that is made while the server is not connected."""
        diagnosis = self.diagnosis
        if diagnosis is None:
            return Failure("timeout", f"{self.id} is still starting", "Try again, or raise startup_wait_secs.")
        return Failure(diagnosis.cause, f"{self.id} is not connected: {diagnosis.summary}", diagnosis.fix)

    def describe_next_attempt(self) -> str:
        if self.next_retry_at:
            seconds = (self.next_retry_at - datetime.now(UTC)).total_seconds()
            return f"The gateway will try to connect again in {max(seconds, 1):.0f} s."
        return "The gateway is reconnecting now." if self.state == "pending" else "It has auto_reconnect turned off."

    # Requests

    @asynccontextmanager
    async def take_turn(self, request: ClientRequest) -> AsyncIterator[None]:
        """Gives a server of the older era the roots of a client of the newer era, which has no session to keep them.

        Clients that cannot be told apart go one at a time, so that a question reaches the client that caused it.
        """
        if not self.needs_turns:
            yield
            return
        is_shared = self._context.side.is_shared
        await self._ask_for_roots(request)  # Other clients need not wait while this client answers.
        async with self._turn if is_shared else nullcontext():
            roots = await self._ask_for_roots(request)
            # A new connection is the only way to be sure that nothing of the last roots or request remains.
            if roots != self.relay.roots or (is_shared and self.relay.has_abandoned_request):
                self.relay.roots = roots
                self._reconnect()
            await self._context.changes.wait_until(lambda: not self.is_starting)
            yield

    async def _ask_for_roots(self, request: ClientRequest) -> Json | None:
        if self.relay.roots is None:  # The server has never asked for roots.
            return None
        if request.method not in CAN_NEED_INPUT:
            return NO_ROOTS if self._context.side.is_shared else self.relay.roots
        if request.roots is None:
            request.roots = await ask_one(request.channel, "roots/list", {}, key="roots")
        return request.roots

    def _reconnect(self) -> None:
        if self.state != "failed":
            self._must_reconnect = True
            self.set_state("pending")
            self.check_soon()

    async def request_quietly(self, method: str, params: Json) -> None:
        """Sends a request of the gateway's own, and ignores its result or failure."""
        if self.connection:
            with suppress(Failure), anyio.move_on_after(self.server.source.timeout_secs):
                await self.connection.session.request(method, params)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Marks a request as under way, so that the connection is not replaced beneath it."""
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._calls.add(finished)
        try:
            yield
        finally:
            self._calls.remove(finished)
            finished.set_result(None)

    @contextmanager
    def _record_question(self, method: str) -> Iterator[None]:
        """Records a request of the server's to the client as a span, as the tap does. Its content is not kept."""
        name = safe_method_name(method)
        with self._context.runs.use() as run:
            span = run.request(name, {"crux.serverId": self.id, "crux.askedBy": "server"}, StepPrivacy())
            try:
                yield
            except RpcError as error:
                # Servers ask for roots whether or not a client has any, so an unknown method is no failure.
                if error.code == METHOD_NOT_FOUND:
                    span.set({"rpc.response.status_code": error.code})
                else:
                    fix = "Look at the client's log."
                    span.fail(Failure("unknown", f"the client answered {name} with an error", fix))
                raise
            except asyncio.CancelledError:
                span.set({"crux.expired": True})
                raise
            finally:
                span.end()

    # The life of a connection

    async def keep_connected(self) -> None:
        """Runs until it is cancelled, which closes the connection."""
        while True:
            retry_at = await self._run_connection()
            with anyio.CancelScope(deadline=retry_at):
                await self._context.changes.wait_until(lambda: self.state != "failed")
            self.set_state("pending", self.error)

    async def _run_connection(self) -> float:
        """Takes one connection from its attempt to its cleanup. Returns the clock time of the next attempt."""
        self._sign_in_at_last_attempt = self._read_sign_in()
        connection = Connection(self.server.source, self.request_listing, self.relay)
        self._must_reconnect = False
        self.relay.has_abandoned_request = False
        connected_at = None

        def on_connected() -> None:
            self.connection = connection
            self._listings_done = self._listings_requested
            self._must_record = False
            self._context.changes.notify()

        try:
            with self._use_run() as run:
                await self._adopt(run, await connection.connect_and_discover(run, on_connected=on_connected))
            connected_at = time.monotonic()
            await self._watch(connection)
            await self._let_calls_finish()
            return anyio.current_time()
        except Exception as raised:  # Whatever one server provokes must not take the others down.
            error = raised if isinstance(raised, SourceError) else _as_source_error(connection, raised)
            retry_at = self._fail(error, connected_at)
            await self._let_calls_finish()
            return retry_at
        finally:
            with self._context.runs.use() as run:
                await connection.close(run)

    async def _watch(self, connection: Connection) -> None:
        """Returns when a new connection is wanted. Raises `SourceError` when this one ends or a listing fails."""
        lost = asyncio.ensure_future(connection.lost())
        lost.add_done_callback(lambda _: self.check_soon())
        try:
            while not self._must_reconnect:
                with anyio.move_on_after(self._settings.check_secs if self.server.auto_reconnect else None):
                    await self._check_wanted.wait()
                self._check_wanted.clear()
                if not self._must_reconnect:
                    await self._check(connection)
                    await asyncio.wait([lost], timeout=_BETWEEN_LISTINGS_SECS)
        finally:
            lost.cancel()

    async def _check(self, connection: Connection) -> None:
        """Lists the tools, which unlike a ping also finds changes that were not announced. A change is recorded."""
        requested = self._listings_requested
        must_record = self._must_record
        self._must_record = False
        pages = await connection.list_tools()
        if pages.failure and pages.failure.cause == "timeout" and self._calls:
            await self._let_calls_finish()  # A server that does one thing at a time is busy, not dead.
            pages = await connection.list_tools()
        if connection.has_ended:
            with self._use_run() as run:
                raise connection.record_loss(run, await connection.lost())
        assert self.discovery is not None
        if must_record or pages.failure or _sorted_tools(pages) != _sorted_tools(self.discovery.pages):
            with self._use_run() as run:
                await self._adopt(run, await connection.discover(run, pages))
        self._listings_done = requested
        self._context.changes.notify()

    async def _adopt(self, run: TracedRun, discovery: LiveDiscovery) -> None:
        """Records a discovery and makes its tools the current ones. Raises its `SourceError` if it failed."""
        if discovery.error:
            discovery.record({})
            raise discovery.error
        # Comparing changed schemas with the lock can take a moment, which the event loop must not wait for.
        self.own_listing = await asyncio.to_thread(check_tools, discovery, self._context.config.drift_guard)
        names_by_server = self._context.names_by_server()
        discovery.listing = self._context.rename_tools(self, names_by_server)
        discovery.record(names_by_server)
        announces_drift = self._context.config.announces_drift
        if announces_drift:
            record_drift(run, discovery)
        log_discovery(discovery, previous=self.discovery, with_drift=announces_drift)
        self.discovery = discovery
        self.tools = exposed_tools(discovery)
        self.set_state("pending" if self._must_reconnect else "connected")

    def _fail(self, error: SourceError, connected_at: float | None) -> float:
        """Returns the clock time of the next attempt, which is infinite without `auto_reconnect`."""
        # A server can be down for days, so a failure is logged only once.
        if self._context.config.logs_failures and error.diagnosis != self.diagnosis:
            logger.warning("%s", _format_error(error))
        if not self.server.auto_reconnect:
            self.tools = {}
            self.set_state("failed", error)
            return math.inf
        if connected_at is None:
            wait = self._backoff.after_failure()
        else:
            wait = self._backoff.after_loss(time.monotonic() - connected_at)
        self.set_state("failed" if wait else "pending", error, retry_in=wait)
        return anyio.current_time() + wait

    async def _let_calls_finish(self) -> None:
        if self._calls:
            # A call that has a time limit ends by itself, unless progress or a question keeps it alive.
            timeout = None if self.server.source.call_timeout_secs else _LONGEST_WAIT_SECS
            await asyncio.wait(self._calls, timeout=timeout)

    @contextmanager
    def _use_run(self) -> Iterator[TracedRun]:
        """Gives the run for a connect or a discovery."""
        with self._context.runs.use() as run:
            self.run_id = run.id
            # Some clients start a gateway, ask its version and stop it. A connect that is cancelled in this way says
            # nothing against the server, so it is dropped. The run itself still keeps its cancelled calls.
            run_for_connecting = copy.copy(run)
            run_for_connecting.keeps_cancelled_steps = False
            yield run_for_connecting

    def set_state(self, state: UpstreamState, error: SourceError | None = None, *, retry_in: float = 0) -> None:
        self.state = state
        self.error = error
        self.next_retry_at = datetime.now(UTC) + timedelta(seconds=retry_in) if retry_in else None
        self._context.on_state_change()


class Backoff:
    """Says how many seconds to wait before the next connection attempt."""

    def __init__(self, first_secs: float):
        self._first_secs = first_secs
        self._next_secs = first_secs
        self._quick_losses = 0

    def after_failure(self) -> float:
        wait = self._next_secs
        self._next_secs = max(min(wait * 2, _LONGEST_WAIT_SECS), self._first_secs)
        return wait

    def after_loss(self, lived_secs: float) -> float:
        self._quick_losses = self._quick_losses + 1 if lived_secs < self._first_secs else 0
        if self._quick_losses > _QUICK_RESTARTS:
            return self.after_failure()
        self._next_secs = self._first_secs
        return 0


def _sorted_tools(pages: ToolPages) -> list[RawTool]:
    return sorted(pages.tools, key=lambda tool: str(tool.get("name")))


def _as_source_error(connection: Connection, error: Exception) -> SourceError:
    failure = unexpected("reading its tools", error)
    return connection.error(failure.diagnosis("discover"), failure)


def _format_error(error: SourceError) -> str:
    """The log includes the server's own words, which have been scrubbed and are never stored."""
    diagnosis = error.diagnosis
    lines = [f"{one_line(error.server)} failed: {diagnosis.summary} [{diagnosis.cause}]", f"  Fix: {diagnosis.fix}"]
    for text in (error.detail, error.stderr):
        lines += [f"  │ {line}" for line in text.splitlines()[-_LOGGED_LINES:]]
    return "\n".join(lines)
