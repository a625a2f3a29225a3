"""A prompt as a pydantic-ai toolset. Needs the `pydantic-ai` extra."""

import sys
from base64 import b64decode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic_ai import (
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDefinition,
    ToolDenied,
    exceptions,
)
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from crux_local.catalog.portability.rules import DEFAULT_MODES, ProviderMode
from crux_local.runtime import Approval, ApprovalRequest, ApprovalRequired, Prompt, Tools
from crux_local.runtime.providers.conversion import (
    PDF,
    WEB_IMAGES,
    Media,
    acceptable_tools,
    convert_result,
    reshape_for,
)

_REQUEST = "crux_approval_request"
_DENIAL = "crux_denial"
_ACCEPTED = (*WEB_IMAGES, PDF, "audio/wav", "audio/mpeg")
_UNCHECKED = SchemaValidator(core_schema.any_schema())  # `Tools.call` checks the arguments.


@dataclass
class PromptToolset(AbstractToolset[Any]):
    """Each agent run opens the prompt for itself, with the run's `deps` as the context.

    A call that needs approval becomes one of the run's `DeferredToolRequests`. Resume with `answer`, which hands
    back the request that the approval is checked against.
    """

    prompt: Prompt
    # Given the run's deps, the scope that binds its approvals.
    scope: Callable[[Any], str | None] = lambda deps: None
    _run: RunContext[Any] | None = field(default=None, repr=False)
    _tools: Tools = field(init=False, repr=False)
    # The exception, if any, in whose `except` block the agent was run.
    _handled_outside: BaseException | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return self.prompt.id

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return replace(self, _run=ctx)

    async def __aenter__(self) -> Self:
        if self._run is not None:  # Entering the agent itself connects nothing.
            self._handled_outside = sys.exception()
            self._tools = await self.prompt.start(self._run.deps, self.scope(self._run.deps))
        return self

    async def __aexit__(self, *args: Any) -> None:
        if self._run is not None:
            # pydantic-ai closes its toolsets without saying what was raised, but that is still in flight.
            in_flight = sys.exception()
            if in_flight is self._handled_outside:
                in_flight = None
            await self._tools.close(args[1] or in_flight)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            tool.name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=schema),
                max_retries=ctx.max_retries,
                args_validator=_UNCHECKED,
            )
            for tool, schema in acceptable_tools(self._tools, *_modes(ctx))
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        arguments = reshape_for(self._tools[name], *_modes(ctx)).original_arguments(tool_args)
        try:
            result = await self._tools.call(name, arguments, call_id=ctx.tool_call_id, approval=_approval(ctx))
        except ApprovalRequired as suspended:
            metadata = {_REQUEST: suspended.request.to_json(), "reason": suspended.request.reason}
            raise exceptions.ApprovalRequired(metadata) from None
        if result.is_error:
            raise exceptions.ToolFailed("\n".join(map(str, convert_result(result, ()))))
        parts = [
            BinaryContent(b64decode(part.base64), media_type=part.mime_type) if isinstance(part, Media) else part
            for part in convert_result(result, _ACCEPTED)
        ]
        return parts[0] if len(parts) == 1 else parts


def answer(requests: DeferredToolRequests, decisions: Mapping[str, bool | str]) -> DeferredToolResults:
    """Results to resume a run with. For each call id: true to approve; false, or a reason, to deny."""
    results = DeferredToolResults()
    for call_id, decision in decisions.items():
        metadata = requests.metadata.get(call_id, {})
        reason = decision if isinstance(decision, str) else ""
        if _REQUEST in metadata:
            # pydantic-ai keeps its own denials from the toolset, which has to record this one and spend the request.
            results.approvals[call_id] = True
            results.metadata[call_id] = metadata if decision is True else metadata | {_DENIAL: reason}
        else:
            results.approvals[call_id] = ToolDenied(reason) if reason else decision is True
    return results


def _modes(ctx: RunContext[Any]) -> tuple[ProviderMode, ...]:
    """Any provider may be behind a model of another name, such as a router or a list of fallbacks."""
    system = ctx.model.system.partition("-")[0]
    return tuple(mode for mode in DEFAULT_MODES if mode == system) or DEFAULT_MODES


def _approval(ctx: RunContext[Any]) -> Approval | None:
    """Without our request, an approval binds nothing. The policy then asks again."""
    metadata = ctx.tool_call_metadata or {}
    if not ctx.tool_call_approved or _REQUEST not in metadata:
        return None
    request = ApprovalRequest.from_json(metadata[_REQUEST])
    return request.deny(metadata[_DENIAL]) if _DENIAL in metadata else request.approve()
