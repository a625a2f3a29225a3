"""Builds a number within bounds and multiples."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice

from crux_local.catalog.diff.proof.budget import Budget
from crux_local.catalog.diff.proof.facts import UNSURE, Facts, Found
from crux_local.catalog.diff.proof.formulas import exact

# A limit, and whether it is exclusive.
Bound = tuple[Fraction, bool]
_TRIES = 300


def build_number(facts: Facts, budget: Budget) -> Found | None:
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
    for candidate in islice(candidates, _TRIES + len(excluded)):
        budget.spend(4)
        if candidate in excluded or any(candidate % other == 0 for other in avoided):
            continue
        if abs(candidate) >= 2**53 and candidate.denominator > 1:
            return UNSURE
        value = int(candidate) if candidate.denominator == 1 else float(candidate)
        # Validators divide floats, by which 0.3 is no multiple of 0.1. Prefer a value that all agree on.
        quotients = (value / step for (step,) in facts.true("multiple") if isinstance(step, float))
        if exact(value) == candidate and (abs(value) >= 2**53 or all(q.is_integer() for q in quotients)):
            return Found(value)
        fallback = Found(value, sure=False)
    return fallback or (None if next(candidates, None) is None else UNSURE)


def _bounds(facts: Facts, op: str, opposite: str) -> list[Bound]:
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
