"""Google's Gemini API, as the `google-genai` package spells it."""

from base64 import b64decode
from collections.abc import Iterable
from typing import Any

from crux_local.runtime import Approval, ToolCall, ToolResult, Tools
from crux_local.runtime.providers.common import PDF, Media, as_dict, parts_of
from crux_local.runtime.providers.conversion import call_all, offered

_ACCEPTED = (
    PDF,
    *(f"image/{kind}" for kind in ("png", "jpeg", "webp", "heic", "heif")),
    *(f"audio/{kind}" for kind in ("wav", "mpeg", "aiff", "aac", "ogg", "flac")),
)


def specs(tools: Tools) -> list[Any]:
    """For `tools` in the config. `parameters_json_schema` takes JSON Schema, which `parameters` does not."""
    declarations = [
        {"name": tool.name, "description": tool.description, "parameters_json_schema": schema}
        for tool, schema in offered(tools, "google")
    ]
    return [{"function_declarations": declarations}] if declarations else []


async def respond(tools: Tools, content: Any, approvals: Iterable[Approval] = ()) -> list[Any]:
    """Run the function calls of a candidate's content. Gives the contents to append: none if it made no call."""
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
    texts = []
    for part in parts_of(result, _ACCEPTED):
        if isinstance(part, Media):
            attachments.append({"inline_data": {"mime_type": part.mime_type, "data": b64decode(part.base64)}})
        texts.append(f"[attachment {len(attachments)}]" if isinstance(part, Media) else part)
    return {"error" if result.is_error else "output": "\n".join(texts)}
