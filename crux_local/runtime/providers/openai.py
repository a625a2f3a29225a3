"""OpenAI's Chat Completions API, which many other services also speak."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from crux_local.runtime import Approval, Tool, ToolCall, Tools
from crux_local.runtime.providers.common import WEB_IMAGES, Media, as_dict, parts_of
from crux_local.runtime.providers.conversion import call_all, offered


def specs(tools: Tools) -> list[Any]:
    """For `tools=`."""
    return [{"type": "function", "function": function_of(tool, schema)} for tool, schema in offered(tools, "openai")]


def function_of(tool: Tool, schema: dict[str, Any]) -> dict[str, Any]:
    parameters = {"properties": {}, **schema}  # the API refuses an object schema without them
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def call_of(function: dict[str, Any], id: str) -> ToolCall:
    arguments: Any = function["arguments"] or "{}"
    with suppress(ValueError, RecursionError):  # left as text, it is refused and the model is told
        arguments = json.loads(arguments)
    return ToolCall(function["name"], arguments, id)


def data_url(media: Media) -> str:
    return f"data:{media.mime_type};base64,{media.base64}"


async def respond(tools: Tools, message: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Run the tool calls of an assistant message. Gives the messages to append: none if it made no call."""
    requested = as_dict(message).get("tool_calls") or ()
    calls = [call_of(each["function"], each["id"]) for each in requested if each.get("function")]
    messages: list[Any] = []
    images: list[Any] = []
    for call, result in zip(calls, await call_all(tools, calls, approvals, "openai"), strict=True):
        texts = []
        for part in parts_of(result, WEB_IMAGES):
            if isinstance(part, Media):  # a tool message holds only text
                label = f"[image {len(images) // 2 + 1}, from tool call {call.id}]"
                images += [{"type": "text", "text": label}, {"type": "image_url", "image_url": {"url": data_url(part)}}]
            texts.append(label if isinstance(part, Media) else part)
        content = ("Error: " if result.is_error else "") + "\n".join(texts)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return [*messages, {"role": "user", "content": images}] if images else messages
