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
from crux_local.gateway.hooks import Hook, describe_hook_error
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.failure import Failure
from crux_local.runtime.policy import Block, Middleware, Rewrite
from crux_local.runtime.results import ToolResult, check_parts
from crux_local.runtime.tools import Tool, ToolCall

logger = logging.getLogger(__name__)

_ALLOWED_ANSWERS = {"pre_tool_call": (Block, Rewrite, ToolResult), "tool_result": (ToolResult,)}


class BadHookAnswer(CruxError):
    """A hook returned something that its event does not allow."""


class HookAborted(CruxError):
    """Stands for an exception that asyncio or the interpreter would act on, such as `CancelledError`."""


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
    raw = {key: value for key, value in result.raw.items() if key != "structuredContent"}
    return replace(result, raw=raw | {"isError": True})


def _guess_structured_content(text: str, schema: dict[str, Any]) -> list[Any]:
    """Returns the text read as JSON, the text itself, and each of those as the schema's only property."""
    values: list[Any] = [text]
    with suppress(msgspec.DecodeError, RecursionError):
        values.append(msgspec.json.decode(text))
    names = list(schema.get("properties", ()))
    wrapped = [{names[0]: value} for value in values] if len(names) == 1 else []
    return [*reversed(values), *wrapped]
