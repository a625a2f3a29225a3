"""Anthropic's Messages API."""

from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolCall, ToolResult, Tools
from crux_local.runtime.providers.conversion import (
    PDF,
    WEB_IMAGES,
    Media,
    acceptable_tools,
    as_dict,
    call_all,
    convert_result,
)


def specs(tools: Tools) -> list[Any]:
    """For `tools=`."""
    return [
        {"name": tool.name, "description": tool.description, "input_schema": schema}
        for tool, schema in acceptable_tools(tools, "anthropic")
    ]


async def respond(tools: Tools, message: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Runs the tool calls of an assistant message. Returns the messages to append: none if it made no call."""
    content = as_dict(message)["content"]
    blocks = [] if isinstance(content, str) else map(as_dict, content)
    calls = [ToolCall(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"]
    results = await call_all(tools, calls, approvals, "anthropic")
    answers = [_tool_result(call, result) for call, result in zip(calls, results, strict=True)]
    return [{"role": "user", "content": answers}] if answers else []


def _tool_result(call: ToolCall, result: ToolResult) -> dict[str, Any]:
    # The API takes only text in an error.
    accepted = () if result.is_error else (*WEB_IMAGES, PDF)
    content = [_block(part) for part in convert_result(result, accepted)]
    return {"type": "tool_result", "tool_use_id": call.id, "is_error": result.is_error, "content": content}


def _block(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.base64}
    return {"type": "document" if part.mime_type == PDF else "image", "source": source}
