"""One connection to one server: connect, discover and close, each recorded as a step of a run."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from crux_local.catalog.definitions import ListedTool, Listing, list_fingerprint
from crux_local.privacy.escaping import one_line
from crux_local.privacy.secrets import mask_values, scrub
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.failure import Failure, SourceError, connection_lost, timed_out
from crux_local.runtime.patterns import quote_name
from crux_local.runtime.protocol import Relay
from crux_local.runtime.selection import RawTool, with_problems, without_collisions
from crux_local.runtime.sources import Source
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep, as_json
from crux_local.runtime.transports import Http, Stdio, Transport

if TYPE_CHECKING:
    from crux_local.runtime.client.session import McpSession

_MOST_FORGOTTEN = 4


def requires_task(tool: RawTool) -> bool:
    execution = tool.get("execution")
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def _contract(tool: RawTool) -> RawTool:
    return {key: value for key, value in tool.items() if key not in ("_meta", "icons")}


def load_sdk() -> type["McpSession"]:
    """Importing `mcp` takes a second. It waits for the first connection, and is charged to no server."""
    from crux_local.runtime.client.session import McpSession

    return McpSession


class Connection:
    """Any task may use it. Always `close` it, even when `connect` failed or was cancelled.

    Each method takes the run to record in, so a connection can outlive the run that opened it.
    """

    transport: Transport
    session: "McpSession"

    def __init__(self, source: Source, on_tools_changed: Callable[[], None] | None = None, relay: Relay | None = None):
        self.source = source
        self.privacy = StepPrivacy(source.capture)
        self.connected = False
        # Stray output on a child's stdout: the first warning of it, and a scrubbed sample that is never kept.
        self.noise: Diagnosis | None = None
        self.noise_sample = ""
        self.attributes: dict[str, Any] = {
            "crux.sourceKind": "mcp",
            "crux.sourceId": source.id,
            "crux.serverId": source.id,
            "crux.implementation": "crux-python",
        }
        self._on_tools_changed = on_tools_changed
        self._relay = relay
        self._needs_closing = False
        self._renewing = asyncio.Lock()
        # Sessions that the server forgot. Each stays open until `close`, for any call that it still has in flight.
        self._forgotten: list[McpSession] = []
        # What the server listed when its session was last renewed, by remote name.
        self._relisted: dict[str, RawTool] | None = None

    async def connect(self, run: TracedRun, context: Any = None) -> None:
        """Raises `SourceError`."""
        session_class = load_sdk()
        with self._connect_step(run) as step:
            self.attributes["crux.sourceSessionId"] = f"mcp:{step.id}"
            if self.source.written:
                self._describe(self.source.written)
            try:
                async with asyncio.timeout(self.source.timeout_secs):
                    self.transport = await self.source.resolve(context)
                    shown = self.source.written or self.transport
                    self._describe(shown)
                    self.session = session_class(self.transport, shown, self._on_tools_changed, self._relay)
                    private = frozenset(self.transport.private_values())
                    step.privacy = self.privacy = StepPrivacy(self.source.capture, private, self.stderr)
                    self._needs_closing = True
                    with step.as_current():
                        await self.session.open(self.source.timeout_secs)
            except Failure as failure:
                raise self._connect_failed(step, failure) from None
            except TimeoutError:
                late = timed_out("the server's first reply", self.source.timeout_secs)
                raise self._connect_failed(step, late) from None
            finally:
                step.set(self.attributes)
                step.warn(self.new_warnings("connect"))
                self.attributes["crux.connectSpanId"] = step.id
            self.connected = True
            step.set(self.reported())

    def _connect_step(self, run: TracedRun) -> TracedStep:
        authored = {vocabulary.AUTHORED: as_json(self.source.authored)}
        return run.step("connect", self.attributes | authored, self.privacy)

    def _describe(self, transport: Transport) -> None:
        endpoint = transport.facts().get("endpoint")
        self.attributes |= {"crux.transport": transport.kind, "crux.endpoint": endpoint}

    def _connect_failed(self, step: TracedStep, failure: Failure) -> SourceError:
        step.set({"crux.failurePhase": "connect" if self._needs_closing else "transport-configuration"})
        if self._needs_closing and isinstance(self.transport, Http):
            failure.fix = " ".join([failure.fix, *self.transport.caveats])
        return self.error(step.fail(failure), failure)

    def error(self, diagnosis: Diagnosis, failure: Failure | None = None) -> SourceError:
        """Its text is for the person whose config this is, and is never kept, so it may show their paths."""
        private = self.privacy.private_values
        stderr = ""
        if hasattr(self, "session"):
            if isinstance(self.transport, Stdio):
                private = frozenset(self.transport.private_values(paths_are_private=False))
            stderr = self.session.channel.stderr_tail(private)
        detail = ""
        if failure and failure.as_configured:
            secrets = self.transport.substituted if isinstance(self.transport, Stdio) else ()
            detail = scrub(failure.as_configured, secrets)
        elif failure:
            detail = self.privacy.scrubbed(failure.detail)
        return SourceError(self.source.id, diagnosis, detail, stderr)

    def reported(self) -> dict[str, str | None]:
        """What the server says of itself, as span attributes. It is untrusted."""
        claims = {
            "crux.protocolVersion": self.session.protocol_version,
            "crux.serverName": self.session.server_info.get("name"),
            "crux.serverVersion": self.session.server_info.get("version"),
        }
        # Short configured values are everyday words, such as a package's name, that a server also goes by.
        private = [value for value in self.privacy.private_values if len(value) >= 16]
        return {
            key: one_line(mask_values(value, private))[:128] if isinstance(value, str) else None
            for key, value in claims.items()
        }

    def stderr(self) -> str:
        """The last lines of a child's stderr, scrubbed."""
        return self.session.channel.stderr_tail(self.privacy.private_values)

    def new_warnings(self, phase: Phase) -> list[Diagnosis]:
        """What went wrong without stopping anything, since this was last asked."""
        warning = self.session.channel.take_warning() if hasattr(self, "session") else None
        if warning is None:
            return []
        if self.noise is None:
            self.noise, self.noise_sample = warning.diagnosis(phase), self.privacy.scrubbed(warning.detail)[:120]
        return [warning.diagnosis(phase)]

    async def list_tools(self) -> "ToolPages":
        """List every page, and record nothing. A failure is in the result, with what had been listed."""
        pages = ToolPages(time.time_ns())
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
        """List the tools, unless `pages` has them, and judge them. Then `record` the result."""
        step = run.step("discover", self.attributes, self.privacy, started=pages.started if pages else None)
        if self._relay:
            step.set(vocabulary.capabilities_attribute(self._relay.client.capabilities))
        try:
            with step.as_current():
                pages = pages or await self.list_tools()
        except BaseException as error:
            step.end(error)
            raise
        failure = pages.failure
        judged = self.source.selection.apply(pages.tools, self.session.schema_flaw)
        listing = Listing(tuple(tool for tool, _ in judged.values()), complete=failure is None)
        listing = with_problems(listing, lambda tool: self._task_problem(tool, judged[tool.definition.name][1]))
        step.set({"crux.pageCount": pages.count, "crux.failurePhase": failure and "discover"})
        return LiveDiscovery(
            connection=self,
            run_id=run.id,
            pages=pages,
            listing=listing,
            raw_tools={name: raw for name, (_, raw) in judged.items()},
            error=self.error(step.fail(failure), failure) if failure else None,
            warnings=self.new_warnings("discover"),
            idle_rules=[] if failure else self.source.selection.idle_rules(judged.keys()),
            step=step,
            finished_at=time.time_ns(),
        )

    def _task_problem(self, tool: ListedTool, raw: RawTool) -> Diagnosis | None:
        """A client that is relayed may be able to do what the runtime cannot."""
        if self._relay or not requires_task(raw) or self.session.runs_calls_as_tasks:
            return None
        name = quote_name(tool.definition.name)
        summary = f"{name} can be called only as a task, and the server offers no tasks that Crux can use"
        fix = "Have the server make its taskSupport optional, or leave the tool out with a filter."
        return Diagnosis("discover", "needs_tasks", summary, fix)

    async def session_for(self, tool: RawTool) -> "McpSession":
        """The session to call a tool in: a new one, if a remote server has dropped the last. Raises `Failure`."""
        async with self._renewing:
            is_lost = self.session.is_forgotten or self.has_ended
            if is_lost and self._needs_closing and isinstance(self.transport, Http) and not self._relay:
                await self._renew(self.transport)
        # Policies and approvals were about the tool as it was listed, and a restart is when a server changes.
        if self._relisted is not None and _contract(self._relisted.get(tool["name"], {})) != _contract(tool):
            summary = "the server restarted, and this tool is no longer as it was listed"
            raise Failure("drift", summary, "Open the prompt again, to get the tools as they are now.").before_sending()
        return self.session

    async def _renew(self, transport: Http) -> None:
        session = load_sdk()(transport, self.source.written or transport, self._on_tools_changed)
        unused: McpSession | None = session
        try:
            async with asyncio.timeout(self.source.timeout_secs):
                await session.open(self.source.timeout_secs)
                tools = [tool async for page in session.tool_pages() for tool in page]
            if self._needs_closing:
                self._relisted = {str(tool.get("name")): tool for tool in tools}
                self._forgotten.append(self.session)
                self.session = session
                unused = self._forgotten.pop(0) if len(self._forgotten) > _MOST_FORGOTTEN else None
        except Failure as failure:
            raise failure.before_sending() from None
        except TimeoutError:
            raise timed_out("a new session", self.source.timeout_secs).before_sending() from None
        finally:
            if unused:
                await run_to_completion(unused.close())

    @property
    def has_ended(self) -> bool:
        channel = self.session.channel
        return channel.failure is not None or channel.ended.is_set()

    async def lost(self) -> Failure:
        """Wait until the connection ends, as when the child dies, and say why."""
        return await self.session.ended()

    def record_loss(self, run: TracedRun, why: Failure) -> SourceError:
        """As a failed connect, which is what makes a server's tools stale."""
        failure = connection_lost(why)
        with self._connect_step(run) as step:
            step.set(self.reported() | {"crux.failurePhase": vocabulary.CONNECTION_LOST_STAGE})
            return self.error(step.fail(failure), failure)

    async def close(self, run: TracedRun) -> None:
        """Finishes even if the caller is cancelled. A failure to close is recorded, not raised."""
        if self._needs_closing:
            self._needs_closing = False
            await run_to_completion(self._close(run))

    async def _close(self, run: TracedRun) -> None:
        started = time.time_ns()
        await asyncio.gather(self.session.close(), *(session.close() for session in self._forgotten))
        channel = self.session.channel
        if not self.connected and channel.cleanup_step is None:
            return  # nothing had been opened
        failure = channel.cleanup_failure
        outcome = "ok" if failure is None else "timeout" if failure.cause == "timeout" else "error"
        step = run.step("cleanup", self.attributes, self.privacy, started=started)
        step.set({"crux.outcome": outcome, vocabulary.CLEANUP_STEP: channel.cleanup_step})
        step.warn(self.new_warnings("cleanup"))
        step.end(failure)


