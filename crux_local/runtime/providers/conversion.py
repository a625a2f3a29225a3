"""Which tools a provider is offered, and in what shape. One tool that it refuses would fail every request."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from crux_local.catalog.portability.refusals import name_refusals
from crux_local.catalog.portability.reshaping import ReshapedSchema, reshape_schema
from crux_local.catalog.portability.rules import ProviderMode
from crux_local.privacy.escaping import one_line
from crux_local.runtime import Approval, Tool, ToolCall, ToolResult, Tools
from crux_local.runtime.protocol import Json

logger = logging.getLogger(__name__)
# An application asks for the specs at every turn.
_shapes: WeakKeyDictionary[Tool, dict[tuple[ProviderMode, ...], ReshapedSchema]] = WeakKeyDictionary()


def shape_of(tool: Tool, *modes: ProviderMode) -> ReshapedSchema:
    known = _shapes.setdefault(tool, {})
    if modes not in known:
        known[modes] = reshape_schema(tool.input_schema, modes)
    return known[modes]


def offered(tools: Tools, *modes: ProviderMode) -> list[tuple[Tool, Json]]:
    """Each tool with the schema to send. One that cannot be made acceptable is left out, with a warning in the log."""
    offers = []
    for tool in tools:
        shape = shape_of(tool, *modes)
        refusals = shape.refusals or name_refusals(tool.name, modes)
        if refusals:
            first = refusals[0]
            problem = one_line(f"{first.path} {first.problem}")
            _warn_left_out(f"{tool.server}: {tool.name} is left out for {first.refused_by}: {problem}. {first.fix}.")
        else:
            offers.append((tool, shape.schema))
    return offers


@lru_cache(maxsize=1024)
def _warn_left_out(message: str) -> None:
    """Once in a process, and not at every turn."""
    logger.warning("%s", message)


async def call_all(
    tools: Tools, calls: list[ToolCall], approvals: Iterable[Approval], mode: ProviderMode
) -> list[ToolResult]:
    """Policies, approvals and the server all see parameters by the server's own names."""
    restored = []
    for call in calls:
        arguments = call.arguments
        if call.name in tools:
            arguments = shape_of(tools[call.name], mode).original_arguments(arguments)
        restored.append(replace(call, arguments=arguments))
    return await tools.call_all(restored, approvals)
