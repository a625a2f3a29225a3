"""What the solver and its builders of each kind of value hand to each other."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.solver.formulas import KINDS, Formula, Formulas

# Formulas that must all hold, each with whether it is the sender's own: only those declare properties.
Goals = dict[Formula, bool]


class Solution(NamedTuple):
    """A value. One that is not `sure` says only that the goals were not shown to be impossible."""

    value: Any
    sure: bool = True


UNSURE = Solution(None, sure=False)
# No witness holds a longer string or array.
LONGEST = 1_100_000


class Search(Protocol):
    make: Formulas
    budget: Budget

    def solve(self, goals: Goals, kinds: Iterable[str] = KINDS) -> Solution | None: ...


def best(results: Iterable[Solution | None]) -> Solution | None:
    """The first sure result, else an unsure one, else None: every case is impossible."""
    fallback = None
    for result in results:
        if result and result.sure:
            return result
        fallback = fallback or result
    return fallback


def joined(*all_goals: Goals) -> Goals:
    result: Goals = {}
    for goals in all_goals:
        for formula, own in goals.items():
            result[formula] = own or result.get(formula, False)
    return result


class AssumedAtoms:
    """The atoms that hold, and that fail, for one value of a known kind."""

    def __init__(self, assumed: Goals, kind: str) -> None:
        self.kind = kind
        self._true: dict[str, list[tuple[Any, ...]]] = {}
        self._false: dict[str, list[tuple[Any, ...]]] = {}
        for formula, own in assumed.items():
            if formula.op == "not":
                self._false.setdefault(formula.args[0].op, []).append(formula.args[0].args)
            elif kind in formula.family:
                self._true.setdefault(formula.op, []).append((formula.args, own))

    def true(self, op: str) -> list[tuple[Any, ...]]:
        return [args for args, _ in self._true.get(op, ())]

    def true_with_owner(self, op: str) -> list[tuple[Any, ...]]:
        return [(*args, own) for args, own in self._true.get(op, ())]

    def false(self, op: str) -> list[tuple[Any, ...]]:
        return self._false.get(op, [])

    def excluded(self) -> set[Any]:
        return {value for (pairs,) in self.false("among") for kind, value in pairs if kind == self.kind}

    def sizes(self) -> tuple[int, float]:
        least = [n for (n,) in self.true("min_size")] + [n + 1 for (n,) in self.false("max_size")]
        most = [n for (n,) in self.true("max_size")] + [n - 1 for (n,) in self.false("min_size")]
        return max(least, default=0), min(most, default=float("inf"))
