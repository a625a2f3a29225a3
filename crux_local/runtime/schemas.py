"""Whether a tool's schemas can be used, and whether they are the same as before.

Checking against the JSON Schema metaschema takes milliseconds a tool, which is too slow for a long list.
The walk here checks the same keywords by type, and names the place.
"""

from collections.abc import Iterator
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.keywords import HOLD_SCHEMAS, SCHEMA_LISTS, SCHEMA_MAPS, VALUE_RULES
from crux_local.catalog.json_schema.subschemas import list_subschemas

_METASCHEMAS = ("http://json-schema.org/draft-0", "https://json-schema.org/draft/")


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
        root = tool.get(key)
        if root is not None:
            for error in _find_errors(root, f"$.{key}", SchemaDocument(root)):
                return error
    return None


def refers_to_network(tool: dict[str, Any]) -> bool:
    """Whether a schema has a `$ref` to a URL. It may be sound, but the protocol forbids fetching the rest of it."""
    roots = [tool[key] for key in ("inputSchema", "outputSchema") if isinstance(tool.get(key), dict)]
    references = [
        str(place.schema.get("$ref")) for root in roots for place in list_subschemas(SchemaDocument(root), "")
    ]
    return any(each.startswith(("http://", "https://")) and not each.startswith(_METASCHEMAS) for each in references)


def schemas_digest(tool: dict[str, Any]) -> str:
    """Equal for tools whose schemas differ only in order or spelling."""
    from crux_local.catalog.digest import definition_digest  # Discovery would import it before starting its server.

    schemas = Definition("", input_schema=tool.get("inputSchema"), output_schema=tool.get("outputSchema"))
    return definition_digest(schemas)


def _find_errors(schema: Any, path: str, document: SchemaDocument) -> Iterator[str]:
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
                yield from _find_errors(child, f"{path}.{keyword}.{name}", document)
        elif keyword in SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
            for index, child in enumerate(value):
                yield from _find_errors(child, f"{path}.{keyword}[{index}]", document)
        elif keyword in HOLD_SCHEMAS:
            yield from _find_errors(value, f"{path}.{keyword}", document)
        elif keyword == "$ref" and not _resolves(schema, document):
            yield f"{path}.$ref must point inside the schema; nothing is ever fetched"


def _resolves(schema: dict[str, Any], document: SchemaDocument) -> bool:
    # The validator comes with the metaschemas.
    return schema["$ref"].startswith(_METASCHEMAS) or isinstance(document.target(schema), dict | bool)
