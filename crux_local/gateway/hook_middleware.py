"""Makes hooks into the runtime's middleware, in such a way that a faulty one costs a call and not the gateway."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from crux_local.errors import CruxError
from crux_local.gateway.hook_runner import HookRunner
from crux_local.gateway.hooks import Hook, fault_in
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.failure import Failure
from crux_local.runtime.policy import Block, Middleware, Rewrite
from crux_local.runtime.results import ToolResult, check_parts
from crux_local.runtime.tools import Tool, ToolCall

logger = logging.getLogger(__name__)

_ANSWERS = {"pre_tool_call": (Block, Rewrite, ToolResult), "tool_result": (ToolResult,)}


class BadAnswer(CruxError):
    pass


class HookAborted(CruxError):
    """Stands for an exception that asyncio or the interpreter would act on, such as `CancelledError`."""


class Hooks:
    """The hooks, as they apply to the tools that one client is offered."""

    def __init__(self, hooks: Sequence[Hook], runner: HookRunner):
        self._runner = runner
        self.see_results = any(hook.event == "tool_result" for hook in hooks)
        self._written = [self._as_middleware(hook) for hook in hooks]
        # As they apply to the tools that the servers list now.
        self.middleware = self._written
        self.warnings: list[Diagnosis] = []
        self._checked_with: tuple[Mapping[str, str], bool] | None = None

    def check_against(self, remote_names: Mapping[str, str], *, is_complete: bool) -> None:
        """While servers are starting, a pattern that matches nothing yet is applied with doubt, but not reported."""
        if (remote_names, is_complete) == self._checked_with:
            return
        self._checked_with = (remote_names, is_complete)
        checked = [rule.checked_against(remote_names) for rule in self._written]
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
        """Whatever goes wrong is raised as an `Exception`, for which the governor blocks the call."""
        outcome = await self._runner.run(hook, call.name, (call, *result))
        error = outcome.error
        if error is None:
            try:
                return _checked(hook, outcome.answer)
            except BadAnswer as bad_answer:
                error = bad_answer
        code = getattr(inspect.unwrap(hook.function), "__code__", None)
        logger.warning("%s", fault_in(code.co_filename if code else hook.name, error))
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        raise HookAborted(f"{hook.name} raised {type(error).__name__}")


def _checked(hook: Hook, answer: Any) -> Any:
    kinds = _ANSWERS[hook.event]
    if answer is not None and not isinstance(answer, kinds):
        allowed = ", ".join(kind.__name__ for kind in kinds)
        raise BadAnswer(f"{hook.name} returned a {type(answer).__name__}, where it may return {allowed} or None")
    if not isinstance(answer, ToolResult):
        return answer
    try:  # what cannot be written as JSON would end the client's connection
        raw = msgspec.json.decode(msgspec.json.encode(answer.raw), type=dict[str, Any])
        check_parts(raw)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError, Failure):
        raise BadAnswer(f"{hook.name} returned a result that is not valid MCP; ToolResult.of takes text") from None
    return replace(answer, raw=raw)


def fitted(tool: Tool, result: ToolResult) -> ToolResult:
    """Clients throw away a result that lacks what the tool's output schema promises, as a hook's often does."""
    schema = tool.definition.output_schema
    if not isinstance(schema, dict) or result.is_error:
        return result
    candidates = [result.structured_content] if "structuredContent" in result.raw else _readings(result.text, schema)
    for structured in candidates:
        if not tool.output_check.result_flaw(structured):
            return replace(result, raw={**result.raw, "structuredContent": structured})
    logger.warning(
        "a hook's result does not fit the output schema of %s, so it was sent as an error. "
        "Use ToolResult.of(text, structured=...) or result.map_text(...).",
        tool.name,
    )
    raw = {key: value for key, value in result.raw.items() if key != "structuredContent"}
    return replace(result, raw=raw | {"isError": True})


def _readings(text: str, schema: dict[str, Any]) -> list[Any]:
    """The text as JSON; or as the one property in which servers wrap a plain value."""
    values: list[Any] = [text]
    with suppress(msgspec.DecodeError, RecursionError):
        values.append(msgspec.json.decode(text))
    names = list(schema.get("properties", ()))
    return [*values[::-1], *({names[0]: value} for value in values if len(names) == 1)]
