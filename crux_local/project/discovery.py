"""Connect, list and close, for several configured servers at once."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import anyio
from opentelemetry.trace import TracerProvider

from crux_local.catalog.definitions import Listing
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.project.config import Server
from crux_local.runs.diagnosis import TOOL_PROBLEMS, Diagnosis
from crux_local.runtime.connection import Connection, LiveDiscovery, load_sdk
from crux_local.runtime.failure import SourceError
from crux_local.runtime.selection import RawTool, exposed_names
from crux_local.runtime.tracing import TracedRun

MOST_AT_ONCE = 32

Stage = Literal["connecting", "listing", "closing", "listed", "failed"]
Progress = Callable[[str, Stage], None]


@dataclass(frozen=True)
class DiscoveryResult:
    id: str
    run_id: str
    duration_ms: float
    # Incomplete, and perhaps empty, when the server failed.
    listing: Listing
    # As the server sent them, `_meta` included, in the order of `listing.tools`.
    raw_tools: tuple[RawTool, ...] = field(repr=False)
    diagnosis: Diagnosis | None
    warnings: tuple[Diagnosis, ...]
    # Outside text, scrubbed of every configured value. To show, never to keep.
    detail: str
    stderr: str
    stdout_sample: str

    @property
    def status(self) -> Literal["ok", "degraded", "failed"]:
        if self.diagnosis:
            return "failed"
        return "degraded" if any(warning.cause in TOOL_PROBLEMS for warning in self.warnings) else "ok"


class DiscoveryRun:
    """One server's discovery. `record` ends its run."""

    def __init__(self, server: Server, run: TracedRun):
        self.id = server.id
        self.started = self.finished = time.time_ns()
        self.run = run
        # Another client's config is judged as that client would use it, and not as a model API would.
        self._is_another_clients = server.source.selection.names_by_server
        self.connection = Connection((server.for_client() if self._is_another_clients else server).source)
        self.discovery: LiveDiscovery | None = None
        self.error: SourceError | None = None

    async def make(self, on_progress: Progress) -> None:
        try:
            on_progress(self.id, "connecting")
            await self.connection.connect(self.run)
            on_progress(self.id, "listing")
            self.discovery = await self.connection.discover(self.run)
            self.error = self.discovery.error
            on_progress(self.id, "closing")
        except SourceError as error:
            self.error = error
        finally:
            await self.connection.close(self.run)
            self.finished = time.time_ns()
        on_progress(self.id, "failed" if self.error else "listed")

    def claims(self) -> dict[str, set[str]]:
        """The names that the server exposes, if it has listed all its tools."""
        if self.discovery and self.discovery.listing.complete:
            return {self.id: exposed_names(self.discovery.listing)}
        return {}

    def record(self, claims: Mapping[str, set[str]]) -> DiscoveryResult:
        discovery, error, noise = self.discovery, self.error, self.connection.noise
        if discovery:
            discovery.record({} if self._is_another_clients else claims)
        failure = error.diagnosis.summary if error else None if discovery else "cancelled"
        self.run.end(failure, at=self.finished)
        listing = discovery.listing if discovery else Listing((), complete=False)
        problems = [tool.problem for tool in listing.tools if tool.problem]
        if discovery:
            problems += discovery.idle_rules
        return DiscoveryResult(
            id=self.id,
            run_id=self.run.id,
            duration_ms=(self.finished - self.started) / 1e6,
            listing=listing,
            raw_tools=tuple(discovery.raw_tools.values()) if discovery else (),
            diagnosis=error.diagnosis if error else None,
            warnings=(noise, *problems) if noise else tuple(problems),
            detail=error.detail if error else "",
            stderr=error.stderr if error else "",
            stdout_sample=self.connection.noise_sample,
        )


async def discover(
    servers: Sequence[Server],
    provider: TracerProvider,
    *,
    capture: Capture = NO_CAPTURE,
    on_progress: Progress = lambda server, stage: None,
    last_known: Mapping[str, set[str]] | None = None,
) -> list[DiscoveryResult]:
    """One run and one result for each server, in order. A server's failure is in its result.

    `last_known` has the exposed names of configured servers, from `Selection.exposed_names`. It stands in for
    any that is not listed now, so that a collision does not vanish when its other side is down or not named.
    """
    load_sdk()
    attempts: dict[str, DiscoveryRun] = {}
    turns = asyncio.Semaphore(MOST_AT_ONCE)

    async def attempt(server: Server) -> None:
        async with turns:
            attempts[server.id] = DiscoveryRun(server, TracedRun(f"discover {server.id}", provider, capture))
            await attempts[server.id].make(on_progress)

    try:
        async with anyio.create_task_group() as tasks:
            for server in servers:
                tasks.start_soon(attempt, server)
    finally:
        claims = dict(last_known or {})
        for each in attempts.values():
            claims |= each.claims()
        results = {id: each.record(claims) for id, each in attempts.items()}
    return [results[server.id] for server in servers]
