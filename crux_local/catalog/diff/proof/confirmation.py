"""A second opinion on a witness, from `jsonschema` on the schema as the server wrote it."""

import re
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

from crux_local.catalog.diff.proof.budget import Budget
from crux_local.catalog.diff.proof.compiler import Compiler
from crux_local.catalog.diff.proof.patterns import matches

_budget: ContextVar[Budget] = ContextVar("budget")


@cache
def _validator_class(draft: int) -> Any:
    import jsonschema

    name = {2019: "201909", 2020: "202012"}.get(draft, draft)
    standard = getattr(jsonschema, f"Draft{name}Validator")

    def pattern(_validator: Any, text: str, instance: Any, _schema: Any) -> Iterator[Exception]:
        if isinstance(instance, str) and not matches(text, instance, _budget.get()):
            yield jsonschema.ValidationError("does not match")

    def metered(check: Any) -> Any:
        def run(*arguments: Any) -> Any:
            _budget.get().spend(2)
            return check(*arguments)

        return run

    checks = {**standard.VALIDATORS, "pattern": pattern}
    return jsonschema.validators.extend(standard, {name: metered(check) for name, check in checks.items()})  # type: ignore[no-untyped-call]


def _property_names(value: Any, budget: Budget) -> set[str]:
    """Walking the value also refuses one that is too large to show."""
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


def _defused(node: Any, compiler: Compiler, names: set[str], budget: Budget) -> Any:
    """A copy on which `jsonschema` runs no pattern of the server's: it would do so without a time limit."""
    if isinstance(node, list):
        return [_defused(each, compiler, names, budget) for each in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _defused(each, compiler, names, budget) for key, each in node.items()}
    if id(node) in compiler.compiled:
        copy.pop("$schema", None)  # it would switch back to a standard validator
        if "patternProperties" in copy:
            literal = {}
            for number, (pattern, schema) in enumerate(copy["patternProperties"].items()):
                matching = [rf"^{re.escape(name)}\Z" for name in names if matches(pattern, name, budget)]
                literal["|".join([*matching, f"(?!){number}"])] = schema
            copy["patternProperties"] = literal
    return copy


def accepts(compiler: Compiler, value: Any, budget: Budget) -> bool | None:
    """Whether the compiler's schema accepts the value, or None if `jsonschema` cannot say."""
    from referencing import Registry

    _budget.set(budget)
    try:
        schema = _defused(compiler.document.root, compiler, _property_names(value, budget), budget)
        # With a registry of its own, `jsonschema` fetches no reference.
        return bool(_validator_class(compiler.document.draft)(schema, registry=Registry()).is_valid(value))
    except Exception:  # an invalid schema makes it raise almost anything
        return None
