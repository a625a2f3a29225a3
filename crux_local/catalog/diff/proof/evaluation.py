"""Whether a value satisfies a formula."""

from typing import Any

from crux_local.catalog.diff.proof.budget import Budget, Undecided
from crux_local.catalog.diff.proof.formulas import Formula, exact, kind_of
from crux_local.catalog.diff.proof.patterns import matches


def _identity(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((name, _identity(each)) for name, each in value.items())
    return ("array", *map(_identity, value)) if isinstance(value, list) else (kind_of(value), value)


def all_distinct(values: list[Any]) -> bool:
    return len(set(map(_identity, values))) == len(values)


def is_multiple(value: float, step: float) -> bool:
    return exact(value) % exact(step) == 0


def holds(formula: Formula, value: Any, budget: Budget) -> bool:
    """Raises `Undecided` where that depends on something opaque."""
    budget.spend()
    kind, args = kind_of(value), formula.args
    if kind not in formula.family:
        return True
    match formula.op:
        case "all":
            return all(holds(part, value, budget) for part in args)
        case "not":
            return not holds(args[0], value, budget)
        case "kinds":
            return kind in args[0]
        case "property":
            return args[0] not in value or holds(args[1], value[args[0]], budget)
        case "has":
            return args[0] in value
        case "declares" | "format":
            return True
        case "any" | "either":
            return any(holds(part, value, budget) for part in args)
        case "among":
            return not isinstance(value, dict | list) and (kind, value) in args[0]
        case "ref":
            return holds(args[0], value, budget)
        case "minimum":
            return bool(value > args[0] if args[1] else value >= args[0])
        case "maximum":
            return bool(value < args[0] if args[1] else value <= args[0])
        case "multiple":
            return is_multiple(value, args[0])
        case "min_size":
            return bool(len(value) >= args[0])
        case "max_size":
            return bool(len(value) <= args[0])
        case "pattern":
            return matches(args[0], value, budget)
        case "each":
            return all(holds(args[1], value[key], budget) for key in value if holds(args[0], key, budget))
        case "item":
            return len(value) <= args[0] or holds(args[1], value[args[0]], budget)
        case "items_from":
            return all(holds(args[1], item, budget) for item in value[args[0] :])
        case "contains":
            return bool(sum(holds(args[0], item, budget) for item in value) >= args[1])
        case "unique":
            budget.spend(len(value))
            return all_distinct(value)
    raise Undecided
