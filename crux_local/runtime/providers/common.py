"""What the model APIs have in common."""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from crux_local.runtime.results import Part, ToolResult

WEB_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"
# Other spellings that servers use.
_STANDARD_TYPES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/x-wav": "audio/wav",
    "audio/wave": "audio/wav",
}


@dataclass(frozen=True)
class Media:
    mime_type: str
    base64: str


def as_dict(value: Any) -> dict[str, Any]:
    """From a model of any of the SDKs, all of which use pydantic."""
    return dict(value.model_dump() if hasattr(value, "model_dump") else value)


def parts_of(result: ToolResult, accepted: Container[str]) -> list[str | Media]:
    """A result in order, as text and the media that an API accepts. Other media is named, not dropped."""
    parts = [converted for part in result.content if (converted := _convert(part, accepted))]
    if result.structured_content is not None and not result.text:  # by convention, the text repeats it
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts or ["(no output)"]


def _convert(part: Part, accepted: Container[str]) -> str | Media:
    match part:
        case {"type": "text", "text": str(text)}:
            return text if text.strip() else ""  # some APIs refuse a blank block
        case {"type": "resource_link", "uri": uri}:
            return f"[link to {uri}] {part.get('description') or part.get('name') or ''}".strip()
        case {"type": "image" | "audio", "data": data, "mimeType": mime_type}:
            what = part["type"]
        case {"type": "resource", "resource": {"uri": what, "blob": data}}:
            mime_type = str(part["resource"].get("mimeType") or "application/octet-stream")
        case {"type": "resource", "resource": {"uri": uri, "text": text}}:
            return f"[{uri}]\n{text}"
        case _:
            return f"[{part['type']} content cannot be shown to this model]"
    standard = mime_type.partition(";")[0].strip().lower()
    standard = _STANDARD_TYPES.get(standard, standard)
    return Media(standard, data) if standard in accepted else f"[{what} ({mime_type}) cannot be shown to this model]"
