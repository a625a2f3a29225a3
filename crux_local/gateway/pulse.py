"""Waiting for shared state to change."""

import asyncio
from collections.abc import Callable

import anyio


class Pulse:
    """Whoever changes the state fires it, and every waiter looks again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def next(self, seconds: float | None) -> None:
        event = self._event
        await self.until(event.is_set, seconds)

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Returns when the condition holds or the time is up, whichever is first."""
        if condition():
            return
        with anyio.move_on_after(seconds):
            while not condition():
                await self._event.wait()
