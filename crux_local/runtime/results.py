"""The result of a call, and the check that a server's result is well formed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from crux_local import limits
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.failure import Failure, too_large
from crux_local.runtime.protocol import Json

Outcome = Literal["ok", "error", "blocked", "denied"]
Part = dict[str, Any]

_BASE64 = re.compile(r"[A-Za-z0-9+/]*+={0,2}")
_TEXT_FIELDS = {
    "text": ["text"],
    "image": ["data", "mimeType"],
    "audio": ["data", "mimeType"],
    "resource_link": ["uri"],
}


@dataclass(frozen=True)
class ToolResult:
    """A server's result, or a refusal or failure in the same form, for the model to read."""

    # An MCP `CallToolResult` as JSON values, whole.
    raw: Mapping[str, Any] = field(repr=False)
    outcome: Outcome = "ok"
    diagnosis: Diagnosis | None = None
    # The JSON-RPC error that the server sent in place of a result. `raw` then describes it.
    rpc_error: Json | None = field(default=None, repr=False, kw_only=True)
    # How long the server took. None if it was not called.
    duration_ms: float | None = field(default=None, compare=False, kw_only=True)

    @classmethod
    def of(
        cls, text: str, outcome: Outcome = "ok", diagnosis: Diagnosis | None = None, *, structured: Any = None
    ) -> "ToolResult":
        raw = {"content": [{"type": "text", "text": text}], "isError": outcome != "ok"}
        return cls(raw if structured is None else raw | {"structuredContent": structured}, outcome, diagnosis)

    def map_text(self, change: Callable[[str], str]) -> "ToolResult":
        """The result with `change` applied to its text parts, embedded text and strings in structured content."""

        def change_part(part: Part) -> Part:
            if part["type"] == "resource" and part["resource"].get("text") is not None:
                return part | {"resource": part["resource"] | {"text": change(part["resource"]["text"])}}
            return part | {"text": change(part["text"])} if part["type"] == "text" else part

        def change_strings(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: change_strings(each) for key, each in value.items()}
            if isinstance(value, list):
                return [change_strings(each) for each in value]
            return change(value) if isinstance(value, str) else value

        raw = {**self.raw, "content": [change_part(part) for part in self.content]}
        if "structuredContent" in raw:
            raw["structuredContent"] = change_strings(raw["structuredContent"])
        return replace(self, raw=raw, rpc_error=change_strings(self.rpc_error))

    @property
    def content(self) -> list[Part]:
        """In order: `text`, `image`, `audio`, `resource` and `resource_link` parts, with MCP's field names."""
        return self.raw.get("content") or []

    @property
    def structured_content(self) -> Any:
        return self.raw.get("structuredContent")

    @property
    def is_error(self) -> bool:
        return bool(self.raw.get("isError"))

    @property
    def text(self) -> str:
        texts = []
        for part in self.content if isinstance(self.content, list) else ():
            match part:  # The gateway passes on a result whose parts are malformed.
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
        return "\n".join(texts)


class InvalidResult(Failure):
    """The gateway passes on a result that fails in this way, with a warning."""


def invalid_result(problem: str, detail: str = "") -> Failure:
    fix = "The tool did run. Correct the result in the server."
    return InvalidResult("server_error", f"the server's result is invalid: {problem}", fix, detail=detail)


def check_parts(raw: Mapping[str, Any]) -> None:
    """Raises `Failure` unless each part has its fields and is within the limits. Parts of unknown kinds pass."""
    try:
        limits.check_nesting(raw)
    except limits.TooDeep as error:
        raise too_large(f"the result is {error}") from None
    content = raw.get("content") or []
    if not isinstance(content, list):
        raise invalid_result("content is not a list")
    for index, part in enumerate(content):
        place = f"content[{index}]"
        match part:
            case {"type": "resource", "resource": dict(resource)}:
                # Servers with one type for both kinds of resource send null for the field that does not apply.
                _check_fields(resource, ["uri", "text" if resource.get("blob") is None else "blob"], place)
            case {"type": str(kind)} if kind != "resource":
                _check_fields(part, _TEXT_FIELDS.get(kind, []), place)
            case _:
                raise invalid_result(f"{place} is not a content part")


def _check_fields(part: Part, names: list[str], place: str) -> None:
    for name in names:
        value = part.get(name)
        if not isinstance(value, str):
            raise invalid_result(f"{place} has no {name}")
        if name in ("data", "blob"):
            _check_binary(value, place)


def standard_base64(encoded: str) -> str:
    """Some encoders wrap their lines or leave out the padding. MCP's SDKs take that, and model APIs may not."""
    unwrapped = encoded.replace("\r", "").replace("\n", "")
    return unwrapped + "=" * (-len(unwrapped) % 4)


def _check_binary(as_sent: str, place: str) -> None:
    encoded = standard_base64(as_sent)
    decoded_bytes = len(encoded) // 4 * 3 - encoded[-2:].count("=")
    if decoded_bytes > limits.BINARY_PART_BYTES:
        raise too_large(f"{place} of the result is over the limit of {limits.BINARY_PART_BYTES // limits.MIB} MiB")
    if not _BASE64.fullmatch(encoded):
        raise invalid_result(f"{place} is not base64")
