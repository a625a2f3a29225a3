"""Rewrites a schema into another spelling with the same meaning, so that schemas can be compared."""

import json
import re
from typing import Any

from crux_local.catalog.json_schema.documents import Schema, SchemaDocument, declared_types
from crux_local.catalog.json_schema.instances import FLOAT_PRECISION_LIMIT, as_list, sorted_json
from crux_local.catalog.json_schema.keywords import COMBINATIONS, HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS

_SETS = frozenset({"required", "enum", "type"})
_SETS_AND_COMBINATIONS = _SETS.union(COMBINATIONS)
# In JSON text, a reference such as `#/anyOf/1`, or one with an escape that could hide that. Sorting would break it.
_REFERENCE_TO_A_BRANCH = re.compile(r'ef":"[^"]*(?:Of/|%)')


def normalize_schema(schema: Any) -> Any:
    """A copy with its sets sorted. Order stays where it counts, as in `prefixItems` and `default`.

    The lock and the digests of stored definitions are made from this, so it must not change.
    """
    refers_to_a_branch = _REFERENCE_TO_A_BRANCH.search(sorted_json(schema))
    return _normalize(schema, _SETS if refers_to_a_branch else _SETS_AND_COMBINATIONS)


def _normalize(schema: Any, keywords_to_sort: frozenset[str]) -> Any:
    if type(schema) is list:
        return [_normalize(member, keywords_to_sort) for member in schema]
    if type(schema) is not dict:
        return schema
    normalized = {}
    for keyword, value in schema.items():
        if type(value) is str:
            pass  # This is the commonest case, and there is nothing to do.
        elif keyword in HOLD_SCHEMAS:
            value = _normalize(value, keywords_to_sort)
        elif (keyword in HOLD_NAMED_SCHEMAS or keyword == "dependentRequired") and type(value) is dict:
            value = {
                name: _sort_members(member) if type(member) is list else _normalize(member, keywords_to_sort)
                for name, member in value.items()
            }
        elif type(value) is float and value.is_integer() and abs(value) < FLOAT_PRECISION_LIMIT:
            value = int(value)
        normalized[keyword] = _sort_members(value) if keyword in keywords_to_sort and type(value) is list else value
    return normalized


def _sort_members(members: list[Any]) -> list[Any]:
    return sorted(members) if all(type(member) is str for member in members) else sorted(members, key=sorted_json)


def expand_nullable(root: Any) -> Any:
    """The schema, or a copy of it in which whatever has `nullable: true` allows null in JSON Schema's own terms.

    That keyword is OpenAPI's. Many servers publish and honour it, although JSON Schema has no such keyword.
    """
    text = sorted_json(root)
    if '"nullable":true' not in text:
        return root
    copy = json.loads(text)
    for schema in SchemaDocument(copy).reachable.values():
        if schema.get("nullable") is True:
            _allow_null(schema)
    return copy


def _allow_null(schema: Schema) -> None:
    if "type" in schema and "null" not in declared_types(schema):
        schema["type"] = [*declared_types(schema), "null"]
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    combined = {keyword: schema.pop(keyword) for keyword in ("$ref", *COMBINATIONS) if keyword in schema}
    if combined.keys() == {"anyOf"}:
        schema["anyOf"] = [*as_list(combined["anyOf"]), {"type": "null"}]
    elif combined:
        schema["anyOf"] = [combined, {"type": "null"}]
