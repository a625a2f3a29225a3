"""One connection to one server: connecting, discovering its tools and closing, each recorded as a step of a run."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from crux_local import limits
from crux_local.catalog.definitions import ListedTool, Listing, list_fingerprint
from crux_local.privacy.names import safe_reported_name
from crux_local.privacy.secrets import scrub
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.client.session import McpSession, prepare_channel
from crux_local.runtime.failure import Failure, SourceError, connection_lost, timed_out
from crux_local.runtime.patterns import quote_name
from crux_local.runtime.protocol import Relay
from crux_local.runtime.schemas import schemas_digest
from crux_local.runtime.selection import RawTool, exposed_names, with_problems, without_collisions
from crux_local.runtime.sources import Source
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep, as_json
from crux_local.runtime.transports import Http, Stdio, Transport

_MOST_FORGOTTEN_SESSIONS = 4


class Connection:
    """Any task may use a connection. Always `close` it, even when connecting failed or was cancelled.

    Each method takes the run to record in, so a connection can outlive the run that opened it.
    """

    def __init__(self, source: Source, on_tools_changed: Callable[[], None] | None = None, relay: Relay | None = None):
        self.source = source
        self.privacy = StepPrivacy(source.capture)
        self.connected = False
        # How long Crux took to get ready, as by importing the SDK. That time is not held against the server.
        self.preparing_ns = 0
        # Stray output on a child's stdout: the first warning of it, and a scrubbed sample that is never stored.
        self.noise: Diagnosis | None = None
        self.noise_sample = ""
        # Every step of this connection has these span attributes.
        self.attributes: dict[str, Any] = {
            "crux.sourceKind": "mcp",
            "crux.sourceId": source.id,
            "crux.serverId": source.id,
            "crux.implementation": "crux-python",
        }
        self._on_tools_changed = on_tools_changed
        self._relay = relay
        self._transport: Transport | None = None
        self._session: McpSession | None = None
        self._is_closed = False
        self._renewing = asyncio.Lock()
        # Sessions that the server forgot. Each stays open until `close`, for any call that it still has in flight.
        self._forgotten_sessions: list[McpSession] = []
        # What the server listed when its session was last renewed, by remote name.
        self._relisted: dict[str, RawTool] | None = None

    @property
    def transport(self) -> Transport:
        assert self._transport is not None
        return self._transport

    @property
    def session(self) -> McpSession:
        assert self._session is not None
        return self._session

    @property
    def has_ended(self) -> bool:
        return self.session.channel.ended.is_set()

    async def connect_and_discover(
        self, run: TracedRun, context: Any = None, on_connected: Callable[[], None] | None = None
    ) -> "LiveDiscovery":
        """A failure to connect or to list is the result's `error`. The caller must `record` the result."""
        try:
            await self.connect(run, context)
        except SourceError as error:
            return LiveDiscovery(self, run.id, error=error)
        if on_connected:
            on_connected()
        return await self.discover(run)

    async def connect(self, run: TracedRun, context: Any = None) -> None:
        """Raises `SourceError`. `context` is given to the source's transport function."""
        started = time.time_ns()
        timeout_secs = self.source.timeout_secs
        try:
            async with asyncio.timeout(timeout_secs):
                await self._resolve_transport(context)
            resolved = time.time_ns()
            await prepare_channel(self.transport, self._shown_transport)
            self._session = McpSession(self.transport, self._shown_transport, self._on_tools_changed, self._relay)
        except BaseException:
            with self._recording_connect(run, started):
                raise
        self.preparing_ns = time.time_ns() - resolved
        secs_left = None if timeout_secs is None else timeout_secs - (resolved - started) / 1e9
        with self._recording_connect(run, started + self.preparing_ns) as step, step.as_current():
            async with asyncio.timeout(secs_left):
                await self.session.open(timeout_secs)
            self.connected = True
            step.set(self._server_attributes())

    @property
    def _shown_transport(self) -> Transport:
        return self.source.written or self.transport

    async def _resolve_transport(self, context: Any) -> None:
        if self.source.written:
            self._describe_transport(self.source.written)
        self._transport = await self.source.resolve(context)
        self._describe_transport(self._shown_transport)
        self.privacy = StepPrivacy(self.source.capture, frozenset(self.transport.private_values()), self._stderr_tail)

    def _describe_transport(self, transport: Transport) -> None:
        self.attributes |= {"crux.transport": transport.kind, "crux.endpoint": transport.facts().get("endpoint")}

    def _start_connect_step(self, run: TracedRun, started: int | None = None) -> TracedStep:
        authored = {vocabulary.AUTHORED: as_json(self.source.authored)}
        return run.step("connect", self.attributes | authored, self.privacy, started=started)

    @contextmanager
    def _recording_connect(self, run: TracedRun, started: int) -> Iterator[TracedStep]:
        """Records the connect step, and turns a failure or a timeout in the block into a `SourceError`."""
        with self._start_connect_step(run, started) as step:
            self.attributes["crux.sourceSessionId"] = f"mcp:{step.id}"
            step.set(self.attributes)
            try:
                yield step
            except Failure as failure:
                raise self._record_connect_failure(step, failure) from None
            except TimeoutError:
                raise self._record_connect_failure(step, self._diagnose_connect_timeout()) from None
            finally:
                step.warn(self.new_warnings("connect"))
                self.attributes["crux.connectSpanId"] = step.id

    def _diagnose_connect_timeout(self) -> Failure:
        seconds = self.source.timeout_secs
        if self._transport is not None:
            return timed_out("the server's first reply", seconds)
        # A headers helper is the only thing that the transport of a config file waits for.
        slow = "its headers helper" if self.source.written else "its transport function"
        fix = "The server was not contacted. Find out what that waits for, or raise the server's timeout."
        return Failure("timeout", f"{slow} did not finish within {seconds:g} s", fix)

    def _record_connect_failure(self, step: TracedStep, failure: Failure) -> SourceError:
        step.set({"crux.failurePhase": "transport-configuration" if self._transport is None else "connect"})
        if isinstance(self._transport, Http):
            failure.fix = " ".join([failure.fix, *self._transport.caveats])
        return self.error(step.fail(failure), failure)

    def _server_attributes(self) -> dict[str, str | None]:
        """What the server says about itself, which is not trusted, as span attributes."""
        server = self.session.server
        values = {
            "crux.protocolVersion": server.protocol_version,
            "crux.serverName": server.info.get("name"),
            "crux.serverVersion": server.info.get("version"),
        }
        return {key: safe_reported_name(value, self.privacy.private_values) for key, value in values.items()}

    def _stderr_tail(self) -> str:
        return self._session.channel.stderr_tail(self.privacy.private_values) if self._session else ""

    def error(self, diagnosis: Diagnosis, failure: Failure | None = None) -> SourceError:
        """The error's text is for the person whose config this is, and is never stored, so it may show their paths."""
        transport = self._transport
        if isinstance(transport, Stdio) and self._session:
            stderr = self._session.channel.stderr_tail(transport.private_values(paths_are_private=False))
        else:
            stderr = self._stderr_tail()
        if failure is None:
            detail = ""
        elif failure.as_configured:
            detail = scrub(failure.as_configured, transport.substituted if isinstance(transport, Stdio) else ())
        else:
            detail = self.privacy.scrubbed(failure.detail)
        return SourceError(self.source.id, diagnosis, detail, stderr)

    def new_warnings(self, phase: Phase) -> list[Diagnosis]:
        """What has gone wrong without stopping anything, since this was last called."""
        warning = self._session.channel.take_warning() if self._session else None
        if warning is None:
            return []
        diagnosis = warning.diagnosis(phase)
        if self.noise is None:
            self.noise = diagnosis
            self.noise_sample = self.privacy.scrubbed(warning.detail)[:120]
        return [diagnosis]

    async def list_tools(self) -> "ToolPages":
        """Lists every page, and records nothing. A failure is in the result, with the tools listed before it."""
        pages = ToolPages()
        try:
            async with asyncio.timeout(self.source.timeout_secs):
                async for page in self.session.tool_pages():
                    pages.tools += page
                    pages.count += 1
        except Failure as failure:
            pages.failure = failure
        except TimeoutError:
            pages.failure = timed_out("the tool list", self.source.timeout_secs)
        return pages

    async def discover(self, run: TracedRun, pages: "ToolPages | None" = None) -> "LiveDiscovery":
        """Lists the tools, unless `pages` has them, and applies the selection. The caller must `record` the result."""
        step = run.step("discover", self.attributes, self.privacy, started=pages.started if pages else None)
        if self._relay:
            step.set(vocabulary.capabilities_attribute(self._relay.client.capabilities))
        if pages is None:
            try:
                with step.as_current():
                    pages = await self.list_tools()
            except BaseException as error:
                step.end(error)
                raise
        step.set({"crux.pageCount": pages.count})
        tools, raw_tools = self.source.selection.apply(pages.tools, self.session.find_header_error)
        listing = Listing(tuple(tools), complete=pages.failure is None)
        discovery = LiveDiscovery(
            connection=self,
            run_id=run.id,
            step=step,
            pages=pages,
            listing=with_problems(listing, lambda tool: self._find_task_problem(raw_tools[tool.definition.name])),
            raw_tools=raw_tools,
            warnings=self.new_warnings("discover"),
        )
        if pages.failure:
            step.set({"crux.failurePhase": "discover"})
            discovery.error = self.error(step.fail(pages.failure), pages.failure)
        else:
            discovery.unmatched_rules = self.source.selection.unmatched_rules(raw_tools.keys())
        return discovery

    def _find_task_problem(self, tool: RawTool) -> Diagnosis | None:
        # The gateway's client may be able to run a task that the runtime cannot.
        if self._relay or not requires_task(tool) or self.session.runs_calls_as_tasks:
            return None
        name = quote_name(tool["name"])
        summary = f"{name} can be called only as a task, and the server offers no tasks that Crux can use"
        fix = "Have the server make its taskSupport optional, or leave the tool out with a filter."
        return Diagnosis("discover", "needs_tasks", summary, fix)

    async def session_for(self, tool: RawTool) -> McpSession:
        """The session to call a tool in, which is new if an HTTP server has dropped the last. Raises `Failure`."""
        async with self._renewing:
            is_lost = self.session.is_forgotten or self.has_ended
            if is_lost and not self._is_closed and isinstance(self.transport, Http) and not self._relay:
                await self._renew_session()
        # Policies and approvals were about the tool as it was listed, and a restart is when a server changes.
        if self._relisted is not None and not _is_same_tool(self._relisted.get(tool["name"], {}), tool):
            summary = "the server restarted, and this tool is no longer as it was listed"
            raise Failure("drift", summary, "Open the prompt again, to get the tools as they are now.").before_sending()
        return self.session

    async def _renew_session(self) -> None:
        session = McpSession(self.transport, self._shown_transport, self._on_tools_changed)
        try:
            async with asyncio.timeout(self.source.timeout_secs):
                await session.open(self.source.timeout_secs)
                tools = [tool async for page in session.tool_pages() for tool in page]
            if not self._is_closed:
                self._relisted = {str(tool.get("name")): tool for tool in tools}
                self._forgotten_sessions.append(self.session)
                self._session = session
        except Failure as failure:
            raise failure.before_sending() from None
        except TimeoutError:
            raise timed_out("a new session", self.source.timeout_secs).before_sending() from None
        finally:
            if self._session is not session:
                await run_to_completion(session.close())
        if len(self._forgotten_sessions) > _MOST_FORGOTTEN_SESSIONS:
            await run_to_completion(self._forgotten_sessions.pop(0).close())

    async def lost(self) -> Failure:
        """Waits until the connection ends, as when the child dies, and returns why."""
        channel = self.session.channel
        await channel.ended.wait()
        return channel.why_ended()

    def record_loss(self, run: TracedRun, why: Failure) -> SourceError:
        """A lost connection is recorded as a failed connect, since that is what makes a server's tools stale."""
        failure = connection_lost(why)
        with self._start_connect_step(run) as step:
            step.set(self._server_attributes() | {"crux.failurePhase": vocabulary.CONNECTION_LOST_STAGE})
            return self.error(step.fail(failure), failure)

    async def close(self, run: TracedRun) -> None:
        """Closing goes on to its end even if the caller is cancelled. A failure is recorded, and not raised."""
        if self._session is not None and not self._is_closed:
            self._is_closed = True
            await run_to_completion(self._close_sessions(run))

    async def _close_sessions(self, run: TracedRun) -> None:
        started = time.time_ns()
        await asyncio.gather(*(session.close() for session in (self.session, *self._forgotten_sessions)))
        channel = self.session.channel
        if not self.connected and channel.cleanup_step is None:
            return  # Nothing had been opened.
        failure = channel.cleanup_failure
        outcome = "ok"
        if failure:
            outcome = "timeout" if failure.cause == "timeout" else "error"
        step = run.step("cleanup", self.attributes, self.privacy, started=started)
        step.set({"crux.outcome": outcome, vocabulary.CLEANUP_STEP: channel.cleanup_step})
        step.warn(self.new_warnings("cleanup"))
        step.end(failure)


