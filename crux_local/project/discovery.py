"""Discovers several configured servers at once: each is connected, listed and closed in a run of its own."""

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
from crux_local.runtime.connection import Connection, LiveDiscovery, record_discoveries
from crux_local.runtime.failure import SourceError
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tracing import TracedRun

MOST_AT_ONCE = 32

Stage = Literal["connecting", "listing", "closing", "listed", "failed"]
# It is given a server's id and the stage that its discovery has reached.
OnStage = Callable[[str, Stage], None]
# It gives the exposed names of each configured server, from `Selection.exposed_names`.
ReadLastKnown = Callable[[], Mapping[str, set[str]]]


@dataclass(frozen=True)
class DiscoveryResult:
    id: str
    run_id: str
    duration_ms: float
    # It is incomplete, and perhaps empty, when the server failed.
    listing: Listing
    # The tools as the server sent them, `_meta` included, in the order of `listing.tools`.
    raw_tools: tuple[RawTool, ...] = field(repr=False)
    diagnosis: Diagnosis | None
    warnings: tuple[Diagnosis, ...]
    # These three are outside text, scrubbed of every configured value. They are shown, and never stored.
    detail: str
    stderr: str
    stdout_sample: str

    @property
    def status(self) -> Literal["ok", "degraded", "failed"]:
        if self.diagnosis:
            return "failed"
        return "degraded" if any(warning.cause in TOOL_PROBLEMS for warning in self.warnings) else "ok"


async def discover(
    servers: Sequence[Server],
    provider: TracerProvider,
    *,
    capture: Capture = NO_CAPTURE,
    on_progress: OnStage = lambda server, stage: None,
    read_last_known: ReadLastKnown = dict,
) -> list[DiscoveryResult]:
    """Returns a result for each server, in order. A server's failure is in its result.

    `read_last_known` is called once all have finished. What it gives stands in for any server that is not listed now,
    so that a collision does not vanish when its other side is down or not named.
    """
    runs: dict[str, DiscoveryRun] = {}
    turns = asyncio.Semaphore(MOST_AT_ONCE)

    async def discover_one(server: Server) -> None:
        async with turns:
            runs[server.id] = DiscoveryRun(server, TracedRun(f"discover {server.id}", provider, capture))
            await runs[server.id].discover(on_progress)

    try:
        async with anyio.create_task_group() as tasks:
            for server in servers:
                tasks.start_soon(discover_one, server)
    finally:
        end_runs(list(runs.values()), read_last_known())
    return [runs[server.id].result() for server in servers]


class DiscoveryRun:
    """The run in which one server is discovered. `end_runs` ends it."""

    def __init__(self, server: Server, run: TracedRun):
        self.run = run
        # Another client's config is judged as that client would use it, and not as a model API would.
        is_another_clients = server.source.selection.is_another_clients
        self.connection = Connection(server.for_client().source if is_another_clients else server.source)
        # It stays None if the run is cancelled first.
        self.discovery: LiveDiscovery | None = None
        self._started = time.time_ns()
        self._finished: int | None = None

    async def discover(self, on_progress: OnStage = lambda server, stage: None) -> None:
        server = self.connection.source.id
        on_progress(server, "connecting")
        try:
            self.discovery = await self.connection.connect_and_discover(
                self.run, on_connected=lambda: on_progress(server, "listing")
            )
            on_progress(server, "closing")
        finally:
            await self.connection.close(self.run)
            self._finished = time.time_ns()
        on_progress(server, "failed" if self.discovery.error else "listed")

    def fail(self, error: SourceError) -> None:
        """For a failure that comes before connecting, as in signing in."""
        self.discovery = LiveDiscovery(self.connection, self.run.id, error=error)

    def end(self) -> None:
        self._finished = self._finished or time.time_ns()
        if self.discovery is None:
            self.run.end("cancelled", at=self._finished)
        else:
            error = self.discovery.error
            self.run.end(error.diagnosis.summary if error else None, at=self._finished)

    def result(self) -> DiscoveryResult:
        """For a run that has ended, and was not cancelled."""
        assert self.discovery is not None and self._finished is not None
        connection = self.connection
        error = self.discovery.error
        warnings = [connection.noise] if connection.noise else []
        warnings += [tool.problem for tool in self.discovery.listing.tools if tool.problem]
        warnings += self.discovery.unmatched_rules
        return DiscoveryResult(
            id=connection.source.id,
            run_id=self.run.id,
            duration_ms=(self._finished - self._started - connection.preparing_ns) / 1e6,
            listing=self.discovery.listing,
            raw_tools=tuple(self.discovery.raw_tools.values()),
            diagnosis=error.diagnosis if error else None,
            warnings=tuple(warnings),
            detail=error.detail if error else "",
            stderr=error.stderr if error else "",
            stdout_sample=connection.noise_sample,
        )


def end_runs(runs: Sequence[DiscoveryRun], last_known: Mapping[str, set[str]] | None) -> None:
    record_discoveries([each.discovery for each in runs if each.discovery], last_known)
    for each in runs:
        each.end()
