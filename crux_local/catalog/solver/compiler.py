"""Turns a schema into a formula, by the rules of the schema's draft."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json
from crux_local.catalog.json_schema.keywords import COMBINATIONS, REFERENCES, UNIONS, VALIDATING_KEYWORDS
from crux_local.catalog.solver.formulas import (
    ARRAY,
    EVERY_KIND,
    FALSE,
    NUMBER,
    OBJECT,
    STRING,
    TRUE,
    Formula,
    FormulaFactory,
)

_KINDS_BY_TYPE = {name: frozenset({name}) for name in EVERY_KIND - {"fraction"}} | {"number": NUMBER}
# For each keyword that limits a length: the op of its atom, and the kinds that it applies to.
_SIZE_KEYWORDS = {
    f"{end}{noun}": (f"{end}_size", kinds)
    for end in ("min", "max")
    for noun, kinds in (("Length", STRING), ("Items", ARRAY), ("Properties", OBJECT))
}
# `unevaluatedProperties` and `unevaluatedItems` take a case for each set of conditions.
_MOST_CONDITIONS = 6


class _InvalidKeywordError(Exception):
    pass


class SchemaCompiler:
    def __init__(self, document: SchemaDocument, make: FormulaFactory, budget: Budget) -> None:
        self.document = document
        # In words, the keywords that are not valid and the references that lead nowhere. Each compiles to `opaque`.
        self.problems: dict[str, None] = {}
        # By the `id` of each schema object that was reached.
        self.compiled: dict[int, Formula] = {}
        # Whether any of those has a keyword that the draft says to ignore.
        self.has_ignored_keywords = False
        self._make = make
        self._budget = budget

    def compile(self, schema: Any) -> Formula:
        if not isinstance(schema, dict):
            if isinstance(schema, bool):
                return TRUE if schema else FALSE
            return self._note_problem(f"{sorted_json(schema)[:60]} is not a schema", source=schema)
        formula = self.compiled.get(id(schema))
        if formula is None:
            # A reference back to this schema gets this placeholder, which is filled in afterwards.
            placeholder = self.compiled[id(schema)] = Formula("ref")
            keywords = sorted(self.document.keywords_in_force(schema))
            if len(keywords) < len(VALIDATING_KEYWORDS.intersection(schema)):
                self.has_ignored_keywords = True
            self._budget.spend(2 + 3 * len(keywords))
            formula = self._make.all_of([self.compile_keyword(schema, keyword) for keyword in keywords])
            placeholder.args = (formula,)
            self.compiled[id(schema)] = formula
        return formula

    def compile_keyword(self, schema: Schema, keyword: str) -> Formula:
        value = schema[keyword]
        try:
            return _KEYWORD_COMPILERS[keyword](self, schema, keyword, value)
        except _InvalidKeywordError:
            return self._note_problem(f"{keyword} cannot be {sorted_json(value)[:60]}", source={keyword: value})
        except UndecidedError:
            return Formula("opaque")

    def _note_problem(self, message: str, source: Any) -> Formula:
        """The same mistake in both schemas gives the same atom, and so cancels, unless a reference may change it."""
        self.problems[message] = None
        text = sorted_json(source)
        self._budget.spend(len(text) // 10)
        return Formula("opaque") if '"$ref"' in text else self._make.atom("opaque", EVERY_KIND, text)

    # Keywords for any kind of value

    def _compile_type(self, schema: Schema, keyword: str, value: Any) -> Formula:
        kinds: frozenset[str] = frozenset()
        for name in as_list(value):
            if _expect(name, str) not in _KINDS_BY_TYPE:
                raise _InvalidKeywordError
            kinds |= _KINDS_BY_TYPE[name]
        if not kinds:
            raise _InvalidKeywordError
        return self._make.kinds(kinds)

    def _compile_enum(self, schema: Schema, keyword: str, value: Any) -> Formula:
        return self._make.one_of_values(_expect(value, list) if keyword == "enum" else [value])

    def _compile_size(self, schema: Schema, keyword: str, value: Any) -> Formula:
        op, kinds = _SIZE_KEYWORDS[keyword]
        return self._make.atom(op, kinds, _expect_count(value))

    def _compile_reference(self, schema: Schema, keyword: str, value: Any) -> Formula:
        target = self.document.target(schema, keyword)
        if target is not None:
            return self.compile(target)
        address = self.document.address(schema, keyword)
        opaque = self._note_problem(f"{address[:200]} is not in the schema, and is not fetched", source=address)
        return opaque if keyword == "$ref" else Formula("opaque")

    def _compile_combination(self, schema: Schema, keyword: str, value: Any) -> Formula:
        make = self._make
        branches = [self.compile(branch) for branch in _expect(value, list)]
        if not branches:
            raise _InvalidKeywordError
        if keyword == "allOf":
            return make.all_of(branches)
        if keyword == "anyOf":
            return make.any_of(branches)
        negations = [~branch for branch in branches]
        return make.either(
            make.all_of([branch, *negations[:index], *negations[index + 1 :]]) for index, branch in enumerate(branches)
        )

    def _compile_not(self, schema: Schema, keyword: str, value: Any) -> Formula:
        return ~self.compile(value)

    def _compile_condition(self, schema: Schema, keyword: str, value: Any) -> Formula:
        if "if" not in schema:
            return TRUE
        return self._if_then_else(*(self.compile(schema.get(part, True)) for part in ("if", "then", "else")))

    def _if_then_else(self, condition: Formula, then: Formula, otherwise: Formula) -> Formula:
        make = self._make
        return make.either([make.all_of([~condition, otherwise]), make.all_of([condition, then])])

    # Keywords for numbers and strings

    def _compile_bound(self, schema: Schema, keyword: str, value: Any) -> Formula:
        # Draft 4 spells an exclusive bound as a flag beside the bound.
        is_exclusive = self.document.draft == 4 and schema.get(f"exclusive{keyword.title()}") is True
        return self._make.atom(keyword, NUMBER, _expect_number(value), is_exclusive)

    def _compile_exclusive_bound(self, schema: Schema, keyword: str, value: Any) -> Formula:
        return self._make.atom(keyword.removeprefix("exclusive").lower(), NUMBER, _expect_number(value), True)

    def _compile_multiple(self, schema: Schema, keyword: str, value: Any) -> Formula:
        if _expect_number(value) <= 0:
            raise _InvalidKeywordError
        return self._make.atom("multiple", NUMBER, value)

    def _compile_pattern_or_format(self, schema: Schema, keyword: str, value: Any) -> Formula:
        return self._make.atom(keyword, STRING, _expect(value, str))

    # Keywords for objects

    def _compile_properties(self, schema: Schema, keyword: str, value: Any) -> Formula:
        make = self._make
        parts = [self._declares(self._covered_names(schema, keyword))]
        for name in sorted(value):
            rule = self.compile(value[name])
            if rule is TRUE:
                continue
            if keyword == "properties":
                parts.append(make.atom("property", OBJECT, name, rule))
            else:
                parts.append(make.atom("each", OBJECT, make.atom("pattern", STRING, name), rule))
        return make.all_of(parts)

    def _compile_additional_properties(self, schema: Schema, keyword: str, value: Any) -> Formula:
        rule = self.compile(value)
        if rule is TRUE:
            return TRUE
        other_names = ~self._all_covered_names(schema)
        declared = TRUE if rule is FALSE else self._declares(other_names)
        return self._make.all_of([self._make.atom("each", OBJECT, other_names, rule), declared])

    def _compile_property_names(self, schema: Schema, keyword: str, value: Any) -> Formula:
        names = self.compile(value)
        return self._make.all_of([self._make.atom("each", OBJECT, ~names, FALSE), self._declares(names)])

    def _compile_required(self, schema: Schema, keyword: str, value: Any) -> Formula:
        return self._has_all(value)

    def _compile_dependencies(self, schema: Schema, keyword: str, value: Any) -> Formula:
        parts = []
        for name, dependency in _expect(value, dict).items():
            then = self._has_all(dependency) if isinstance(dependency, list) else self.compile(dependency)
            parts.append(self._if_then_else(self._is_object_with(name), then, TRUE))
        return self._make.all_of(parts)

    def _has_all(self, names: Any) -> Formula:
        checked = [_expect(name, str) for name in _expect(names, list)]
        return self._make.all_of([self._make.atom("has", OBJECT, name) for name in sorted(checked)])

    def _is_object_with(self, name: str) -> Formula:
        self._budget.spend(10)
        return self._make.all_of([self._make.kinds(OBJECT), self._make.atom("has", OBJECT, name)])

    def _declares(self, names: Formula) -> Formula:
        return TRUE if names is FALSE else self._make.atom("declares", OBJECT, names)

    def _covered_names(self, schema: Schema, keyword: str) -> Formula:
        """A formula for the property names that `properties` or `patternProperties` covers."""
        keys = _expect(schema.get(keyword, {}), dict)
        if keyword == "properties":
            return self._make.one_of_values(keys)
        return self._make.either([self._make.atom("pattern", STRING, pattern) for pattern in sorted(keys)])

    def _all_covered_names(self, schema: Schema) -> Formula:
        by_name = self._covered_names(schema, "properties")
        patterns = sorted(_expect(schema.get("patternProperties", {}), dict))
        return self._make.either([by_name, *(self._make.atom("pattern", STRING, pattern) for pattern in patterns)])

    # Keywords for arrays

    def _compile_items(self, schema: Schema, keyword: str, value: Any) -> Formula:
        make = self._make
        has_prefix_items = "prefixItems" in schema and "prefixItems" in self.document.keywords_in_force(schema)
        tuple_keyword = "prefixItems" if has_prefix_items or self.document.draft == 2020 else "items"
        if keyword == "prefixItems" or (keyword == tuple_keyword and isinstance(value, list)):
            rules = map(self.compile, _expect(value, list))
            return make.all_of([make.atom("item", ARRAY, index, rule) for index, rule in enumerate(rules)])
        tuple_members = schema.get(tuple_keyword)
        if isinstance(tuple_members, list):
            return make.atom("items_from", ARRAY, len(tuple_members), self.compile(value))
        return TRUE if keyword == "additionalItems" else make.atom("items_from", ARRAY, 0, self.compile(value))

    def _compile_unique_items(self, schema: Schema, keyword: str, value: Any) -> Formula:
        return self._make.atom("unique", ARRAY) if _expect(value, bool) else TRUE

    def _compile_contains(self, schema: Schema, keyword: str, value: Any) -> Formula:
        make = self._make
        schema = self._keep_in_force(schema)
        if "contains" not in schema:
            return TRUE
        rule = self.compile(schema["contains"])
        enough = make.atom("contains", ARRAY, rule, _expect_count(schema.get("minContains", 1)))
        if "maxContains" not in schema:
            return enough
        too_many = make.atom("contains", ARRAY, rule, _expect_count(schema["maxContains"]) + 1)
        return make.all_of([enough, ~make.all_of([make.kinds(ARRAY), too_many])])

    def _keep_in_force(self, schema: Schema) -> Schema:
        return {keyword: schema[keyword] for keyword in self.document.keywords_in_force(schema)}

    # `unevaluatedProperties` and `unevaluatedItems`

    def _compile_unevaluated(self, schema: Schema, keyword: str, value: Any) -> Formula:
        """One case for each set of conditional subschemas that may hold, and so may evaluate some members."""
        make = self._make
        rule = self.compile(value)
        parts_by_condition: dict[Formula, list[Schema]] = {TRUE: []}
        for condition, part in self._list_in_place_schemas(schema):
            in_force = self._keep_in_force(part)
            if part is schema:
                del in_force[keyword]
            parts_by_condition.setdefault(condition, []).append(in_force)
            if len(parts_by_condition) > _MOST_CONDITIONS + 1:
                raise UndecidedError
        unconditional = parts_by_condition.pop(TRUE)
        constrain_rest = self._unevaluated_items if keyword == "unevaluatedItems" else self._unevaluated_properties
        cases = []
        for size in range(len(parts_by_condition) + 1):
            for conditions in combinations(parts_by_condition, size):
                parts = unconditional + [part for condition in conditions for part in parts_by_condition[condition]]
                self._budget.spend(3 * len(parts))
                cases.append(make.all_of([*conditions, constrain_rest(parts, rule)]))
        declared = TRUE if keyword == "unevaluatedItems" or rule in (TRUE, FALSE) else self._declares(TRUE)
        return make.all_of([make.either(cases), declared])

    def _unevaluated_properties(self, parts: list[Schema], rule: Formula) -> Formula:
        """A formula by which the properties that none of `parts` evaluates satisfy the rule."""
        if any("unevaluatedProperties" in part or "additionalProperties" in part for part in parts):
            return TRUE
        evaluated = self._make.either(map(self._all_covered_names, parts))
        return self._make.atom("each", OBJECT, ~evaluated, rule)

    def _unevaluated_items(self, parts: list[Schema], rule: Formula) -> Formula:
        """A formula by which the items that none of `parts` evaluates satisfy the rule."""
        if self.document.draft < 2020 and any("contains" in part or "items" in part for part in parts):
            raise UndecidedError
        if any("unevaluatedItems" in part or "items" in part for part in parts):
            return TRUE
        start = max(len(_expect(part.get("prefixItems", []), list)) for part in parts)
        contained = [self.compile(part["contains"]) for part in parts if "contains" in part]
        return self._make.atom("items_from", ARRAY, start, self._make.either([rule, *contained]))

    def _list_in_place_schemas(self, root: Schema) -> Iterator[tuple[Formula, Schema]]:
        """The schema objects that apply to the same value as `root`, each with the condition on which it applies."""
        seen: set[tuple[Formula, int]] = set()
        pending: list[tuple[Formula, Any]] = [(TRUE, root)]
        while pending:
            condition, schema = pending.pop()
            self._budget.spend(10)
            if not isinstance(schema, dict) or (condition, id(schema)) in seen:
                continue
            seen.add((condition, id(schema)))
            yield condition, schema
            for inner_condition, inner in reversed(self._list_in_place_children(schema)):
                pending.append((self._make.all_of([condition, inner_condition]), inner))

    def _list_in_place_children(self, schema: Schema) -> list[tuple[Formula, Any]]:
        children = [(TRUE, branch) for branch in as_list(schema.get("allOf", []))]
        for keyword in sorted(self.document.keywords_in_force(schema).intersection(REFERENCES)):
            target = self.document.target(schema, keyword)
            if target is None:
                raise UndecidedError
            children.append((TRUE, target))
        for keyword in UNIONS:
            children += [(self.compile(branch), branch) for branch in as_list(schema.get(keyword, []))]
        for name, dependent in _expect(schema.get("dependentSchemas", {}), dict).items():
            children.append((self._is_object_with(name), dependent))
        if "if" in schema:
            condition = self.compile(schema["if"])
            children += [(condition, schema["if"]), (condition, schema.get("then")), (~condition, schema.get("else"))]
        return children


# Each method is given the schema object, the keyword and the keyword's value.
_KEYWORD_COMPILERS: dict[str, Callable[[SchemaCompiler, Schema, str, Any], Formula]] = {
    keyword: method
    for keywords, method in {
        ("type",): SchemaCompiler._compile_type,
        ("enum", "const"): SchemaCompiler._compile_enum,
        tuple(_SIZE_KEYWORDS): SchemaCompiler._compile_size,
        REFERENCES: SchemaCompiler._compile_reference,
        COMBINATIONS: SchemaCompiler._compile_combination,
        ("not",): SchemaCompiler._compile_not,
        ("if", "then", "else"): SchemaCompiler._compile_condition,
        ("minimum", "maximum"): SchemaCompiler._compile_bound,
        ("exclusiveMinimum", "exclusiveMaximum"): SchemaCompiler._compile_exclusive_bound,
        ("multipleOf",): SchemaCompiler._compile_multiple,
        ("pattern", "format"): SchemaCompiler._compile_pattern_or_format,
        ("properties", "patternProperties"): SchemaCompiler._compile_properties,
        ("additionalProperties",): SchemaCompiler._compile_additional_properties,
        ("propertyNames",): SchemaCompiler._compile_property_names,
        ("required",): SchemaCompiler._compile_required,
        ("dependencies", "dependentRequired", "dependentSchemas"): SchemaCompiler._compile_dependencies,
        ("items", "prefixItems", "additionalItems"): SchemaCompiler._compile_items,
        ("uniqueItems",): SchemaCompiler._compile_unique_items,
        ("contains", "minContains", "maxContains"): SchemaCompiler._compile_contains,
        ("unevaluatedProperties", "unevaluatedItems"): SchemaCompiler._compile_unevaluated,
    }.items()
    for keyword in keywords
}


def _expect(value: Any, expected: type) -> Any:
    if type(value) is not expected:
        raise _InvalidKeywordError
    return value


def _expect_number(value: Any) -> float:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise _InvalidKeywordError


def _expect_count(value: Any) -> int:
    if _expect_number(value) < 0 or value != int(value):
        raise _InvalidKeywordError
    return int(value)
