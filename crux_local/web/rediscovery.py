"""Discovers servers of the config that was loaded at launch, for the Rediscover button and `--watch`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from crux_local.errors import CruxError
from crux_local.views.common import NotFound
from crux_local.web.site import Site

if TYPE_CHECKING:
    from crux_local.project.discovery import Discovered


class Rediscovery:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._running: dict[tuple[str, ...], asyncio.Task[list[Discovered]]] = {}

    async def of(self, ids: Sequence[str]) -> "list[Discovered]":
        """Asking again while it runs starts no second child, and hanging up does not cut it short."""
        for id in ids:
            if id not in self._site.project.servers:
                raise NotFound(f"{id!r} is not a server in the config that was loaded at launch")
        key = tuple(ids)
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._discover(key))
            self._running[key].add_done_callback(lambda _: self._running.pop(key))
        return await asyncio.shield(self._running[key])

    async def close(self) -> None:
        """Ends every child."""
        for task in list(self._running.values()):
            task.cancel()
            with suppress(asyncio.CancelledError, CruxError):
                await task

    async def _discover(self, ids: Sequence[str]) -> "list[Discovered]":
        await asyncio.to_thread(import_module, "mcp")  # it takes most of a second, in which spans must still arrive
        from crux_local.ingest.recorder import Recorder
        from crux_local.project.discovery import discover
        from crux_local.views.known_names import last_known_names

        configured = self._site.project.servers
        last_known = await self._site.read(lambda reader: last_known_names(reader, list(configured.values())))
        recorder, capture = Recorder(self._site.pipeline), self._site.pipeline.privacy.capture
        try:
            servers = [configured[id] for id in ids]
            return await discover(servers, recorder.provider, capture=capture, last_known=last_known)
        finally:
            await asyncio.to_thread(recorder.close)
