"""Regular expressions as automata, which can be run side by side to find a string that suits them all."""

import math
import string
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.pattern_syntax import (
    LAST_CODE_POINT,
    Alternation,
    Anchor,
    CharacterSet,
    Lookahead,
    PatternNode,
    PatternTree,
    Ranges,
    Repetition,
    UnsupportedSyntax,
    parse_pattern,
)

_ANY_CHARACTER: Ranges = ((0, LAST_CODE_POINT),)
_PLAINEST_FIRST = [ord(each) for each in "x" + string.ascii_letters + "1234567890-_. " + string.punctuation + "é"]
# UTF-8 cannot encode these, so a witness has one only where no other character will do.
_SURROGATES = range(0xD800, 0xE000)

# The numbers of the states that an automaton is in.
States = frozenset[int]


def build_automata(patterns: list[tuple[str, bool]], budget: Budget) -> Iterator[list["Automaton"]]:
    """Takes each pattern with whether it must match. A string that suits them all satisfies one of the lists yielded.

    A pattern that cannot be read is left out, so not every string that the automata accept suits the patterns.
    """
    options_by_pattern = []
    for pattern, must_match in patterns:
        budget.spend(2 * len(pattern))
        try:
            conditions = _split_lookaheads(parse_pattern(pattern, budget))
        except UndecidedError:
            continue
        # To match, a string must meet every condition. To fail, it need fail only one.
        if must_match:
            options_by_pattern.append([[Automaton(tree, is_found, budget) for tree, is_found in conditions]])
        else:
            options_by_pattern.append([[Automaton(tree, not is_found, budget)] for tree, is_found in conditions])
    for options in product(*options_by_pattern):
        yield [automaton for option in options for automaton in option]


def _split_lookaheads(tree: PatternTree) -> list[tuple[PatternTree, bool]]:
    """Trees that must each be found in the string, or not. Each lookahead right after `^` becomes a tree of its own."""
    start = Anchor("^")
    if tree[:1] != [start]:
        return [(tree, True)]
    lookaheads: list[tuple[PatternTree, bool]] = []
    for node in tree[1:]:
        if not isinstance(node, Lookahead):
            break
        lookaheads.append(([start, *node.body], node.is_positive))
    return [([start, *tree[1 + len(lookaheads) :]], True), *lookaheads]