@dataclass
class ToolPages:
    """The tools of every page of `tools/list`, as the server sent them."""

    started: int = field(default_factory=time.time_ns)
    tools: list[RawTool] = field(default_factory=list)
    count: int = 0
    failure: Failure | None = None


@dataclass
class LiveDiscovery:
    """A discovery over a connection of this process.

    Its span stays open until `record`, because collisions are known only once the other servers have listed.
    """

    connection: Connection
    run_id: str
    error: SourceError | None = None
    # There is no step if connecting failed.
    step: TracedStep | None = None
    pages: ToolPages = field(default_factory=ToolPages)
    listing: Listing = field(default_factory=lambda: Listing((), complete=False))
    # The tools as the server sent them, by remote name.
    raw_tools: dict[str, RawTool] = field(default_factory=dict)
    warnings: list[Diagnosis] = field(default_factory=list)
    # A warning for each of the source's rules that matches none of its tools. `record` adds these to `warnings`.
    unmatched_rules: list[Diagnosis] = field(default_factory=list)
    finished: int = field(default_factory=time.time_ns)
    fingerprint: str | None = None

    @property
    def server(self) -> str:
        return self.connection.source.id

    @property
    def step_id(self) -> str | None:
        return self.step.id if self.step else None

    def record(self, names_by_server: Mapping[str, set[str]]) -> None:
        """`names_by_server` has the exposed names of each server that is used beside this one."""
        if self.step is None:
            return
        self.listing = without_collisions(self.server, self.listing, names_by_server)
        tools = self.listing.tools
        self.warnings += [tool.problem for tool in tools if tool.problem]
        self.warnings += self.unmatched_rules
        if self.error is None:
            self.fingerprint = list_fingerprint(tools)
            self.step.set({"crux.toolListFingerprint": self.fingerprint, **_count_tools(tools)})
        self.connection.attributes["crux.discoverSpanId"] = self.step.id
        self.step.set({vocabulary.LISTING: as_json(self.listing.without_credentials())})
        self.step.warn(self.warnings)
        self.step.end(at=self.finished)


