"""Puts a server's tools and results, of either protocol era, in the form that a client's era accepts."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import mcp_types as types
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from crux_local.gateway.messages import as_object, without
from crux_local.privacy.escaping import one_line
from crux_local.runtime.protocol import ClientIdentity, Json
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tracing import as_json

SERVER_INFO = {"name": "crux-gateway", "version": version("crux-local")}
# In the newer era, the results of these must say how long they may be kept.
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


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The older era allows no `true` or `false` in place of a property's schema."""
    spelt_out: dict[bool, Any] = {True: {}, False: {"not": {}}}
    properties = schema.get("properties", {})
    changed = {name: spelt_out[each] for name, each in properties.items() if isinstance(each, bool)}
    return schema | {"properties": properties | changed} if changed else schema


def tool_flaw(raw: RawTool) -> str | None:
    """What would make a client refuse this tool, and with it the whole list."""
    try:
        types.Tool.model_validate_json(as_json(tool_for(raw, modern=False)), strict=True, by_name=False)
    except ValidationError as error:
        first = error.errors()[0]
        return one_line(f"$.{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}")[:200]
    return None


def tool_for(raw: RawTool, modern: bool) -> RawTool:
    tool = _without_nulls(raw)
    if isinstance(annotations := tool.get("annotations"), dict):
        tool["annotations"] = _without_nulls(annotations)
    if not modern:
        tool["inputSchema"] = _object_schema(tool["inputSchema"])
    if isinstance(output := tool.pop("outputSchema", None), dict) and (modern or output.get("type") == "object"):
        tool["outputSchema"] = output if modern else _object_schema(output)
    return tool


def tool_result_for(raw: Mapping[str, Any], modern: bool) -> Json:
    result = _without_nulls(raw)
    if "task" in result or result.get("resultType", "complete") != "complete":
        return result
    result.setdefault("content", [])
    if modern and "structuredContent" in raw:
        result["structuredContent"] = raw["structuredContent"]  # in this era, null is a value
    elif not isinstance(result.get("structuredContent", {}), dict):
        text = as_json(result.pop("structuredContent"))
        result["content"] = result["content"] or [{"type": "text", "text": text}]
    return result


def in_envelope(result: Json, method: str, modern: bool) -> Json:
    """The result with the fields that the client's era asks of every one, and without the server's own."""
    meta = without(as_object(result.get("_meta")), types.SERVER_INFO_META_KEY)
    if not modern:
        unknown = ("ttlMs", "cacheScope") if method in _CACHEABLE else ()
        result = without(result, "_meta", "resultType", *unknown)
        return result | {"_meta": meta} if meta else result
    result = {"resultType": "complete", **result, "_meta": meta | {types.SERVER_INFO_META_KEY: SERVER_INFO}}
    if method in _CACHEABLE and result["resultType"] == "complete":
        return {"ttlMs": 0, "cacheScope": "private", **result}
    return result
