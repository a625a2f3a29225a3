"""The logic that schemas compile to, and whether a value satisfies a formula.

| op | args | holds when |
|---|---|---|
| `all`, `any`, `not` | formulas | as named |
| `either` | formulas | as `any`, but the branches do not pool the properties that they declare |
| `ref` | a formula, set afterwards | that formula holds; this closes a cycle |
| `kinds` | a set of kinds | the value has one of the kinds |
| `among` | a set of (kind, scalar) pairs | the value is one of the scalars |
| `opaque` | what tells it from others | unknown: it stands for what could not be compiled |
| `declares` | a formula for names | always; it says which properties a sender may send |
| `format` | a name | always; it only guides the choice of a witness |

The rest constrain only some kinds of value, and hold for a value of any other kind:

| op | args | holds when |
|---|---|---|
| `minimum`, `maximum` | a number, and whether it is exclusive | as named |
| `multiple` | a number | the value is a multiple of it |
| `min_size`, `max_size` | n | the string, array or object has at least, or at most, that length |
| `pattern` | a regular expression | it is found in the string |
| `has` | a name | the property is there |
| `property` | a name, a formula | the property is absent or satisfies the formula |
| `each` | two formulas | every property whose name satisfies the first has a value that satisfies the second |
| `item`, `items_from` | an index, a formula | that item, or each item from there on, satisfies the formula |
| `contains` | a formula, n | at least n items satisfy the formula |
| `unique` | none | no two items are equal |

An atom is a formula with any op but `all`, `any`, `either`, `not` and `ref`.
"""

import math
from collections.abc import Iterable
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.instances import all_distinct, is_multiple, value_kind
from crux_local.catalog.json_schema.patterns import matches
from crux_local.catalog.json_schema.validation import walk_value

# The kinds of value, in the order that makes the plainest witness. A `fraction` is a number that is not an integer.
KINDS = ("string", "integer", "fraction", "boolean", "object", "array", "null")
EVERY_KIND = frozenset(KINDS)
NUMBER = frozenset({"integer", "fraction"})
STRING = frozenset({"string"})
OBJECT = frozenset({"object"})
ARRAY = frozenset({"array"})

# The ops that join any number of formulas.
CONNECTIVES = ("all", "any", "either")


class Formula:
    """Formulas are compared by identity, since `FormulaFactory` makes equal formulas the same object."""

    __slots__ = ("_negation", "applies_to", "args", "op")

    def __init__(self, op: str, args: tuple[Any, ...] = (), applies_to: frozenset[str] = EVERY_KIND) -> None:
        self.op = op
        self.args = args
        # The kinds of value that it constrains.
        self.applies_to = applies_to
        self._negation: Formula | None = None

    def __invert__(self) -> "Formula":
        if self._negation is None:
            self._negation = Formula("not", (self,))
            self._negation._negation = self
        return self._negation


TRUE = Formula("all")
FALSE = ~TRUE


