"""OpenAI's Chat Completions API, which many other services also speak."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from crux_local.runtime import Approval, Tool, ToolCall, Tools
from crux_local.runtime.providers.conversion import (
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
        {"type": "function", "function": function_spec(tool, schema)}
        for tool, schema in acceptable_tools(tools, "openai")
    ]


def function_spec(tool: Tool, schema: dict[str, Any]) -> dict[str, Any]:
    parameters = {"properties": {}, **schema}  # The API refuses an object schema without properties.
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def read_call(function: dict[str, Any], id: str) -> ToolCall:
    arguments: Any = function["arguments"] or "{}"
    if isinstance(arguments, str):  # Some other services send them parsed.
        # Arguments that are not JSON stay as text. The call is then refused, and the model is told.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return ToolCall(function["name"], arguments, id)


def data_url(media: Media) -> str:
    return f"data:{media.mime_type};base64,{media.base64}"


async def respond(tools: Tools, message: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Runs the tool calls of an assistant message. Returns the messages to append: none if it made no call."""
    requested = map(as_dict, as_dict(message).get("tool_calls") or ())
    calls = [read_call(each["function"], each["id"]) for each in requested if each.get("function")]
    messages: list[Any] = []
    images: list[Any] = []
    for call, result in zip(calls, await call_all(tools, calls, approvals, "openai"), strict=True):
        texts = []
        for part in convert_result(result, WEB_IMAGES):
            if isinstance(part, Media):
                # A tool message holds only text, so images follow in a user message, each after its label.
                label = f"[image {len(images) // 2 + 1}, from tool call {call.id}]"
                images += [{"type": "text", "text": label}, {"type": "image_url", "image_url": {"url": data_url(part)}}]
                texts.append(label)
            else:
                texts.append(part)
        content = ("Error: " if result.is_error else "") + "\n".join(texts)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return [*messages, {"role": "user", "content": images}] if images else messages
