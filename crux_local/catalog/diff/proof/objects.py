"""Builds an object with the fewest properties that will do."""

from collections.abc import Iterator
from itertools import product

from crux_local.catalog.diff.proof.evaluation import holds
from crux_local.catalog.diff.proof.facts import UNSURE, Facts, Found, Goals, Search, best, joined
from crux_local.catalog.diff.proof.formulas import TRUE, Formula

# The properties that must be there, each with the goals for its value beyond the standing ones.
Members = dict[str, Goals]


def build_object(facts: Facts, search: Search) -> Found | None:
    members: Members = {name: {} for (name,) in facts.true("has")}
    for name, formula in facts.false("property"):
        members.setdefault(name, {})[~formula] = False
    builder = _Builder(facts, search)
    if builder.least > builder.most or not all(map(builder.allowed, members)):
        return None
    return builder.place(members, facts.false("each"))


class _Builder:
    def __init__(self, facts: Facts, search: Search) -> None:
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

    def place(self, members: Members, offenders: list[tuple[Formula, ...]]) -> Found | None:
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

    def _value(self, name: str, extra: Goals) -> Found | None:
        budget = self._search.budget
        selected = [{rule: own} for names, rule, own in self._by_selector if holds(names, name, budget)]
        return self._search.solve(joined(self._by_name.get(name, {}), *selected, extra))

    def _names(self, members: Members, selector: Formula) -> Iterator[Found]:
        """Each name that is spoken of, then one other from each class of names that behave alike."""
        search = self._search
        spoken = dict.fromkeys([*members, *self._by_name])
        for name in spoken:
            if holds(selector, name, search.budget) and self.allowed(name):
                yield Found(name)
        unused = ~search.make.one_of_values([*spoken, *self._absent])
        for sides in product(*((each, ~each) for each in self._selectors)):
            goals = dict.fromkeys([selector, self._declared, unused, *sides], False)
            if other := search.solve(goals, ("string",)):
                yield other

    def _finish(self, members: Members) -> Found | None:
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
        return Found({name: found.value for name, found in values.items()}, sure)
