"""Two small needs of asynchronous code."""

import asyncio
from collections.abc import Awaitable
from inspect import isawaitable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class StrayCancellation(Exception):
    pass


async def await_if_needed(value: T | Awaitable[T]) -> T:
    """What an author's function returned, whether it was sync or async.

    A function that awaits a cancelled task raises `CancelledError` though nobody has cancelled the caller. Passed
    on, that would end the caller without a word, so it becomes an ordinary exception.
    """
    if not isawaitable(value):
        return value
    try:
        return await value
    except asyncio.CancelledError as cancelled:
        caller = asyncio.current_task()
        if caller is None or caller.cancelling():
            raise
        raise StrayCancellation("it awaited something that was cancelled") from cancelled


async def run_to_completion(*work: Awaitable[Any]) -> None:
    """Finish all the work, concurrently, however often the caller is cancelled. Then pass that on."""
    tasks = [asyncio.ensure_future(each) for each in work]
    interruption = None
    with anyio.CancelScope(shield=True):  # anyio's shield stops anyio's cancellation, but not `Task.cancel`
        while not all(task.done() for task in tasks):
            try:
                await asyncio.wait(tasks)
            except asyncio.CancelledError as cancelled:
                interruption = cancelled
    if interruption:
        raise interruption
    for task in tasks:
        task.result()
