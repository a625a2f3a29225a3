"""Reads a schema for people, as a tree of the values that it describes. The parameter table and the form show it.

References are followed and `allOf` is merged, while the alternatives of a union stay apart. The tree is lazy, so a
schema that contains itself, or doubles at each level, costs only as much as a table or a form chooses to open.
Opening it draws on a budget, and raises `BudgetExhaustedError` when that is spent.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json, value_kind
from crux_local.catalog.json_schema.keywords import DEFINITIONS, DOCUMENT_STRUCTURE, REFERENCES, UNIONS

_OBJECT_KEYWORDS = frozenset({"properties", "required", "additionalProperties", "patternProperties"})
_ARRAY_KEYWORDS = frozenset({"items", "prefixItems"})
_CONTENT_KEYWORDS = _OBJECT_KEYWORDS | _ARRAY_KEYWORDS | {"unevaluatedProperties", *UNIONS}
_STRUCTURE_KEYWORDS = DOCUMENT_STRUCTURE | {"allOf", *REFERENCES}
_OWN_KEYWORDS = {"type", "nullable", "enum", "const", "title", "description", "additionalItems"}
# The attributes of `ValueSchema` stand for these. Every other keyword is among its `constraints`, so none is lost.
_INTERPRETED_KEYWORDS = _STRUCTURE_KEYWORDS | _CONTENT_KEYWORDS | _OWN_KEYWORDS
_STEPS_A_SCHEMA = 10
_CHARACTERS_A_STEP = 50

# The `id` of each schema object that says what is inside a value.
ContentsId = frozenset[int]


class KeywordConstraint(NamedTuple):
    keyword: str
    value: Any


class PropertySchema(NamedTuple):
    name: str
    value: "ValueSchema"
    required: bool


class OtherProperties(NamedTuple):
    """The entries of a map."""

    # None stands for every key that no other property or pattern covers.
    pattern: str | None
    value: "ValueSchema"


class UnionSchema(NamedTuple):
    alternatives: list["ValueSchema"]
    # For `oneOf`, a value must fit exactly one alternative, and not merely at least one.
    is_exclusive: bool


def read_schema(schema: Any, budget: Budget) -> "ValueSchema":
    return ValueSchema(SchemaDocument(schema), [schema], budget)


class ValueSchema:
    """All that a schema says about one value in the arguments or in a result."""

    def __init__(
        self, document: SchemaDocument, schemas: list[Any], budget: Budget, union_owner: "ValueSchema | None" = None
    ) -> None:
        """All of `schemas` apply. For an alternative, `union_owner` is the value whose union it belongs to."""
        self._document = document
        self._budget = budget
        self._union_owner = union_owner
        # The schema objects that apply: those given, and those that their references and `allOf` lead to.
        self._parts: list[Schema] = []
        self._is_false = False
        # References that lead nowhere in this schema. Nothing is fetched.
        self.unresolved_references: list[str] = []
        # The name of the definition that the value was reached through, if any.
        self.definition_name: str | None = None
        self._gather_parts(schemas)

    @cached_property
    def contents_id(self) -> ContentsId:
        """Equal for values that have the same contents. A value is recursive if this comes again inside it."""
        return frozenset(id(part) for part in self._parts if not _CONTENT_KEYWORDS.isdisjoint(part))

    @cached_property
    def title(self) -> str | None:
        """Generators give a definition its own name as a title. Such a title says nothing, and is left out."""
        return next((title for title in self._collect("title", str) if title != self.definition_name), None)

    @cached_property
    def descriptions(self) -> list[str]:
        """The value's own description first, and then those of the definitions that it uses."""
        return list(dict.fromkeys(text for text in self._collect("description", str) if text))

    @cached_property
    def is_nullable(self) -> bool:
        """Whether it has OpenAPI's `nullable: true`, which allows null whatever else is said."""
        return True in self._collect("nullable", bool)

    @cached_property
    def is_closed(self) -> bool:
        """Whether keys that the schema does not cover are refused."""
        return False in self._collect("additionalProperties", bool) + self._collect("unevaluatedProperties", bool)

    @cached_property
    def types(self) -> list[str] | None:
        """None where any type will do, and empty where no value does. A union's alternatives narrow it further."""
        if self._is_false or self.choices == []:
            return []
        if self._declared_types is not None:
            return self._declared_types
        if self.choices:
            return list(dict.fromkeys(map(_type_name, self.choices)))
        if any(not _OBJECT_KEYWORDS.isdisjoint(part) for part in self._parts):
            return ["object"]
        if any(not _ARRAY_KEYWORDS.isdisjoint(part) for part in self._parts):
            return ["array"]
        return None

    @cached_property
    def choices(self) -> list[Any] | None:
        """The only values that `enum` and `const` allow. None where there is neither keyword."""
        enums = self._collect("enum", list) + [[value] for value in self._collect("const")]
        if not enums:
            return None
        choices: list[Any] = enums[0]
        for enum in enums[1:]:
            allowed = set(map(self._to_json, enum))
            choices = [choice for choice in choices if self._to_json(choice) in allowed]
        return choices

    @cached_property
    def constraints(self) -> list[KeywordConstraint]:
        """The default, the format, the bounds, and any keyword that no other attribute stands for."""
        constraints = {
            (keyword, self._to_json(value)): KeywordConstraint(keyword, value)
            for part in self._parts
            for keyword, value in part.items()
            if keyword not in _INTERPRETED_KEYWORDS
        }
        return list(constraints.values())

    @cached_property
    def properties(self) -> list[PropertySchema]:
        """Those that it declares or requires. An alternative also takes what its union's owner says about them."""
        describers = [self] if self._union_owner is None else [self, self._union_owner]
        properties = []
        for name in {**self._property_schemas, **self._required_names}:
            schemas = [schema for each in describers for schema in each._property_schemas.get(name, ())]
            is_required = any(name in each._required_names for each in describers)
            properties.append(PropertySchema(name, self._read_inner(schemas), is_required))
        return properties

    @cached_property
    def other_properties(self) -> list[OtherProperties]:
        entries = [
            OtherProperties(pattern, self._read_inner([schema]))
            for patterns in self._collect("patternProperties", dict)
            for pattern, schema in patterns.items()
        ]
        for_any_key = self._collect("additionalProperties", dict) + self._collect("unevaluatedProperties", dict)
        if any(for_any_key) and not self.is_closed:
            entries.append(OtherProperties(None, self._read_inner(for_any_key)))
        return entries

    @cached_property
    def tuple_items(self) -> list["ValueSchema"]:
        """The members of a tuple, in the spelling of any draft."""
        schemas_by_index: dict[int, list[Any]] = {}
        for members in self._collect("prefixItems", list) + self._collect("items", list):
            for index, schema in enumerate(members):
                schemas_by_index.setdefault(index, []).append(schema)
        return [self._read_inner(schemas) for schemas in schemas_by_index.values()]

    @cached_property
    def items(self) -> "ValueSchema | None":
        """What each item after the `tuple_items` is, where the schema says."""
        schemas = []
        for part in self._parts:
            keyword = "additionalItems" if isinstance(part.get("items"), list) else "items"
            if keyword in part:
                schemas.append(part[keyword])
        return self._read_inner(schemas) if schemas else None

    @cached_property
    def unions(self) -> list[UnionSchema]:
        """A value must fit each of them. Nearly every schema has one at most."""
        return [
            UnionSchema(list(self._read_alternatives(branches)), is_exclusive=keyword == "oneOf")
            for keyword in UNIONS
            for branches in self._collect(keyword, list)
        ]

    @cached_property
    def _declared_types(self) -> list[str] | None:
        types = self._union_owner._declared_types if self._union_owner else None
        for declared in self._collect("type"):
            names = list(dict.fromkeys(map(str, as_list(declared))))
            self._budget.spend((len(names) + len(types or ())) // 8)
            types = names if types is None else _intersect_types(types, names)
        return types

    @cached_property
    def _property_schemas(self) -> dict[str, list[Any]]:
        by_name: dict[str, list[Any]] = {}
        for properties in self._collect("properties", dict):
            for name, schema in properties.items():
                by_name.setdefault(name, []).append(schema)
        return by_name

    @cached_property
    def _required_names(self) -> dict[str, None]:
        names = [name for required in self._collect("required", list) for name in required]
        self._budget.spend(len(names) // 16)
        return dict.fromkeys(name for name in names if isinstance(name, str))

    def _gather_parts(self, schemas: list[Any]) -> None:
        seen: set[int] = set()
        pending = schemas[::-1]
        while pending:
            schema = pending.pop()
            self._budget.spend(_STEPS_A_SCHEMA)
            self._is_false |= schema is False
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            self._parts.append(schema)
            self._budget.spend(len(schema) + len(as_list(schema.get("enum"))))
            pending += as_list(schema.get("allOf", []))[::-1]
            for keyword in REFERENCES:
                if keyword in schema:
                    pending += self._follow_reference(schema, keyword)

    def _follow_reference(self, schema: Schema, keyword: str) -> list[Any]:
        """The schema that the reference leads to, or nothing."""
        reference = str(schema[keyword])
        target = self._document.target(schema, keyword)
        if target is None:
            self.unresolved_references.append(reference)
            return []
        container, _, name = reference.removeprefix("#/").partition("/")
        if not self.definition_name and container in DEFINITIONS:
            self.definition_name = name
        return [target]

    def _collect(self, keyword: str, kind: type = object) -> list[Any]:
        """The keyword's value in each part, where the value is of that kind."""
        return [part[keyword] for part in self._parts if keyword in part and isinstance(part[keyword], kind)]

    def _to_json(self, value: Any) -> str:
        text = sorted_json(value)
        self._budget.spend(len(text) // _CHARACTERS_A_STEP)
        return text

    def _read_inner(self, schemas: list[Any]) -> "ValueSchema":
        return ValueSchema(self._document, schemas, self._budget)

    def _read_alternatives(self, branches: list[Any]) -> Iterator["ValueSchema"]:
        """A branch that is nothing but another union is replaced by the branches of that union."""
        opened = {id(branches)}
        pending = branches[::-1]
        while pending:
            alternative = ValueSchema(self._document, [pending.pop()], self._budget, union_owner=self)
            inner_unions = alternative._collect("anyOf", list) + alternative._collect("oneOf", list)
            keywords = {keyword for part in alternative._parts for keyword in part} - _STRUCTURE_KEYWORDS
            if len(inner_unions) != 1 or len(keywords) > 1 or alternative.unresolved_references:
                yield alternative
            elif id(inner_unions[0]) not in opened:
                opened.add(id(inner_unions[0]))
                pending += inner_unions[0][::-1]


def _type_name(value: Any) -> str:
    return "number" if isinstance(value, float) else value_kind(value)


def _intersect_types(one: list[str], other: list[str]) -> list[str]:
    """Every integer is a number, so `integer` and `number` have `integer` in common."""
    allowed = {*other, "integer"} if "number" in other else set(other)
    common = [name for name in one if name in allowed]
    if "number" in one and "integer" in other and "number" not in other and "integer" not in common:
        common.append("integer")
    return common
