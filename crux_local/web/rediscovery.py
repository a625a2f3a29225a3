"""Discovers servers of the config as it reads now, for the Rediscover button and `--watch`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from crux_local.errors import CruxError, NotFound
from crux_local.web.site import Site

if TYPE_CHECKING:
    from crux_local.project.config import Server
    from crux_local.project.discovery import DiscoveryResult


def _launch_of(server: "Server") -> dict[str, Any]:
    """Everything in a server's entry that decides what is started or contacted, and with what."""
    return vars(server.source.transport)


def _same_entry(one: "Server", other: "Server") -> bool:
    settings = [(each.source.selection, each.source.timeout_secs, each.source.capture) for each in (one, other)]
    return _launch_of(one) == _launch_of(other) and settings[0] == settings[1]


class Rediscovery:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._running: dict[asyncio.Task[list[DiscoveryResult]], dict[str, Server]] = {}
        # What a person has asked to be started: by launching `crux local`, or by pressing Rediscover.
        self._consented = {id: _launch_of(server) for id, server in site.project.servers.items()}

    def is_left_alone(self, server: "Server") -> bool:
        """Whether its command or URL is new or changed, so that `--watch` leaves it alone."""
        return self._site.settings.watch is not None and self._consented.get(server.id) != _launch_of(server)

    async def on_request(self, ids: Sequence[str] | None) -> "list[DiscoveryResult]":
        """Discovers the named servers, or all of them, because a person asked."""
        await asyncio.to_thread(self._site.project.read_again)
        configured = self._site.project.servers
        config = self._site.project.config
        for skipped in config.skipped if config else ():
            if skipped.id in (ids or ()):
                raise CruxError(skipped.message)
        for id in ids or ():
            if id not in configured:
                raise NotFound(f"{id!r} is not a server in the config")
        if not configured:
            raise NotFound("the config has no servers")
        servers = {id: configured[id] for id in ids or configured}
        self._consented |= {id: _launch_of(server) for id, server in servers.items()}
        return await self._join_or_start(servers)

    async def watch(self) -> None:
        await asyncio.to_thread(self._site.project.read_again)
        servers = {id: server for id, server in self._site.project.servers.items() if not self.is_left_alone(server)}
        if servers:
            with suppress(_Superseded):
                await self._join_or_start(servers)

    async def close(self) -> None:
        """Ends every child."""
        for task in list(self._running):
            task.cancel()
            with suppress(asyncio.CancelledError, CruxError):
                await task

    async def _join_or_start(self, servers: "dict[str, Server]") -> "list[DiscoveryResult]":
        """Asking again while it runs starts no second child, and hanging up does not cut it short."""
        task = None
        for running, its_servers in self._running.items():
            if not all(_same_entry(servers[id], its_servers[id]) for id in servers.keys() & its_servers.keys()):
                # An attempt with the entry as it was could fail later, and would then hide the result of this one.
                running.cancel()
            elif its_servers.keys() == servers.keys() and not running.cancelling():
                task = running
        if task is None:
            task = asyncio.create_task(self._discover(list(servers.values())))
            self._running[task] = servers
            task.add_done_callback(self._running.pop)
        await asyncio.wait([task])
        if task.cancelled():
            raise _Superseded("this discovery was stopped, because the config changed while it ran")
        return task.result()

    async def _discover(self, servers: "list[Server]") -> "list[DiscoveryResult]":
        await asyncio.to_thread(import_module, "mcp")  # it takes most of a second, in which spans must still arrive
        from crux_local.ingest.recorder import Recorder
        from crux_local.project.discovery import discover
        from crux_local.views.server_state import last_known_names

        configured = list(self._site.project.servers.values())
        last_known = await self._site.read(lambda reader: last_known_names(reader, configured))
        recorder, capture = Recorder(self._site.pipeline), self._site.pipeline.privacy.capture
        try:
            return await discover(servers, recorder.provider, capture=capture, last_known=last_known)
        finally:
            await asyncio.to_thread(recorder.close)


class _Superseded(CruxError):
    pass
