"""Builds a string within lengths and patterns."""

import math
import string
from collections import deque
from collections.abc import Iterator
from itertools import islice, product

from crux_local.catalog.diff.proof.automata import Automaton, conditions, includes
from crux_local.catalog.diff.proof.budget import Budget, Undecided
from crux_local.catalog.diff.proof.facts import LONGEST, UNSURE, Facts, Found
from crux_local.catalog.diff.proof.patterns import matches

# A format is not asserted, but a witness that respects it is one that a real caller could have sent.
_FORMATS = {
    "date": "2024-01-31",
    "date-time": "2024-01-31T12:00:00Z",
    "time": "12:00:00Z",
    "duration": "P1D",
    "email": "x@example.com",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uri": "https://example.com/",
    "url": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_PLAINEST_FIRST = [ord(each) for each in "x" + string.ascii_letters + "1234567890-_. " + string.punctuation + "é"]
_TRIES = 200
# A string of this length goes round a loop of any everyday pattern.
_LOOPING = 64


def build_string(facts: Facts, budget: Budget) -> Found | None:
    least, most = facts.sizes()
    if least > most:
        return None
    if least > LONGEST:
        return UNSURE
    excluded = facts.excluded()
    patterns = [(text, True) for (text,) in facts.true("pattern")]
    patterns += [(text, False) for (text,) in facts.false("pattern")]

    def fits(text: str) -> bool:
        if text in excluded or not least <= len(text) <= most:
            return False
        return all(matches(pattern, text, budget) == wanted for pattern, wanted in patterns)

    samples = [_FORMATS[name] for (name,) in facts.true("format") if name in _FORMATS]
    samples.append("x" * max(least, 1))
    if not patterns:
        samples += [str(number).rjust(max(least, 2), "x") for number in range(len(excluded))]
    for text in samples:
        if fits(text):
            return Found(text)

    possible = False
    for automata in _ways(patterns, budget):
        if least > _LOOPING:  # the search below takes a step for each length
            short = next(_accepted(automata, _LOOPING, most, excluded, budget), None)
            if short is None:
                continue
            if fits(text := _stretched(automata, short, least)):
                return Found(text)
        for text in islice(_accepted(automata, least, most, excluded, budget), _TRIES):
            if fits(text):
                return Found(text)
            possible = True
    if not possible:
        return None
    guesses = (each * size for size in (max(least, 1), least + 2, least + 8, 0) for each in "xX1 -é")
    return next((Found(text) for text in guesses if fits(text)), UNSURE)


def _ways(patterns: list[tuple[str, bool]], budget: Budget) -> Iterator[list[Automaton]]:
    """Sets of automata, one of which any fitting string satisfies. An unreadable pattern is left out."""
    options = []
    for pattern, wanted in patterns:
        budget.spend(len(pattern))
        try:
            parts = conditions(pattern, budget)
        except Undecided:
            continue
        if wanted:
            options.append([[Automaton(tree, found, budget) for tree, found in parts]])
        else:
            options.append([[Automaton(tree, not found, budget)] for tree, found in parts])
    for chosen in product(*options):
        yield [automaton for group in chosen for automaton in group]


def _stretched(automata: list[Automaton], text: str, least: int) -> str:
    """The text with a part repeated that leaves the automata as it found them, if it has one."""
    states = tuple(automaton.start for automaton in automata)
    first_seen = {states: 0}
    for end, character in enumerate(text, 1):
        states = tuple(automaton.step(state, ord(character)) for automaton, state in zip(automata, states, strict=True))
        if (start := first_seen.setdefault(states, end)) < end:
            return text[:end] + text[start:end] * math.ceil((least - len(text)) / (end - start)) + text[end:]
    return text


def _alphabet(automata: list[Automaton], excluded: set[str], budget: Budget) -> list[int]:
    """One character for each class that the automata and the excluded words can tell apart."""
    sets = list({each for automaton in automata for each in automaton.character_sets()})
    spelled = {ord(character) for word in excluded for character in word}
    edges = {0, *(edge for ranges in sets for low, high in ranges for edge in (low, high + 1))}
    edges |= spelled | {code + 1 for code in spelled}
    classes: dict[object, int] = {}
    for code in _PLAINEST_FIRST + sorted(edges - {0x110000}):
        budget.spend(len(sets))
        signature = tuple(includes(ranges, code) for ranges in sets)
        classes.setdefault(code if code in spelled else signature, code)
    return list(classes.values())


def _accepted(automata: list[Automaton], least: int, most: float, excluded: set[str], budget: Budget) -> Iterator[str]:
    """The shortest string for each way of satisfying all the automata. None at all is a proof."""
    alphabet = _alphabet(automata, excluded, budget)
    budget.spend(sum(len(word) * (1 + len(word) // 256) for word in excluded))
    prefixes = {word[:end] for word in excluded for end in range(len(word) + 1)}
    pending = deque([("", tuple(automaton.start for automaton in automata))])
    seen = set()
    while pending:
        text, states = pending.popleft()
        pairs = list(zip(automata, states, strict=True))
        if len(text) >= least and text not in excluded and all(a.content(s, not text) for a, s in pairs):
            yield text
        if len(text) >= most or any(automaton.hopeless(state) for automaton, state in pairs):
            continue
        budget.spend(len(alphabet) * (1 + len(pairs)))
        for code in alphabet:
            longer = text + chr(code)
            following = tuple(automaton.step(state, code) for automaton, state in pairs)
            key = (following, min(len(longer), least), longer if prefixes and longer in prefixes else None)
            if key not in seen:
                seen.add(key)
                pending.append((longer, following))
