"""OpenAI's Responses API."""

from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolResult, Tools
from crux_local.runtime.providers.common import WEB_IMAGES, Media, as_dict, parts_of
from crux_local.runtime.providers.openai import call_of, data_url, function_of


def specs(tools: Tools) -> list[Any]:
    """For `tools=`. Strict mode is off, since it takes only a subset of JSON Schema."""
    return [{"type": "function", "strict": False, **function_of(tool)} for tool in tools]


async def respond(tools: Tools, response: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Run the function calls of a response. Gives the input items to append: none if it made no call."""
    items = as_dict(response)["output"]
    calls = [call_of(item, item["call_id"]) for item in items if item["type"] == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.id, "output": _output(result)}
        for call, result in zip(calls, await tools.call_all(calls, approvals), strict=True)
    ]


def _output(result: ToolResult) -> list[Any]:
    return [
        {"type": "input_image", "image_url": data_url(part)}
        if isinstance(part, Media)
        else {"type": "input_text", "text": part}
        for part in ["Error:"] * result.is_error + parts_of(result, WEB_IMAGES)
    ]