def record_discoveries(discoveries: Sequence[LiveDiscovery], last_known: Mapping[str, set[str]] | None = None) -> None:
    """Records the discoveries of servers that are used together, and so may have colliding tools.

    `last_known` has the exposed names of servers, for those that have not listed all their tools now.
    """
    names_by_server = dict(last_known or {})
    for discovery in discoveries:
        if discovery.listing.complete:
            names_by_server[discovery.server] = exposed_names(discovery.listing)
    for discovery in discoveries:
        can_collide = not discovery.connection.source.selection.is_another_clients
        discovery.record(names_by_server if can_collide else {})


def requires_task(tool: RawTool) -> bool:
    execution = tool.get("execution")
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def _is_same_tool(relisted: RawTool, listed: RawTool) -> bool:
    """A server that builds `required` from a set lists it in another order after each restart, which is no change."""
    keys = (relisted.keys() | listed.keys()) - {"_meta", "icons"}
    changed = {key for key in keys if relisted.get(key) != listed.get(key)}
    if not changed:
        return True
    if not changed <= {"inputSchema", "outputSchema"} or limits.is_too_deep(relisted):
        return False
    return schemas_digest(relisted) == schemas_digest(listed)


def _count_tools(tools: Sequence[ListedTool]) -> dict[str, int]:
    selected = sum(tool.hidden_by is None for tool in tools)
    return {
        "crux.discoveredToolCount": len(tools),
        "crux.selectedToolCount": selected,
        "crux.allowedToolCount": selected,
        "crux.deniedToolCount": len(tools) - selected,
        "crux.exposedToolCount": sum(tool.exposed for tool in tools),
    }
