"""A discovered tool, and one traced call to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import anyio
from opentelemetry.trace import set_span_in_context

from crux_local.catalog.definitions import ListedTool, schema_fingerprint
from crux_local.runs import vocabulary
from crux_local.runs.advice import TOOL_ERROR
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.client.rpc_failures import ConnectionClosed
from crux_local.runtime.client.session import McpSession
from crux_local.runtime.connection import LiveDiscovery, requires_task
from crux_local.runtime.failure import Failure, timed_out
from crux_local.runtime.protocol import Json, OnProgress, is_complete, is_final
from crux_local.runtime.results import InvalidResult, ToolResult, check_parts, invalid_result
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep, trace_meta

if TYPE_CHECKING:
    from crux_local.runtime.validation import SchemaChecker

# The gateway's own way to send a call. It is given the tool, the arguments and our `_meta`, and raises `Failure`.
Send = Callable[["Tool", Json, Json], Awaitable[Json]]
# The pause before a server is asked again for a result that it has not finished.
_FIRST_PAUSE_SECS = 0.05
_LONGEST_PAUSE_SECS = 1.0
_CANCEL_SECS = 1


@dataclass(frozen=True)
class ToolCall:
    """A model's request, as policies and middleware see it."""

    # The exposed name.
    name: str
    arguments: dict[str, Any] = field(repr=False)
    id: str
    # What was given to `Prompt.open`.
    context: Any = field(default=None, repr=False)
    # The same for every call of one open prompt, or of one client's session with the gateway.
    session_id: str | None = None


class Tool:
    """A tool that a model may call. `name` is its exposed name."""

    def __init__(self, listed: ListedTool, discovery: LiveDiscovery):
        self.name = listed.exposed_name
        self.definition = listed.definition
        self.remote_name = listed.definition.name
        self.description = listed.definition.description or ""
        self.input_schema: dict[str, Any] = listed.definition.input_schema
        # The definition as the server sent it.
        self.raw = discovery.raw_tools[self.remote_name]
        self.connection = discovery.connection
        self.server = discovery.connection.source.id
        self._discovery = discovery

    def __repr__(self) -> str:
        return f"<Tool {self.name} of {self.server}>"

    @cached_property
    def identity(self) -> dict[str, str]:
        """The span attributes that name this tool."""
        return {"crux.serverId": self.server, "crux.tool.name": self.name, "crux.remoteName": self.remote_name}

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return {
            **self.connection.attributes,
            **self.identity,
            "crux.exposedName": self.name,
            "crux.discoverSpanId": self._discovery.step_id,
            "crux.toolListFingerprint": self._discovery.fingerprint,
            "crux.inputSchemaFingerprint": schema_fingerprint(self.input_schema),
            "crux.outputSchemaFingerprint": schema_fingerprint(self.definition.output_schema),
        }

    @cached_property
    def token_cost(self) -> int:
        return self.definition.token_cost(self.name)

    @cached_property
    def input_checker(self) -> "SchemaChecker":
        return _create_checker(self.input_schema)

    @cached_property
    def output_checker(self) -> "SchemaChecker":
        return _create_checker(self.definition.output_schema)

    def step(self, run: TracedRun, call: ToolCall) -> TracedStep:
        step = start_call_step(run, call, self._attributes, self.connection.privacy, schema=self.input_schema)
        if run.id != self._discovery.run_id:
            step.set({vocabulary.DISCOVERY_RUN: self._discovery.run_id})
        return step

    async def call(
        self,
        run: TracedRun,
        call: ToolCall,
        *,
        on_progress: OnProgress | None = None,
        send: Send | None = None,
        strict: bool = True,
        warning: Diagnosis | None = None,
    ) -> ToolResult:
        """Sends the call, once, with no policy applied. Applications go through `Tools.call`.

        Unless `strict`, an invalid result is delivered, with a warning. `warning` is a warning about the arguments.
        """
        warnings = [warning] if warning else []
        started = time.perf_counter()
        with self.step(run, call) as step:
            try:
                if send:
                    raw = await send(self, call.arguments, trace_context(step))
                else:
                    raw = await self._send(call.arguments, trace_context(step), on_progress)
                warnings += self._check_result(raw, strict)
                result = self._record_result(step, ToolResult(raw))
            except Failure as failure:
                result = record_failure(step, failure, self._describe_whether_it_ran(failure, step))
            finally:
                step.warn([*warnings, *self.connection.new_warnings("call")])
        return replace(result, duration_ms=(time.perf_counter() - started) * 1000)

    def _describe_whether_it_ran(self, failure: Failure, step: TracedStep) -> str:
        """What the model is told, so that it knows whether the call is safe to repeat."""
        is_from_transport = "http_status" in failure.evidence or "exception" in failure.evidence
        has_closed = self.connection.has_ended or isinstance(failure, ConnectionClosed)
        was_cut_off = failure.cause == "timeout" or has_closed or is_from_transport
        if failure.did_not_run:
            sentence = "It did not run."
        elif was_cut_off and failure.reply is None:
            sentence = "It may or may not have run, and was not repeated."
        else:
            return ""
        return f"{sentence} {step.privacy.scrubbed(failure.detail)[:500]}".strip()

    async def _send(self, arguments: Json, meta: Json, on_progress: OnProgress | None) -> Json:
        seconds = self.connection.source.call_timeout_secs

        async def renew_and_report(progress: float, total: float | None, message: str | None) -> None:
            assert on_progress is not None
            if seconds is not None:
                wait.deadline = anyio.current_time() + seconds
            await on_progress(progress, total, message)

        params = {"arguments": arguments, "_meta": meta}
        with anyio.move_on_after(seconds) as wait:
            raw = await self._send_until_complete(params, renew_and_report if on_progress else None)
        if wait.cancelled_caught:
            raise timed_out("the result", seconds)
        return raw

    async def _send_until_complete(self, params: Json, on_progress: OnProgress | None) -> Json:
        """A server may answer with only a state, which it wants back in order to go on with the same call."""
        raw = await self._send_once(params, on_progress)
        pause = _FIRST_PAUSE_SECS
        while not is_complete(raw):
            if raw.get("inputRequests") or not isinstance(raw.get("requestState"), str):
                fix = "Crux does not answer a server's questions. Pass what it needs as arguments."
                raise Failure("protocol_mismatch", "the server asked for more input in place of a result", fix)
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECS)
            try:
                raw = await self._send_once(params | {"requestState": raw["requestState"]}, on_progress)
            except Failure as failure:
                failure.did_not_run = False  # The first request of this call did run.
                raise
        return raw

    async def _send_once(self, params: Json, on_progress: OnProgress | None) -> Json:
        """A request that is refused for a forgotten session has not run, so it goes again in a new one."""
        session = await self.connection.session_for(self.raw)
        try:
            return await self._call_in(session, params, on_progress)
        except Failure as failure:
            if not (failure.did_not_run and session.is_forgotten):
                raise
        return await self._call_in(await self.connection.session_for(self.raw), params, on_progress)

    async def _call_in(self, session: McpSession, params: Json, on_progress: OnProgress | None) -> Json:
        if not (requires_task(self.raw) and session.runs_calls_as_tasks):
            return await session.call_tool(self.raw, params, on_progress)
        with session.channel.follow_progress(on_progress) as progress_meta:
            reply = await session.call_tool(self.raw, params | {"task": {}, "_meta": params["_meta"] | progress_meta})
            match reply:
                case {"task": {"taskId": str(task_id)}}:
                    return await _wait_for_task(session, task_id)
        return reply

    def _check_result(self, raw: Json, strict: bool) -> list[Diagnosis]:
        """Returns warnings, or raises `Failure`."""
        try:
            check_parts(raw)
            if self.definition.output_schema is not None and is_final(raw) and not raw.get("isError"):
                if "structuredContent" not in raw:
                    raise invalid_result("it has no structured content, though the tool has an output schema")
                violation = self.output_checker.check_result(raw["structuredContent"])
                if violation:
                    raise invalid_result(f"in the output schema, {violation.rule}")
        except InvalidResult as invalid:
            if strict:
                raise
            fix = "The result was passed on as it is, and a client may refuse it. Correct it in the server."
            return [Diagnosis("call", "schema_mismatch", invalid.summary, fix)]
        return []

    def _record_result(self, step: TracedStep, result: ToolResult) -> ToolResult:
        shown = {key: result.raw[key] for key in ("content", "structuredContent") if key in result.raw}
        step.payload(vocabulary.RESULT, vocabulary.RESULT_SHAPE, shown, self.definition.output_schema)
        step.set({"crux.isError": result.is_error, "crux.mcpErrorState": "none"})
        if not result.is_error:
            return result
        reported = Failure.from_advice(TOOL_ERROR, detail=result.text)
        return ToolResult(result.raw, "error", step.fail(reported))


