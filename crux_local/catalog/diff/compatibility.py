"""Whether a new schema is compatible with an old one. This puts the diff's questions to the solver."""

from collections.abc import Callable
from typing import Any

from crux_local.catalog.diff.results import Compatibility
from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.validation import accepts, walk_value
from crux_local.catalog.solver.compiler import SchemaCompiler
from crux_local.catalog.solver.formulas import FALSE, KINDS, OBJECT, Formula, FormulaFactory
from crux_local.catalog.solver.goals import UNSURE, Goals, Solution
from crux_local.catalog.solver.search import Solver

_OBJECTS = ("object",)


class SchemaComparison:
    """Whether all that a sender may send is acceptable to a receiver.

    For arguments, the sender is the caller, who goes by the old schema, and the receiver goes by the new. For results
    it is the other way about. A question that starts with `may` gets True unless the solver has ruled it out.
    """

    def __init__(self, sender: SchemaDocument, receiver: SchemaDocument, budget: Budget) -> None:
        self._budget = budget
        self._make = FormulaFactory(budget)
        self._solver = Solver(self._make, budget)
        self.sender = SchemaCompiler(sender, self._make, budget)
        self.receiver = SchemaCompiler(receiver, self._make, budget)

    @property
    def has_given_up(self) -> bool:
        """Whether the budget is spent, so that the answer to every further `may` question is True."""
        return self._budget.is_exhausted

    def find_compatibility(self, *, closed_root: bool) -> tuple[Compatibility, Any]:
        """Also returns the witness, for `breaking`. With `closed_root`, a root that declares no property gets none."""
        try:
            sent = self.sender.compile(self.sender.document.root)
            received = self.receiver.compile(self.receiver.document.root)
        except (BudgetExhaustedError, RecursionError):
            self._budget.exhaust()
            return "unknown", None
        if sent is received:
            return "cosmetic", None

        sendable = {sent: True}
        if closed_root:
            sendable[self._make.atom("declares", OBJECT, FALSE)] = True
        kinds: tuple[str, ...] = _OBJECTS
        witness = self._solve({**sendable, ~received: False}, kinds)
        if witness is None and self._solve(sendable, kinds) is None:
            # The sender's schema accepts no object of declared properties, so it must be sending something else.
            kinds = _OBJECTS if self._solve({sent: False}, _OBJECTS) else KINDS
            witness = self._solve({sent: False, ~received: False}, kinds)
        if witness is not None:
            return ("breaking", witness.value) if self.confirm_witness(witness.value) else ("unknown", None)
        if self.has_given_up or self.receiver.problems.keys() - self.sender.problems.keys():
            return "unknown", None
        return "compatible" if self._may_differ(received, sent, kinds) else "cosmetic", None

    def confirm_witness(self, value: Any) -> bool:
        """A witness counts only once `jsonschema` agrees with the solver."""
        try:
            walk_value(value, self._budget)  # This refuses a value that is too large to show.
            if value is None or not accepts(self.sender.document, value, self._budget):
                return False
            return not accepts(self.receiver.document, value, self._budget)
        except Exception:  # `jsonschema` can raise almost anything for a schema that is not valid.
            return False

    def are_equivalent(self, sent: Any, received: Any) -> bool:
        """Whether two subschemas are known to accept the same values."""
        one = self.sender.compiled.get(id(sent))
        other = self.receiver.compiled.get(id(received))
        if one is None or other is None or self.has_given_up:
            return False
        return not self._may_differ(one, other)

    def may_reject(self, sent: list[Any], received: list[Any]) -> bool:
        """Whether the receiver's subschemas, which all apply, may reject what one of the sender's allows."""
        return self._may_break_rule(sent, lambda: self._make.all_of(map(self.receiver.compile, received)))

    def keyword_may_reject(self, sent: list[Any], received: Schema, keyword: str) -> bool:
        return self._may_break_rule(sent, lambda: self.receiver.compile_keyword(received, keyword))

    def may_send_property(self, sent: list[Any], name: str) -> bool:
        return self._may_break_rule(sent, lambda: self._make.atom("property", OBJECT, name, FALSE))

    def _may_break_rule(self, sent: list[Any], compile_rule: Callable[[], Formula]) -> bool:
        if self.has_given_up:
            return True
        try:
            sendable = self._make.either(map(self.sender.compile, sent or [True]))
            goals = {sendable: True, ~compile_rule(): False}
        except (BudgetExhaustedError, RecursionError):
            self._budget.exhaust()
            return True
        return self._solve(goals) is not None

    def _may_differ(self, one: Formula, other: Formula, kinds: tuple[str, ...] = KINDS) -> bool:
        if self._solve({one: False, ~other: False}, kinds) is not None:
            return True
        return self._solve({other: False, ~one: False}, kinds) is not None

    def _solve(self, goals: Goals, kinds: tuple[str, ...] = KINDS) -> Solution | None:
        try:
            return self._solver.solve(goals, kinds)
        except (BudgetExhaustedError, RecursionError):
            return UNSURE
