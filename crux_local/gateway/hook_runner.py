"""Runs hooks away from the gateway's event loop, so that whatever a hook does costs only its own call.

A sync hook gets a thread for each call. Async hooks share one event loop of their own, since they may share a client
or a lock. While one of them blocks that loop, the others get a thread and a loop for each call.
"""

import asyncio
import ctypes
import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from crux_local.errors import CruxError
from crux_local.gateway.hooks import Hook

# Python cannot end a thread that is waiting, so these bound what a hook that hangs can pile up.
MOST_RUNS_FOR_A_TOOL = 32
MOST_STUCK_RUNS = 128
# An event loop that starts nothing for this long is taken to be blocked.
_BLOCKED_SECS = 1.0


@dataclass(frozen=True)
class HookOutcome:
    """An exception travels as a value, because asyncio would act on a `CancelledError` or a `SystemExit`."""

    answer: Any = None
    error: BaseException | None = None


class HookTimedOut(CruxError):
    pass


class _OutOfTime(BaseException):
    """Raised inside a hook to end it. It is no `Exception`, so that the hook's own handlers let it through."""


class _HookLoop:
    """The event loop that async hooks share."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # The default executor has so few threads that a handful of hung `to_thread` calls would hold up all hooks.
        self.loop.set_default_executor(ThreadPoolExecutor(MOST_STUCK_RUNS))
        self._is_closing = False
        # The last work that the loop failed to start. Until the loop gets to it, it is still blocked.
        self._withdrawn: Future[HookOutcome | None] | None = None
        threading.Thread(target=self._serve, name="crux-hooks", daemon=True).start()

    async def run(self, work: Callable[[], Awaitable[HookOutcome]], *, start_within: float) -> HookOutcome | None:
        """Returns None if the loop is blocked, and then the work is never started."""
        if self._withdrawn and not self._withdrawn.done():
            return None
        # Whichever thread takes this lock first decides whether the work starts.
        decision = threading.Lock()

        async def unless_withdrawn() -> HookOutcome | None:
            return await work() if decision.acquire(blocking=False) else None

        submitted = asyncio.run_coroutine_threadsafe(unless_withdrawn(), self.loop)
        outcome = asyncio.wrap_future(submitted)
        await asyncio.wait([outcome], timeout=start_within)
        if decision.acquire(blocking=False):
            self._withdrawn = submitted
            return None
        return await outcome

    def close(self) -> None:
        self._is_closing = True
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _serve(self) -> None:
        while not self._is_closing:
            # A `SystemExit` in any task that a hook has started comes out here.
            with suppress(BaseException):
                self.loop.run_forever()
        self.loop.close()


class _HookRun:
    """One call of one hook, which may pass from a thread to an event loop."""

    def __init__(self, hook: Hook):
        self.hook = hook
        # Only the thread that runs the hook sets these.
        self._thread: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelled = False

    def call(self, arguments: tuple[Any, ...]) -> HookOutcome:
        try:
            self._thread = threading.get_ident()
            return HookOutcome(self.hook.function(*arguments))
        except BaseException as error:
            return HookOutcome(error=error)
        finally:
            self._thread = None

    async def wait_for(self, answer: Awaitable[Any]) -> HookOutcome:
        try:
            self._task = asyncio.current_task()
            self._thread = threading.get_ident()
            if self._is_cancelled:
                self.cancel()
            return HookOutcome(await answer)
        except BaseException as error:
            return HookOutcome(error=error)
        finally:
            self._thread = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._task:
            with suppress(RuntimeError):  # Its loop has closed.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def interrupt(self) -> None:
        """Ends a hook that is computing, which would otherwise take the interpreter from every other call."""
        thread = self._thread
        if thread and (self._task is None or self.holds_its_loop):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_OutOfTime))

    @property
    def holds_its_loop(self) -> bool:
        return self._task is not None and asyncio.current_task(self._task.get_loop()) is self._task

    def shares_loop_with(self, other: "_HookRun") -> bool:
        return bool(self._task and other._task and self._task.get_loop() is other._task.get_loop())


class HookRunner:
    def __init__(self, timeout_secs: float):
        self._timeout_secs = timeout_secs
        self._hook_loop: _HookLoop | None = None
        self._slots: dict[tuple[Hook, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MOST_RUNS_FOR_A_TOOL)
        )
        self._running: dict[_HookRun, asyncio.Task[HookOutcome]] = {}
        # The hook runs that are past their time limit, each with the name of its tool.
        self._overdue: dict[_HookRun, str] = {}

    @property
    def stuck(self) -> dict[str, int]:
        """Counts the runs of each hook that are past their time limit, except those that another hook holds up."""
        return dict(Counter(run.hook.name for run in self._overdue if self._find_blocker(run) is None))

    async def run(self, hook: Hook, tool: str, arguments: tuple[Any, ...]) -> HookOutcome:
        stuck_on = [name for run, name in self._overdue.items() if run.hook is hook]
        if len(stuck_on) >= MOST_STUCK_RUNS or stuck_on.count(tool) >= MOST_RUNS_FOR_A_TOOL:
            return HookOutcome(error=HookTimedOut(f"{hook.name} is still stuck in {len(stuck_on)} earlier calls"))
        run = _HookRun(hook)
        slot = self._slots[hook, tool]
        deadline = asyncio.get_running_loop().time() + self._timeout_secs
        try:
            async with asyncio.timeout_at(deadline):
                await slot.acquire()
                running = self._start(run, tool, arguments, deadline, on_end=slot.release)
                await asyncio.wait([running])
                if running.cancelled():  # A hook has cancelled every task on its loop.
                    return HookOutcome(error=asyncio.CancelledError())
                return running.result()
        except TimeoutError:
            blocker = self._find_blocker(run)
            why = f", because {blocker.hook.name} blocks the event loop" if blocker else ""
            return HookOutcome(error=HookTimedOut(f"{hook.name} did not return within {self._timeout_secs:g} s{why}"))
        finally:
            if run in self._running:
                run.cancel()

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        if self._hook_loop:
            self._hook_loop.close()

    def _start(
        self, run: _HookRun, tool: str, arguments: tuple[Any, ...], deadline: float, *, on_end: Callable[[], None]
    ) -> asyncio.Task[HookOutcome]:
        """The task lasts as long as the hook really runs, which may be long after its caller has given up."""

        def expire() -> None:
            self._overdue[run] = tool
            run.interrupt()

        def end(_task: object) -> None:
            timer.cancel()
            del self._running[run]
            self._overdue.pop(run, None)
            on_end()

        timer = asyncio.get_running_loop().call_at(deadline, expire)
        task = asyncio.create_task(self._run_to_end(run, arguments))
        self._running[run] = task
        task.add_done_callback(end)
        return task

    async def _run_to_end(self, run: _HookRun, arguments: tuple[Any, ...]) -> HookOutcome:
        if inspect.iscoroutinefunction(run.hook.function):
            outcome = run.call(arguments)  # This only makes the coroutine.
        else:
            outcome = await _run_in_thread(lambda: run.call(arguments))
        if not inspect.isawaitable(outcome.answer):
            return outcome
        if self._hook_loop is None:
            self._hook_loop = _HookLoop()
        work = partial(run.wait_for, outcome.answer)
        on_shared_loop = await self._hook_loop.run(work, start_within=min(_BLOCKED_SECS, self._timeout_secs / 4))
        if on_shared_loop is not None:
            return on_shared_loop
        return await _run_in_thread(lambda: asyncio.run(work()))

    def _find_blocker(self, run: _HookRun) -> _HookRun | None:
        """Returns the run of another hook that blocks the event loop on which this run waits."""
        others = (other for other in self._running if other is not run)
        return next((other for other in others if other.holds_its_loop and other.shares_loop_with(run)), None)


async def _run_in_thread(work: Callable[[], HookOutcome]) -> HookOutcome:
    """Uses a daemon thread, because the threads of a pool would keep the process from exiting."""
    outcome: Future[HookOutcome] = Future()
    outcome.set_running_or_notify_cancel()

    def main() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            if not outcome.done():
                outcome.set_result(HookOutcome(error=error))

    try:
        threading.Thread(target=main, name="crux-hook", daemon=True).start()
    except RuntimeError as error:  # The system allows no more threads.
        return HookOutcome(error=error)
    return await asyncio.wrap_future(outcome)
