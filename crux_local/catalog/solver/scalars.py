"""Builds the plainest number or string that fits some atoms."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice
from typing import NamedTuple

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.instances import FLOAT_PRECISION_LIMIT, ExactNumber, exact_number
from crux_local.catalog.json_schema.patterns import matches
from crux_local.catalog.solver.automata import build_automata, find_accepted_strings, lengthen_string
from crux_local.catalog.solver.goals import LONGEST_WITNESS_PART, UNSURE, AssumedAtoms, Solution

_MOST_NUMBERS_TRIED = 300
_MOST_STRINGS_TRIED = 200
# A string of this length goes round a loop of any everyday pattern.
_LOOPING_LENGTH = 64
# A format is not asserted, but a witness that respects it is a value that a real caller could have sent.
_FORMAT_EXAMPLES = {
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


class _Bound(NamedTuple):
    limit: ExactNumber
    is_exclusive: bool


def build_number(atoms: AssumedAtoms, budget: Budget) -> Solution | None:
    low = max(_list_bounds(atoms, "minimum", opposite="maximum"), default=None)
    highs = _list_bounds(atoms, "maximum", opposite="minimum")
    high = min(highs, key=lambda bound: (bound.limit, not bound.is_exclusive), default=None)
    divisors = [exact_number(divisor) for (divisor,) in atoms.holding("multiple")]
    non_divisors = [exact_number(divisor) for (divisor,) in atoms.failing("multiple")]
    if atoms.kind == "integer":
        divisors.append(1)
    else:
        non_divisors.append(1)
    excluded = set(map(exact_number, atoms.excluded_values()))
    # The common multiple grows with each divisor, so the work is quadratic.
    budget.spend(len(excluded) // 2 + len(divisors) ** 2 // 4)

    if divisors:
        step = _least_common_multiple(divisors)
        if any(step % other == 0 for other in non_divisors):
            return None
        candidates = _multiples_within(step, low, high)
    elif low and high and low.limit >= high.limit:
        is_single_point = low.limit == high.limit and not (low.is_exclusive or high.is_exclusive)
        candidates = iter([low.limit] if is_single_point else [])
    else:
        candidates = _decimals_within(low, high, spare=len(excluded))

    unsure = None
    for candidate in islice(candidates, _MOST_NUMBERS_TRIED + len(excluded)):
        budget.spend(4 + len(non_divisors))
        if candidate in excluded or any(candidate % other == 0 for other in non_divisors):
            continue
        if candidate.denominator > 1 and not -FLOAT_PRECISION_LIMIT < candidate < FLOAT_PRECISION_LIMIT:
            return UNSURE
        value = int(candidate) if candidate.denominator == 1 else float(candidate)
        if exact_number(value) == candidate and _is_multiple_by_floats(value, atoms):
            return Solution(value)
        unsure = Solution(value, is_sure=False)
    if unsure:
        return unsure
    return None if next(candidates, None) is None else UNSURE


def _list_bounds(atoms: AssumedAtoms, op: str, opposite: str) -> list[_Bound]:
    """A value that fails a maximum has a minimum, and the other way about."""
    bounds = [_Bound(exact_number(limit), is_exclusive) for limit, is_exclusive in atoms.holding(op)]
    return bounds + [_Bound(exact_number(limit), not is_exclusive) for limit, is_exclusive in atoms.failing(opposite)]


def _least_common_multiple(numbers: list[ExactNumber]) -> ExactNumber:
    numerator = math.lcm(*(number.numerator for number in numbers))
    denominator = math.gcd(*(number.denominator for number in numbers))
    # Arithmetic on an `int` is many times as quick as on a `Fraction`.
    return numerator if denominator == 1 else Fraction(numerator, denominator)


def _multiples_within(step: ExactNumber, low: _Bound | None, high: _Bound | None) -> Iterator[ExactNumber]:
    """Every multiple within the bounds, from the first positive multiple outwards."""
    first: float = -math.inf
    last: float = math.inf
    if low is not None:
        first = low.limit // step
        if low.is_exclusive or low.limit % step != 0:
            first += 1
    if high is not None:
        last = high.limit // step
        if high.is_exclusive and high.limit % step == 0:
            last -= 1
    start = int(min(max(1, first), last))
    for distance in count():
        factors = [factor for factor in (start + distance, start - distance - 1) if first <= factor <= last]
        if not factors:
            return
        for factor in factors:
            yield factor * step


def _decimals_within(low: _Bound | None, high: _Bound | None, spare: int) -> Iterator[ExactNumber]:
    """A few numbers with one decimal place, then a few with two, and so on."""
    for places in count(1):
        yield from islice(_multiples_within(Fraction(5, 10**places), low, high), 4 + spare)


def _is_multiple_by_floats(value: float, atoms: AssumedAtoms) -> bool:
    """Validators divide floats, by which 0.3 is no multiple of 0.1. A witness should be a value that all agree on."""
    if abs(value) >= FLOAT_PRECISION_LIMIT:
        return True
    return all((value / divisor).is_integer() for (divisor,) in atoms.holding("multiple") if isinstance(divisor, float))


def build_string(atoms: AssumedAtoms, budget: Budget) -> Solution | None:
    least, most = atoms.size_range()
    if least > most:
        return None
    if least > LONGEST_WITNESS_PART:
        return UNSURE
    excluded = atoms.excluded_values()
    # Each pattern has whether it must match.
    patterns = [(pattern, True) for (pattern,) in atoms.holding("pattern")]
    patterns += [(pattern, False) for (pattern,) in atoms.failing("pattern")]

    def fits(text: str) -> bool:
        budget.spend(1 + len(text) // 64)
        if text in excluded or not least <= len(text) <= most:
            return False
        return all(matches(pattern, text, budget) == must_match for pattern, must_match in patterns)

    budget.spend(len(excluded) // 8)
    for text in _list_simple_strings(atoms, least, numbered=0 if patterns else len(excluded)):
        if fits(text):
            return Solution(text)

    is_possible = False
    for automata in build_automata(patterns, budget):
        # The search takes a step for each length, so a long string is made by lengthening a shorter one.
        if least > _LOOPING_LENGTH:
            shorter = find_accepted_strings(automata, budget, least=_LOOPING_LENGTH, most=most, excluded=excluded)
            shortest = next(shorter, None)
            if shortest is None:
                continue
            text = lengthen_string(automata, shortest, least)
            if fits(text):
                return Solution(text)
        accepted = find_accepted_strings(automata, budget, least=least, most=most, excluded=excluded)
        for text in islice(accepted, _MOST_STRINGS_TRIED):
            if fits(text):
                return Solution(text)
            # To Python, though not to ECMA-262, `$` also matches before a final newline. Both agree on an inner one.
            if text.endswith("\n") and fits(text + "x"):
                return Solution(text + "x")
            is_possible = True
    if not is_possible:
        return None
    # The automata only approximate some pattern, such as one with a backreference.
    guesses = (character * size for size in (max(least, 1), least + 2, least + 8, 0) for character in "xX1 -é")
    return next((Solution(text) for text in guesses if fits(text)), UNSURE)


def _list_simple_strings(atoms: AssumedAtoms, least: int, numbered: int) -> Iterator[str]:
    """The example of each format, then `x`, then `x0`, `x1` and so on. One of these nearly always fits."""
    for (name,) in atoms.holding("format"):
        if name in _FORMAT_EXAMPLES:
            yield _FORMAT_EXAMPLES[name]
    yield "x" * max(least, 1)
    for number in range(numbered):
        yield str(number).rjust(max(least, 2), "x")
