"""Builds an array with the fewest items that will do."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

from crux_local.catalog.solver.formulas import TRUE, Formula, holds
from crux_local.catalog.solver.goals import LONGEST, UNSURE, AssumedAtoms, Goals, Search, Solution, best, joined

# Builds an object with the fewest properties that will do.

# The properties that must be there, each with the goals for its value beyond the standing ones.
Members = dict[str, Goals]


def build_object(facts: AssumedAtoms, search: Search) -> Solution | None:
    members: Members = {name: {} for (name,) in facts.true("has")}
    for name, formula in facts.false("property"):
        members.setdefault(name, {})[~formula] = False
    builder = _ObjectBuilder(facts, search)
    if builder.least > builder.most or not all(map(builder.allowed, members)):
        return None
    return builder.place(members, facts.false("each"))


class _ObjectBuilder:
    def __init__(self, facts: AssumedAtoms, search: Search) -> None:
        self._search = search
        self.least, self.most = facts.sizes()
        self._absent = {name for (name,) in facts.false("has")}
        self._by_name: Members = {}
        for name, formula, own in facts.true_with_owner("property"):
            self._by_name.setdefault(name, {})[formula] = own
        self._by_selector = facts.true_with_owner("each")
        self._selectors = list(dict.fromkeys(each[0] for each in self._by_selector + facts.false("each")))
        # A sender that declares no property here may send any. One that it requires counts as declared.
        self._declared = TRUE
        if declared := [names for names, own in facts.true_with_owner("declares") if own]:
            required = search.make.one_of_values(name for name, own in facts.true_with_owner("has") if own)
            self._declared = search.make.either([*declared, required])

    def allowed(self, name: str) -> bool:
        return name not in self._absent and holds(self._declared, name, self._search.budget)

    def place(self, members: Members, offenders: list[tuple[Formula, ...]]) -> Solution | None:
        """Give each offender, a property that must break a rule for all such names, a name in turn."""
        if len(members) > self.most or not all(self._value(name, goals) for name, goals in members.items()):
            return None
        if not offenders:
            return self._finish(members)
        (selector, rule), *others = offenders
        return best(
            self.place({**members, name.value: {**members.get(name.value, {}), ~rule: False}}, others)
            if name.sure
            else UNSURE
            for name in self._names(members, selector)
        )

    def _value(self, name: str, extra: Goals) -> Solution | None:
        budget = self._search.budget
        selected = [{rule: own} for names, rule, own in self._by_selector if holds(names, name, budget)]
        return self._search.solve(joined(self._by_name.get(name, {}), *selected, extra))

    def _names(self, members: Members, selector: Formula) -> Iterator[Solution]:
        """Each name that is spoken of, then one other from each class of names that behave alike."""
        search = self._search
        spoken = dict.fromkeys([*members, *self._by_name])
        for name in spoken:
            if holds(selector, name, search.budget) and self.allowed(name):
                yield Solution(name)
        unused = ~search.make.one_of_values([*spoken, *self._absent])
        for sides in product(*((each, ~each) for each in self._selectors)):
            goals = dict.fromkeys([selector, self._declared, unused, *sides], False)
            if other := search.solve(goals, ("string",)):
                yield other

    def _finish(self, members: Members) -> Solution | None:
        values = {name: self._value(name, goals) or UNSURE for name, goals in members.items()}
        while len(values) < self.least:
            for name in self._names({name: {} for name in values}, TRUE):
                if not name.sure:
                    return UNSURE
                if name.value not in values and (value := self._value(name.value, {})):
                    values[name.value] = value
                    break
            else:
                return None
        sure = all(found.sure for found in values.values())
        return Solution({name: found.value for name, found in values.items()}, sure)


# By index, the goals for an item beyond the standing ones.
Placed = dict[int, Goals]


class _Need(NamedTuple):
    """That `number` items from `start` on satisfy the goals."""

    start: int
    goals: Goals
    number: int = 1


def build_array(facts: AssumedAtoms, search: Search) -> Solution | None:
    placed: Placed = {}
    for index, formula in facts.false("item"):
        placed.setdefault(index, {})[~formula] = False
    needs = [_Need(start, {~formula: False}) for start, formula in facts.false("items_from")]
    needs += [_Need(0, {formula: own}, n) for formula, n, own in facts.true_with_owner("contains") if n]
    if any(n == 0 for _, n in facts.false("contains")):
        return None
    return _ArrayBuilder(facts, search).place(placed, needs)


class _ArrayBuilder:
    def __init__(self, facts: AssumedAtoms, search: Search) -> None:
        self._search = search
        self._least, self._most = facts.sizes()
        self._at = facts.true_with_owner("item")
        self._from = facts.true_with_owner("items_from")
        self._from += [(0, ~formula, False) for formula, n in facts.false("contains") if n == 1]
        self._fewer_than = [(formula, n) for formula, n in facts.false("contains") if n > 1]
        self._unique, self._repeats = bool(facts.true("unique")), bool(facts.false("unique"))
        # From here on, one position is like another.
        starts = [each[0] for each in self._from + facts.false("items_from")]
        self._tail = max([0, *starts, *(each[0] + 1 for each in self._at + facts.false("item"))])

    def _goals(self, index: int, placed: Placed) -> Goals:
        self._search.budget.spend(1 + len(self._at) // 8)
        at = [{formula: own} for position, formula, own in self._at if position == index]
        onwards = [{formula: own} for start, formula, own in self._from if start <= index]
        return joined(*at, *onwards, placed.get(index, {}))

    def _first_free(self, placed: Placed) -> int:
        return max(self._tail, max(placed, default=-1) + 1)

    def place(self, placed: Placed, needs: list[_Need]) -> Solution | None:
        length = max(self._least, max(placed, default=-1) + 1)
        if length > self._most or not all(self._search.solve(self._goals(index, placed)) for index in placed):
            return None
        if needs:
            (start, goals, number), *others = needs
            return best(
                self.place(
                    {**placed, index: joined(placed.get(index, {}), goals)},
                    [_Need(index + 1, goals, number - 1), *others] if number > 1 else others,
                )
                for index in range(start, self._first_free(placed) + 1)
            )
        if not self._repeats:
            return self._fill(placed, length)
        twins = combinations(range(self._first_free(placed) + 2), 2)
        return best(self._fill_with_twins(placed, max(length, two + 1), one, two) for one, two in twins)

    def _fill_with_twins(self, placed: Placed, length: int, one: int, two: int) -> Solution | None:
        both = joined(self._goals(one, placed), self._goals(two, placed))
        found = self._fill({**placed, one: both, two: both}, length) if length <= self._most else None
        if found and found.sure and found.value[one] is not found.value[two]:
            return UNSURE
        return found

    def _fill(self, placed: Placed, length: int) -> Solution | None:
        search = self._search
        # Past the placed items all are alike, so a long array needs only the first of them solved.
        alike = 0 if self._unique or self._fewer_than else max(length - self._first_free(placed) - 1, 0)
        slots = [self._goals(index, placed) for index in range(length - alike)]
        if not all(map(search.solve, slots)):
            return None
        for number, (formula, limit) in enumerate(self._fewer_than):
            if self._avoid(formula, slots) >= limit:
                return UNSURE if number else None
        if length > LONGEST:
            return UNSURE
        items: list[Solution] = []
        for goals in slots:
            taken = self._other_than(items) if self._unique else {}
            if not (item := search.solve(joined(goals, taken))):
                # Running out of distinct values is a proof only if no earlier item could have given way.
                proven = not self._fewer_than and all(each == goals for each in slots[: len(items)])
                return None if proven else UNSURE
            if not item.sure:
                return UNSURE
            items.append(item)
        values: list[Any] = [item.value for item in items]
        return Solution(values + values[-1:] * alike)

    def _other_than(self, items: list[Solution]) -> Goals:
        self._search.budget.spend(len(items))
        return {~self._search.make.one_of_values(item.value for item in items): False}

    def _avoid(self, formula: Formula, slots: list[Goals]) -> int:
        """Make as many items as possible break the formula. Returns how many cannot."""
        forced = 0
        for index, goals in enumerate(slots):
            if self._search.solve(avoiding := {**goals, ~formula: False}):
                slots[index] = avoiding
            else:
                forced += 1
        return forced
