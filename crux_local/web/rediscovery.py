"""Discovers servers of the config as it reads now, for the Rediscover button and `--watch`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from crux_local.errors import CruxError, NotFound
from crux_local.web.site import Site, import_in_thread

if TYPE_CHECKING:
    from crux_local.project.config import Server
    from crux_local.project.discovery import DiscoveryResult


class Rediscovery:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._running: dict[asyncio.Task[list[DiscoveryResult]], dict[str, Server]] = {}
        # What a person has asked to be started: by launching `crux local`, or by pressing Rediscover.
        self._consented = {id: _launch_settings(server) for id, server in site.project.servers.items()}

    def is_left_alone(self, server: "Server") -> bool:
        """Whether `--watch` leaves the server alone, because its command or URL is new or changed."""
        return self._site.settings.watch is not None and self._consented.get(server.id) != _launch_settings(server)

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
        self._consented |= {id: _launch_settings(server) for id, server in servers.items()}
        return await self._join_or_start(servers)

    async def watch(self) -> None:
        await asyncio.to_thread(self._site.project.read_again)
        servers = {id: server for id, server in self._site.project.servers.items() if not self.is_left_alone(server)}
        if servers:
            with suppress(_DiscoverySuperseded):
                await self._join_or_start(servers)

    async def close(self) -> None:
        """Stops every discovery, and so ends the servers that they started."""
        for task in list(self._running):
            task.cancel()
            with suppress(asyncio.CancelledError, CruxError):
                await task

    async def _join_or_start(self, servers: "dict[str, Server]") -> "list[DiscoveryResult]":
        """A second request joins the discovery that is running. A request that hangs up does not stop it."""
        task = None
        for running, being_discovered in self._running.items():
            shared = servers.keys() & being_discovered.keys()
            if not all(_is_same_entry(servers[id], being_discovered[id]) for id in shared):
                # A discovery of the old entry could fail later, and would then hide the result of the new one.
                running.cancel()
            elif being_discovered.keys() == servers.keys() and not running.cancelling():
                task = running
        if task is None:
            task = asyncio.create_task(self._discover(list(servers.values())))
            self._running[task] = servers
            task.add_done_callback(self._running.pop)
        await asyncio.wait([task])
        if task.cancelled():
            raise _DiscoverySuperseded("this discovery was stopped, because the config changed while it ran")
        return task.result()

    async def _discover(self, servers: "list[Server]") -> "list[DiscoveryResult]":
        await import_in_thread("crux_local.ingest.recorder", "crux_local.project.discovery")
        from crux_local.ingest.recorder import Recorder
        from crux_local.project.discovery import discover

        last_known = await self._site.read_last_known_names()
        recorder = Recorder(self._site.pipeline)
        capture = self._site.pipeline.privacy.capture
        try:
            return await discover(servers, recorder.provider, capture=capture, read_last_known=lambda: last_known)
        finally:
            await asyncio.to_thread(recorder.close)


class _DiscoverySuperseded(CruxError):
    """The config changed while a discovery ran."""


def _launch_settings(server: "Server") -> dict[str, Any]:
    """Everything in a server's entry that decides what is started or contacted, and with what."""
    return vars(server.source.transport)


def _is_same_entry(one: "Server", other: "Server") -> bool:
    return (
        _launch_settings(one) == _launch_settings(other)
        and one.source.selection == other.source.selection
        and one.source.timeout_secs == other.source.timeout_secs
        and one.source.capture == other.source.capture
    )
