"""Keeps cancellation from reaching where it was not meant to: out of an author's function, or into a cleanup."""

import asyncio
from collections.abc import Awaitable
from inspect import isawaitable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class StrayCancellation(Exception):
    """An author's function awaited something that was cancelled, though its caller was not."""


async def await_if_needed(value: T | Awaitable[T]) -> T:
    """The result of an author's function, whether it was sync or async.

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
    """Finishes all the work, concurrently, however often the caller is cancelled, and then raises the cancellation."""
    tasks = [asyncio.ensure_future(each) for each in work]
    interruption = None
    # The shield stops anyio's cancellation, but not `Task.cancel`.
    with anyio.CancelScope(shield=True):
        while not all(task.done() for task in tasks):
            try:
                await asyncio.wait(tasks)
            except asyncio.CancelledError as cancelled:
                interruption = cancelled
    if interruption:
        raise interruption
    for task in tasks:
        task.result()
