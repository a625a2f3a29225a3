"""Google's Gemini API, as the `google-genai` package spells it."""

from base64 import b64decode
from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolCall, ToolResult, Tools
from crux_local.runtime.providers.conversion import PDF, Media, acceptable_tools, as_dict, call_all, convert_result

_ACCEPTED = (
    PDF,
    *(f"image/{kind}" for kind in ("png", "jpeg", "webp", "heic", "heif")),
    *(f"audio/{kind}" for kind in ("wav", "mpeg", "aiff", "aac", "ogg", "flac")),
)


def specs(tools: Tools) -> list[Any]:
    """For `tools` in the config. `parameters_json_schema` takes JSON Schema, which `parameters` does not."""
    declarations = [
        {"name": tool.name, "description": tool.description, "parameters_json_schema": schema}
        for tool, schema in acceptable_tools(tools, "google")
    ]
    return [{"function_declarations": declarations}] if declarations else []


async def respond(tools: Tools, content: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Runs the function calls of a candidate's content. Returns the contents to append: none if it made no call."""
    # A candidate has no content when it was blocked, or ran out of tokens while thinking.
    parts = map(as_dict, as_dict(content or {}).get("parts") or ())
    asked = [as_dict(part["function_call"]) for part in parts if part.get("function_call")]
    # A call may have no id. Its position is the same when the turn is resumed.
    calls = [
        ToolCall(each["name"], each.get("args") or {}, each.get("id") or f"call_{index}")
        for index, each in enumerate(asked)
    ]
    responses: list[Any] = []
    attachments: list[Any] = []
    for each, result in zip(asked, await call_all(tools, calls, approvals, "google"), strict=True):
        identity = {key: each[key] for key in ("id", "name") if each.get(key)}
        responses.append({"function_response": identity | {"response": _response(result, attachments)}})
    return [{"role": "user", "parts": responses + attachments}] if responses else []


def _response(result: ToolResult, attachments: list[Any]) -> dict[str, str]:
    """Media cannot go in a function response, so it is added to `attachments` and referred to by number."""
    texts = []
    for part in convert_result(result, _ACCEPTED):
        if isinstance(part, Media):
            attachments.append({"inline_data": {"mime_type": part.mime_type, "data": b64decode(part.base64)}})
            texts.append(f"[attachment {len(attachments)}]")
        else:
            texts.append(part)
    return {"error" if result.is_error else "output": "\n".join(texts)}
