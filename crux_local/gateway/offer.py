"""The tools of all upstreams together, as clients are offered them."""

import time
from collections.abc import Awaitable, Callable, Sequence

from crux_local.catalog.definitions import ListedTool
from crux_local.gateway import bridge
from crux_local.gateway.drift_guard import DriftGuard
from crux_local.gateway.hook_rules import Hooks
from crux_local.gateway.pulse import Pulse
from crux_local.gateway.runs import Runs
from crux_local.gateway.status import UpstreamStatus
from crux_local.gateway.upstream import Surroundings, Upstream
from crux_local.privacy.secrets import scrub
from crux_local.project.config import Server
from crux_local.project.config.native import GatewaySettings
from crux_local.runtime.connection import Discovery
from crux_local.runtime.selection import RawTool, exposed_names, without_collisions
from crux_local.runtime.tools import Tool

# A listing that takes longer is not waited for; clients get a change notice afterwards.
_RELISTING_SECS = 1.0


class Offer:
    def __init__(
        self,
        servers: Sequence[Server],
        *,
        settings: GatewaySettings,
        runs: Runs,
        guard: DriftGuard,
        hooks: Hooks,
        plan: bool,
    ):
        self.plan, self.hooks = plan, hooks
        self.pulse = Pulse()
        around = Surroundings(settings, runs, guard, self.pulse, self._claims, self._refresh)
        self.upstreams = {server.id: Upstream(server, around) for server in servers}
        # By exposed name. A server's tools stay through an outage, which must not look like their removal.
        self.tools: dict[str, Tool] = {}
        # Those that are behind the bridge tools.
        self.deferred: dict[str, Tool] = {}
        self.statuses = [self._status(upstream) for upstream in self.upstreams.values()]
        self._settings, self._guard = settings, guard
        self._starting_until = time.monotonic() + settings.startup_wait_secs
        self._listing: list[RawTool] = []
        self._was_listed = False
        self._revision = 0

    async def listing(self) -> list[RawTool]:
        """The answer to `tools/list`."""
        await self.settle()
        self._was_listed = True
        return self._listing

    async def find(self, name: str) -> Tool | None:
        """The tool as its server has it now, so a change that has been announced is judged first."""
        self.follow_lock()
        if name not in self.tools:
            await self.settle(lambda: name in self.tools)
        if tool := self.tools.get(name):
            await self.upstreams[tool.server].ready()
        return self.tools.get(name)

    def withheld(self, name: str) -> tuple[Discovery, ListedTool] | None:
        """A listed tool of this name that is not offered; for choice, one with a problem."""
        found = [
            (discovery, tool)
            for upstream in self.upstreams.values()
            if (discovery := upstream.discovery)
            for tool in discovery.listing.tools
            if tool.exposed_name == name and not tool.exposed
        ]
        return min(found, key=lambda pair: pair[1].problem is None, default=None)

    async def settle(self, enough: Callable[[], bool] = lambda: False) -> None:
        """Wait briefly for servers on their first attempt, and for listings that are due."""
        self.follow_lock()
        if self.plan:
            return
        upstreams, left = self.upstreams.values(), self._starting_until - time.monotonic()
        await self.pulse.until(lambda: enough() or not any(each.is_starting for each in upstreams), max(left, 0))
        await self.pulse.until(lambda: enough() or not any(each.is_in_doubt for each in upstreams), _RELISTING_SECS)

    async def announce_changes(self, announce: Callable[[], Awaitable[object]]) -> None:
        """Until cancelled. Changes that come while one is being announced are announced as one."""
        announced = self._revision

        def has_changed() -> bool:
            return self._revision != announced

        while True:
            await self.pulse.until(has_changed)
            announced = self._revision
            await announce()

    def follow_lock(self) -> None:
        if self._guard.reload():
            for upstream in self.upstreams.values():
                upstream.judge_again()

    def _status(self, upstream: Upstream) -> UpstreamStatus:
        count = len(upstream.tools.keys() & self.tools.keys()) if upstream.state == "connected" else 0
        listed = upstream.discovery.listing.tools if upstream.discovery else ()
        withheld = {
            scrub(tool.exposed_name[:140]): scrub(f"{tool.problem.summary}. {tool.problem.fix}")
            for tool in listed
            if tool.problem
        }
        return UpstreamStatus(
            id=upstream.id,
            state=upstream.state,
            tool_count=count,
            next_retry_at=upstream.next_retry_at,
            diagnosis=upstream.diagnosis,
            run_id=upstream.run_id,
            withheld=withheld,
            warnings=upstream.discovery.idle_rules if upstream.discovery else [],
        )

    def _claims(self) -> dict[str, set[str]]:
        """A server that is down keeps its names, so that a call never goes to another in its place."""
        return {
            id: exposed_names(upstream.vetted) | self._guard.locked_names(upstream.server.source)
            for id, upstream in self.upstreams.items()
        }

    def _refresh(self) -> None:
        claims = self._claims()
        tools: dict[str, Tool] = {}
        for upstream in self.upstreams.values():
            if upstream.discovery is None:
                continue
            listing = without_collisions(upstream.id, upstream.vetted, claims)
            if listing != upstream.discovery.listing:  # a rival has come or gone since it was recorded
                upstream.judge_again()
            names = set() if self.plan else exposed_names(listing)
            tools |= {name: tool for name, tool in upstream.tools.items() if name in names}
        self._offer(tools)
        self._check_hooks()
        self.statuses = [self._status(upstream) for upstream in self.upstreams.values()]
        self.pulse.fire()

    def _check_hooks(self) -> None:
        upstreams = self.upstreams.values()
        remote_names = {tool.exposed_name: tool.definition.name for each in upstreams for tool in each.vetted.tools}
        self.hooks.check_against(remote_names, is_complete=not any(each.is_starting for each in upstreams))

    def _offer(self, tools: dict[str, Tool]) -> None:
        cost = sum(tool.token_cost for tool in tools.values())
        self.tools = tools
        self.deferred = {}
        if bridge.is_over_budget(cost, self._settings.context_budget):
            self.deferred = {name: tool for name, tool in tools.items() if bridge.can_be_deferred(tool)}
        listing = bridge.bridge_tools(self.deferred.values()) if self.deferred else []
        listing += [tool.raw | {"name": name} for name, tool in tools.items() if name not in self.deferred]
        if listing != self._listing and self._was_listed:
            self._revision += 1
        self._listing = listing
