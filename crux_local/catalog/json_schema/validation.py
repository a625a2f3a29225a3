"""`jsonschema` on a schema as a server wrote it, with bounded work and nothing fetched."""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.patterns import matches

if TYPE_CHECKING:
    from jsonschema import ValidationError

# Called as `jsonschema` calls a keyword: with the validator, the keyword's value, the instance and the schema.
KeywordCheck = Callable[[Any, Any, Any, Any], Any]
# Given the standard keywords of a draft, those to use in their place.
Dialect = Callable[[dict[str, KeywordCheck]], dict[str, KeywordCheck]]

_budget: ContextVar[Budget] = ContextVar("budget")
# Whether a reference held for a value, by the `id` of the schema object that has it and the `id` of the value.
_outcomes: ContextVar[dict[tuple[int, int], bool]] = ContextVar("outcomes")
# `jsonschema` takes about this many steps' time to look a reference up.
_STEPS_A_REFERENCE = 40


@cache
def _validator_class(draft: int, dialect: Dialect) -> Any:
    import jsonschema

    name = {2019: "201909", 2020: "202012"}.get(draft, draft)
    standard = getattr(jsonschema, f"Draft{name}Validator")

    def pattern(_validator: Any, text: str, instance: Any, _schema: Any) -> Iterator[Exception]:
        if isinstance(instance, str) and not matches(text, instance, _budget.get()):
            yield jsonschema.ValidationError(f"{instance[:100]!r} does not match {text!r}")

    def metered(check: KeywordCheck) -> KeywordCheck:
        def run(validator: Any, rule: Any, instance: Any, schema: Any) -> Any:
            _budget.get().spend(2 + len(rule) // 8 if isinstance(rule, list | dict) else 2)
            return check(validator, rule, instance, schema)

        return run

    checks = {**standard.VALIDATORS, "pattern": pattern}
    checks = checks | dialect(checks)
    return jsonschema.validators.extend(standard, {name: metered(check) for name, check in checks.items()})  # type: ignore[no-untyped-call]


def property_names(value: Any, budget: Budget) -> set[str]:
    """Those at any depth. It spends in proportion to the value's size."""
    names: set[str] = set()
    pending = [value]
    while pending:
        each = pending.pop()
        budget.spend(1 + len(each) // 16 if isinstance(each, str) else 1)
        if isinstance(each, dict):
            names.update(each)
            pending += each.values()
        elif isinstance(each, list):
            pending += each
    return names


def accepts(document: SchemaDocument, value: Any, budget: Budget) -> bool:
    """Raises as `Validator.errors` does."""
    token = _outcomes.set({})
    try:
        return next(BoundedValidator(document, _each_reference_once).errors(value, budget), None) is None
    finally:
        _outcomes.reset(token)


def _each_reference_once(standard: dict[str, KeywordCheck]) -> dict[str, KeywordCheck]:
    """Definitions that each use the next one twice would otherwise be checked a number of times that doubles."""
    from jsonschema import ValidationError

    def reference(validator: Any, address: str, value: Any, schema: Any) -> Iterator[Exception]:
        outcomes, key = _outcomes.get(), (id(schema), id(value))
        if key not in outcomes:
            _budget.get().spend(_STEPS_A_REFERENCE)
            outcomes[key] = next(iter(standard["$ref"](validator, address, value, schema)), None) is None
        if not outcomes[key]:
            yield ValidationError(f"does not fit {address}")

    return {"$ref": reference}


class BoundedValidator:
    def __init__(self, document: SchemaDocument, dialect: Dialect = dict) -> None:
        self._document, self._class = document, _validator_class(document.draft, dialect)
        self._depends_on_names = any("patternProperties" in each for each in document.reachable.values())
        self._ready: Any = None

    def errors(self, value: Any, budget: Budget) -> Iterator["ValidationError"]:
        """Raises `Exhausted` or `Undecided`; and almost anything else if the schema is invalid."""
        from referencing import Registry

        _budget.set(budget)
        if self._ready is None or self._depends_on_names:
            names = property_names(value, budget) if self._depends_on_names else set()
            # With a registry of its own, `jsonschema` fetches no reference.
            self._ready = self._class(self._defused(self._document.root, names, budget), registry=Registry())
        yield from self._ready.iter_errors(value)

    def _defused(self, node: Any, names: set[str], budget: Budget) -> Any:
        """A copy on which `jsonschema` runs no pattern of the server's: it would do so without a time limit."""
        if isinstance(node, list):
            return [self._defused(each, names, budget) for each in node]
        if not isinstance(node, dict):
            return node
        copy = {key: self._defused(each, names, budget) for key, each in node.items()}
        if id(node) in self._document.reachable:
            copy.pop("$schema", None)  # it would switch back to a standard validator
            if "patternProperties" in copy:
                literal = {}
                for number, (pattern, schema) in enumerate(copy["patternProperties"].items()):
                    matching = [rf"{re.escape(name)}\Z" for name in names if matches(pattern, name, budget)]
                    budget.spend(len(matching) * (100 + len(names) // 100))
                    literal[f"^(?:{'|'.join([*matching, f'(?!){number}'])})"] = schema
                copy["patternProperties"] = literal
        return copy
