"""A discovered tool, and one traced call to it."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from secrets import token_hex
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from crux_local.catalog.definitions import ListedTool, schema_fingerprint
from crux_local.privacy.names import safe_span_name
from crux_local.privacy.secrets import MASK, safe_path
from crux_local.runs import vocabulary
from crux_local.runtime.connection import Discovery
from crux_local.runtime.failure import Failure, timed_out
from crux_local.runtime.results import ToolResult, check_parts, invalid_result
from crux_local.runtime.tracing import Privacy, Run, Step

if TYPE_CHECKING:
    from crux_local.runtime.validation import Check

# Progress so far, the total if known, and a message.
OnProgress = Callable[[float, float | None, str | None], Awaitable[None]]
_COULD_NAME_A_TOOL = re.compile(r"[\w./:-]{0,128}")


@dataclass(frozen=True)
class ToolCall:
    """A model's request, as policies and middleware see it."""

    # The exposed name.
    name: str
    arguments: dict[str, Any] = field(repr=False)
    id: str
    # What was given to `Prompt.open`.
    context: Any = field(default=None, repr=False)


def new_call_id() -> str:
    return f"call_{token_hex(8)}"


def _check(schema: Any) -> "Check":
    from crux_local.runtime.validation import Check  # jsonschema is slow to import

    return Check(schema)


def unlisted_name(name: str) -> str:
    """A name that matches no tool is whatever the model wrote. This form of it is safe to keep."""
    return safe_path(safe_span_name(name)) if _COULD_NAME_A_TOOL.fullmatch(name) else MASK


def call_step(run: Run, call: ToolCall, attributes: dict[str, Any], privacy: Privacy, schema: Any = None) -> Step:
    identity = {"gen_ai.operation.name": "execute_tool", "crux.tool.call_id": call.id}
    step = run.step("call", attributes | identity, privacy, f"execute_tool {attributes['crux.tool.name']}")
    step.payload(vocabulary.ARGUMENTS, vocabulary.ARGUMENTS_SHAPE, call.arguments, schema)
    return step


def failed(step: Step, failure: Failure, told: str = "") -> ToolResult:
    """Record a failure, and put it as a result that the model can act on."""
    step.set({"crux.isError": True, "crux.mcpErrorState": "error"})
    told = told or step.privacy.scrubbed(failure.detail)[:500]
    text = f"The call failed: {failure.summary}." + (f" {told}" if told else "")
    return ToolResult.of(text, "error", step.fail(failure))


class Tool:
    def __init__(self, listed: ListedTool, discovery: Discovery):
        self.name = listed.exposed_name
        self.definition = listed.definition
        self.remote_name = listed.definition.name
        self.description = listed.definition.description or ""
        self.input_schema: dict[str, Any] = listed.definition.input_schema
        # As the server sent it.
        self.raw = discovery.raw_tools[self.remote_name]
        self.connection = discovery.connection
        self.server = discovery.connection.source.id
        self._discovery = discovery

    def __repr__(self) -> str:
        return f"<Tool {self.name} of {self.server}>"

    @cached_property
    def identity(self) -> dict[str, str]:
        """Span attributes."""
        return {"crux.serverId": self.server, "crux.tool.name": self.name, "crux.remoteName": self.remote_name}

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return {
            **self.connection.attributes,
            **self.identity,
            "crux.exposedName": self.name,
            "crux.discoverSpanId": self._discovery.step.id,
            "crux.toolListFingerprint": self._discovery.fingerprint,
            "crux.inputSchemaFingerprint": schema_fingerprint(self.input_schema),
            "crux.outputSchemaFingerprint": schema_fingerprint(self.definition.output_schema),
        }

    @cached_property
    def token_cost(self) -> int:
        return self.definition.token_cost(self.name)

    @cached_property
    def input_check(self) -> "Check":
        return _check(self.input_schema)

    @cached_property
    def output_check(self) -> "Check":
        return _check(self.definition.output_schema)

    def step(self, run: Run, call: ToolCall) -> Step:
        step = call_step(run, call, self._attributes, self.connection.privacy, schema=self.input_schema)
        if run.id != self._discovery.run_id:
            step.set({vocabulary.DISCOVERY_RUN: self._discovery.run_id})
        return step

    async def call(self, run: Run, call: ToolCall, on_progress: OnProgress | None = None) -> ToolResult:
        """Send the call, once, with no policy applied. Applications go through `Tools.call`."""
        with self.step(run, call) as step:
            try:
                result = ToolResult(await self._send(step, call, on_progress))
            except Failure as failure:
                unanswered = failure.cause == "timeout" or self.connection.has_ended
                return failed(step, failure, "It may or may not have run, and was not repeated." if unanswered else "")
            finally:
                step.warn(self.connection.new_warnings("call"))
            shown = {key: result.raw[key] for key in ("content", "structuredContent") if key in result.raw}
            step.payload(vocabulary.RESULT, vocabulary.RESULT_SHAPE, shown, self.definition.output_schema)
            step.set({"crux.isError": result.is_error, "crux.mcpErrorState": "none"})
            if not result.is_error:
                return result
            fix = "The model was given its message. Capture errors to keep that here too."
            reported = Failure("tool_error", "the tool reported an error", fix, detail=result.text)
            return ToolResult(result.raw, "error", step.fail(reported))

    async def _send(self, step: Step, call: ToolCall, on_progress: OnProgress | None) -> dict[str, Any]:
        # Not the global propagator, which would also hand the application's baggage to the server.
        meta: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(meta, set_span_in_context(step.span))
        seconds = self.connection.source.call_timeout_secs
        try:
            async with asyncio.timeout(seconds):
                raw = await self.connection.session.call_tool(self.raw, call.arguments, meta, on_progress)
        except TimeoutError:
            raise timed_out("the result", seconds) from None
        if raw.get("resultType", "complete") != "complete":
            fix = "Crux does not answer a server's questions. Pass what it needs as arguments."
            raise Failure("protocol_mismatch", "the server asked for more input in place of a result", fix)
        check_parts(raw)
        if self.definition.output_schema is not None and not raw.get("isError"):
            if "structuredContent" not in raw:
                raise invalid_result("it has no structured content, though the tool has an output schema")
            if flaw := self.output_check.result_flaw(raw["structuredContent"]):
                raise invalid_result(f"in the output schema, {flaw.rule}")
        return raw


def exposed_tools(discovery: Discovery) -> dict[str, Tool]:
    """By exposed name, from a discovery that has been recorded."""
    return {tool.exposed_name: Tool(tool, discovery) for tool in discovery.listing.tools if tool.exposed}
