"""Finds a value that satisfies some formulas, or shows that there is none.

For each kind of value, the solver builds the plainest value that fits the atoms assumed so far. It splits into cases
only on a disjunction which that value breaks. So the work follows what changed, and not the size of the schema.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.solver.containers import build_array, build_object
from crux_local.catalog.solver.formulas import CONNECTIVES, KINDS, Formula, FormulaFactory, holds
from crux_local.catalog.solver.goals import UNSURE, AssumedAtoms, Goals, Solution, best_solution
from crux_local.catalog.solver.scalars import build_number, build_string

_VALUES_OF_FINITE_KINDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}

# The goals and the kinds of one call of `Solver.solve`.
_Question = tuple[frozenset[tuple[Formula, bool]], Iterable[str]]


class Solver:
    def __init__(self, make: FormulaFactory, budget: Budget) -> None:
        self.make = make
        self.budget = budget
        self._answers: dict[_Question, Solution | None] = {}
        self._reused_answers: set[_Question] = set()
        self._declarable_names: dict[Formula, frozenset[str] | None] = {}

    def solve(self, goals: Goals, kinds: Iterable[str] = KINDS) -> Solution | None:
        """A value of one of the kinds that meets the goals, or None if there is no such value."""
        self.budget.spend(len(goals) + 1)
        for formula in goals:
            if ~formula in goals:
                return None
        question = (frozenset(goals.items()), kinds)
        if question in self._answers:
            self._reused_answers.add(question)
            return self._answers[question]
        # A recursive schema can ask this question again before it is answered. Values are finite, so the smallest
        # solution has no other solution inside it, and the inner question can be answered with None.
        earlier_answers = len(self._answers)
        self._answers[question] = None
        try:
            cases = map(self._take_forced_branches, self._first_cases(goals, kinds))
            solution = best_solution(self._solve_case(case) for case in cases if case)
        except UndecidedError:
            solution = UNSURE
        except BaseException:
            self._answers.clear()
            raise
        if solution and question in self._reused_answers:
            self._forget_failures(len(self._answers) - earlier_answers)
        self._answers[question] = solution
        return solution

    def _forget_failures(self, latest: int) -> None:
        """Forgets those of the latest answers that may rest on a provisional None which has turned out to be wrong."""
        self.budget.spend(latest // 8)
        for question, solution in list(islice(reversed(self._answers.items()), latest)):
            if not solution or not solution.is_sure:
                del self._answers[question]

    def _first_cases(self, goals: Goals, kinds: Iterable[str]) -> Iterator["_Case"]:
        for kind in kinds:
            case = _Case(kind, assumed={}, disjunctions=[]).extend(goals, self.budget)
            if case is None:
                continue
            if kind in ("object", "array"):
                yield from self._split_on_senders_unions(case)
            else:
                yield case

    def _split_on_senders_unions(self, case: "_Case") -> Iterator["_Case"]:
        """A case for each set of the sender's branches that can hold, since the branches decide what is declared."""
        union = self._find_union_that_declares_more(case)
        if union is None:
            yield case
        elif self._is_possible(case):
            for with_branches in self._choose_branches(case, union):
                yield from self._split_on_senders_unions(with_branches)

    def _find_union_that_declares_more(self, case: "_Case") -> Formula | None:
        unions = [disjunction for disjunction in case.disjunctions if case.assumed[disjunction]]
        if not unions:
            return None
        declared: set[str] = set()
        for formula, is_senders in case.assumed.items():
            if is_senders and formula.op == "declares":
                declared.update(self._get_declarable_names(formula) or ())
        for union in unions:
            names = self._get_declarable_names(union)
            if names is None or not names <= declared:
                return union
        return None

    def _get_declarable_names(self, formula: Formula) -> frozenset[str] | None:
        """The names that a formula can declare. None if it can declare names by pattern, or deeper in the value."""
        if formula not in self._declarable_names:
            names = self._find_declarable_names(formula)
            self.budget.spend(len(names or ()) // 16)
            self._declarable_names[formula] = names
        return self._declarable_names[formula]

    def _find_declarable_names(self, formula: Formula) -> frozenset[str] | None:
        match formula.op:
            case "not":
                return frozenset()
            case "ref":
                return None
            case "has":
                return frozenset(formula.args)
            case "declares":
                (names,) = formula.args
                return frozenset(name for _, name in names.args[0]) if names.op == "among" else None
        inner = [self._get_declarable_names(part) for part in formula.args if type(part) is Formula]
        if None in inner or (any(inner) and formula.op not in CONNECTIVES):
            return None
        return frozenset().union(*filter(None, inner))

    def _choose_branches(self, case: "_Case", union: Formula) -> Iterator["_Case"]:
        """A case for each branch that can hold, and under `anyOf` for each set of branches, smallest first."""
        branches = case.open_branches(union)
        pending = deque([(case, 0)])
        while pending:
            base, start = pending.popleft()
            for index in range(start, len(branches)):
                extended = base.extend({branches[index]: True}, self.budget, settled=union)
                if extended and self._is_possible(extended):
                    yield extended
                    if union.op == "any":
                        pending.append((extended, index + 1))

    def _take_forced_branches(self, case: "_Case") -> "_Case | None":
        """Settles the case's only disjunction for as long as it leaves no choice. None if no branch can hold.

        Where two schemas differ in one place, this leads straight there, without building a value at each step.
        """
        while len(case.disjunctions) == 1:
            (disjunction,) = case.disjunctions
            branches = case.open_branches(disjunction)
            self.budget.spend(len(branches) // 8)
            cases = (case.extend({branch: False}, self.budget, settled=disjunction) for branch in branches)
            consistent = list(islice(filter(None, cases), 2))
            if not consistent:
                return None
            if len(consistent) > 1:
                break
            case = consistent[0]
        return case

    def _is_possible(self, case: "_Case") -> bool:
        """Whether the case can hold with any properties at all, declared or not."""
        unrestricted = _Case(case.kind, dict.fromkeys(case.assumed, False), case.disjunctions)
        return self._solve_case(unrestricted) is not None

    def _solve_case(self, case: "_Case") -> Solution | None:
        self.budget.spend(len(case.assumed) + 5)
        atoms = AssumedAtoms(case.assumed, case.kind)
        if atoms.holding("among") or case.kind in _VALUES_OF_FINITE_KINDS:
            return best_solution(self._try_value(case, value) for value in self._list_candidates(atoms))
        solution = self._build_value(atoms)
        if solution is None:
            return None
        if atoms.holding("opaque") or atoms.failing("opaque"):
            solution = Solution(solution.value, is_sure=False)
        unmet = [each for each in case.disjunctions if not self._surely_holds(each, solution)]
        if not unmet:
            return solution
        branches = {disjunction: case.open_branches(disjunction) for disjunction in unmet}
        self.budget.spend(sum(map(len, branches.values())) // 8)
        narrowest = min(unmet, key=lambda disjunction: len(branches[disjunction]))
        cases = (case.extend({branch: False}, self.budget, settled=narrowest) for branch in branches[narrowest])
        return best_solution(self._solve_case(each) for each in cases if each)

    def _build_value(self, atoms: AssumedAtoms) -> Solution | None:
        try:
            match atoms.kind:
                case "object":
                    return build_object(atoms, self)
                case "array":
                    return build_array(atoms, self)
                case "string":
                    return build_string(atoms, self.budget)
            return build_number(atoms, self.budget)
        except UndecidedError:
            return UNSURE

    def _list_candidates(self, atoms: AssumedAtoms) -> list[Any]:
        """Every value that could do, where an enum or the kind itself allows only some."""
        if atoms.kind in _VALUES_OF_FINITE_KINDS:
            return _VALUES_OF_FINITE_KINDS[atoms.kind]
        shortest_enum = min((scalars for (scalars,) in atoms.holding("among")), key=len)
        excluded = atoms.excluded_values()
        self.budget.spend((len(shortest_enum) + len(excluded)) // 8)
        return sorted({value for kind, value in shortest_enum if kind == atoms.kind} - excluded)

    def _try_value(self, case: "_Case", value: Any) -> Solution | None:
        is_sure = True
        for formula in case.assumed:
            try:
                if not holds(formula, value, self.budget):
                    return None
            except UndecidedError:
                is_sure = False
        return Solution(value, is_sure)

    def _surely_holds(self, formula: Formula, solution: Solution) -> bool:
        try:
            return solution.is_sure and holds(formula, solution.value, self.budget)
        except UndecidedError:
            return False


class _Case:
    """What is assumed of one value of one kind, and the disjunctions among that for which no branch is chosen yet."""

    def __init__(self, kind: str, assumed: Goals, disjunctions: list[Formula]) -> None:
        self.kind = kind
        self.assumed = assumed
        self.disjunctions = disjunctions

    def extend(self, goals: Goals, budget: Budget, settled: Formula | None = None) -> "_Case | None":
        """A new case that has the goals too, or None if they plainly contradict this case.

        `settled` is the disjunction of which the goals are a branch.
        """
        case = _Case(self.kind, self.assumed.copy(), self.disjunctions.copy())
        if settled in case.disjunctions:
            case.disjunctions = [disjunction for disjunction in self.disjunctions if disjunction is not settled]
        is_consistent = True
        for formula, is_senders in goals.items():
            if not case._assume(formula, is_senders):
                is_consistent = False
                break
        newly_assumed = len(case.assumed) - len(self.assumed)
        budget.spend(3 + newly_assumed + len(self.assumed) // 32)
        return case if is_consistent else None

    def open_branches(self, disjunction: Formula) -> list[Formula]:
        return [branch for branch in _operands(disjunction) if ~branch not in self.assumed]

    def _assume(self, formula: Formula, is_senders: bool) -> bool:
        """Returns False on a plain contradiction."""
        is_positive = formula.op != "not"
        base = formula if is_positive else formula.args[0]
        if self.kind not in base.applies_to:
            return is_positive
        if base.op == "kinds":
            return (self.kind in base.args[0]) == is_positive
        if ~formula in self.assumed or (not is_positive and base.op in ("declares", "format")):
            return False
        # What is negated declares nothing.
        is_senders = is_senders and is_positive
        if formula in self.assumed and (self.assumed[formula] or not is_senders):
            return True
        self.assumed[formula] = is_senders
        is_conjunction = base.op == "all" if is_positive else base.op in ("any", "either")
        if is_conjunction or base.op == "ref":
            for operand in _operands(formula):
                if not self._assume(operand, is_senders):
                    return False
        elif base.op in CONNECTIVES:
            self.disjunctions.append(formula)
        return True


def _operands(formula: Formula) -> Iterable[Formula]:
    """A negation is pushed inwards, by De Morgan's laws."""
    return [~operand for operand in formula.args[0].args] if formula.op == "not" else formula.args
