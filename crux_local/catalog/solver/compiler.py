"""Turns a schema into a formula, by the rules of its draft."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.documents import REFERENCES, Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json
from crux_local.catalog.solver.formulas import (
    ARRAY,
    EVERY_KIND,
    FALSE,
    NUMBER,
    OBJECT,
    STRING,
    TRUE,
    Formula,
    Formulas,
)

TYPES = {name: frozenset({name}) for name in EVERY_KIND - {"fraction"}} | {"number": NUMBER}
_SIZES = {
    f"{end}{noun}": (f"{end}_size", family)
    for end in ("min", "max")
    for noun, family in (("Length", STRING), ("Items", ARRAY), ("Properties", OBJECT))
}
_MOST_CONDITIONS = 6


class _Invalid(Exception):
    pass


def _checked(value: Any, *types: type) -> Any:
    if type(value) not in types or (type(value) is float and not math.isfinite(value)):
        raise _Invalid
    return value


def _count(value: Any) -> int:
    if _checked(value, int, float) < 0 or value != int(value):
        raise _Invalid
    return int(value)


class Compiler:
    def __init__(self, document: SchemaDocument, make: Formulas, budget: Budget) -> None:
        self.document, self.make, self._budget = document, make, budget
        # Keywords that are not valid, and references that lead nowhere. Each is opaque.
        self.problems: dict[str, None] = {}
        # By the `id` of each schema object that was reached.
        self.compiled: dict[int, Formula] = {}

    def formula(self, schema: Any) -> Formula:
        if isinstance(schema, bool):
            return TRUE if schema else FALSE
        if not isinstance(schema, dict):
            return self._problem(f"{sorted_json(schema)[:60]} is not a schema", schema)
        if id(schema) not in self.compiled:
            cycle = self.compiled[id(schema)] = Formula("ref")
            parts = [self.keyword(schema, keyword) for keyword in sorted(self.document.in_force(schema))]
            self._budget.spend(len(parts))
            cycle.args = (self.make.all_of(parts),)
            self.compiled[id(schema)] = cycle.args[0]
        return self.compiled[id(schema)]

    def keyword(self, schema: Schema, keyword: str) -> Formula:
        try:
            return self._keyword(schema, keyword, schema[keyword])
        except _Invalid:
            value = schema[keyword]
            return self._problem(f"{keyword} cannot be {sorted_json(value)[:60]}", {keyword: value})
        except UndecidedError:
            return Formula("opaque")

    def _problem(self, words: str, source: Any) -> Formula:
        self.problems[words] = None
        text = sorted_json(source)
        return Formula("opaque") if '"$ref"' in text else self.make.atom("opaque", EVERY_KIND, text)

    def _keyword(self, schema: Schema, keyword: str, value: Any) -> Formula:
        make = self.make
        match keyword:
            case "type":
                if not value or not all(_checked(name, str) in TYPES for name in as_list(value)):
                    raise _Invalid
                return make.kinds(frozenset().union(*(TYPES[name] for name in as_list(value))))
            case "properties" | "patternProperties" | "additionalProperties":
                return make.all_of(self._properties(schema, keyword, value))
            case "required":
                return self._required(value)
            case "enum" | "const":
                return make.one_of_values(_checked(value, list) if keyword == "enum" else [value])
            case "minimum" | "maximum":
                exclusive = schema.get(f"exclusive{keyword.title()}") is True and self.document.draft == 4
                return make.atom(keyword, NUMBER, _checked(value, int, float), exclusive)
            case "exclusiveMinimum" | "exclusiveMaximum":
                return make.atom(keyword[-7:].lower(), NUMBER, _checked(value, int, float), True)
            case "multipleOf":
                if _checked(value, int, float) <= 0:
                    raise _Invalid
                return make.atom("multiple", NUMBER, value)
            case "pattern" | "format":
                return make.atom(keyword, STRING, _checked(value, str))
            case "items" | "prefixItems" | "additionalItems":
                return self._items(schema, keyword, value)
            case "uniqueItems":
                return make.atom("unique", ARRAY) if _checked(value, bool) else TRUE
            case "contains" | "minContains" | "maxContains":
                return self._contains(self.document.in_force(schema))
            case "propertyNames":
                names = self.formula(value)
                return make.all_of([make.atom("each", OBJECT, ~names, FALSE), self._declares(names)])
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return make.all_of(self._dependency(*each) for each in _checked(value, dict).items())
            case "allOf" | "anyOf" | "oneOf":
                return self._combination(keyword, [self.formula(each) for each in _checked(value, list)])
            case "not":
                return ~self.formula(value)
            case "if" | "then" | "else":
                if "if" not in schema:
                    return TRUE
                return self._when(*(self.formula(schema.get(part, True)) for part in ("if", "then", "else")))
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                if (target := self.document.target(schema, keyword)) is not None:
                    return self.formula(target)
                address = self.document.address(schema, keyword)
                problem = self._problem(f"{address[:200]} is not in the schema, and is not fetched", address)
                return problem if keyword == "$ref" else Formula("opaque")
            case "unevaluatedProperties" | "unevaluatedItems":
                return self._unevaluated(schema, keyword, self.formula(value))
        return make.atom(*_SIZES[keyword], _count(value))

    def _required(self, names: Any) -> Formula:
        names = sorted(_checked(name, str) for name in _checked(names, list))
        return self.make.all_of(self.make.atom("has", OBJECT, name) for name in names)

    def _declares(self, names: Formula) -> Formula:
        return TRUE if names is FALSE else self.make.atom("declares", OBJECT, names)

    def _names(self, schema: Schema, *keywords: str) -> Formula:
        """The property names that `properties` or `patternProperties` speak of."""
        names: list[Formula] = []
        if "properties" in keywords:
            names.append(self.make.one_of_values(_checked(schema.get("properties", {}), dict)))
        if "patternProperties" in keywords:
            patterns = _checked(schema.get("patternProperties", {}), dict)
            names += [self.make.atom("pattern", STRING, pattern) for pattern in sorted(patterns)]
        return self.make.either(names)

    def _properties(self, schema: Schema, keyword: str, value: Any) -> Iterator[Formula]:
        make = self.make
        if keyword == "additionalProperties":
            if (rest := self.formula(value)) is not TRUE:
                others = ~self._names(schema, "properties", "patternProperties")
                yield make.atom("each", OBJECT, others, rest)
                yield self._declares(FALSE if rest is FALSE else others)
            return
        yield self._declares(self._names(schema, keyword))
        for name in sorted(value):
            if (formula := self.formula(value[name])) is TRUE:
                continue
            if keyword == "properties":
                yield make.atom("property", OBJECT, name, formula)
            else:
                yield make.atom("each", OBJECT, make.atom("pattern", STRING, name), formula)

    def _items(self, schema: Schema, keyword: str, value: Any) -> Formula:
        tuple_keyword = "prefixItems" if self.document.draft == 2020 else "items"
        prefix = schema.get(tuple_keyword)
        if keyword == "prefixItems" or (keyword == tuple_keyword and isinstance(value, list)):
            items = enumerate(map(self.formula, _checked(value, list)))
            return self.make.all_of(self.make.atom("item", ARRAY, index, each) for index, each in items)
        if keyword == "additionalItems" and not isinstance(prefix, list):
            return TRUE
        start = len(prefix) if isinstance(prefix, list) else 0
        return self.make.atom("items_from", ARRAY, start, self.formula(value))

    def _contains(self, schema: Schema) -> Formula:
        if "contains" not in schema:
            return TRUE
        make, wanted = self.make, self.formula(schema["contains"])
        enough = make.atom("contains", ARRAY, wanted, _count(schema.get("minContains", 1)))
        if "maxContains" not in schema:
            return enough
        too_many = make.atom("contains", ARRAY, wanted, _count(schema["maxContains"]) + 1)
        return make.all_of([enough, ~make.all_of([make.kinds(ARRAY), too_many])])

    def _present(self, name: str) -> Formula:
        return self.make.all_of([self.make.kinds(OBJECT), self._required([name])])

    def _dependency(self, name: str, needs: Any) -> Formula:
        then = self._required(needs) if isinstance(needs, list) else self.formula(needs)
        return self._when(self._present(name), then, TRUE)

    def _when(self, condition: Formula, then: Formula, otherwise: Formula) -> Formula:
        make = self.make
        return make.either([make.all_of([~condition, otherwise]), make.all_of([condition, then])])

    def _combination(self, keyword: str, branches: list[Formula]) -> Formula:
        make = self.make
        if not branches:
            raise _Invalid
        if keyword != "oneOf":
            return make.all_of(branches) if keyword == "allOf" else make.any_of(branches)
        self._budget.spend(len(branches) ** 2 // 8)
        others = [~branch for branch in branches]
        return make.either(
            make.all_of([branch, *others[:index], *others[index + 1 :]]) for index, branch in enumerate(branches)
        )

    def _unevaluated(self, schema: Schema, keyword: str, rest: Formula) -> Formula:
        """One case for each set of conditional subschemas that may hold, and so evaluate their members."""
        make = self.make
        by_condition: dict[Formula, list[Schema]] = {TRUE: []}
        for condition, part in self._in_place(schema, TRUE):
            own = {name: value for name, value in part.items() if name != keyword or part is not schema}
            by_condition.setdefault(condition, []).append(self.document.in_force(own))
        always = by_condition.pop(TRUE)
        if len(by_condition) > _MOST_CONDITIONS:
            raise UndecidedError
        cases = []
        for size in range(len(by_condition) + 1):
            for conditions in combinations(by_condition, size):
                parts = always + [part for condition in conditions for part in by_condition[condition]]
                self._budget.spend(len(parts))
                cases.append(make.all_of([*conditions, self._beyond(parts, keyword, rest)]))
        declared = TRUE if keyword == "unevaluatedItems" or rest in (TRUE, FALSE) else self._declares(TRUE)
        return make.all_of([make.either(cases), declared])

    def _beyond(self, parts: list[Schema], keyword: str, rest: Formula) -> Formula:
        """That the members which none of `parts` evaluates satisfy `rest`."""
        if keyword == "unevaluatedProperties":
            if any(keyword in part or "additionalProperties" in part for part in parts):
                return TRUE
            named = self.make.either(self._names(part, "properties", "patternProperties") for part in parts)
            return self.make.atom("each", OBJECT, ~named, rest)
        if self.document.draft < 2020 and any("contains" in each or "items" in each for each in parts):
            raise UndecidedError
        if any(keyword in part or "items" in part for part in parts):
            return TRUE
        start = max(len(_checked(part.get("prefixItems", []), list)) for part in parts)
        contained = [self.formula(part["contains"]) for part in parts if "contains" in part]
        return self.make.atom("items_from", ARRAY, start, self.make.either([rest, *contained]))

    def _in_place(self, schema: Any, condition: Formula) -> Iterator[tuple[Formula, Schema]]:
        """The schema objects that apply to the same value as `schema`, each with when it does."""
        if not isinstance(schema, dict):
            return
        self._budget.spend(5)
        yield condition, schema
        parts = [(TRUE, each) for each in as_list(schema.get("allOf", []))]
        for keyword in set(REFERENCES) & self.document.in_force(schema).keys():
            if (target := self.document.target(schema, keyword)) is None:
                raise UndecidedError
            parts.append((TRUE, target))
        for keyword in ("anyOf", "oneOf"):
            parts += [(self.formula(each), each) for each in as_list(schema.get(keyword, []))]
        for name, each in _checked(schema.get("dependentSchemas", {}), dict).items():
            parts.append((self._present(name), each))
        if "if" in schema:
            test = self.formula(schema["if"])
            parts += [(test, schema["if"]), (test, schema.get("then")), (~test, schema.get("else"))]
        for when, part in parts:
            yield from self._in_place(part, self.make.all_of([condition, when]))