@dataclass
class ToolPages:
    started: int
    tools: list[RawTool] = field(default_factory=list)
    count: int = 0
    failure: Failure | None = None


@dataclass
class LiveDiscovery:
    """Its span stays open until `record`, because collisions are known only once the others have listed."""

    connection: Connection
    run_id: str
    pages: ToolPages
    listing: Listing
    # As the server sent them, by remote name.
    raw_tools: dict[str, RawTool]
    error: SourceError | None
    warnings: list[Diagnosis]
    # The author's rules for this server that match none of its tools. `record` adds them to `warnings`.
    idle_rules: list[Diagnosis]
    step: TracedStep
    finished_at: int
    fingerprint: str | None = None

    def record(self, claims: Mapping[str, set[str]]) -> None:
        """`claims` has the exposed names of each server that is used beside this one."""
        self.listing = without_collisions(self.connection.source.id, self.listing, claims)
        tools = self.listing.tools
        self.warnings += [tool.problem for tool in tools if tool.problem]
        self.warnings += self.idle_rules
        if self.error is None:
            self.fingerprint = list_fingerprint(tools)
            selected = sum(tool.hidden_by is None for tool in tools)
            self.step.set(
                {
                    "crux.toolListFingerprint": self.fingerprint,
                    "crux.discoveredToolCount": len(tools),
                    "crux.selectedToolCount": selected,
                    "crux.allowedToolCount": selected,
                    "crux.deniedToolCount": len(tools) - selected,
                    "crux.exposedToolCount": sum(tool.exposed for tool in tools),
                }
            )
        self.connection.attributes["crux.discoverSpanId"] = self.step.id
        self.step.set({vocabulary.LISTING: as_json(self.listing.without_credentials())})
        self.step.warn(self.warnings)
        self.step.end(at=self.finished_at)
