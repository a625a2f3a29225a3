"""Finds a value that satisfies some formulas, or shows that there is none.

For each kind of value, it builds the plainest one that fits the atoms assumed so far, and splits into cases
only on a disjunction which that value breaks. So the work follows what changed, not the size of the schema.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.solver.containers import build_array, build_object
from crux_local.catalog.solver.formulas import KINDS, Formula, Formulas, holds
from crux_local.catalog.solver.goals import UNSURE, AssumedAtoms, Goals, Solution, best
from crux_local.catalog.solver.scalars import build_number, build_string

_FEW_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


class _Case:
    """What is assumed of one value, and the disjunctions among that which are still open."""

    def __init__(self, kind: str, assumed: Goals, choices: list[Formula]) -> None:
        self.kind, self.assumed, self.choices = kind, assumed, choices

    def plus(self, goals: Goals, budget: Budget, settling: Formula | None = None) -> "_Case | None":
        """This case with the goals too, or None if they plainly contradict it."""
        case = _Case(self.kind, self.assumed.copy(), [each for each in self.choices if each is not settling])
        possible = all(case._assume(formula, own) for formula, own in goals.items())
        budget.spend(3 + len(case.assumed) - len(self.assumed) + len(self.assumed) // 32)
        return case if possible else None

    def _assume(self, formula: Formula, own: bool) -> bool:
        positive = formula.op != "not"
        atom = formula if positive else formula.args[0]
        if self.kind not in atom.family:
            return positive
        if atom.op == "kinds":
            return (self.kind in atom.args[0]) == positive
        own = own and positive
        if ~formula in self.assumed or (not positive and atom.op in ("declares", "format")):
            return False
        if formula in self.assumed and self.assumed[formula] >= own:
            return True
        self.assumed[formula] = own
        if atom.op == "ref" or atom.op in (("all",) if positive else ("any", "either")):
            return all(self._assume(part, own) for part in _parts(formula))
        if atom.op in ("all", "any", "either"):
            self.choices.append(formula)
        return True

    def open_parts(self, choice: Formula) -> list[Formula]:
        return [part for part in _parts(choice) if ~part not in self.assumed]


def _parts(formula: Formula) -> Iterable[Formula]:
    return [~part for part in formula.args[0].args] if formula.op == "not" else formula.args


class Solver:
    def __init__(self, make: Formulas, budget: Budget) -> None:
        self.make, self.budget = make, budget
        self._known: dict[Any, Solution | None] = {}
        self._names: dict[Formula, frozenset[str] | None] = {}
        self._relied_on: set[Any] = set()

    def solve(self, goals: Goals, kinds: Iterable[str] = KINDS) -> Solution | None:
        self.budget.spend(len(goals) + 1)
        if any(~formula in goals for formula in goals):
            return None
        key = (frozenset(goals.items()), kinds)
        if key in self._known:
            self._relied_on.add(key)
            return self._known[key]
        # Values are finite, so the smallest solution holds no other inside it: a cycle counts as impossible.
        earlier = len(self._known)
        self._known[key] = None
        result = None
        try:
            starts = (_Case(kind, {}, []).plus(goals, self.budget) for kind in kinds)
            result = best(self._refine(case) for start in starts for case in self._readings(start))
        except UndecidedError:
            result = UNSURE
        except BaseException:
            self._known.clear()
            raise
        if result and key in self._relied_on:
            for later in list(self._known)[earlier:]:
                if not (found := self._known[later]) or not found.sure:
                    del self._known[later]
        self._known[key] = result
        return result

    def _readings(self, case: _Case | None) -> Iterator[_Case]:
        """A case for each set of the sender's own branches that can hold: they decide what is declared."""
        if case is None:
            return
        choices = [each for each in case.choices if case.assumed[each] and case.kind in ("object", "array")]
        if choices:
            base = (self._declared(each) for each, own in case.assumed.items() if own and each.op == "declares")
            declared = frozenset().union(*filter(None, base))
            choices = [each for each in choices if (names := self._declared(each)) is None or names - declared]
        if not choices:
            yield case
        elif self._possible(case):
            for more in self._branch_sets(case, choices[0]):
                yield from self._readings(more)

    def _declared(self, formula: Formula) -> frozenset[str] | None:
        """The names that a formula can declare, or None if it can declare more than names at this level."""
        if formula not in self._names:
            op, args = formula.op, formula.args
            inner = [] if op in ("not", "ref") else [self._declared(each) for each in args if type(each) is Formula]
            names: frozenset[str] | None
            if op == "has":
                names = frozenset(args)
            elif op == "declares":
                names = frozenset(name for _, name in args[0].args[0]) if args[0].op == "among" else None
            elif op == "ref" or None in inner or (any(inner) and op not in ("all", "any", "either")):
                names = None
            else:
                names = frozenset().union(*filter(None, inner))
            self._names[formula] = names
        return self._names[formula]

    def _branch_sets(self, case: _Case, choice: Formula) -> Iterator[_Case]:
        parts = case.open_parts(choice)
        pending = deque([(case, 0)])
        while pending:
            base, start = pending.popleft()
            for index in range(start, len(parts)):
                more = base.plus({parts[index]: True}, self.budget, choice)
                if more and self._possible(more):
                    yield more
                    if choice.op == "any":
                        pending.append((more, index + 1))

    def _possible(self, case: _Case) -> bool:
        """Whether the case can hold with any properties at all, declared or not."""
        return self._refine(_Case(case.kind, dict.fromkeys(case.assumed, False), case.choices)) is not None

    def _refine(self, case: _Case) -> Solution | None:
        self.budget.spend(len(case.assumed) + 5)
        facts = AssumedAtoms(case.assumed, case.kind)
        if facts.true("among") or case.kind in _FEW_VALUES:
            return self._first_listed(case, facts)
        found = self._build(facts)
        if found is None:
            return None
        if facts.true("opaque") or facts.false("opaque"):
            found = Solution(found.value, sure=False)
        unmet = [each for each in case.choices if not (found.sure and self._surely(each, found.value))]
        if not unmet:
            return found
        choice = min(unmet, key=lambda each: len(case.open_parts(each)))
        cases = (case.plus({part: False}, self.budget, choice) for part in case.open_parts(choice))
        return best(self._refine(each) for each in cases if each)

    def _build(self, facts: AssumedAtoms) -> Solution | None:
        try:
            match facts.kind:
                case "object":
                    return build_object(facts, self)
                case "array":
                    return build_array(facts, self)
                case "string":
                    return build_string(facts, self.budget)
            return build_number(facts, self.budget)
        except UndecidedError:
            return UNSURE

    def _first_listed(self, case: _Case, facts: AssumedAtoms) -> Solution | None:
        values = _FEW_VALUES.get(case.kind)
        if values is None:
            pairs = min((pairs for (pairs,) in facts.true("among")), key=len)
            self.budget.spend(len(pairs) // 8)
            values = sorted({value for kind, value in pairs if kind == case.kind} - facts.excluded())
        return best(self._tried(case, value) for value in values)

    def _tried(self, case: _Case, value: Any) -> Solution | None:
        sure = True
        for formula in case.assumed:
            try:
                if not holds(formula, value, self.budget):
                    return None
            except UndecidedError:
                sure = False
        return Solution(value, sure)

    def _surely(self, formula: Formula, value: Any) -> bool:
        try:
            return holds(formula, value, self.budget)
        except UndecidedError:
            return False
