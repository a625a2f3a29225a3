"""A call's arguments, result and error message, wherever its sender put them, or why they are not there."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeGuard

import msgspec
from msgspec import Struct

from crux_local.privacy.withheld import WithheldValue
from crux_local.runs import vocabulary
from crux_local.runs.spans import STATUS_MESSAGE, Event, SpanDetail

# Why a value is missing:
#   `receiver`  it was sent, and the project did not capture it
#   `removed`   it was captured, and later pruned or left out of a shared run
#   `app`       an app on our runtime did not send it
#   `command`   one of our own commands, which follow the project's settings, did not capture it
#   `crux_otel` Crux for TypeScript, whose OpenTelemetry export never has payloads
#   `never`     an instrumentation that has no setting for it
#   `sender`    any other sender
#   `too_large` it was left out to keep the span within the limits
MissingReason = Literal["receiver", "removed", "app", "command", "crux_otel", "never", "sender", "too_large"]

OWN_COMMAND_SCOPE = "crux-local"
_RUNTIME_SCOPE = "crux_local.runtime"
_SCOPES_WITHOUT_PAYLOADS = ("mcp-python-sdk", "fastmcp")
_LLAMA_INDEX = "openinference.instrumentation.llama_index"
# What OpenInference puts in place of a value that it was told to hide.
_HIDDEN = "__REDACTED__"
# Text of this length that ends in an ellipsis was cut to fit a limit.
_SHORTEST_CUT_TEXT = 16_000


class CallValue(Struct):
    """One value of a call. Where `why_missing` is set there is no value, and at most its shape."""

    value: Any = None
    why_missing: MissingReason | None = None
    shape: str | None = None
    # Whether it was too long, so that `value` is only the start of its text.
    is_cut: bool = False
    # Whether these arguments are what a hook of the config made of the caller's. A repeat meets that hook again.
    is_rewritten: bool = False


class _ValueLocation(NamedTuple):
    """Where one instrumentation puts a value."""

    key: str
    # The name of the event that has the key, or the kind of Crux's artifact. None for the span itself.
    event: str | None = None
    # The keys that lead to the value, where the sender wraps it in an object.
    inside: tuple[str, ...] = ()
    # The instrumentation scope, for a key that has this meaning in only one.
    scope: str | None = None


# The layers nearest to the server come first, as a framework may change a value on its way.
_ARGUMENTS = (
    _ValueLocation("request", inside=("params", "arguments"), scope="logfire.mcp"),
    _ValueLocation("traceloop.entity.input", inside=("arguments",)),
    _ValueLocation(vocabulary.ARGUMENTS),
    _ValueLocation("tool_arguments"),
    _ValueLocation("ai.toolCall.args"),
    _ValueLocation("ai.toolCall.input"),
    _ValueLocation("gcp.vertex.agent.tool_call_args"),
    _ValueLocation("input.value", inside=("kwargs",), scope=_LLAMA_INDEX),
    _ValueLocation("input.value"),
    _ValueLocation("content", event="gen_ai.tool.message"),
    _ValueLocation("crux.preview", event="tool.args"),
)
_RESULT = (
    _ValueLocation("response", scope="logfire.mcp"),
    _ValueLocation("traceloop.entity.output", inside=("result",)),
    _ValueLocation(vocabulary.RESULT),
    _ValueLocation("tool_response"),
    _ValueLocation("ai.toolCall.result"),
    _ValueLocation("ai.toolCall.output"),
    _ValueLocation("gcp.vertex.agent.tool_response"),
    _ValueLocation("output.value", inside=("raw_output",), scope=_LLAMA_INDEX),
    _ValueLocation("output.value"),
    _ValueLocation("message", event="gen_ai.choice"),
    _ValueLocation("crux.preview", event="tool.result"),
)
_MESSAGE = (
    _ValueLocation("exception.message"),
    _ValueLocation("exception.message", event="exception"),
    _ValueLocation("error.message"),
)


def find_arguments(details: list[SpanDetail]) -> CallValue:
    """`details` has the detail of each span that traced the call."""
    found = _find_payload(_ARGUMENTS, vocabulary.ARGUMENTS_SHAPE, details)
    if found.why_missing and found.shape == "{}" and any(map(_is_from_our_runtime, details)):
        # The shape of no arguments says all that there is to say.
        return CallValue({}, shape=found.shape)
    if found.why_missing is None and found.value is None:
        found.value = {}
    return found


def find_result(details: list[SpanDetail], *, failed: bool) -> CallValue | None:
    """None for a call that failed without any sign of a result."""
    found = _find_payload(_RESULT, vocabulary.RESULT_SHAPE, details)
    was_never_there = found.why_missing not in (None, "receiver", "removed") and found.shape is None
    return None if failed and was_never_there else found


def find_message(details: list[SpanDetail]) -> CallValue | None:
    """The text of a failure. None where it is known that there was none."""
    for detail in details:
        # FastMCP has the tool's own words, while a framework around it may only say that it ran out of retries.
        if detail.origin.scope == "fastmcp" and detail.attributes.get("error.type") == "tool_error" and detail.message:
            return CallValue(detail.message)
    found = _find_value(_MESSAGE, details)
    if found and found.why_missing is None:
        return CallValue(found.value if isinstance(found.value, str) else msgspec.json.encode(found.value).decode())
    # The status message of our own runtime only repeats the diagnosis.
    others = [detail for detail in details if not _is_from_our_runtime(detail)]
    for detail in others:
        if detail.message:
            return CallValue(detail.message)
    if found:
        return CallValue(why_missing=found.why_missing)
    for detail in others:
        if detail.withheld and STATUS_MESSAGE in detail.withheld:
            return CallValue(why_missing=_why_withheld(detail.withheld[STATUS_MESSAGE]))
    if any("errors" in str(detail.attributes.get(vocabulary.CAPTURE)) for detail in details):
        return None
    return CallValue(why_missing=_why_unsent(details, is_payload=False))


def parsed_if_json(text: Any) -> Any:
    """The object or array that the text spells, or else the text."""
    if isinstance(text, str) and text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(text)
    return text


def _find_payload(locations: tuple[_ValueLocation, ...], shape_key: str, details: list[SpanDetail]) -> CallValue:
    found = _find_value(locations, details) or CallValue(why_missing=_why_unsent(details, is_payload=True))
    for detail in details:
        found.shape = detail.attributes.get(shape_key) or found.shape
    return found


def _find_value(locations: tuple[_ValueLocation, ...], details: list[SpanDetail]) -> CallValue | None:
    """The first value that was kept, or else the first that was withheld. None if the sender sent none."""
    first_withheld = None
    for location in locations:
        for holder in _spans_and_events_at(location, details):
            stored = holder.attributes.get(location.key, _HIDDEN)
            # Google ADK sends an empty object in place of what it hides.
            if stored != _HIDDEN and not (location.key.startswith("gcp.") and stored == "{}"):
                return _unwrap(stored, location)
            withheld = (holder.withheld or {}).get(location.key)
            if withheld and first_withheld is None:
                # The shape of a wrapper is not the shape of the value.
                shape = None if location.inside else withheld.shape
                first_withheld = CallValue(why_missing=_why_withheld(withheld), shape=shape)
    return first_withheld


def _spans_and_events_at(location: _ValueLocation, details: list[SpanDetail]) -> Iterator[SpanDetail | Event]:
    for detail in details:
        if location.scope not in (None, detail.origin.scope):
            continue
        if location.event is None:
            yield detail
            continue
        for event in detail.events or ():
            if location.event in (event.name, event.attributes.get("crux.artifact.kind")):
                yield event


def _unwrap(stored: Any, location: _ValueLocation) -> CallValue:
    value = parsed_if_json(stored)
    if isinstance(value, str):
        is_broken_json = value.startswith(("{", '["', "[{")) and not value.rstrip().endswith(("}", "]"))
        return CallValue(value, is_cut=is_broken_json or (value.endswith("…") and len(value) > _SHORTEST_CUT_TEXT))
    for key in location.inside:
        if not isinstance(value, dict) or key not in value:
            # A wrapper that is not as expected stays text, so that it cannot pass for the value itself.
            return CallValue(stored)
        value = value[key]
    return CallValue(value)


def _is_from_our_runtime(detail: SpanDetail) -> bool:
    return detail.origin.scope in (OWN_COMMAND_SCOPE, _RUNTIME_SCOPE)


def _why_withheld(withheld: WithheldValue) -> MissingReason:
    if withheld.reason == "too_large":
        return "too_large"
    return "removed" if withheld.reason in ("removed_payload", "removed_error") else "receiver"


def _why_unsent(details: list[SpanDetail], *, is_payload: bool) -> MissingReason:
    scopes = {detail.origin.scope for detail in details}
    if OWN_COMMAND_SCOPE in scopes:
        return "command"
    if _RUNTIME_SCOPE in scopes:
        return "app"
    if is_payload and any("crux.primitive.name" in detail.attributes for detail in details):
        return "crux_otel"
    return "never" if scopes.issubset(_SCOPES_WITHOUT_PAYLOADS) else "sender"


class CallResult(Struct):
    """A result in MCP's terms, whatever a framework wrapped it in."""

    # Content parts, with MCP's field names.
    content: list[dict[str, Any]]
    structured: Any = None

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.content if isinstance(part.get("text"), str))

    def is_only(self, text: str | None) -> bool:
        return self.structured is None and len(self.content) == 1 and self.text == text


