"""Regular expressions as automata, which can be searched side by side in bounded time.

They read a pattern as JSON Schema does, by ECMA-262: `\\d` and `\\w` are ASCII, and `$` is the very end.
"""

import re
from bisect import bisect
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.patterns import LONGEST_PATTERN, can_compile

# The only parser of regular expressions in the standard library. It has no public name.
_parser = import_module("re._parser")

Tree = list[tuple[Any, Any]]
# Inclusive ranges of code points. In an automaton they are in order, and do not overlap.
Characters = tuple[tuple[int, int], ...]
_LAST = 0x10FFFF
_ANYTHING: Characters = ((0, _LAST),)
_LINE_ENDS: Characters = ((10, 10), (13, 13), (0x2028, 0x2029))
_SPACES = (32, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF)
_CATEGORIES: dict[str, Characters] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": ((9, 13), (0x2000, 0x200A), *((code, code) for code in _SPACES)),
}
# Python reads these otherwise than ECMA-262 does, or warns about them.
_AMBIGUOUS = re.compile(r"\[\[|\[\^?\]|\{,|\(\?[a-zA-Z-]+[:)]|\\[AZ]|\[[^\]]*(?:--|&&|~~|\|\|)")
_PROPERTY = re.compile(r"\\[pP]\{[\w=]+\}")
_PROPERTY_OR_BRACKET = re.compile(rf"{_PROPERTY.pattern}|\\.|[\[\]]", re.DOTALL)
_STEPS_A_PROPERTY = 20_000


@cache
def _every_character() -> str:
    return "".join(map(chr, range(_LAST + 1)))


@lru_cache(maxsize=64)
def _ranges_of(escape: str) -> str:
    """A Unicode property, such as `\\p{L}`, as the inside of a character class."""
    import regex

    runs = list(regex.finditer(f"{escape}+", _every_character())) if can_compile(escape) else []
    if not runs:
        raise UndecidedError
    return "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in runs)


def _without_properties(pattern: str, budget: Budget) -> str:
    in_class = False

    def spelt_out(token: re.Match[str]) -> str:
        nonlocal in_class
        if not _PROPERTY.fullmatch(token[0]):
            in_class = {"[": True, "]": False}.get(token[0], in_class)
            return token[0]
        budget.spend(_STEPS_A_PROPERTY)
        return _ranges_of(token[0]) if in_class else f"[{_ranges_of(token[0])}]"

    return _PROPERTY_OR_BRACKET.sub(spelt_out, pattern)


def includes(ranges: Characters, code: int) -> bool:
    after = bisect(ranges, (code, _LAST))
    return after > 0 and code <= ranges[after - 1][1]


def conditions(pattern: str, budget: Budget) -> list[tuple[Tree, bool]]:
    """The pattern as trees that must each match, or not: leading lookaheads become trees of their own."""
    if len(pattern) > LONGEST_PATTERN or _AMBIGUOUS.search(pattern):
        raise UndecidedError
    pattern = _without_properties(pattern, budget)
    try:
        tree: Tree = list(_parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern)))
    except (re.error, OverflowError, ValueError):
        raise UndecidedError from None
    found = []
    if tree and str(tree[0][1]) == "AT_BEGINNING":
        while len(tree) > 1 and str(tree[1][0]) in ("ASSERT", "ASSERT_NOT") and tree[1][1][0] == 1:
            op, (_, ahead) = tree.pop(1)
            found.append(([tree[0], *ahead], str(op) == "ASSERT"))
    return [(tree, True), *found]


def _complement(ranges: Iterable[tuple[int, int]]) -> Characters:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, _LAST)) if start <= _LAST else tuple(gaps)


def _characters(op: str, argument: Any) -> Characters:
    match op:
        case "LITERAL":
            return ((argument, argument),)
        case "NOT_LITERAL":
            return _complement([(argument, argument)])
        case "RANGE":
            return (argument,)
        case "ANY":
            return _complement(_LINE_ENDS)
        case "CATEGORY":
            ranges = _CATEGORIES[str(argument).rpartition("_")[2]]
            return _complement(ranges) if "NOT" in str(argument) else ranges
        case "IN":
            ranges = tuple(each for member, value in argument for each in _characters(str(member), value))
            return _complement(ranges) if str(argument[0][0]) == "NEGATE" else ranges
    return ()


