"""Makes hooks into the runtime's middleware, in such a way that a faulty one costs a call and not the gateway."""

import asyncio
import inspect
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio.to_thread
import msgspec

from crux_local.errors import CruxError
from crux_local.gateway.hooks import Hook, fault_in
from crux_local.runtime.failure import Failure
from crux_local.runtime.policy import Block, Middleware, Rewrite
from crux_local.runtime.results import ToolResult, check_parts
from crux_local.runtime.tasks import settled
from crux_local.runtime.tools import Tool

logger = logging.getLogger(__name__)

_ANSWERS = {"pre_tool_call": (Block, Rewrite, ToolResult), "tool_result": (ToolResult,)}


class BadAnswer(CruxError):
    pass


def as_middleware(hook: Hook, timeout_secs: float) -> Middleware:
    run = partial(_run, hook, timeout_secs)
    before, after = (run, None) if hook.event == "pre_tool_call" else (None, run)
    return Middleware(f"hook {hook.name}", hook.pattern, before, after)


async def _run(hook: Hook, timeout_secs: float, *arguments: Any) -> Any:
    function = hook.function
    try:
        async with asyncio.timeout(timeout_secs):
            if inspect.iscoroutinefunction(function):
                return _checked(hook, await function(*arguments))
            # In a thread, so that a hook which blocks holds up no other call.
            answer = await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
            return _checked(hook, await settled(answer))
    except (Exception, SystemExit) as error:
        code = getattr(inspect.unwrap(function), "__code__", None)
        logger.warning("%s", fault_in(code.co_filename if code else hook.name, error))
        if isinstance(error, SystemExit):
            raise BadAnswer("it called exit") from None
        raise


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
