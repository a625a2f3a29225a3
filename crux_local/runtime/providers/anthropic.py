"""Anthropic's Messages API."""

from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolCall, Tools
from crux_local.runtime.providers.common import PDF, WEB_IMAGES, Media, as_dict, parts_of
from crux_local.runtime.providers.conversion import call_all, offered


def specs(tools: Tools) -> list[Any]:
    """For `tools=`."""
    return [
        {"name": tool.name, "description": tool.description, "input_schema": schema}
        for tool, schema in offered(tools, "anthropic")
    ]


async def respond(tools: Tools, message: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Run the tool calls of an assistant message. Gives the messages to append: none if it made no call."""
    content = as_dict(message)["content"]
    blocks = [] if isinstance(content, str) else map(as_dict, content)
    calls = [ToolCall(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "is_error": result.is_error,
            # The API takes only text in an error.
            "content": [_block(part) for part in parts_of(result, () if result.is_error else (*WEB_IMAGES, PDF))],
        }
        for call, result in zip(calls, await call_all(tools, calls, approvals, "anthropic"), strict=True)
    ]
    return [{"role": "user", "content": results}] if results else []


def _block(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.base64}
    return {"type": "document" if part.mime_type == PDF else "image", "source": source}
