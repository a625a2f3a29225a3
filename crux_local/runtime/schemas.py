"""Whether a tool's schemas can be used.

Checking against the JSON Schema metaschema takes milliseconds a tool, which is too slow for a long list.
This walk checks the same keywords by type, and names the place.
"""

from collections.abc import Iterator
from typing import Any

from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.keywords import SCHEMA_LISTS, SCHEMA_MAPS, VALUE_RULES
from crux_local.catalog.json_schema.subschemas import list_subschemas

_METASCHEMAS = ("http://json-schema.org/draft-0", "https://json-schema.org/draft/")
_ONE_SCHEMA = {
    "items", "additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties",
    "contains", "propertyNames", "not", "if", "then", "else",
}  # fmt: skip


def find_schema_error(tool: dict[str, Any]) -> str | None:
    """The first thing wrong with a tool from `tools/list`, starting with its JSON path."""
    schema = tool.get("inputSchema")
    if not isinstance(schema, dict):
        return "$.inputSchema must be an object"
    if schema.get("type") != "object":
        return '$.inputSchema.type must be "object"'
    if not isinstance(tool.get("annotations") or {}, dict):
        return "$.annotations must be an object"
    for key in ("inputSchema", "outputSchema"):
        if (root := tool.get(key)) is not None and (flaw := next(_flaws(root, f"$.{key}", root), None)):
            return flaw
    return None


def refers_to_network(tool: dict[str, Any]) -> bool:
    """Such a schema may be sound. It cannot be used only because the protocol forbids fetching the rest of it."""
    roots = [tool[key] for key in ("inputSchema", "outputSchema") if isinstance(tool.get(key), dict)]
    references = [
        str(place.schema.get("$ref")) for root in roots for place in list_subschemas(SchemaDocument(root), "")
    ]
    return any(each.startswith(("http://", "https://")) and not each.startswith(_METASCHEMAS) for each in references)


def _flaws(schema: Any, path: str, root: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        if not isinstance(schema, bool):
            yield f"{path} must be a schema"
        return
    for keyword, value in schema.items():
        expected = VALUE_RULES.get(keyword)
        if expected and not expected.test(value):
            yield f"{path}.{keyword} must be {expected.words}"
        elif keyword in SCHEMA_MAPS:
            for name, child in value.items():
                yield from _flaws(child, f"{path}.{keyword}.{name}", root)
        elif keyword in SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
            for index, child in enumerate(value):
                yield from _flaws(child, f"{path}.{keyword}[{index}]", root)
        elif keyword in _ONE_SCHEMA:
            yield from _flaws(value, f"{path}.{keyword}", root)
        elif keyword == "$ref" and not _resolves(value, root):
            yield f"{path}.$ref must point inside the schema; nothing is ever fetched"


def _resolves(reference: str, root: Any) -> bool:
    if reference.startswith(_METASCHEMAS):  # the validator comes with these
        return True
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        target = Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError, AttributeError):  # the rest of the schema may be malformed
        return False
    return isinstance(target, dict | bool)
