"""Lists every subschema of a schema, with the path by which a person would look for it."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import format_values
from crux_local.catalog.json_schema.keywords import DEFINITIONS, HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS

_CONDITIONS = frozenset({"not", "if", "then", "else", "dependentSchemas", "dependencies"})
_ITEMS = frozenset({"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"})
_OTHER_PROPERTIES = frozenset({"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"})
_LINKING_KEYWORDS = HOLD_SCHEMAS | HOLD_NAMED_SCHEMAS | {"$ref"}
_PLAIN_NAME = re.compile(r"[\w$@-]+", re.ASCII)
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
    """The way from a schema object to one that it holds or refers to."""

    keyword: str
    # The name or position under the keyword, where the keyword holds several subschemas.
    key: str | int | None
    target: Schema


def list_subschemas(document: SchemaDocument, root_path: str) -> list[Subschema]:
    """Each subschema once: first those that describe an argument, shallowest first, and then unused definitions."""
    subschemas: dict[int, Subschema] = {}
    pending = deque([Subschema(document.root, root_path, depth=0, is_root=True)])
    definitions: deque[Subschema] = deque()
    while pending or definitions:
        subschema = pending.popleft() if pending else definitions.popleft()
        if id(subschema.schema) in subschemas:
            continue
        subschemas[id(subschema.schema)] = subschema
        if _LINKING_KEYWORDS.isdisjoint(subschema.schema):
            continue
        for link in list_links(subschema.schema, document):
            child = _follow_link(subschema, link)
            if link.keyword in DEFINITIONS:
                definitions.append(child)
            elif child.depth == subschema.depth:
                pending.appendleft(child)
            else:
                pending.append(child)
    return list(subschemas.values())


def list_links(schema: Schema, document: SchemaDocument) -> Iterator[SubschemaLink]:
    """The links come in sorted order, so that the lock's copy of a schema gives the same paths as the server's."""
    for keyword in sorted(_LINKING_KEYWORDS.intersection(schema)):
        value = schema[keyword]
        targets: list[tuple[Any, Any]]
        if keyword == "$ref":
            targets = [(None, document.target(schema))]
        elif keyword in HOLD_NAMED_SCHEMAS:
            targets = sorted(value.items()) if isinstance(value, dict) else []
        else:
            targets = list(enumerate(value)) if isinstance(value, list) else [(None, value)]
        for key, target in targets:
            if isinstance(target, dict):
                yield SubschemaLink(keyword, key, target)


def property_path(path: str, name: str) -> str:
    return f"{path}.{name}" if _PLAIN_NAME.fullmatch(name) else f"{path}[{format_values(name)}]"


def _follow_link(parent: Subschema, link: SubschemaLink) -> Subschema:
    path = parent.path
    depth = parent.depth + 1
    if link.keyword == "properties":
        path = property_path(path, str(link.key))
    elif link.keyword in _ITEMS:
        path += "[]" if link.key is None else f"[{link.key}]"
    elif link.keyword in _OTHER_PROPERTIES:
        path += ".*"
    elif link.keyword in DEFINITIONS:
        path = property_path(f"{path}.{link.keyword}", str(link.key))
        depth = 0
    else:
        depth = parent.depth
    if len(path) > _LONGEST_PATH:
        path = path[:_LONGEST_PATH] + "…"
    return Subschema(link.target, path, depth, is_condition=parent.is_condition or link.keyword in _CONDITIONS)
