"""The questions that the diff asks of two schemas."""

from collections.abc import Callable
from typing import Any

from crux_local.catalog.diff.results import Compatibility
from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.validation import accepts, property_names
from crux_local.catalog.solver.compiler import Compiler
from crux_local.catalog.solver.formulas import FALSE, KINDS, OBJECT, Formula, Formulas
from crux_local.catalog.solver.goals import UNSURE, Goals, Solution
from crux_local.catalog.solver.search import Solver

_OBJECTS = ("object",)


class SchemaComparison:
    """Whether all that a sender may send is acceptable to a receiver.

    For arguments, the sender goes by the old schema and the receiver by the new. For results it is reversed.
    """

    def __init__(self, sender: SchemaDocument, receiver: SchemaDocument, budget: Budget) -> None:
        self._make, self._budget = Formulas(), budget
        self.sender = Compiler(sender, self._make, budget)
        self.receiver = Compiler(receiver, self._make, budget)
        self._solver = Solver(self._make, budget)

    def verdict(self, *, closed_root: bool) -> tuple[Compatibility, Any]:
        """With a witness if breaking. `closed_root`: where the root declares no property, none is sent."""
        try:
            sent = self.sender.formula(self.sender.document.root)
            received = self.receiver.formula(self.receiver.document.root)
        except (BudgetExhaustedError, RecursionError):
            self._budget.left = 0
            return "unknown", None
        if sent is received:
            return "cosmetic", None

        declared = {sent: True}
        if closed_root:
            declared[self._make.atom("declares", OBJECT, FALSE)] = True
        kinds: tuple[str, ...] = _OBJECTS
        found = self._solve({**declared, ~received: False}, kinds)
        if not found and not self._solve(declared, kinds):
            # No object of declared properties will do, so callers must be sending something else.
            kinds = _OBJECTS if self._solve({sent: False}, _OBJECTS) else KINDS
            found = self._solve({sent: False, ~received: False}, kinds)
        if found:
            if self.confirms(found.value):
                return "breaking", found.value
            return "unknown", None
        if self.receiver.problems.keys() - self.sender.problems.keys():
            return "unknown", None
        differ = self._differ(received, sent, kinds) or self._differ(sent, received, kinds)
        return "compatible" if differ else "cosmetic", None

    def same(self, sent: Any, received: Any) -> bool:
        """Whether two subschemas are known to accept the same values."""
        one, other = self.sender.compiled.get(id(sent)), self.receiver.compiled.get(id(received))
        if one is None or other is None or self._budget.left <= 0:
            return False
        return not (self._differ(one, other) or self._differ(other, one))

    def narrows(self, sent: list[Any], received: list[Any]) -> bool:
        """Whether the receiving subschemas may reject what the sending ones allow."""
        return self._may_break(sent, lambda: self._make.all_of(map(self.receiver.formula, received)))

    def rejects(self, sent: list[Any], received: Schema, keyword: str) -> bool:
        """As `narrows`, for one keyword."""
        return self._may_break(sent, lambda: self.receiver.keyword(received, keyword))

    def can_send(self, sent: list[Any], name: str) -> bool:
        """Whether the sender may send this property."""
        return self._may_break(sent, lambda: self._make.atom("property", OBJECT, name, FALSE))

    def _may_break(self, sent: list[Any], rule: Callable[[], Formula]) -> bool:
        if self._budget.left <= 0:
            return True
        try:
            goals = {self._make.either(map(self.sender.formula, sent or [True])): True, ~rule(): False}
        except (BudgetExhaustedError, RecursionError):
            self._budget.left = 0
            return True
        return self._solve(goals) is not None

    def _differ(self, one: Formula, other: Formula, kinds: tuple[str, ...] = KINDS) -> bool:
        return self._solve({one: False, ~other: False}, kinds) is not None

    def _solve(self, goals: Goals, kinds: tuple[str, ...] = KINDS) -> Solution | None:
        try:
            return self._solver.solve(goals, kinds)
        except (BudgetExhaustedError, RecursionError):
            return UNSURE

    def confirms(self, value: Any) -> bool:
        """A second opinion on a witness, from `jsonschema`."""
        try:
            property_names(value, self._budget)  # refuses a value that is too large to show
            if value is None or not accepts(self.sender.document, value, self._budget):
                return False
            return not accepts(self.receiver.document, value, self._budget)
        except Exception:
            return False
