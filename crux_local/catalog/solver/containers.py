"""Builds an object or an array that fits some atoms, with the fewest members that will do.

The value of each member is a new question for the solver.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

from crux_local.catalog.solver.formulas import TRUE, Formula, holds
from crux_local.catalog.solver.goals import (
    LONGEST_WITNESS_PART,
    UNSURE,
    AssumedAtoms,
    Goals,
    Search,
    Solution,
    best_solution,
    merge_goals,
)

# The properties that must be there, each with the goals for its value beyond those that the atoms always set.
PlacedProperties = dict[str, Goals]
# The same for the items of an array, by index.
PlacedItems = dict[int, Goals]


def build_object(atoms: AssumedAtoms, search: Search) -> Solution | None:
    placed: PlacedProperties = {name: {} for (name,) in atoms.holding("has")}
    for name, rule in atoms.failing("property"):
        placed.setdefault(name, {})[~rule] = False
    builder = _ObjectBuilder(atoms, search)
    if builder.least > builder.most or not all(map(builder.may_have, placed)):
        return None
    return builder.place(placed, rules_to_break=atoms.failing("each"))


class _ObjectBuilder:
    def __init__(self, atoms: AssumedAtoms, search: Search) -> None:
        self._search = search
        self.least, self.most = atoms.size_range()
        self._absent_names = {name for (name,) in atoms.failing("has")}
        self._goals_by_name: dict[str, Goals] = {}
        for name, rule, is_senders in atoms.holding_with_origin("property"):
            self._goals_by_name.setdefault(name, {})[rule] = is_senders
        # A selector is the formula for names in an `each` atom.
        self._rules_by_selector = atoms.holding_with_origin("each")
        self._selectors = list(dict.fromkeys(args[0] for args in self._rules_by_selector + atoms.failing("each")))
        # A sender that declares no property here may send any. A property that it requires counts as declared.
        self._sendable_names = TRUE
        declared = [names for names, is_senders in atoms.holding_with_origin("declares") if is_senders]
        if declared:
            required = [name for name, is_senders in atoms.holding_with_origin("has") if is_senders]
            self._sendable_names = search.make.either([*declared, search.make.one_of_values(required)])

    def may_have(self, name: str) -> bool:
        return name not in self._absent_names and holds(self._sendable_names, name, self._search.budget)

    def place(self, placed: PlacedProperties, rules_to_break: list[tuple[Formula, ...]]) -> Solution | None:
        """Each of `rules_to_break` is a selector and a rule. Some property with a selected name must break the rule."""
        if len(placed) > self.most:
            return None
        values = {}
        for name, goals in placed.items():
            value = self._solve_property(name, goals)
            if value is None:
                return None
            values[name] = value
        if rules_to_break:
            return best_solution(self._try_each_name(placed, rules_to_break))
        return self._pad_to_size(values)

    def _try_each_name(
        self, placed: PlacedProperties, rules_to_break: list[tuple[Formula, ...]]
    ) -> Iterator[Solution | None]:
        selector, rule = rules_to_break[0]
        for name in self._list_names(list(placed), selector):
            if name.is_sure:
                goals = {**placed.get(name.value, {}), ~rule: False}
                yield self.place({**placed, name.value: goals}, rules_to_break[1:])
            else:
                yield UNSURE

    def _solve_property(self, name: str, extra_goals: Goals) -> Solution | None:
        selected = [
            {rule: is_senders}
            for selector, rule, is_senders in self._rules_by_selector
            if holds(selector, name, self._search.budget)
        ]
        return self._search.solve(merge_goals(self._goals_by_name.get(name, {}), *selected, extra_goals))

    def _list_names(self, placed_names: list[str], selector: Formula) -> Iterator[Solution]:
        """The names that fit the selector: each that the atoms mention, then one from each class of similar names."""
        search = self._search
        mentioned = dict.fromkeys([*placed_names, *self._goals_by_name])
        for name in mentioned:
            if holds(selector, name, search.budget) and self.may_have(name):
                yield Solution(name)
        unmentioned = ~search.make.one_of_values([*mentioned, *self._absent_names])
        for name_class in product(*((each, ~each) for each in self._selectors)):
            goals = dict.fromkeys([selector, self._sendable_names, unmentioned, *name_class], False)
            new_name = search.solve(goals, ("string",))
            if new_name:
                yield new_name

    def _pad_to_size(self, values: dict[str, Solution]) -> Solution | None:
        while len(values) < self.least:
            for name in self._list_names(list(values), TRUE):
                if not name.is_sure:
                    return UNSURE
                value = None if name.value in values else self._solve_property(name.value, {})
                if value:
                    values[name.value] = value
                    break
            else:
                return None
        is_sure = all(solution.is_sure for solution in values.values())
        return Solution({name: solution.value for name, solution in values.items()}, is_sure)


class _NeededItems(NamedTuple):
    """Some `number` of items, from the index `start` on, must meet the goals."""

    start: int
    goals: Goals
    number: int = 1


def build_array(atoms: AssumedAtoms, search: Search) -> Solution | None:
    if any(least == 0 for _, least in atoms.failing("contains")):
        return None
    placed: PlacedItems = {}
    for index, rule in atoms.failing("item"):
        placed.setdefault(index, {})[~rule] = False
    needed = [_NeededItems(start, {~rule: False}) for start, rule in atoms.failing("items_from")]
    for rule, least, is_senders in atoms.holding_with_origin("contains"):
        if least:
            needed.append(_NeededItems(start=0, goals={rule: is_senders}, number=least))
    return _ArrayBuilder(atoms, search).place(placed, needed)


class _ArrayBuilder:
    def __init__(self, atoms: AssumedAtoms, search: Search) -> None:
        self._search = search
        self._least, self._most = atoms.size_range()
        self._goals_by_index: dict[int, Goals] = {}
        for index, rule, is_senders in atoms.holding_with_origin("item"):
            self._goals_by_index.setdefault(index, {})[rule] = is_senders
        # Each has an index, and the goals for every item from there on.
        self._goals_from = [(start, {rule: own}) for start, rule, own in atoms.holding_with_origin("items_from")]
        self._goals_from += [(0, {~rule: False}) for rule, least in atoms.failing("contains") if least == 1]
        # Each has a rule, and a number. Fewer items than that may satisfy the rule.
        self._count_limits = [(rule, least) for rule, least in atoms.failing("contains") if least > 1]
        self._must_be_unique = bool(atoms.holding("unique"))
        self._must_repeat = bool(atoms.failing("unique"))
        starts = [args[0] for args in self._goals_from + atoms.failing("items_from")]
        indexes = [*self._goals_by_index, *(index for index, _ in atoms.failing("item"))]
        # From this index on, the atoms treat every item alike.
        self._tail_start = max([0, *starts, *(index + 1 for index in indexes)])

    def place(self, placed: PlacedItems, needed: list[_NeededItems]) -> Solution | None:
        length = max(self._least, max(placed, default=-1) + 1)
        if length > self._most or not all(self._search.solve(self._goals_at(index, placed)) for index in placed):
            return None
        if needed:
            return best_solution(self._try_each_index(placed, needed))
        if not self._must_repeat:
            return self._fill(placed, length)
        pairs = combinations(range(self._first_plain_index(placed) + 2), 2)
        return best_solution(self._fill_with_repeat(placed, length, first, second) for first, second in pairs)

    def _try_each_index(self, placed: PlacedItems, needed: list[_NeededItems]) -> Iterator[Solution | None]:
        start, goals, number = needed[0]
        for index in range(start, self._first_plain_index(placed) + 1):
            self._search.budget.spend()
            still_needed = [_NeededItems(index + 1, goals, number - 1)] if number > 1 else []
            yield self.place({**placed, index: merge_goals(placed.get(index, {}), goals)}, still_needed + needed[1:])

    def _goals_at(self, index: int, placed: PlacedItems) -> Goals:
        self._search.budget.spend(2 + len(self._goals_from) // 4)
        from_earlier = [goals for start, goals in self._goals_from if start <= index]
        return merge_goals(self._goals_by_index.get(index, {}), *from_earlier, placed.get(index, {}))

    def _first_plain_index(self, placed: PlacedItems) -> int:
        """The first index from which all items have the same goals."""
        return max(self._tail_start, max(placed, default=-1) + 1)

    def _fill_with_repeat(self, placed: PlacedItems, length: int, first: int, second: int) -> Solution | None:
        goals = merge_goals(self._goals_at(first, placed), self._goals_at(second, placed))
        length = max(length, second + 1)
        if length > self._most:
            return None
        solution = self._fill({**placed, first: goals, second: goals}, length)
        # The solver remembers its answers, so equal goals give the very same value.
        if solution and solution.is_sure and solution.value[first] is not solution.value[second]:
            return UNSURE
        return solution

    def _fill(self, placed: PlacedItems, length: int) -> Solution | None:
        search = self._search
        # Past the placed items all are alike, so a long array needs only the first of those solved, and then copied.
        can_copy = not self._must_be_unique and not self._count_limits
        copies = max(length - self._first_plain_index(placed) - 1, 0) if can_copy else 0
        item_goals = [self._goals_at(index, placed) for index in range(length - copies)]
        if not all(map(search.solve, item_goals)):
            return None
        for number, (rule, limit) in enumerate(self._count_limits):
            if self._break_rule_where_possible(rule, item_goals) >= limit:
                # After the first limit, the choices that were made for an earlier limit may be to blame.
                return UNSURE if number else None
        if length > LONGEST_WITNESS_PART:
            return UNSURE
        values: list[Any] = []
        for goals in item_goals:
            is_new = {~search.make.one_of_values(values): False} if self._must_be_unique else {}
            item = search.solve(merge_goals(goals, is_new))
            if item is None:
                # Running out of distinct values proves nothing if an earlier item could have taken another value.
                is_proven = not self._count_limits and all(each == goals for each in item_goals[: len(values)])
                return None if is_proven else UNSURE
            if not item.is_sure:
                return UNSURE
            values.append(item.value)
        # The charge is for memory, since the copies take little time.
        search.budget.spend(copies // 8)
        return Solution(values + values[-1:] * copies)

    def _break_rule_where_possible(self, rule: Formula, item_goals: list[Goals]) -> int:
        """Adds to the goals of as many items as possible that they break the rule. Returns how many items cannot."""
        unable = 0
        for index, goals in enumerate(item_goals):
            breaking = {**goals, ~rule: False}
            if self._search.solve(breaking):
                item_goals[index] = breaking
            else:
                unable += 1
        return unable
