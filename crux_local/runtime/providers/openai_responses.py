"""OpenAI's Responses API."""

from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolResult, Tools
from crux_local.runtime.providers.conversion import (
    PDF,
    WEB_IMAGES,
    Media,
    acceptable_tools,
    as_dict,
    call_all,
    convert_result,
)
from crux_local.runtime.providers.openai import data_url, function_spec, read_call


def specs(tools: Tools) -> list[Any]:
    """For `tools=`. Strict mode is off, since it takes only a subset of JSON Schema."""
    return [
        {"type": "function", "strict": False, **function_spec(tool, schema)}
        for tool, schema in acceptable_tools(tools, "openai")
    ]


async def respond(tools: Tools, response: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Runs the function calls of a response. Returns the input items to append: none if it made no call."""
    items = map(as_dict, as_dict(response).get("output") or ())
    calls = [read_call(item, item["call_id"]) for item in items if item["type"] == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.id, "output": _output(result)}
        for call, result in zip(calls, await call_all(tools, calls, approvals, "openai"), strict=True)
    ]


def _output(result: ToolResult) -> list[Any]:
    parts = convert_result(result, (*WEB_IMAGES, PDF))
    return [_item(part) for part in (["Error:", *parts] if result.is_error else parts)]


def _item(part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.mime_type == PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part)}