def exposed_tools(discovery: LiveDiscovery) -> dict[str, Tool]:
    """The tools of a discovery that has been recorded, by exposed name."""
    return {tool.exposed_name: Tool(tool, discovery) for tool in discovery.listing.tools if tool.exposed}


def new_call_id() -> str:
    return f"call_{token_hex(8)}"


def _create_checker(schema: Any) -> "SchemaChecker":
    from crux_local.runtime.validation import SchemaChecker  # jsonschema is slow to import.

    return SchemaChecker(schema)


def start_call_step(
    run: TracedRun, call: ToolCall, attributes: dict[str, Any], privacy: StepPrivacy, schema: Any = None
) -> TracedStep:
    identity = {"gen_ai.operation.name": "execute_tool", "crux.tool.call_id": call.id}
    step = run.step("call", attributes | identity, privacy, f"execute_tool {attributes['crux.tool.name']}")
    step.payload(vocabulary.ARGUMENTS, vocabulary.ARGUMENTS_SHAPE, call.arguments, schema)
    return step


def record_failure(step: TracedStep, failure: Failure, for_model: str = "") -> ToolResult:
    """Returns the failure as a result that the model can act on. `for_model` takes the place of its detail there."""
    step.set({"crux.isError": True, "crux.mcpErrorState": "error"})
    for_model = for_model or step.privacy.scrubbed(failure.detail)[:500]
    if failure.cause in ("unauthorized", "forbidden"):
        # Only a person can mend these, and behind a gateway they see nothing but what the model tells them.
        for_model = f"{failure.fix} {for_model}".strip()
    result = ToolResult.of(f"The call failed: {failure.summary}. {for_model}".rstrip(), "error", step.fail(failure))
    return replace(result, rpc_error=failure.reply.as_json()) if failure.reply else result


def trace_context(step: TracedStep) -> Json:
    """The `_meta` that puts a traced server's spans under this step."""
    return trace_meta(set_span_in_context(step.span))


async def _wait_for_task(session: McpSession, task_id: str) -> Json:
    """The server holds this request until the task ends. A task outlives it, and so has to be cancelled by name."""
    try:
        return await session.request("tasks/result", {"taskId": task_id})
    except Failure as failure:
        failure.did_not_run = False  # The task had started.
        raise
    except asyncio.CancelledError:
        with anyio.move_on_after(_CANCEL_SECS, shield=True), suppress(Failure):
            await session.request("tasks/cancel", {"taskId": task_id})
        raise
