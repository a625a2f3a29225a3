"""What is kept in place of a payload: its types, its sizes, and the names of its fields.

The keys of a map are data, so a key is named only where a schema declares it, or where it is made of common words.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from crux_local.privacy.names import safe_key, safe_label
from crux_local.privacy.safe_keys import FIELD_WORDS
from crux_local.privacy.secrets import MASK, key_as_words

LONGEST_SHAPE = 1024
_LONGEST_FIELD = 40
_SHOWN_KEYS = 12
_SHOWN_DEPTH = 2
# These bound the work that a huge map, or a schema with a cycle of references, can cause.
_KEYS_TRIED = 200
_SCHEMAS_TRIED = 64
_SCALAR_SHAPES = {bool: "boolean", int: "number", float: "number", type(None): "null"}
_SHAPE_WORDS = re.compile(
    r"(?:[{}, ]|: |(?:string|bytes|array|object)\(\d{1,9}\)|of|number|boolean|null|value|… \d{1,9} more)*+"
)
_FIELD_IN_SHAPE = re.compile(
    r"(?:(?<=\{)|(?<=, ))(?!… )[^{},]*?(?=: (?:string|bytes|array|object|number|boolean|null|value|\{))"
)


def shape(value: Any, schema: Any = None) -> str:
    """Describes a value without giving it away, as in `{query: string(12), limit: number, roles: object(3)}`."""
    return _shape(value, [schema], schema, 0)


def result_shape(result: Any, output_schema: Any) -> str:
    """The shape of a `tools/call` result, in which the output schema describes only the structured content."""
    return _shape(result, [{"properties": {"structuredContent": output_schema}}], output_schema, 0)


def names_shape(names: Iterable[object]) -> str:
    """The names of headers or variables, as in `{Accept, Authorization}`."""
    shown = [safe_key(str(name))[:_LONGEST_FIELD] for name in islice(names, _SHOWN_KEYS + 1)]
    if len(shown) > _SHOWN_KEYS:
        shown[-1] = "…"
    return "{" + ", ".join(shown) + "}"


def checked_shape(text: str, *, names_only_fields: bool) -> str | None:
    """Returns a shape that a sender made, or None if the text is not a shape.

    Unless the sender vouches that it named only fields, the names that are not common words are masked.
    """
    text = text[:LONGEST_SHAPE]
    if not _SHAPE_WORDS.fullmatch(_FIELD_IN_SHAPE.sub("", text)):
        return None
    if names_only_fields:
        return _FIELD_IN_SHAPE.sub(lambda name: _safe_field_name(name[0]), text)
    return _FIELD_IN_SHAPE.sub(lambda name: name[0] if _is_common_field(name[0]) else MASK, text)


def _shape(value: Any, schemas: list[Any], root: Any, depth: int) -> str:
    if isinstance(value, str):
        return f"string({len(value)})"
    if isinstance(value, bytes):
        return f"bytes({len(value)})"
    if isinstance(value, list | tuple):
        if not value or depth >= _SHOWN_DEPTH:
            return f"array({len(value)})"
        items = [schema.get("items") for schema in _schemas_that_apply(schemas, root)]
        return f"array({len(value)}) of {_shape(value[0], items, root, depth + 1)}"
    if isinstance(value, dict):
        if depth >= _SHOWN_DEPTH:
            return f"object({len(value)})"
        return _object_shape(value, _schemas_that_apply(schemas, root), root, depth)
    return _SCALAR_SHAPES.get(type(value), "value")


def _object_shape(value: dict[Any, Any], schemas: list[dict[str, Any]], root: Any, depth: int) -> str:
    declared = [schema["properties"] for schema in schemas if isinstance(schema.get("properties"), dict)]
    is_map = any(isinstance(each.get("additionalProperties"), dict) or "patternProperties" in each for each in schemas)
    fields = []
    for key in islice(value, _KEYS_TRIED):
        own_schemas = [properties[key] for properties in declared if key in properties]
        if own_schemas:
            name = _safe_field_name(key[:256])
        elif _is_common_field(key) and not is_map:
            name = key
        else:
            continue
        fields.append(f"{name}: {_shape(value[key], own_schemas, root, depth + 1)}")
        if len(fields) == _SHOWN_KEYS:
            break
    if value and not fields:
        return f"object({len(value)})"
    if len(value) > len(fields):
        fields.append(f"… {len(value) - len(fields)} more")
    return "{" + ", ".join(fields) + "}"


def _schemas_that_apply(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """The given schemas, and the schemas that they refer to or combine."""
    found: list[dict[str, Any]] = []
    waiting = list(schemas)
    while waiting and len(found) < _SCHEMAS_TRIED:
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        found.append(schema)
        waiting.append(_resolve_reference(schema.get("$ref"), root))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(schema.get(keyword), list):
                waiting += schema[keyword][:_SCHEMAS_TRIED]
    return found


def _resolve_reference(reference: object, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target = root
    for part in reference.split("/")[1:]:
        target = target.get(part) if isinstance(target, dict) else None
    return target


def _is_common_field(key: object) -> bool:
    return isinstance(key, str) and len(key) <= _LONGEST_FIELD and _is_made_of_common_words(key)


@lru_cache(maxsize=4096)
def _is_made_of_common_words(key: str) -> bool:
    is_letters = key.isascii() and key.replace("_", "").replace("-", "").isalpha()
    return is_letters and FIELD_WORDS.issuperset(key_as_words(key).split())


@lru_cache(maxsize=4096)
def _safe_field_name(key: str) -> str:
    return re.sub(r"[{},]", "_", safe_label(key))[:_LONGEST_FIELD]
