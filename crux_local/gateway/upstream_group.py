"""All the upstreams of one client, and the one list of tools that the client is offered from them."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from importlib import import_module

from msgspec.structs import replace

from crux_local.catalog.definitions import ListedTool, Listing
from crux_local.gateway import deferral
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.hook_runner import HookMiddleware
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.status import UpstreamStatus
from crux_local.gateway.upstream import ChangeSignal, RunProvider, Upstream, UpstreamContext
from crux_local.privacy.secrets import scrub
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.connection import LiveDiscovery
from crux_local.runtime.protocol import Json
from crux_local.runtime.selection import RawTool, exposed_names, without_collisions
from crux_local.runtime.tools import Tool

# A listing that takes longer than this is not waited for. The client gets a change notification afterwards.
_RELISTING_SECS = 1.0
# This is time enough to launch the servers' processes.
_LAUNCH_SECS = 0.05


def qualify_name(server: str, name: str) -> str:
    """Puts a server's id in front of a name that two servers use."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', server)}_{name}"


class UpstreamGroup:
    """`on_notification` gets a server's id, and the method and parameters of a change to its prompts or resources."""

    def __init__(
        self,
        config: GatewayConfig,
        side: ClientSide,
        runs: RunProvider,
        on_notification: Callable[[str, str, Json], None],
    ):
        self.config = config
        self.hooks = HookMiddleware(config.hooks, config.hook_runner)
        self.changes = ChangeSignal()
        context = UpstreamContext(
            config=config,
            side=side,
            runs=runs,
            changes=self.changes,
            names_by_server=self._names_by_server,
            rename_tools=self._rename_tools,
            on_state_change=self._refresh,
            on_notification=on_notification,
        )
        self.upstreams = {server.id: Upstream(server, context) for server in config.servers}
        # The tools by exposed name. A server's tools stay through an outage, which must not look like their removal.
        self.tools: dict[str, Tool] = {}
        # The part of `tools` that the client reaches only through `invoke_tool`.
        self.deferred: dict[str, Tool] = {}
        self.statuses = [self._status(upstream) for upstream in self.upstreams.values()]
        # The server of every tool that has ever been offered, so that a call to a removed tool gets the true reason.
        self.last_server_of: dict[str, str] = {}
        # This goes up whenever the client has to list the tools again.
        self.revision = 0
        self._applied_lock = config.drift_guard.lock
        self._starting_until = 0.0
        self._connecting: list[asyncio.Task[None]] = []
        self._listing: list[RawTool] = []
        self._was_listed = False

    def connect(self) -> None:
        self._starting_until = time.monotonic() + self.config.settings.startup_wait_secs
        self._connecting = [asyncio.create_task(upstream.keep_connected()) for upstream in self.upstreams.values()]
        # The first call needs jsonschema, which is slow to import. That is done while the servers are starting.
        asyncio.get_running_loop().call_later(_LAUNCH_SECS, import_module, "crux_local.runtime.validation")

    async def disconnect(self) -> None:
        """Closes every connection, even if the caller is cancelled. `connect` may follow."""
        tasks = self._connecting
        self._connecting = []
        for task in tasks:
            task.cancel()
        await run_to_completion(asyncio.gather(*tasks, return_exceptions=True))
        for upstream in self.upstreams.values():
            upstream.set_state("pending")

    async def list_tools(self) -> list[RawTool]:
        if not self.config.plan:
            await self.wait_for_listings()
        self._was_listed = True
        return self._listing

    async def find_tool(self, name: str) -> Tool | None:
        """Returns the tool as its server has it now, so it first waits for a change that has been announced."""
        self.reload_lock()
        if name not in self.tools and not self.config.plan:
            await self.wait_for_listings(or_until=lambda: name in self.tools)
        if name in self.tools:
            await self.upstreams[self.tools[name].server].wait_until_ready()
        return self.tools.get(name)

    def find_withheld(self, name: str) -> tuple[LiveDiscovery, ListedTool] | None:
        """Returns a tool of this name that is listed but not offered. A tool with a problem is preferred."""
        discoveries = [upstream.discovery for upstream in self.upstreams.values() if upstream.discovery]
        found = [
            (discovery, tool)
            for discovery in discoveries
            for tool in discovery.listing.tools
            if tool.exposed_name == name and not tool.exposed
        ]
        return min(found, key=lambda pair: pair[1].problem is None, default=None)

    async def wait_for_listings(self, *, or_until: Callable[[], bool] = lambda: False) -> None:
        """Waits briefly for servers that are on their first attempt, and for listings that are due."""
        self.reload_lock()
        upstreams = self.upstreams.values()
        start_secs = max(self._starting_until - time.monotonic(), 0)
        wait_until = self.changes.wait_until
        await wait_until(lambda: or_until() or not any(each.is_starting for each in upstreams), start_secs)
        await wait_until(lambda: or_until() or not any(each.is_listing_due for each in upstreams), _RELISTING_SECS)

    def reload_lock(self) -> None:
        guard = self.config.drift_guard
        guard.reload()
        if guard.lock is not self._applied_lock:
            self._applied_lock = guard.lock
            self.rediscover()

    def rediscover(self) -> None:
        for upstream in self.upstreams.values():
            upstream.rediscover()

    def _names_by_server(self) -> dict[str, set[str]]:
        """A server that is down keeps its names, so that a call never goes to another server in its place."""
        return {
            id: exposed_names(upstream.own_listing) | self.config.drift_guard.locked_names(upstream.server.source)
            for id, upstream in self.upstreams.items()
        }

    def _rename_tools(self, upstream: Upstream, names_by_server: Mapping[str, set[str]]) -> Listing:
        """In another client's config, a name that two servers use is qualified. In `crux.toml` it is a collision."""
        server = upstream.id
        listing = upstream.own_listing
        if not self.config.qualifies_shared_names:
            return listing
        taken = set[str]().union(*(names for other, names in names_by_server.items() if other != server))
        tools = [
            replace(tool, exposed_name=qualify_name(server, tool.exposed_name)) if tool.exposed_name in taken else tool
            for tool in listing.tools
        ]
        return replace(listing, tools=tuple(tools))

    def _refresh(self) -> None:
        """Works out the client's tools and the statuses again, after an upstream has changed."""
        names_by_server = self._names_by_server()
        tools: dict[str, Tool] = {}
        for upstream in self.upstreams.values():
            if upstream.discovery is None:
                continue
            renamed = self._rename_tools(upstream, names_by_server)
            listing = without_collisions(upstream.id, renamed, names_by_server)
            if listing != upstream.discovery.listing:  # A collision has begun or ended since it was recorded.
                upstream.rediscover()
            names = set() if self.config.plan else exposed_names(listing)
            tools |= {name: tool for name, tool in upstream.tools.items() if name in names}
        self._set_tools(tools)
        self._check_hook_patterns()
        self.statuses = [self._status(upstream) for upstream in self.upstreams.values()]
        self.changes.notify()

    def _set_tools(self, tools: dict[str, Tool]) -> None:
        self.tools = tools
        self.last_server_of |= {name: tool.server for name, tool in tools.items()}
        self.deferred = {}
        cost = sum(tool.token_cost for tool in tools.values())
        if deferral.is_over_budget(cost, self.config.settings.context_budget):
            self.deferred = {name: tool for name, tool in tools.items() if deferral.can_be_deferred(tool)}
        listing = deferral.list_deferral_tools(self.deferred.values()) if self.deferred else []
        listing += [tool.raw | {"name": name} for name, tool in tools.items() if name not in self.deferred]
        if listing != self._listing and self._was_listed:
            self.revision += 1
        self._listing = listing

    def _check_hook_patterns(self) -> None:
        upstreams = self.upstreams.values()
        tools = [tool for upstream in upstreams for tool in upstream.own_listing.tools]
        remote_names = {tool.exposed_name: tool.definition.name for tool in tools}
        is_complete = not self.config.is_partial and not any(each.is_starting for each in upstreams)
        self.hooks.check_patterns(remote_names, is_complete=is_complete)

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
            warnings=upstream.discovery.unmatched_rules if upstream.discovery else [],
        )