class Automaton:
    """Accepts the strings in which the tree is found.

    Where the tree goes beyond regular languages, it errs towards the `wanted` answer, so that a search
    which finds no string is still a proof.
    """

    def __init__(self, tree: Tree, wanted: bool, budget: Budget) -> None:
        self.wanted, self._budget = wanted, budget
        # For each state: its label (characters, an anchor, or None for a free move) and where it leads.
        self._states: list[tuple[Characters | str | None, list[int]]] = []
        self._moves: dict[tuple[frozenset[int], int], frozenset[int]] = {}
        self._labels: dict[tuple[str, int], Characters] = {}
        self._matched = self._add(_ANYTHING, [0])
        self._first = self._skipping(self._sequence(tree, self._matched))
        self.start = self._closure([self._first], "^")

    def character_sets(self) -> set[Characters]:
        return {label for label, _ in self._states if isinstance(label, tuple)}

    def step(self, states: frozenset[int], code: int) -> frozenset[int]:
        if (states, code) not in self._moves:
            reached = []
            for label, following in (self._states[state] for state in states):
                if isinstance(label, tuple) and includes(label, code):
                    reached += following
            self._budget.spend(len(states))
            self._moves[states, code] = self._closure(reached, "")
        return self._moves[states, code]

    def content(self, states: frozenset[int], at_start: bool) -> bool:
        """Whether a string that ends here gets the wanted answer."""
        return (self._matched in self._closure(states, "^$" if at_start else "$")) == self.wanted

    def hopeless(self, states: frozenset[int]) -> bool:
        return self._matched in states and not self.wanted

    def _closure(self, states: Iterable[int], anchors: str) -> frozenset[int]:
        pending = list(states)
        seen = set(pending)
        while pending:
            label, following = self._states[pending.pop()]
            if label is None or (isinstance(label, str) and label in anchors):
                pending += [state for state in following if state not in seen]
                seen.update(following)
        self._budget.spend(len(seen) // 2)
        return frozenset([self._matched] if self._matched in seen else seen)

    def _add(self, label: Characters | str | None, following: list[int]) -> int:
        self._budget.spend(2)
        self._states.append((label, following))
        return len(self._states) - 1

    def _label(self, op: str, argument: Any) -> Characters:
        if (key := (op, id(argument))) not in self._labels:  # a counted repeat asks many times
            self._labels[key] = _complement(_complement(_characters(op, argument)))
        self._budget.spend(len(self._labels[key]) // 32)
        return self._labels[key]

    def _skipping(self, then: int) -> int:
        loop = self._add(None, [then])
        self._states[loop][1].append(self._add(_ANYTHING, [loop]))
        return loop

    def _sequence(self, tree: Tree, then: int) -> int:
        self._budget.spend()
        for op, argument in reversed(list(tree)):
            then = self._node(str(op), argument, then)
        return then

    def _node(self, op: str, argument: Any, then: int) -> int:
        match op:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                return self._add(self._label(op, argument), [then])
            case "SUBPATTERN":
                return self._sequence(argument[3], then)
            case "BRANCH":
                return self._add(None, [self._sequence(branch, then) for branch in argument[1]])
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(argument[0], argument[1], argument[2], then)
            case "AT" if str(argument) in ("AT_BEGINNING", "AT_END"):
                return self._add("^" if str(argument) == "AT_BEGINNING" else "$", [then])
        if not self.wanted:
            return self._add(None, [])
        return then if op in ("AT", "ASSERT", "ASSERT_NOT") else self._skipping(then)

    def _repeat(self, least: int, most: int, body: Tree, then: int) -> int:
        start = then
        if most == _parser.MAXREPEAT:
            start = self._add(None, [then])
            self._states[start][1].append(self._sequence(body, start))
        else:
            for _ in range(most - least):
                start = self._add(None, [then, self._sequence(body, start)])
        for _ in range(least):
            start = self._sequence(body, start)
        return start
