"""Puts a server's tools and results in the form that a client's protocol era accepts.

The older era is every version that begins with the `initialize` handshake. The newer, or modern, era is 2026-07-28.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from crux_local import __version__
from crux_local.gateway.messages import without
from crux_local.privacy.escaping import one_line
from crux_local.runtime import protocol
from crux_local.runtime.protocol import MODERN_PROTOCOL_VERSIONS, ClientIdentity, Json, as_object
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tracing import as_json

SERVER_INFO = {"name": "crux-gateway", "version": __version__}
# In the newer era, the results of these methods must say how long they may be kept.
_CACHEABLE = (
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
)


def is_modern(client: ClientIdentity) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Some servers write null for an absent field, which the TypeScript client refuses."""
    return {key: value for key, value in fields.items() if value is not None}


def _without_boolean_schemas(schema: dict[str, Any]) -> dict[str, Any]:
    """The older era allows no `true` or `false` in place of a property's schema."""
    spelt_out: dict[bool, Any] = {True: {}, False: {"not": {}}}
    properties = schema.get("properties", {})
    changed = {name: spelt_out[each] for name, each in properties.items() if isinstance(each, bool)}
    return schema | {"properties": properties | changed} if changed else schema


class _McpIcon(msgspec.Struct, rename="camel"):
    src: str
    mime_type: str | None = None
    sizes: list[str] | None = None
    theme: Literal["light", "dark"] | None = None


class _McpToolAnnotations(msgspec.Struct, rename="camel"):
    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class _McpToolExecution(msgspec.Struct, rename="camel"):
    task_support: Literal["forbidden", "optional", "required"] | None = None


class _McpTool(msgspec.Struct, rename="camel"):
    """The SDK has the same model, but takes a quarter of a second to import. A test checks that the two agree."""

    name: str
    input_schema: Json
    title: str | None = None
    description: str | None = None
    output_schema: Json | None = None
    annotations: _McpToolAnnotations | None = None
    execution: _McpToolExecution | None = None
    icons: list[_McpIcon] | None = None
    meta: Json | None = msgspec.field(default=None, name="_meta")


def find_definition_error(raw: RawTool) -> str | None:
    """Returns what would make a client refuse this tool, and with it the whole listing."""
    try:
        msgspec.convert(convert_tool(raw, modern=False), _McpTool)
    except msgspec.ValidationError as error:
        return one_line(str(error))[:200]
    return None


def convert_tool(raw: RawTool, modern: bool) -> RawTool:
    tool = _without_nulls(raw)
    if isinstance(tool.get("annotations"), dict):
        tool["annotations"] = _without_nulls(tool["annotations"])
    if not modern:
        tool["inputSchema"] = _without_boolean_schemas(tool["inputSchema"])
    output = tool.pop("outputSchema", None)
    if isinstance(output, dict) and modern:
        tool["outputSchema"] = output
    elif isinstance(output, dict) and output.get("type") == "object":  # The older era allows only an object.
        tool["outputSchema"] = _without_boolean_schemas(output)
    return tool


def convert_tool_result(raw: Mapping[str, Any], modern: bool) -> Json:
    result = _without_nulls(raw)
    if not protocol.is_final(result):
        return result
    result.setdefault("content", [])
    if modern and "structuredContent" in raw:
        result["structuredContent"] = raw["structuredContent"]  # In the newer era, null is a value here.
    elif not isinstance(result.get("structuredContent", {}), dict):
        text = as_json(result.pop("structuredContent"))
        result["content"] = result["content"] or [{"type": "text", "text": text}]
    return result


def add_envelope(result: Json, method: str, modern: bool) -> Json:
    """Gives a result the fields that the client's era asks of every result, in place of the server's own."""
    meta = without(as_object(result.get("_meta")), protocol.SERVER_INFO_META_KEY)
    if not modern:
        unknown = ("ttlMs", "cacheScope") if method in _CACHEABLE else ()
        result = without(result, "_meta", "resultType", *unknown)
        return result | {"_meta": meta} if meta else result
    result = {"resultType": "complete", **result, "_meta": meta | {protocol.SERVER_INFO_META_KEY: SERVER_INFO}}
    if method in _CACHEABLE and result["resultType"] == "complete":
        return {"ttlMs": 0, "cacheScope": "private", **result}
    return result
