"""A JSON Schema as a document: its draft, the schema objects in it, and where its references lead."""

import re
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from crux_local.catalog.json_schema.instances import as_list
from crux_local.catalog.json_schema.keywords import (
    HOLD_NAMED_SCHEMAS,
    HOLD_SCHEMAS,
    KEYWORDS_BY_DRAFT,
    REFERENCES,
    VALIDATING_KEYWORDS,
)

# A schema object. A schema can also be `true` or `false`, and one from a server can be any JSON at all.
Schema = dict[str, Any]

_DRAFT_BY_NAME = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
_ARRAY_INDEX = re.compile("0|[1-9][0-9]{0,8}")


class _Addresses(NamedTuple):
    # By the `id` of each schema object: the address that its references are relative to.
    bases: dict[int, str]
    # By address: the root, and each schema object that has an `$id` or an anchor.
    schemas: dict[str, Any]
    has_several_resources: bool


class SchemaDocument:
    """It remembers what it works out, so make a new one after moving any part of the schema."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._targets: dict[tuple[str, str], Any] = {}

    @cached_property
    def schemas(self) -> list[Schema]:
        """Every schema object, parents first, whether or not anything refers to it."""
        schemas = [self.root] if isinstance(self.root, dict) else []
        for schema in schemas:
            schemas += _child_schemas(schema)
        return schemas

    @cached_property
    def reachable(self) -> dict[int, Schema]:
        """By `id`: all of `schemas`, and those that a reference finds elsewhere, such as under `components`."""
        reachable = {id(schema): schema for schema in self.schemas}
        pending = [target for schema in self.schemas for target in self._targets_in(schema)]
        for schema in pending:
            if isinstance(schema, dict) and id(schema) not in reachable:
                reachable[id(schema)] = schema
                pending += _child_schemas(schema) + self._targets_in(schema)
        return reachable

    @cached_property
    def draft(self) -> int:
        """The draft that `$schema` names. Otherwise 2020-12, as MCP says, unless a spelling needs an older draft."""
        declared = str(self.root.get("$schema")) if isinstance(self.root, dict) else ""
        for name, draft in _DRAFT_BY_NAME.items():
            if name in declared:
                return draft
        draft = 2020
        for schema in self.schemas:
            if type(schema.get("exclusiveMinimum")) is bool or type(schema.get("exclusiveMaximum")) is bool:
                return 4
            if "dependencies" in schema or type(schema.get("items")) is list:
                draft = 7
        return draft

    def keywords_in_force(self, schema: Schema) -> set[str]:
        """The keywords of `schema` that validate a value in this draft."""
        if self._ignores_keywords_beside_ref(schema):
            return {"$ref"}
        return schema.keys() & KEYWORDS_BY_DRAFT[self.draft]

    def address(self, schema: Schema, keyword: str) -> str:
        """The absolute address of the reference that `schema` has under `keyword`."""
        return _join_address(self._addresses.bases.get(id(schema), ""), str(schema[keyword]))

    def target(self, schema: Schema, keyword: str = "$ref") -> Any:
        """What a reference leads to, or None if that is not in this document. Nothing is fetched."""
        if keyword != "$ref" and self._addresses.has_several_resources:
            # Where a dynamic reference leads then depends on how the schema was reached.
            return None
        key = (self._addresses.bases.get(id(schema), ""), str(schema[keyword]))
        if key not in self._targets:
            self._targets[key] = self._look_up(self.address(schema, keyword))
        return self._targets[key]

    def _targets_in(self, schema: Schema) -> list[Any]:
        return [self.target(schema, keyword) for keyword in REFERENCES if keyword in schema]

    def _ignores_keywords_beside_ref(self, schema: Schema) -> bool:
        return "$ref" in schema and self.draft <= 7

    def _look_up(self, address: str) -> Any:
        resource, _, fragment = address.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._addresses.schemas.get(address)
        target = self._addresses.schemas.get(resource)
        for token in unquote(fragment).split("/")[1:]:
            target = _follow_pointer_token(target, token)
        return target

    @cached_property
    def _addresses(self) -> _Addresses:
        bases: dict[int, str] = {}
        by_address = {"": self.root}
        for schema in self.schemas:
            base = bases.get(id(schema), "")
            own_id = schema.get("id" if self.draft == 4 else "$id")
            if isinstance(own_id, str) and not self._ignores_keywords_beside_ref(schema):
                address = _join_address(base, own_id).removesuffix("#")
                by_address[address] = schema
                base = address.partition("#")[0]
            for anchor in ("$anchor", "$dynamicAnchor"):
                if anchor in schema:
                    by_address[f"{base}#{schema[anchor]}"] = schema
            bases[id(schema)] = base
            if base:
                bases.update((id(child), base) for child in _child_schemas(schema))
        return _Addresses(bases, by_address, has_several_resources=len(set(bases.values())) > 1)


class EveryKeywordDocument(SchemaDocument):
    """A schema as many validators read it, with even those keywords in force that its draft says to ignore."""

    def keywords_in_force(self, schema: Schema) -> set[str]:
        keywords = schema.keys() & VALIDATING_KEYWORDS
        # A boolean here is draft 4's flag, which counts as part of the bound beside it.
        return keywords - {flag for flag in ("exclusiveMinimum", "exclusiveMaximum") if type(schema.get(flag)) is bool}


def declared_types(schema: Schema) -> list[Any]:
    return as_list(schema.get("type", []))


def declared_properties(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def required_names(schema: Schema) -> list[str]:
    return [name for name in as_list(schema.get("required")) if isinstance(name, str)]


def _child_schemas(schema: Schema) -> list[Schema]:
    children: list[Any] = []
    for keyword, value in schema.items():
        if keyword in HOLD_SCHEMAS:
            children += as_list(value)
        elif keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            children += value.values()
    return [child for child in children if isinstance(child, dict)] if children else children


def _follow_pointer_token(container: Any, token: str) -> Any:
    name = token.replace("~1", "/").replace("~0", "~")
    if isinstance(container, list) and _ARRAY_INDEX.fullmatch(name) and int(name) < len(container):
        return container[int(name)]
    return container.get(name) if isinstance(container, dict) else None


def _join_address(base: str, reference: str) -> str:
    if reference.startswith("#"):
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