def find_accepted_strings(
    automata: list["Automaton"], budget: Budget, *, least: int, most: float, excluded: set[str]
) -> Iterator[str]:
    """The shortest string for each way of satisfying all the automata. If it yields nothing, no string does."""
    alphabet = _choose_alphabet(automata, excluded, budget)
    budget.spend(sum(len(word) * (1 + len(word) // 256) for word in excluded))
    excluded_prefixes = {word[:end] for word in excluded for end in range(len(word) + 1)}
    pending = deque([("", tuple(automaton.start for automaton in automata))])
    seen = set()
    while pending:
        text, all_states = pending.popleft()
        runs = list(zip(automata, all_states, strict=True))
        is_allowed = len(text) >= least and text not in excluded
        if is_allowed and all(automaton.is_satisfied(states, at_start=not text) for automaton, states in runs):
            yield text
        if len(text) >= most or any(automaton.has_failed(states) for automaton, states in runs):
            continue
        budget.spend(len(alphabet) * (1 + len(runs) + len(text) // 256))
        for code in alphabet:
            longer = text + chr(code)
            next_states = tuple(automaton.step(states, code) for automaton, states in runs)
            # Strings that agree in these have the same continuations, so only the first is followed.
            prefix = longer if excluded_prefixes and longer in excluded_prefixes else None
            key = (next_states, min(len(longer), least), prefix)
            if key not in seen:
                seen.add(key)
                pending.append((longer, next_states))


def lengthen_string(automata: list["Automaton"], text: str, least: int) -> str:
    """Repeats a part of the text that leaves the automata as it found them, if the text has such a part."""
    all_states = tuple(automaton.start for automaton in automata)
    first_reached_at = {all_states: 0}
    for end, character in enumerate(text, 1):
        runs = zip(automata, all_states, strict=True)
        all_states = tuple(automaton.step(states, ord(character)) for automaton, states in runs)
        start = first_reached_at.setdefault(all_states, end)
        if start < end:
            repeats = math.ceil((least - len(text)) / (end - start))
            return text[:end] + text[start:end] * repeats + text[end:]
    return text


def _choose_alphabet(automata: list["Automaton"], excluded: set[str], budget: Budget) -> list[int]:
    """One character from each class that the automata and the excluded words can tell apart."""
    character_sets = list({ranges for automaton in automata for ranges in automaton.character_sets()})
    in_excluded_words = {ord(character) for word in excluded for character in word}
    # Every class has a character at which some range starts, or just after which one ends.
    edges = {0, _SURROGATES.stop, *in_excluded_words, *(code + 1 for code in in_excluded_words)}
    for ranges in character_sets:
        for low, high in ranges:
            edges.update((low, high + 1))
    edges.discard(LAST_CODE_POINT + 1)
    character_by_class: dict[object, int] = {}
    for code in _PLAINEST_FIRST + sorted(edges, key=lambda edge: (edge in _SURROGATES, edge)):
        budget.spend(len(character_sets))
        memberships = tuple(_includes(ranges, code) for ranges in character_sets)
        character_by_class.setdefault(code if code in in_excluded_words else memberships, code)
    return list(character_by_class.values())


def _includes(ranges: Ranges, code: int) -> bool:
    after = bisect(ranges, (code, LAST_CODE_POINT))
    return after > 0 and code <= ranges[after - 1][1]


class _AutomatonState(NamedTuple):
    # What it takes to leave the state: one of some characters, being at the anchor `^` or `$`, or nothing.
    label: Ranges | str | None
    next_states: list[int]


class Automaton:
    """A nondeterministic automaton that looks for a pattern anywhere in a string.

    Where the pattern goes beyond regular languages, it errs towards being satisfied. So a search that finds no string
    has still shown that there is none.
    """

    def __init__(self, tree: PatternTree, must_match: bool, budget: Budget) -> None:
        self._must_match = must_match
        self._budget = budget
        self._states: list[_AutomatonState] = []
        self._moves: dict[tuple[States, int], States] = {}
        # This is state 0, and any character leads back to it. The others are added from the end of the pattern back.
        self._matched = self._add_state(_ANY_CHARACTER, [0])
        first = self._add_any_text(self._add_sequence(tree, self._matched))
        self.start = self._follow_free_moves([first], anchors="^")

    def character_sets(self) -> set[Ranges]:
        return {label for label, _ in self._states if isinstance(label, tuple)}

    def step(self, states: States, code: int) -> States:
        if (states, code) not in self._moves:
            reached = []
            for state in states:
                label, next_states = self._states[state]
                if isinstance(label, tuple) and _includes(label, code):
                    reached += next_states
            self._budget.spend(len(states))
            self._moves[states, code] = self._follow_free_moves(reached, anchors="")
        return self._moves[states, code]

    def is_satisfied(self, states: States, at_start: bool) -> bool:
        """Whether a string that ends here matches if it must, or fails to match if it must not."""
        is_matched = self._matched in self._follow_free_moves(states, anchors="^$" if at_start else "$")
        return is_matched == self._must_match

    def has_failed(self, states: States) -> bool:
        """Whether the pattern has matched though it must not, which no further character can undo."""
        return self._matched in states and not self._must_match

    def _follow_free_moves(self, states: Iterable[int], anchors: str) -> States:
        pending = list(states)
        reached = set(pending)
        while pending:
            label, next_states = self._states[pending.pop()]
            if label is None or (isinstance(label, str) and label in anchors):
                pending += [state for state in next_states if state not in reached]
                reached.update(next_states)
        self._budget.spend(len(reached) // 2)
        return frozenset([self._matched] if self._matched in reached else reached)

    # Each of the methods below adds states that lead on to the state `then`, and returns the first of them.

    def _add_sequence(self, tree: PatternTree, then: int) -> int:
        self._budget.spend()
        for node in reversed(tree):
            then = self._add_node(node, then)
        return then

    def _add_node(self, node: PatternNode, then: int) -> int:
        match node:
            case CharacterSet(ranges):
                self._budget.spend(len(ranges) // 32)
                return self._add_state(ranges, [then])
            case Alternation(branches):
                return self._add_state(None, [self._add_sequence(branch, then) for branch in branches])
            case Repetition():
                return self._add_repetition(node, then)
            case Anchor(symbol):
                return self._add_state(symbol, [then])
        # No automaton can follow what is left. It is taken never to match, or always to, whichever satisfies.
        if not self._must_match:
            return self._add_state(None, [])
        return self._add_any_text(then) if isinstance(node, UnsupportedSyntax) and node.takes_characters else then

    def _add_repetition(self, repetition: Repetition, then: int) -> int:
        start = then
        if repetition.most is None:
            start = self._add_state(None, [then])
            self._states[start].next_states.append(self._add_sequence(repetition.body, start))
        else:
            for _ in range(repetition.most - repetition.least):
                start = self._add_state(None, [then, self._add_sequence(repetition.body, start)])
        for _ in range(repetition.least):
            start = self._add_sequence(repetition.body, start)
        return start

    def _add_any_text(self, then: int) -> int:
        loop = self._add_state(None, [then])
        self._states[loop].next_states.append(self._add_state(_ANY_CHARACTER, [loop]))
        return loop

    def _add_state(self, label: Ranges | str | None, next_states: list[int]) -> int:
        self._budget.spend(2)
        self._states.append(_AutomatonState(label, next_states))
        return len(self._states) - 1
