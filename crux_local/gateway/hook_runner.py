"""Runs hooks as the runtime's middleware, in such a way that whatever a hook does costs only its own call.

No hook runs on the gateway's event loop. A sync hook gets a thread for each call. Async hooks share one event loop of
their own, since they may share a client or a lock. While one of them blocks that loop, the others get a thread and a
loop for each call.
"""

import asyncio
import ctypes
import inspect
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from crux_local.errors import CruxError
from crux_local.gateway.hooks import Hook, describe_hook_error
from crux_local.gateway.messages import without
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.failure import Failure
from crux_local.runtime.policy import Block, Middleware, Rewrite
from crux_local.runtime.results import ToolResult, check_parts
from crux_local.runtime.tools import Tool, ToolCall

logger = logging.getLogger(__name__)

# Python cannot end a thread that is waiting, so these bound what a hook that hangs can pile up.
MOST_RUNS_FOR_A_TOOL = 32
MOST_STUCK_RUNS = 128
# An event loop that starts nothing for this long is taken to be blocked.
_BLOCKED_SECS = 1.0
_ALLOWED_ANSWERS = {"pre_tool_call": (Block, Rewrite, ToolResult), "tool_result": (ToolResult,)}


@dataclass(frozen=True)
class HookOutcome:
    """An exception travels as a value, because asyncio would act on a `CancelledError` or a `SystemExit`."""

    answer: Any = None
    error: BaseException | None = None


class HookTimedOut(CruxError):
    pass


class BadHookAnswer(CruxError):
    """A hook returned something that its event does not allow."""


class HookAborted(CruxError):
    """Stands for an exception that asyncio or the interpreter would act on, such as `CancelledError`."""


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
    """Runs the hooks of every client, and keeps count of those that hang."""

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


class HookMiddleware:
    """The hooks, as they apply to the tools that one client is offered."""

    def __init__(self, hooks: Sequence[Hook], runner: HookRunner):
        self._runner = runner
        self._as_written = [self._as_middleware(hook) for hook in hooks]
        # `check_patterns` widens a pattern that only just misses a tool that the servers list now.
        self.middleware = self._as_written
        self.warnings: list[Diagnosis] = []
        self._checked_with: tuple[Mapping[str, str], bool] | None = None

    def check_patterns(self, remote_names: Mapping[str, str], *, is_complete: bool) -> None:
        """Compares the hooks' patterns with the tools. It warns of a miss only once every server has listed."""
        if (remote_names, is_complete) == self._checked_with:
            return
        self._checked_with = (remote_names, is_complete)
        checked = [rule.checked_against(remote_names) for rule in self._as_written]
        self.middleware = [rule for rule, _ in checked]
        if is_complete:
            warnings = [warning for _, found in checked for warning in found]
            for warning in warnings:
                if warning not in self.warnings:
                    logger.warning("%s. %s", warning.summary, warning.fix)
            self.warnings = warnings

    def _as_middleware(self, hook: Hook) -> Middleware:
        run = partial(self._run, hook)
        if hook.event == "pre_tool_call":
            return Middleware(f"hook {hook.name}", hook.pattern, before=run)
        return Middleware(f"hook {hook.name}", hook.pattern, after=run)

    async def _run(self, hook: Hook, call: ToolCall, *result: ToolResult) -> Any:
        """Runs one hook. Whatever goes wrong is raised as an `Exception`, for which the governor blocks the call."""
        outcome = await self._runner.run(hook, call.name, (call, *result))
        error = outcome.error
        if error is None:
            try:
                return _check_answer(hook, outcome.answer)
            except BadHookAnswer as bad_answer:
                error = bad_answer
        code = getattr(inspect.unwrap(hook.function), "__code__", None)
        logger.warning("%s", describe_hook_error(code.co_filename if code else hook.name, error))
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        raise HookAborted(f"{hook.name} raised {type(error).__name__}")


def _check_answer(hook: Hook, answer: Any) -> Any:
    kinds = _ALLOWED_ANSWERS[hook.event]
    if answer is not None and not isinstance(answer, kinds):
        allowed = ", ".join(kind.__name__ for kind in kinds)
        raise BadHookAnswer(f"{hook.name} returned a {type(answer).__name__}, where it may return {allowed} or None")
    if not isinstance(answer, ToolResult):
        return answer
    try:  # A result that cannot be written as JSON would end the client's connection.
        raw = msgspec.json.decode(msgspec.json.encode(answer.raw), type=dict[str, Any])
        check_parts(raw)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError, Failure):
        raise BadHookAnswer(f"{hook.name} returned a result that is not valid MCP; ToolResult.of takes text") from None
    return replace(answer, raw=raw)


def fit_to_output_schema(tool: Tool, result: ToolResult) -> ToolResult:
    """Adds structured content to a hook's result, since clients refuse a result that misses the output schema."""
    schema = tool.definition.output_schema
    if not isinstance(schema, dict) or result.is_error:
        return result
    if "structuredContent" in result.raw:
        candidates = [result.structured_content]
    else:
        candidates = _guess_structured_content(result.text, schema)
    for structured in candidates:
        if not tool.output_checker.check_result(structured):
            return replace(result, raw={**result.raw, "structuredContent": structured})
    logger.warning(
        "a hook's result does not fit the output schema of %s, so it was sent as an error. "
        "Use ToolResult.of(text, structured=...) or result.map_text(...).",
        tool.name,
    )
    return replace(result, raw=without(result.raw, "structuredContent") | {"isError": True})


def _guess_structured_content(text: str, schema: dict[str, Any]) -> list[Any]:
    """Returns the text read as JSON, the text itself, and each of those as the schema's only property."""
    values: list[Any] = [text]
    with suppress(msgspec.DecodeError, RecursionError):
        values.append(msgspec.json.decode(text))
    names = list(schema.get("properties", ()))
    wrapped = [{names[0]: value} for value in values] if len(names) == 1 else []
    return [*reversed(values), *wrapped]