def as_result(value: Any) -> CallResult:
    """Reads a stored result, which is MCP's own or a framework's version of it."""
    if isinstance(value, dict) and value.get("type") == "tool":
        value = _unwrap_langchain_message(value)
    if not isinstance(value, dict):
        parts = _as_parts(value) if value else None
        return CallResult(parts) if parts else CallResult([], value)
    if value.get("type") == "text" and isinstance(value.get("text"), str):
        return CallResult([value])
    structured = value.get("structuredContent", value.get("structured_content"))
    content = value.get("content", [] if structured is not None else None)
    return CallResult(content, structured) if is_content(content) else CallResult([], value)


def is_content(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    """Whether it has the form of the `content` of an MCP result."""
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def _unwrap_langchain_message(value: dict[str, Any]) -> dict[str, Any]:
    """LangChain's `ToolMessage` has the structured content in its artifact."""
    message = value["data"] if isinstance(value.get("data"), dict) else value
    result = {"content": message.get("content")}
    if isinstance(message.get("artifact"), dict):
        result |= message["artifact"]
    result["content"] = _as_parts(result["content"]) or result["content"]
    return result


def _as_parts(value: Any) -> list[dict[str, Any]] | None:
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return None
    # Strands gives a text part no type.
    parts = [{"type": "text", **part} if part.keys() == {"text"} else part for part in value]
    kinds = ("text", "image", "audio", "resource", "resource_link")
    return parts if all(part.get("type") in kinds for part in parts) else None
