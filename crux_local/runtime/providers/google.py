"""Google's Gemini API, as the `google-genai` package spells it."""

from base64 import b64decode
from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolCall, ToolResult, Tools
from crux_local.runtime.providers.common import Media, as_dict, parts_of

_ACCEPTED = ("image/png", "image/jpeg", "image/webp", "application/pdf", "audio/wav", "audio/mp3", "audio/ogg")


def specs(tools: Tools) -> list[Any]:
    """For `tools` in the config. `parameters_json_schema` takes JSON Schema, which `parameters` does not."""
    declarations = [
        {"name": tool.name, "description": tool.description, "parameters_json_schema": tool.input_schema}
        for tool in tools
    ]
    return [{"function_declarations": declarations}] if declarations else []


async def respond(tools: Tools, content: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Run the function calls of a candidate's content. Gives the contents to append: none if it made no call."""
    asked = [part["function_call"] for part in as_dict(content).get("parts") or () if part.get("function_call")]
    # A call may have no id. Its position is the same when the turn is resumed.
    calls = [
        ToolCall(each["name"], each.get("args") or {}, each.get("id") or f"call_{index}")
        for index, each in enumerate(asked)
    ]
    responses: list[Any] = []
    attachments: list[Any] = []
    for each, result in zip(asked, await tools.call_all(calls, approvals), strict=True):
        identity = {key: each[key] for key in ("id", "name") if each.get(key)}
        responses.append({"function_response": identity | {"response": _response(result, attachments)}})
    return [{"role": "user", "parts": responses + attachments}] if responses else []


def _response(result: ToolResult, attachments: list[Any]) -> dict[str, str]:
    texts = []
    for part in parts_of(result, _ACCEPTED):
        if isinstance(part, Media):
            attachments.append({"inline_data": {"mime_type": part.mime_type, "data": b64decode(part.base64)}})
        texts.append(f"[attachment {len(attachments)}]" if isinstance(part, Media) else part)
    return {"error" if result.is_error else "output": "\n".join(texts)}