class FormulaFactory:
    """Makes formulas that are simplified and shared, so that what two schemas have in common cancels at once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._formulas: dict[Any, Formula] = {}

    def atom(self, op: str, applies_to: frozenset[str], *args: Any) -> Formula:
        key = (op, applies_to, args)
        formula = self._formulas.get(key)
        if formula is None:
            formula = self._formulas[key] = Formula(op, args, applies_to)
        return formula

    def kinds(self, kinds: frozenset[str]) -> Formula:
        return TRUE if kinds == EVERY_KIND else self.atom("kinds", EVERY_KIND, kinds)

    def all_of(self, parts: Iterable[Formula]) -> Formula:
        return self._join("all", parts, neutral=TRUE)

    def any_of(self, parts: Iterable[Formula]) -> Formula:
        return self._join("any", parts, neutral=FALSE)

    def either(self, parts: Iterable[Formula]) -> Formula:
        return self._join("either", parts, neutral=FALSE)

    def one_of_values(self, values: Iterable[Any]) -> Formula:
        scalars = set()
        containers = []
        for value in values:
            kind = value_kind(value)
            if kind == "object":
                containers.append(self._equals_object(value))
            elif kind == "array":
                containers.append(self._equals_array(value))
            elif kind == "fraction" and not math.isfinite(value):
                raise UndecidedError
            else:
                scalars.add((kind, value))
        among = self._among(frozenset(scalars))
        return self.either([among, *containers]) if containers else among

    def _join(self, op: str, parts: Iterable[Formula], neutral: Formula) -> Formula:
        distinct = dict.fromkeys(parts)
        distinct.pop(neutral, None)
        if op == "all" and FALSE in distinct:
            return FALSE
        if len(distinct) < 2:
            return next(iter(distinct), neutral)
        if len(distinct) >= 8:
            self._budget.spend(len(distinct) // 2)
        if op != "all" and all(part.op == "among" for part in distinct):
            return self._among(frozenset().union(*(part.args[0] for part in distinct)))
        key = (op, frozenset(distinct))
        formula = self._formulas.get(key)
        if formula is None:
            formula = self._formulas[key] = Formula(op, tuple(distinct))
        return formula

    def _among(self, scalars: frozenset[tuple[str, Any]]) -> Formula:
        self._budget.spend(len(scalars) // 2)
        return self.atom("among", EVERY_KIND, scalars) if scalars else FALSE

    def _equals_object(self, value: dict[str, Any]) -> Formula:
        self._budget.spend(10 + 5 * len(value))
        present = [self.atom("has", OBJECT, name) for name in value]
        equal = [self.atom("property", OBJECT, name, self.one_of_values([member])) for name, member in value.items()]
        return self.all_of([self.kinds(OBJECT), self.atom("max_size", OBJECT, len(value)), *present, *equal])

    def _equals_array(self, value: list[Any]) -> Formula:
        self._budget.spend(10 + 5 * len(value))
        sizes = [self.atom("max_size", ARRAY, len(value)), self.atom("min_size", ARRAY, len(value))]
        equal = [self.atom("item", ARRAY, index, self.one_of_values([item])) for index, item in enumerate(value)]
        return self.all_of([self.kinds(ARRAY), *sizes, *equal])


def holds(formula: Formula, value: Any, budget: Budget) -> bool:
    """Whether the value satisfies the formula. Raises `UndecidedError` where that depends on something opaque."""
    return _Evaluation(budget).holds(formula, value)


class _Evaluation:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # By formula and the `id` of the value. Formulas and values both share their parts, so without this the work
        # would double with each definition that uses the next one twice.
        self._results: dict[tuple[Formula, int], bool] = {}

    def holds(self, formula: Formula, value: Any) -> bool:
        self._budget.spend()
        kind = value_kind(value)
        if kind not in formula.applies_to:
            return True
        args = formula.args
        match formula.op:
            case "all" | "any" | "either":
                key = (formula, id(value))
                if key not in self._results:
                    combine = all if formula.op == "all" else any
                    self._results[key] = combine(self.holds(part, value) for part in args)
                return self._results[key]
            case "not":
                return not self.holds(args[0], value)
            case "kinds":
                return kind in args[0]
            case "property":
                name, rule = args
                return name not in value or self.holds(rule, value[name])
            case "has":
                return args[0] in value
            case "declares" | "format":
                return True
            case "among":
                return kind not in ("object", "array") and (kind, value) in args[0]
            case "ref":
                return self.holds(args[0], value)
            case "minimum":
                limit, is_exclusive = args
                return bool(value > limit if is_exclusive else value >= limit)
            case "maximum":
                limit, is_exclusive = args
                return bool(value < limit if is_exclusive else value <= limit)
            case "multiple":
                return is_multiple(value, args[0])
            case "min_size":
                return bool(len(value) >= args[0])
            case "max_size":
                return bool(len(value) <= args[0])
            case "pattern":
                return matches(args[0], value, self._budget)
            case "each":
                names, rule = args
                return all(self.holds(rule, value[name]) for name in value if self.holds(names, name))
            case "item":
                index, rule = args
                return len(value) <= index or self.holds(rule, value[index])
            case "items_from":
                start, rule = args
                return all(self.holds(rule, value[index]) for index in range(start, len(value)))
            case "contains":
                rule, least = args
                return bool(sum(self.holds(rule, item) for item in value) >= least)
            case "unique":
                walk_value(value, self._budget)  # This pays for comparing the items.
                return all_distinct(value)
        raise UndecidedError
