"""Converts tools and results to what a model API takes. One tool that an API refuses would fail every request."""

import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from crux_local.catalog.portability.refusals import name_refusals
from crux_local.catalog.portability.reshaping import ReshapedSchema, reshape_schema
from crux_local.catalog.portability.rules import ProviderMode
from crux_local.privacy.escaping import one_line
from crux_local.runtime import Approval, Tool, ToolCall, ToolResult, Tools
from crux_local.runtime.invocation import warn_once
from crux_local.runtime.protocol import Json
from crux_local.runtime.results import Part, standard_base64

WEB_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"
# Other spellings that servers use.
_STANDARD_TYPES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/x-wav": "audio/wav",
    "audio/wave": "audio/wav",
}
# Reshaped schemas are kept, since an application asks for the specs at every turn.
_reshaped_schemas: WeakKeyDictionary[Tool, dict[tuple[ProviderMode, ...], ReshapedSchema]] = WeakKeyDictionary()


def reshape_for(tool: Tool, *modes: ProviderMode) -> ReshapedSchema:
    known = _reshaped_schemas.setdefault(tool, {})
    if modes not in known:
        known[modes] = reshape_schema(tool.input_schema, modes)
    return known[modes]


def acceptable_tools(tools: Tools, *modes: ProviderMode) -> list[tuple[Tool, Json]]:
    """Each tool with the schema to send. A tool that cannot be made acceptable is left out, with a warning."""
    acceptable = []
    for tool in tools:
        reshaped_schema = reshape_for(tool, *modes)
        refusals = reshaped_schema.refusals or name_refusals(tool.name, modes)
        if refusals:
            first = refusals[0]
            problem = one_line(f"{first.path} {first.problem}")
            warn_once(f"{tool.server}: {tool.name} is left out for {first.refused_by}: {problem}. {first.fix}.")
        else:
            acceptable.append((tool, reshaped_schema.schema))
    return acceptable


async def call_all(
    tools: Tools, calls: list[ToolCall], approvals: Iterable[Approval], mode: ProviderMode
) -> list[ToolResult]:
    """Policies, approvals and the server all see parameters by the server's own names."""
    restored = []
    for call in calls:
        arguments = call.arguments
        if call.name in tools:
            arguments = reshape_for(tools[call.name], mode).original_arguments(arguments)
        restored.append(replace(call, arguments=arguments))
    return await tools.call_all(restored, approvals)


@dataclass(frozen=True)
class Media:
    mime_type: str
    base64: str


def as_dict(value: Any) -> dict[str, Any]:
    """For a dict, or an object of any provider's SDK, all of which use pydantic."""
    return dict(value.model_dump() if hasattr(value, "model_dump") else value)


def convert_result(result: ToolResult, accepted: Container[str]) -> list[str | Media]:
    """A result in order, as text and the media that an API accepts. Other media is named, not dropped."""
    converted = (_convert_part(part, accepted) for part in result.content)
    parts = [part for part in converted if part]
    # By convention, a result's text repeats its structured content.
    if result.structured_content is not None and not result.text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts or ["(no output)"]


def _convert_part(part: Part, accepted: Container[str]) -> str | Media:
    match part:
        case {"type": "text", "text": str(text)}:
            return text if text.strip() else ""  # Some APIs refuse a blank block.
        case {"type": "resource_link", "uri": uri}:
            return f"[link to {uri}] {part.get('description') or part.get('name') or ''}".strip()
        case {"type": "image" | "audio", "data": data, "mimeType": mime_type}:
            what = part["type"]
        case {"type": "resource", "resource": {"uri": what, "blob": str(data)}}:
            mime_type = str(part["resource"].get("mimeType") or "application/octet-stream")
        case {"type": "resource", "resource": {"uri": uri, "text": text}}:
            return f"[{uri}]\n{text}"
        case _:
            return f"[{part['type']} content cannot be shown to this model]"
    standard = mime_type.partition(";")[0].strip().lower()
    standard = _STANDARD_TYPES.get(standard, standard)
    if standard not in accepted:
        return f"[{what} ({mime_type}) cannot be shown to this model]"
    return Media(standard, standard_base64(data))
