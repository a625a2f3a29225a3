"""Builds a number within bounds and multiples."""

import math
import string
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice, product

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.instances import exact
from crux_local.catalog.json_schema.patterns import matches
from crux_local.catalog.solver.automata import Automaton, conditions, includes
from crux_local.catalog.solver.goals import LONGEST, UNSURE, AssumedAtoms, Solution

# Builds a string within lengths and patterns.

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


def build_string(facts: AssumedAtoms, budget: Budget) -> Solution | None:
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
            return Solution(text)

    possible = False
    for automata in _ways(patterns, budget):
        if least > _LOOPING:  # the search below takes a step for each length
            short = next(_accepted(automata, _LOOPING, most, excluded, budget), None)
            if short is None:
                continue
            if fits(text := _stretched(automata, short, least)):
                return Solution(text)
        for text in islice(_accepted(automata, least, most, excluded, budget), _TRIES):
            if fits(text):
                return Solution(text)
            possible = True
    if not possible:
        return None
    guesses = (each * size for size in (max(least, 1), least + 2, least + 8, 0) for each in "xX1 -é")
    return next((Solution(text) for text in guesses if fits(text)), UNSURE)


def _ways(patterns: list[tuple[str, bool]], budget: Budget) -> Iterator[list[Automaton]]:
    """Sets of automata, one of which any fitting string satisfies. An unreadable pattern is left out."""
    options = []
    for pattern, wanted in patterns:
        budget.spend(len(pattern))
        try:
            parts = conditions(pattern, budget)
        except UndecidedError:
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


# A limit, and whether it is exclusive.
Bound = tuple[Fraction, bool]
_MOST_NUMBERS_TRIED = 300


def build_number(facts: AssumedAtoms, budget: Budget) -> Solution | None:
    lows, highs = _bounds(facts, "minimum", "maximum"), _bounds(facts, "maximum", "minimum")
    low = max(lows, default=None)
    high = min(highs, key=lambda bound: (bound[0], not bound[1]), default=None)
    steps = [exact(step) for (step,) in facts.true("multiple")]
    avoided = [exact(step) for (step,) in facts.false("multiple")]
    (steps if facts.kind == "integer" else avoided).append(Fraction(1))
    excluded = {exact(value) for value in facts.excluded()}

    if steps:
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
        if any(step % other == 0 for other in avoided):
            return None
        candidates = _multiples(step, low, high)
    elif low and high and low[0] >= high[0]:
        candidates = iter([low[0]] if low[0] == high[0] and not (low[1] or high[1]) else [])
    else:
        candidates = _ever_finer(low, high, len(excluded))

    fallback = None
    for candidate in islice(candidates, _MOST_NUMBERS_TRIED + len(excluded)):
        budget.spend(4)
        if candidate in excluded or any(candidate % other == 0 for other in avoided):
            continue
        if abs(candidate) >= 2**53 and candidate.denominator > 1:
            return UNSURE
        value = int(candidate) if candidate.denominator == 1 else float(candidate)
        # Validators divide floats, by which 0.3 is no multiple of 0.1. Prefer a value that all agree on.
        quotients = (value / step for (step,) in facts.true("multiple") if isinstance(step, float))
        if exact(value) == candidate and (abs(value) >= 2**53 or all(q.is_integer() for q in quotients)):
            return Solution(value)
        fallback = Solution(value, sure=False)
    return fallback or (None if next(candidates, None) is None else UNSURE)


def _bounds(facts: AssumedAtoms, op: str, opposite: str) -> list[Bound]:
    stated = [(exact(limit), exclusive) for limit, exclusive in facts.true(op)]
    return stated + [(exact(limit), not exclusive) for limit, exclusive in facts.false(opposite)]


def _multiples(step: Fraction, low: Bound | None, high: Bound | None) -> Iterator[Fraction]:
    """Every multiple within the bounds, from the first positive one outwards."""
    first = -math.inf if low is None else low[0] // step + (low[1] or low[0] % step != 0)
    last = math.inf if high is None else high[0] // step - (high[1] and high[0] % step == 0)
    start = int(min(max(1, first), last))
    for distance in count():
        factors = [n for n in (start + distance, start - distance - 1) if first <= n <= last]
        if not factors:
            return
        yield from (factor * step for factor in factors)


def _ever_finer(low: Bound | None, high: Bound | None, spare: int) -> Iterator[Fraction]:
    for digits in count(1):
        yield from islice(_multiples(Fraction(5, 10**digits), low, high), 4 + spare)
