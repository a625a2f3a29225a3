"""OpenAPI's `nullable: true`, which many servers publish and honour although JSON Schema has no such keyword."""

import json
from typing import Any

from crux_local.catalog.documents import Document, Schema, as_text, listed

_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")


def with_null_spelled_out(root: Any) -> Any:
    """The schema, or a copy of it in which whatever is nullable allows null in JSON Schema's own terms."""
    text = as_text(root)
    if '"nullable":true' not in text:
        return root
    copy = json.loads(text)
    for schema in Document(copy).reachable.values():
        if schema.get("nullable") is True:
            _allow_null(schema)
    return copy


def _allow_null(schema: Schema) -> None:
    if "type" in schema and "null" not in listed(schema["type"]):
        schema["type"] = [*listed(schema["type"]), "null"]
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    parts = {keyword: schema.pop(keyword) for keyword in _COMBINATIONS if keyword in schema}
    if parts.keys() == {"anyOf"}:
        schema["anyOf"] = [*listed(parts["anyOf"]), {"type": "null"}]
    elif parts:
        schema["anyOf"] = [parts, {"type": "null"}]
