"""Schemas that are small to write and costly to compare. Each function takes the type at the bottom of its schema."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]


def doubling_references(innermost: Schema) -> Schema:
    """Each of 40 definitions refers twice to the next, so the schema has 2**40 paths."""
    return _chain(lambda next, n: {"allOf": [next | {"minLength": n}, next | {"maxLength": 100 + n}]}, innermost)


def _doubling_properties(innermost: Schema) -> Schema:
    return _chain(lambda next, _: _object({"left": next, "right": next}), innermost)


def _doubling_arrays(innermost: Schema) -> Schema:
    return _chain(lambda next, _: {"type": "array", "items": next, "minItems": 2}, innermost)


def _doubling_contains(innermost: Schema) -> Schema:
    return _chain(lambda next, _: {"type": "array", "items": next, "contains": next, "minContains": 2}, innermost)


def _doubling_unevaluated_properties(innermost: Schema) -> Schema:
    return _chain(lambda next, _: {"allOf": [next, next], "unevaluatedProperties": False}, innermost)


def _nested_huge_arrays(innermost: Schema) -> Schema:
    return _chain(lambda next, _: {"type": "array", "items": next, "minItems": 10**6}, innermost)


def _many_references_to_a_large_object(innermost: Schema) -> Schema:
    large = _object({f"q{n}": innermost for n in range(3000)})
    return _object({f"p{n}": _reference(0) for n in range(3000)}) | {"$defs": {"d0": large}}


def _many_references_to_a_large_enum(innermost: Schema) -> Schema:
    large = {"enum": [*(f"value{n}" for n in range(20_000)), innermost["type"]]}
    return _object({f"p{n}": _reference(0) for n in range(3000)}) | {"$defs": {"d0": large}}


def _wide_one_of(innermost: Schema) -> Schema:
    return _object({"value": {"oneOf": [_object({"kind": {"const": n}, "x": innermost}) for n in range(700)]}})


def _many_patterns(innermost: Schema) -> Schema:
    patterns = (rf"^[a-z]{{1,{n + 1}}}\d+{innermost['type']}$" for n in range(3000))
    return _object({f"p{n}": {"type": "string", "pattern": pattern} for n, pattern in enumerate(patterns)})


def _mutual_unions(innermost: Schema) -> Schema:
    union = {"anyOf": [innermost, *(_object({"a": _reference(n)}) for n in range(40))]}
    return _object({"value": _reference(0)}) | {"$defs": {f"d{n}": union for n in range(40)}}


OTHER_COSTLY_SCHEMAS = {
    "doubling properties": _doubling_properties,
    "doubling arrays": _doubling_arrays,
    "doubling `contains`": _doubling_contains,
    "doubling `unevaluatedProperties`": _doubling_unevaluated_properties,
    "nested arrays of a million": _nested_huge_arrays,
    "3,000 references to a large object": _many_references_to_a_large_object,
    "3,000 references to a large enum": _many_references_to_a_large_enum,
    "`oneOf` 700 objects": _wide_one_of,
    "3,000 patterns": _many_patterns,
    "40 unions of each other": _mutual_unions,
}


def _chain(link: Callable[[Schema, int], Schema], innermost: Schema) -> Schema:
    definitions = {f"d{n}": link(_reference(n + 1), n) for n in range(40)}
    return _object({"value": _reference(0)}) | {"$defs": definitions | {"d40": innermost}}


def _object(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _reference(number: int) -> Schema:
    return {"$ref": f"#/$defs/d{number}"}
