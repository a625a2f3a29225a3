"""The one reading of a JSON Schema for people: a tree of the values that it describes.

References are followed and `allOf` is merged, while the branches of a union stay apart. The tree is lazy, so a schema
that contains itself, or doubles at each level, costs only as much as a table or a form chooses to open.
Opening it draws on a budget, and raises `Exhausted` when that is spent.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import DEFINITIONS, REFERENCES, Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_OBJECT_KEYWORDS = frozenset({"properties", "required", "additionalProperties", "patternProperties"})
_ARRAY_KEYWORDS = frozenset({"items", "prefixItems"})
_UNIONS = ("anyOf", "oneOf")
_CONTENTS = _OBJECT_KEYWORDS | _ARRAY_KEYWORDS | {"unevaluatedProperties", *_UNIONS}
_PLUMBING = DEFINITIONS | {"$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "allOf", *REFERENCES}
# The attributes stand for these. Every other keyword is one of the `constraints`, so that none is lost.
_VALUE_KEYWORDS = {"type", "nullable", "enum", "const", "title", "description", "additionalItems"}
_READ = _PLUMBING | _CONTENTS | _VALUE_KEYWORDS


class Constraint(NamedTuple):
    keyword: str
    value: Any


class Property(NamedTuple):
    name: str
    value: "ValueSchema"
    required: bool


class OtherProperties(NamedTuple):
    """The entries of a map."""

    # None for every key that nothing else speaks of.
    pattern: str | None
    value: "ValueSchema"


class Union(NamedTuple):
    alternatives: list["ValueSchema"]
    # For `oneOf`, a value must fit exactly one alternative, and not merely at least one.
    is_exclusive: bool


class ValueSchema:
    """What a schema says about one place in the arguments or in a result."""

    def __init__(
        self, document: SchemaDocument, schemas: list[Any], budget: Budget, around: "ValueSchema | None" = None
    ) -> None:
        """All of `schemas` apply. For an alternative, `around` is the value whose union it belongs to."""
        self._document, self._budget, self._around = document, budget, around
        self._parts: list[Schema] = []
        self._is_false = False
        # References that lead nowhere in this schema. Nothing is fetched.
        self.unresolved: list[str] = []
        # The name of the definition that it was reached through, if any.
        self.definition: str | None = None
        self._gather(schemas)

    @classmethod
    def of(cls, schema: Any, budget: Budget) -> "ValueSchema":
        return cls(SchemaDocument(schema), [schema], budget)

    def _gather(self, schemas: list[Any]) -> None:
        seen: set[int] = set()
        pending = schemas[::-1]
        while pending:
            schema = pending.pop()
            self._budget.spend(10)
            self._is_false |= schema is False
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            self._parts.append(schema)
            self._budget.spend(len(schema) + len(as_list(schema.get("enum"))))
            pending += as_list(schema.get("allOf", []))[::-1]
            for keyword in REFERENCES:
                if keyword not in schema:
                    continue
                target = self._document.target(schema, keyword)
                if target is None:
                    self.unresolved.append(str(schema[keyword]))
                else:
                    pending.append(target)
                    holder, _, name = str(schema[keyword]).removeprefix("#/").partition("/")
                    self.definition = self.definition or (name if holder in DEFINITIONS else None)

    def _all(self, keyword: str, kind: type = object) -> list[Any]:
        return [part[keyword] for part in self._parts if keyword in part and isinstance(part[keyword], kind)]

    def _child(self, schemas: list[Any]) -> "ValueSchema":
        return ValueSchema(self._document, schemas, self._budget)

    @cached_property
    def identity(self) -> frozenset[int]:
        """Equal for values that have the same contents. One that meets its own identity further down is recursive."""
        return frozenset(id(part) for part in self._parts if not _CONTENTS.isdisjoint(part))

    @cached_property
    def title(self) -> str | None:
        """Generators give a definition its own name as a title, which then says nothing."""
        return next((title for title in self._all("title", str) if title != self.definition), None)

    @cached_property
    def descriptions(self) -> list[str]:
        """That of the place itself first, and then those of the definitions that it uses."""
        return list(dict.fromkeys(text for text in self._all("description", str) if text))

    @property
    def is_nullable(self) -> bool:
        """By OpenAPI's `nullable: true`, which allows null whatever else is said."""
        return True in self._all("nullable", bool)

    @cached_property
    def types(self) -> list[str] | None:
        """None where any type will do, and empty where no value does. A union's alternatives narrow it further."""
        if self._is_false or self.choices == []:
            return []
        if self._declared_types is not None:
            return self._declared_types
        if self.choices:
            return list(dict.fromkeys(_JSON_TYPES[type(choice)] for choice in self.choices))
        if any(not _OBJECT_KEYWORDS.isdisjoint(part) for part in self._parts):
            return ["object"]
        if any(not _ARRAY_KEYWORDS.isdisjoint(part) for part in self._parts):
            return ["array"]
        return None

    @cached_property
    def _declared_types(self) -> list[str] | None:
        found = self._around._declared_types if self._around else None
        for declared in self._all("type"):
            names = list(dict.fromkeys(map(str, as_list(declared))))
            found = names if found is None else _common_types(found, names)
        return found

    @cached_property
    def choices(self) -> list[Any] | None:
        """The only values that it may have, by `enum` and `const`."""
        sets = self._all("enum", list) + [[value] for value in self._all("const")]
        if not sets:
            return None
        in_every_set = set.intersection(*(set(map(sorted_json, values)) for values in sets))
        return [value for value in sets[0] if sorted_json(value) in in_every_set]

    @cached_property
    def constraints(self) -> list[Constraint]:
        """Its default, format and bounds, and any keyword that nothing else here stands for."""
        found = {
            (keyword, sorted_json(value)): Constraint(keyword, value)
            for part in self._parts
            for keyword, value in part.items()
            if keyword not in _READ
        }
        return list(found.values())

    @cached_property
    def _property_schemas(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for declared in self._all("properties", dict):
            for name, schema in declared.items():
                found.setdefault(name, []).append(schema)
        return found

    @cached_property
    def _required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self._all("required", list) for name in names if isinstance(name, str))

    @cached_property
    def properties(self) -> list[Property]:
        """Those that it declares or requires. An alternative also takes what the value around it says of them."""
        found = []
        for name in {**self._property_schemas, **self._required}:
            speakers = [self] if self._around is None else [self, self._around]
            schemas = [schema for speaker in speakers for schema in speaker._property_schemas.get(name, ())]
            is_required = any(name in speaker._required for speaker in speakers)
            found.append(Property(name, self._child(schemas), is_required))
        return found

    @cached_property
    def other_properties(self) -> list[OtherProperties]:
        found = [
            OtherProperties(pattern, self._child([schema]))
            for patterns in self._all("patternProperties", dict)
            for pattern, schema in patterns.items()
        ]
        rest = self._all("additionalProperties", dict) + self._all("unevaluatedProperties", dict)
        if any(rest) and not self.is_closed:
            found.append(OtherProperties(None, self._child(rest)))
        return found

    @property
    def is_closed(self) -> bool:
        """Whether keys that it does not speak of are refused."""
        return False in self._all("additionalProperties", bool) + self._all("unevaluatedProperties", bool)

    @cached_property
    def positions(self) -> list["ValueSchema"]:
        """The members of a tuple, in the spelling of any draft."""
        tuples = self._all("prefixItems", list) + self._all("items", list)
        length = max(map(len, tuples), default=0)
        return [self._child([each[index] for each in tuples if index < len(each)]) for index in range(length)]

    @cached_property
    def items(self) -> "ValueSchema | None":
        """What each item after the `positions` is, where the schema says."""
        schemas = []
        for part in self._parts:
            keyword = "additionalItems" if isinstance(part.get("items"), list) else "items"
            if keyword in part:
                schemas.append(part[keyword])
        return self._child(schemas) if schemas else None

    @cached_property
    def unions(self) -> list[Union]:
        """A value must fit each of them. Nearly every schema has one at most."""
        return [
            Union(list(self._alternatives(branches)), is_exclusive=keyword == "oneOf")
            for keyword in _UNIONS
            for branches in self._all(keyword, list)
        ]

    def _alternatives(self, branches: list[Any]) -> Iterator["ValueSchema"]:
        """A branch that is nothing but another union gives way to that union's branches."""
        opened = {id(branches)}
        pending = branches[::-1]
        while pending:
            alternative = ValueSchema(self._document, [pending.pop()], self._budget, around=self)
            inner = alternative._all("anyOf", list) + alternative._all("oneOf", list)
            keywords = {keyword for part in alternative._parts for keyword in part} - _PLUMBING
            if len(inner) != 1 or len(keywords) > 1 or alternative.unresolved:
                yield alternative
            elif id(inner[0]) not in opened:
                opened.add(id(inner[0]))
                pending += inner[0][::-1]


def _common_types(one: list[str], other: list[str]) -> list[str]:
    """Every integer is a number."""
    common = [name for name in one if name in other or (name == "integer" and "number" in other)]
    if "number" in one and "integer" in other and "number" not in other and "integer" not in common:
        common.append("integer")
    return common
