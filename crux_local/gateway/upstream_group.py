"""The tools of all upstreams together, as one client is offered them."""

import asyncio
import re
import time
from collections.abc import Callable

from msgspec.structs import replace

from crux_local.catalog.definitions import ListedTool, Listing
from crux_local.gateway import deferral
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.hook_middleware import Hooks
from crux_local.gateway.relay import ChangeSignal, ClientSide
from crux_local.gateway.status import UpstreamStatus
from crux_local.gateway.upstream import Runs, Shared, Upstream
from crux_local.privacy.secrets import scrub
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.connection import LiveDiscovery
from crux_local.runtime.protocol import Json
from crux_local.runtime.selection import RawTool, exposed_names, without_collisions
from crux_local.runtime.tools import Tool

# A listing that takes longer is not waited for; clients get a change notice afterwards.
_RELISTING_SECS = 1.0


def with_server(server: str, name: str) -> str:
    """A name that two servers use, as it is told apart."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', server)}_{name}"


class UpstreamGroup:
    """`on_notice` gets a server's id, and the method and parameters of its notice about prompts or resources."""

    def __init__(self, setup: GatewayConfig, side: ClientSide, runs: Runs, on_notice: Callable[[str, str, Json], None]):
        servers, settings, guard = setup.servers, setup.settings, setup.guard
        self.plan, self.hooks = setup.plan, Hooks(setup.hooks, setup.hook_runner)
        self.pulse = ChangeSignal()
        shared = Shared(
            side=side,
            settings=settings,
            runs=runs,
            guard=guard,
            pulse=self.pulse,
            claims=self._claims,
            named=self._named,
            on_change=self._refresh,
            on_notice=on_notice,
        )
        self.upstreams = {server.id: Upstream(server, shared) for server in servers}
        # By exposed name. A server's tools stay through an outage, which must not look like their removal.
        self.tools: dict[str, Tool] = {}
        # Those that are behind the bridge tools.
        self.deferred: dict[str, Tool] = {}
        self.statuses = [self._status(upstream) for upstream in self.upstreams.values()]
        self._settings, self._guard = settings, guard
        # The server of every tool that has been offered, so that a call to one which has gone gets the true reason.
        self.last_server_of: dict[str, str] = {}
        # It goes up whenever the client has to list the tools again.
        self.revision = 0
        self._lock = guard.lock
        self._names_by_server, self._is_partial = setup.names_by_server, setup.is_partial
        self._starting_until = 0.0
        self._connecting: list[asyncio.Task[None]] = []
        self._listing: list[RawTool] = []
        self._was_listed = False

    def connect(self) -> None:
        self._starting_until = time.monotonic() + self._settings.startup_wait_secs
        self._connecting = [asyncio.create_task(upstream.keep_connected()) for upstream in self.upstreams.values()]

    async def disconnect(self) -> None:
        """Closes every child, even if the caller is cancelled. `connect` may follow."""
        tasks, self._connecting = self._connecting, []
        for task in tasks:
            task.cancel()
        await run_to_completion(asyncio.gather(*tasks, return_exceptions=True))
        for upstream in self.upstreams.values():
            upstream.pause()

    async def listing(self) -> list[RawTool]:
        """The answer to `tools/list`."""
        if not self.plan:
            await self.settle()
        self._was_listed = True
        return self._listing

    async def find(self, name: str) -> Tool | None:
        """The tool as its server has it now, so a change that has been announced is judged first."""
        self.follow_lock()
        if name not in self.tools and not self.plan:
            await self.settle(lambda: name in self.tools)
        if tool := self.tools.get(name):
            await self.upstreams[tool.server].ready()
        return self.tools.get(name)

    def withheld(self, name: str) -> tuple[LiveDiscovery, ListedTool] | None:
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
        upstreams, left = self.upstreams.values(), self._starting_until - time.monotonic()
        await self.pulse.until(lambda: enough() or not any(each.is_starting for each in upstreams), max(left, 0))
        await self.pulse.until(lambda: enough() or not any(each.is_in_doubt for each in upstreams), _RELISTING_SECS)

    def follow_lock(self) -> None:
        self._guard.reload()
        if self._guard.lock is not self._lock:
            self._lock = self._guard.lock
            self.judge_again()

    def judge_again(self) -> None:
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

    def _named(self, server: str, listing: Listing) -> Listing:
        if not self._names_by_server:
            return listing
        taken = {name for other, names in self._claims().items() if other != server for name in names}
        tools = [
            replace(tool, exposed_name=with_server(server, tool.exposed_name)) if tool.exposed_name in taken else tool
            for tool in listing.tools
        ]
        return replace(listing, tools=tuple(tools))

    def _refresh(self) -> None:
        claims = self._claims()
        tools: dict[str, Tool] = {}
        for upstream in self.upstreams.values():
            if upstream.discovery is None:
                continue
            listing = without_collisions(upstream.id, self._named(upstream.id, upstream.vetted), claims)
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
        is_complete = not self._is_partial and not any(each.is_starting for each in upstreams)
        self.hooks.check_against(remote_names, is_complete=is_complete)

    def _offer(self, tools: dict[str, Tool]) -> None:
        cost = sum(tool.token_cost for tool in tools.values())
        self.tools = tools
        self.last_server_of |= {name: tool.server for name, tool in tools.items()}
        self.deferred = {}
        if deferral.is_over_budget(cost, self._settings.context_budget):
            self.deferred = {name: tool for name, tool in tools.items() if deferral.can_be_deferred(tool)}
        listing = deferral.bridge_tools(self.deferred.values()) if self.deferred else []
        listing += [tool.raw | {"name": name} for name, tool in tools.items() if name not in self.deferred]
        if listing != self._listing and self._was_listed:
            self.revision += 1
        self._listing = listing
