"""What the search and the builders of each kind of value hand to each other: goals, atoms and solutions."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.solver.formulas import KINDS, Formula, FormulaFactory

# Formulas that must all hold, each with whether it comes from the sender's schema. The sender sends only the
# properties that its own formulas declare.
Goals = dict[Formula, bool]

# No witness holds a longer string or array.
LONGEST_WITNESS_PART = 1_100_000


class Solution(NamedTuple):
    """A value that meets some goals. A search returns None instead where it has shown that there is no such value."""

    value: Any
    # If false, the value means nothing. The goals were merely not shown to be impossible.
    is_sure: bool = True


UNSURE = Solution(None, is_sure=False)


class Search(Protocol):
    """What the builders of objects and arrays need from the solver, which imports them."""

    make: FormulaFactory
    budget: Budget

    def solve(self, goals: Goals, kinds: Iterable[str] = KINDS) -> Solution | None: ...


def best_solution(results: Iterable[Solution | None]) -> Solution | None:
    """The first sure solution, or else the first unsure solution. None means that every case is impossible."""
    unsure = None
    for result in results:
        if result and result.is_sure:
            return result
        if unsure is None:
            unsure = result
    return unsure


def merge_goals(*all_goals: Goals) -> Goals:
    merged: Goals = {}
    for goals in all_goals:
        for formula, is_senders in goals.items():
            merged[formula] = is_senders or merged.get(formula, False)
    return merged


class AssumedAtoms:
    """The atoms that must hold, and those that must fail, for one value of a known kind.

    Given an op, the methods return the `args` of each atom that has it.
    """

    def __init__(self, assumed: Goals, kind: str) -> None:
        self.kind = kind
        self._assumed = assumed
        self._holding: dict[str, list[Formula]] = {}
        self._failing: dict[str, list[tuple[Any, ...]]] = {}
        for formula in assumed:
            if formula.op == "not":
                atom = formula.args[0]
                self._failing.setdefault(atom.op, []).append(atom.args)
            elif kind in formula.applies_to:
                self._holding.setdefault(formula.op, []).append(formula)

    def holding(self, op: str) -> list[tuple[Any, ...]]:
        if op not in self._holding:
            return []
        return [atom.args for atom in self._holding[op]]

    def holding_with_origin(self, op: str) -> list[tuple[Any, ...]]:
        """After the `args` comes whether the atom is from the sender's schema."""
        if op not in self._holding:
            return []
        return [(*atom.args, self._assumed[atom]) for atom in self._holding[op]]

    def failing(self, op: str) -> list[tuple[Any, ...]]:
        return self._failing.get(op, [])

    def excluded_values(self) -> set[Any]:
        return {value for (scalars,) in self.failing("among") for kind, value in scalars if kind == self.kind}

    def size_range(self) -> tuple[int, float]:
        """The least and the most that the length of a string, an array or an object may be."""
        least = 0
        most = math.inf
        for (size,) in self.holding("min_size"):
            least = max(least, size)
        for (size,) in self.failing("max_size"):
            least = max(least, size + 1)
        for (size,) in self.holding("max_size"):
            most = min(most, size)
        for (size,) in self.failing("min_size"):
            most = min(most, size - 1)
        return least, most
