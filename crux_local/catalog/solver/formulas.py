"""The logic that schemas compile to.

| op | args | holds when |
|---|---|---|
| `all`, `any`, `not` | formulas | as named |
| `either` | formulas | as `any`, but branches do not pool the properties that they declare |
| `ref` | a formula, set late | that holds; this closes a cycle |
| `kinds`, `among` | a set | the value has one of the kinds; is one of the (kind, scalar) pairs |
| `opaque` | an identity | nobody can say |
| `declares`, `format` | key formula; name | always; they guide the search |

The rest hold for any value outside their family:

| op | args | holds when |
|---|---|---|
| `minimum`, `maximum`, `multiple` | number, and whether exclusive | as named |
| `min_size`, `max_size` | n | the string, array or object has at least, or at most, that length |
| `pattern` | text | it is found in the string |
| `has`, `property` | name, and formula | the property is there; it is absent or satisfies the formula |
| `each` | key formula, formula | every property whose name satisfies the first satisfies the second |
| `item`, `items_from` | index, formula | that item, or each from there on, satisfies the formula |
| `contains`, `unique` | formula and n | at least n items satisfy it; no two items are equal |
"""

import math
from collections.abc import Iterable
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.instances import all_distinct, is_multiple, kind_of
from crux_local.catalog.json_schema.patterns import matches

# In the order that makes the plainest witness. A `fraction` is a number that is not an integer.
KINDS = ("string", "integer", "fraction", "boolean", "object", "array", "null")
NUMBER, STRING = frozenset({"integer", "fraction"}), frozenset({"string"})
OBJECT, ARRAY = frozenset({"object"}), frozenset({"array"})
EVERY_KIND = frozenset(KINDS)


class Formula:
    """Compared by identity: `Formulas` makes equal ones the same object."""

    __slots__ = ("_negated", "args", "family", "op")

    def __init__(self, op: str, args: tuple[Any, ...] = (), family: frozenset[str] = EVERY_KIND) -> None:
        self.op, self.args, self.family = op, args, family
        self._negated: Formula | None = None

    def __invert__(self) -> "Formula":
        if self._negated is None:
            self._negated = Formula("not", (self,))
            self._negated._negated = self
        return self._negated


TRUE = Formula("all")
FALSE = ~TRUE


class Formulas:
    """Builds formulas, simplified and shared, so that what two schemas have in common cancels at once."""

    def __init__(self) -> None:
        self._made: dict[Any, Formula] = {}

    def atom(self, op: str, family: frozenset[str], *args: Any) -> Formula:
        key = (op, family, args)
        return self._made.get(key) or self._made.setdefault(key, Formula(op, args, family))

    def kinds(self, kinds: frozenset[str]) -> Formula:
        return TRUE if kinds == EVERY_KIND else self.atom("kinds", EVERY_KIND, kinds)

    def all_of(self, parts: Iterable[Formula]) -> Formula:
        return self._join("all", parts, TRUE)

    def any_of(self, parts: Iterable[Formula]) -> Formula:
        return self._join("any", parts, FALSE)

    def either(self, parts: Iterable[Formula]) -> Formula:
        return self._join("either", parts, FALSE)

    def _join(self, op: str, parts: Iterable[Formula], neutral: Formula) -> Formula:
        kept = dict.fromkeys(parts)
        kept.pop(neutral, None)
        if op == "all" and FALSE in kept:
            return FALSE
        if len(kept) < 2:
            return next(iter(kept), neutral)
        if op != "all" and all(part.op == "among" for part in kept):
            return self._among(frozenset().union(*(part.args[0] for part in kept)))
        key = (op, frozenset(kept))
        return self._made.get(key) or self._made.setdefault(key, Formula(op, tuple(kept)))

    def _among(self, pairs: frozenset[tuple[str, Any]]) -> Formula:
        return self.atom("among", EVERY_KIND, pairs) if pairs else FALSE

    def one_of_values(self, values: Iterable[Any]) -> Formula:
        scalars, containers = [], []
        for value in values:
            if isinstance(value, dict | list):
                containers.append(self._container(value))
            elif isinstance(value, float) and not math.isfinite(value):
                raise UndecidedError
            else:
                scalars.append((kind_of(value), value))
        return self.either([self._among(frozenset(scalars)), *containers])

    def _container(self, value: dict[str, Any] | list[Any]) -> Formula:
        if isinstance(value, dict):
            family, op, members = OBJECT, "property", list[tuple[Any, Any]](value.items())
            present = [self.atom("has", OBJECT, name) for name in value]
        else:
            family, op, members = ARRAY, "item", list(enumerate(value))
            present = [self.atom("min_size", ARRAY, len(value))]
        equal = [self.atom(op, family, key, self.one_of_values([each])) for key, each in members]
        return self.all_of([self.kinds(family), self.atom("max_size", family, len(value)), *present, *equal])


# Whether a value satisfies a formula.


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
    raise UndecidedError
