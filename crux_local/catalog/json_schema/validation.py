"""Validates a value with `jsonschema`, within a budget and without fetching any reference."""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.patterns import matches

if TYPE_CHECKING:
    from jsonschema import ValidationError

# `jsonschema` calls a check for each keyword, with the validator, the keyword's value, the instance and the schema.
KeywordCheck = Callable[[Any, Any, Any, Any], Any]
# Given the standard checks of a draft by keyword, it returns those to use in their place.
KeywordOverrides = Callable[[dict[str, KeywordCheck]], dict[str, KeywordCheck]]

# `jsonschema` has no way to pass anything of ours to a check, so these are context variables.
_budget: ContextVar[Budget] = ContextVar("budget")
# Whether a reference held for a value, by the `id` of the schema object that has it and the `id` of the value.
_reference_results: ContextVar[dict[tuple[int, int], bool]] = ContextVar("reference_results")
# `jsonschema` takes about this many steps' time to look up a reference.
_STEPS_A_REFERENCE = 40


class BoundedValidator:
    def __init__(self, document: SchemaDocument, overrides: KeywordOverrides = dict) -> None:
        self._document = document
        self._validator_class = _make_validator_class(document.draft, overrides)
        self._has_pattern_properties = any("patternProperties" in schema for schema in document.reachable.values())
        self._validator: Any = None

    def errors(self, value: Any, budget: Budget) -> Iterator["ValidationError"]:
        """Raises `BudgetExhaustedError` or `UndecidedError`, and almost anything else if the schema is invalid."""
        from referencing import Registry

        _budget.set(budget)
        if self._validator is None or self._has_pattern_properties:
            # With a registry of its own, `jsonschema` fetches no reference.
            self._validator = self._validator_class(self._make_safe_schema(value, budget), registry=Registry())
        yield from self._validator.iter_errors(value)

    def _make_safe_schema(self, value: Any, budget: Budget) -> Any:
        """The schema without what would take `jsonschema` outside the budget.

        `$schema` would switch it back to a standard validator, and it runs the patterns of `patternProperties` itself,
        with no time limit.
        """
        root = self._document.root
        if self._has_pattern_properties:
            return self._copy_safely(root, collect_property_names(value, budget), budget)
        if any("$schema" in schema for schema in self._document.reachable.values() if schema is not root):
            return self._copy_safely(root, set(), budget)
        return _without_draft(root) if isinstance(root, dict) else root

    def _copy_safely(self, node: Any, names: set[str], budget: Budget) -> Any:
        if isinstance(node, list):
            return [self._copy_safely(member, names, budget) for member in node]
        if not isinstance(node, dict):
            return node
        copy = {key: self._copy_safely(member, names, budget) for key, member in node.items()}
        if id(node) not in self._document.reachable:
            return copy
        if "patternProperties" in copy:
            copy["patternProperties"] = _replace_patterns_with_names(copy["patternProperties"], names, budget)
        return _without_draft(copy)


def accepts(document: SchemaDocument, value: Any, budget: Budget) -> bool:
    """Raises what `BoundedValidator.errors` raises."""
    token = _reference_results.set({})
    try:
        return next(BoundedValidator(document, _check_each_reference_once).errors(value, budget), None) is None
    finally:
        _reference_results.reset(token)


def collect_property_names(value: Any, budget: Budget) -> set[str]:
    """The names of the properties at any depth of a value."""
    return {name for part in walk_value(value, budget) if isinstance(part, dict) for name in part}


def walk_value(value: Any, budget: Budget) -> list[Any]:
    """The value and everything inside it. It spends in proportion to the length of the value's JSON.

    That length can be vast for a value of the solver's, which can hold one object in many places.
    """
    parts = [value]
    for part in parts:
        if isinstance(part, str):
            budget.spend(1 + len(part) // 16)
        elif isinstance(part, dict | list):
            budget.spend(1 + len(part))
            parts += part.values() if isinstance(part, dict) else part
    return parts


def _without_draft(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}


def _replace_patterns_with_names(by_pattern: dict[str, Any], names: set[str], budget: Budget) -> dict[str, Any]:
    """Each pattern becomes one that lists the names which it matches."""
    replaced = {}
    for number, (pattern, schema) in enumerate(by_pattern.items()):
        alternatives = [rf"{re.escape(name)}\Z" for name in names if matches(pattern, name, budget)]
        budget.spend(len(alternatives) * (100 + len(names) // 100))
        # This never matches. It keeps apart two patterns that match the same names.
        alternatives.append(f"(?!){number}")
        replaced[f"^(?:{'|'.join(alternatives)})"] = schema
    return replaced


@cache
def _make_validator_class(draft: int, overrides: KeywordOverrides) -> Any:
    import jsonschema

    draft_name = {2019: "201909", 2020: "202012"}.get(draft, draft)
    standard = getattr(jsonschema, f"Draft{draft_name}Validator")

    def check_pattern(_validator: Any, pattern: str, instance: Any, _schema: Any) -> Iterator[Exception]:
        if isinstance(instance, str) and not matches(pattern, instance, _budget.get()):
            yield jsonschema.ValidationError(f"{instance[:100]!r} does not match {pattern!r}")

    checks = {**standard.VALIDATORS, "pattern": check_pattern}
    metered_checks = {keyword: _meter(check) for keyword, check in (checks | overrides(checks)).items()}
    return jsonschema.validators.extend(standard, metered_checks)  # type: ignore[no-untyped-call]


def _meter(check: KeywordCheck) -> KeywordCheck:
    def metered_check(validator: Any, rule: Any, instance: Any, schema: Any) -> Any:
        _budget.get().spend(2 + len(rule) // 8 if isinstance(rule, (list, dict)) else 2)
        return check(validator, rule, instance, schema)

    return metered_check


def _check_each_reference_once(standard: dict[str, KeywordCheck]) -> dict[str, KeywordCheck]:
    """Where each definition uses the next one twice, the checks would otherwise double with each definition."""
    from jsonschema import ValidationError

    def check_reference(validator: Any, address: str, instance: Any, schema: Any) -> Iterator[Exception]:
        results = _reference_results.get()
        key = (id(schema), id(instance))
        if key not in results:
            _budget.get().spend(_STEPS_A_REFERENCE)
            errors = standard["$ref"](validator, address, instance, schema)
            results[key] = next(iter(errors), None) is None
        if not results[key]:
            yield ValidationError(f"does not fit {address}")

    return {"$ref": check_reference}
