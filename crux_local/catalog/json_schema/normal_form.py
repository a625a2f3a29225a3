"""One spelling for schemas that differ only in noise. The result is a schema with the same meaning."""

import json
import re
from typing import Any

from crux_local.catalog.json_schema.documents import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS, Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json

# OpenAPI's `nullable: true`, which many servers publish and honour although JSON Schema has no such keyword.

_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")


def with_null_spelled_out(root: Any) -> Any:
    """The schema, or a copy of it in which whatever is nullable allows null in JSON Schema's own terms."""
    text = sorted_json(root)
    if '"nullable":true' not in text:
        return root
    copy = json.loads(text)
    for schema in SchemaDocument(copy).reachable.values():
        if schema.get("nullable") is True:
            _allow_null(schema)
    return copy


def _allow_null(schema: Schema) -> None:
    if "type" in schema and "null" not in as_list(schema["type"]):
        schema["type"] = [*as_list(schema["type"]), "null"]
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    parts = {keyword: schema.pop(keyword) for keyword in _COMBINATIONS if keyword in schema}
    if parts.keys() == {"anyOf"}:
        schema["anyOf"] = [*as_list(parts["anyOf"]), {"type": "null"}]
    elif parts:
        schema["anyOf"] = [parts, {"type": "null"}]


_SETS = frozenset({"required", "enum", "type"})
_BRANCHES = frozenset({"anyOf", "oneOf", "allOf"})
_POINTS_AT_A_BRANCH = re.compile(r'ef":"[^"]*(?:Of/|%)')


def normalize_schema(schema: Any) -> Any:
    """The schema with its sets in order. Order stays where it counts, as in `prefixItems` and `default`."""
    return _tidied(schema, _SETS if _POINTS_AT_A_BRANCH.search(sorted_json(schema)) else _SETS | _BRANCHES)


def _in_order(members: list[Any]) -> list[Any]:
    return sorted(members) if all(type(each) is str for each in members) else sorted(members, key=sorted_json)


def _tidied(schema: Any, sets: frozenset[str]) -> Any:
    if type(schema) is list:
        return [_tidied(each, sets) for each in schema]
    if type(schema) is not dict:
        return schema
    result = {}
    for keyword, value in schema.items():
        if type(value) is str:
            pass
        elif keyword in HOLD_SCHEMAS:
            value = _tidied(value, sets)
        elif (keyword in HOLD_NAMED_SCHEMAS or keyword == "dependentRequired") and type(value) is dict:
            value = {
                name: _in_order(each) if type(each) is list else _tidied(each, sets) for name, each in value.items()
            }
        elif type(value) is float and value.is_integer() and abs(value) < 2**53:
            value = int(value)
        result[keyword] = _in_order(value) if keyword in sets and type(value) is list else value
    return result
