"""A JSON Schema as a document: its dialect, its subschemas and where its references lead."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from crux_local.catalog.json_schema.instances import as_list

Schema = dict[str, Any]

# Keywords by what they hold: one subschema or a list of them, or subschemas by name.
HOLD_SCHEMAS = frozenset({
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "additionalProperties",
    "unevaluatedProperties", "propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
})  # fmt: skip
DEFINITIONS = frozenset({"$defs", "definitions"})
HOLD_NAMED_SCHEMAS = DEFINITIONS | {"properties", "patternProperties", "dependentSchemas", "dependencies"}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_DRAFT_4 = frozenset({
    "$ref", "type", "enum", "minimum", "maximum", "multipleOf", "minLength", "maxLength", "pattern", "format",
    "items", "additionalItems", "minItems", "maxItems", "uniqueItems", "properties", "patternProperties",
    "additionalProperties", "required", "minProperties", "maxProperties", "dependencies", "allOf", "anyOf",
    "oneOf", "not",
})  # fmt: skip
_DRAFT_6 = _DRAFT_4 | {"const", "contains", "propertyNames", "exclusiveMinimum", "exclusiveMaximum"}
_DRAFT_7 = _DRAFT_6 | {"if", "then", "else"}
_DRAFT_2019 = _DRAFT_7 - {"dependencies"} | {
    "dependentRequired", "dependentSchemas", "minContains", "maxContains", "unevaluatedItems",
    "unevaluatedProperties", "$recursiveRef",
}  # fmt: skip
_DRAFT_2020 = _DRAFT_2019 - {"additionalItems", "$recursiveRef"} | {"prefixItems", "$dynamicRef"}
KEYWORDS = {4: _DRAFT_4, 6: _DRAFT_6, 7: _DRAFT_7, 2019: _DRAFT_2019, 2020: _DRAFT_2020}
_DRAFT_NAMES = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
_INDEX = re.compile("0|[1-9][0-9]{0,8}")


def subschemas(schema: Schema) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            yield from (each for each in value.values() if isinstance(each, dict))
        elif keyword in HOLD_SCHEMAS:
            yield from (each for each in as_list(value) if isinstance(each, dict))


class SchemaDocument:
    def __init__(self, root: Any) -> None:
        self.root = root

    @cached_property
    def schemas(self) -> list[Schema]:
        """Every schema object, parents first, whether or not anything refers to it."""
        found = [self.root] if isinstance(self.root, dict) else []
        for schema in found:
            found.extend(subschemas(schema))
        return found

    @cached_property
    def reachable(self) -> dict[int, Schema]:
        """By `id`: `schemas`, and those that a reference finds elsewhere, such as under `components`."""
        found, pending = {id(schema): schema for schema in self.schemas}, list(self.schemas)
        for schema in pending:
            for keyword in schema.keys() & REFERENCES:
                if id(target := self.target(schema, keyword)) not in found:
                    pending += (more := SchemaDocument(target).schemas)
                    found |= {id(each): each for each in more}
        return found

    @cached_property
    def draft(self) -> int:
        """The draft that `$schema` names; else 2020-12, as MCP says, unless a spelling needs an older one."""
        named = str(self.root.get("$schema")) if isinstance(self.root, dict) else ""
        for name, draft in _DRAFT_NAMES.items():
            if name in named:
                return draft
        draft = 2020
        for schema in self.schemas:
            if bool in (type(schema.get("exclusiveMinimum")), type(schema.get("exclusiveMaximum"))):
                return 4
            if "dependencies" in schema or isinstance(schema.get("items"), list):
                draft = 7
        return draft

    def in_force(self, schema: Schema) -> Schema:
        """The keywords of `schema` that validate in this draft."""
        if self.draft <= 7 and "$ref" in schema:
            return {"$ref": schema["$ref"]}
        known = KEYWORDS[self.draft]
        return {keyword: value for keyword, value in schema.items() if keyword in known}

    def address(self, schema: Schema, keyword: str) -> str:
        return _join(self._addresses[0].get(id(schema), ""), str(schema[keyword]))

    def target(self, schema: Schema, keyword: str = "$ref") -> Any:
        """What a reference leads to, or None if that is not in this document. Nothing is fetched."""
        bases, named = self._addresses
        if keyword != "$ref" and len(set(bases.values())) > 1:
            return None  # a dynamic reference among several resources depends on the way there
        resource, _, fragment = self.address(schema, keyword).partition("#")
        if fragment and not fragment.startswith("/"):
            return named.get(f"{resource}#{fragment}")
        found: Any = named.get(resource)
        for step in unquote(fragment).split("/")[1:]:
            found = _member(found, step.replace("~1", "/").replace("~0", "~"))
        return found

    @cached_property
    def _addresses(self) -> tuple[dict[int, str], dict[str, Schema]]:
        """The base address of each schema object, and the objects that have an address of their own."""
        bases: dict[int, str] = {}
        named = {"": self.root}
        for schema in self.schemas:
            base = bases.get(id(schema), "")
            own = schema.get("id" if self.draft == 4 else "$id")
            if isinstance(own, str) and not (self.draft <= 7 and "$ref" in schema):
                address = _join(base, own).removesuffix("#")
                named[address] = schema
                base = address.partition("#")[0]
            for anchor in ("$anchor", "$dynamicAnchor"):
                if anchor in schema:
                    named[f"{base}#{schema[anchor]}"] = schema
            bases[id(schema)] = base
            if base:
                bases.update((id(child), base) for child in subschemas(schema))
        return bases, named


def _member(container: Any, step: str) -> Any:
    if isinstance(container, list) and _INDEX.fullmatch(step) and int(step) < len(container):
        return container[int(step)]
    return container.get(step) if isinstance(container, dict) else None


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
