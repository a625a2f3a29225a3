"""Every subschema of a schema, with the path by which a person would look for it."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from crux_local.catalog.json_schema.documents import (
    DEFINITIONS,
    HOLD_NAMED_SCHEMAS,
    HOLD_SCHEMAS,
    Schema,
    SchemaDocument,
)
from crux_local.catalog.json_schema.instances import as_list, format_values

_PLAIN_NAME = re.compile(r"[\w$@-]+", re.ASCII)


def property_path(path: str, name: str) -> str:
    return f"{path}.{name}" if _PLAIN_NAME.fullmatch(name) else f"{path}[{format_values(name)}]"


_CONDITIONS = frozenset({"not", "if", "then", "else", "dependentSchemas", "dependencies"})
_ITEMS = frozenset({"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"})
_OTHER_PROPERTIES = frozenset({"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"})
_HOLDERS = HOLD_SCHEMAS | HOLD_NAMED_SCHEMAS | {"$ref"}
# References can chain without end, and paths that grew with them would take quadratic memory.
_LONGEST_PATH = 400


class Subschema(NamedTuple):
    # The object itself and not a copy, so that whatever reshapes a schema can edit it.
    schema: Schema
    # As the diff spells it, such as `inputSchema.filter.tags[]`. A shared definition has the path of its first use.
    path: str
    # How many objects and arrays the value is inside, by the shortest way there.
    depth: int
    # Under `if`, `not` and the like, a subschema tests a value that is described elsewhere.
    is_condition: bool = False
    is_root: bool = False


class SubschemaLink(NamedTuple):
    keyword: str
    # The name or position under the keyword, where it holds several subschemas.
    key: str | int | None
    target: Schema


def links_from(schema: Schema, document: SchemaDocument) -> Iterator[SubschemaLink]:
    """In sorted order, so that the lock's copy of a schema gives the same paths as the server's."""
    for keyword in sorted(_HOLDERS.intersection(schema)):
        value = schema[keyword]
        members: list[tuple[Any, Any]]
        if keyword == "$ref":
            members = [(None, document.target(schema))]
        elif keyword in HOLD_NAMED_SCHEMAS:
            members = sorted(value.items()) if isinstance(value, dict) else []
        else:
            members = list(enumerate(value)) if isinstance(value, list) else [(None, value)]
        for key, target in members:
            if isinstance(target, dict):
                yield SubschemaLink(keyword, key, target)


def list_subschemas(document: SchemaDocument, root_path: str) -> list[Subschema]:
    """Each subschema once: first those that describe an argument, shallowest first, then unused definitions."""
    found: dict[int, Subschema] = {}
    pending = deque([Subschema(document.root, root_path, depth=0, is_root=True)])
    definitions: deque[Subschema] = deque()
    while pending or definitions:
        place = pending.popleft() if pending else definitions.popleft()
        if id(place.schema) in found:
            continue
        found[id(place.schema)] = place
        if _HOLDERS.isdisjoint(place.schema):
            continue
        for link in links_from(place.schema, document):
            child = _follow(place, link)
            if link.keyword in DEFINITIONS:
                definitions.append(child)
            elif child.depth == place.depth:
                pending.appendleft(child)
            else:
                pending.append(child)
    return list(found.values())


def _follow(place: Subschema, link: SubschemaLink) -> Subschema:
    path, depth = place.path, place.depth + 1
    if link.keyword == "properties":
        path = property_path(path, str(link.key))
    elif link.keyword in _ITEMS:
        path += "[]" if link.key is None else f"[{link.key}]"
    elif link.keyword in _OTHER_PROPERTIES:
        path += ".*"
    elif link.keyword in DEFINITIONS:
        path, depth = property_path(f"{path}.{link.keyword}", str(link.key)), 0
    else:
        depth = place.depth
    if len(path) > _LONGEST_PATH:
        path = path[:_LONGEST_PATH] + "…"
    return Subschema(link.target, path, depth, is_condition=place.is_condition or link.keyword in _CONDITIONS)


def types_of(schema: Schema) -> list[Any]:
    return as_list(schema.get("type", []))
