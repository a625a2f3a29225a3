"""A schema as a table that a person can read."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from crux_local.catalog.fingerprints import canonical_json

MOST_ROWS = 300
_DEEPEST = 5
_BRANCHES = ("anyOf", "oneOf", "allOf")
_RULES = {
    "enum": "one of", "const": "always", "default": "default", "format": "format", "pattern": "matches",
    "minimum": "≥", "maximum": "≤", "exclusiveMinimum": ">", "exclusiveMaximum": "<", "multipleOf": "multiple of",
    "minLength": "length ≥", "maxLength": "length ≤", "minItems": "items ≥", "maxItems": "items ≤",
}  # fmt: skip


class Parameter(Struct):
    name: str
    depth: int
    type: str
    required: bool
    description: str | None
    rules: list[str]


def _resolved(schema: Any, root: Any) -> dict[str, Any]:
    """With a local `$ref` followed. Any other is left, and never fetched."""
    if not isinstance(schema, dict):
        return {}
    reference, target = schema.get("$ref"), root
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    for part in reference.split("/")[1:]:
        target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target | schema if isinstance(target, dict) else schema


def _forms(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema and its alternatives."""
    own = _resolved(schema, root)
    branches = [each for key in _BRANCHES if isinstance(own.get(key), list) for each in own[key][:20]]
    return [own, *(_resolved(each, root) for each in branches)]


def _type(schema: Any, root: Any, nested: bool = False) -> str:
    names = []
    for form in _forms(schema, root):
        given = form.get("type", "object" if "properties" in form else [])
        for name in given if isinstance(given, list) else [given]:
            items = _type(form.get("items"), root, nested=True) if name == "array" and not nested else "any"
            names.append(str(name) if items == "any" else f"({items})[]" if " " in items else f"{items}[]")
    return " | ".join(dict.fromkeys(names)) or "any"


def _rules(form: dict[str, Any]) -> Iterator[str]:
    for keyword, words in _RULES.items():
        if keyword in form:
            values = form[keyword] if keyword == "enum" and isinstance(form[keyword], list) else [form[keyword]]
            shown = ", ".join(canonical_json(value).decode()[:120] for value in values[:20])
            yield f"{words} {shown}{', …' * (len(values) > 20)}"


def _rows(schema: Any, root: Any, inside: tuple[int, ...]) -> Iterator[Parameter]:
    forms = _forms(schema, root)
    items = [each for form in forms if "items" in form for each in _forms(form["items"], root)]
    for form in forms + items:
        properties, required = form.get("properties"), form.get("required")
        if not isinstance(properties, dict) or id(properties) in inside or len(inside) >= _DEEPEST:
            continue
        for name, child in properties.items():
            child_forms = _forms(child, root)
            description = next((str(each["description"]) for each in child_forms if "description" in each), None)
            rules = list(dict.fromkeys(rule for each in child_forms for rule in _rules(each)))
            is_required = isinstance(required, list) and name in required
            yield Parameter(name, len(inside), _type(child, root), is_required, description, rules)
            yield from _rows(child, root, (*inside, id(properties)))


def parameters(schema: Any) -> list[Parameter]:
    return list(islice(_rows(schema, schema, ()), MOST_ROWS))
