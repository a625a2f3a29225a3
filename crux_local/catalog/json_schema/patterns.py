"""Runs a server's regular expression within a time limit, which `regex` offers and `re` does not."""

import math
import re
from functools import lru_cache
from time import thread_time
from typing import TYPE_CHECKING

from crux_local.catalog.json_schema.budget import STEPS_A_SECOND, Budget, UndecidedError

if TYPE_CHECKING:
    import regex

LONGEST_PATTERN = 10_000
# `regex` unrolls counted repeats as it compiles, where no timeout applies.
_LONGEST_UNROLLED_PATTERN = 200_000
_COUNTED_REPEAT = re.compile(r"(\))?\{(\d{1,12})")
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z0-9]*x")
_SHORTEST_TIMEOUT_SECONDS = 0.01
_LONGEST_TIMEOUT_SECONDS = 0.1
# An ordinary match is quicker than this. Its time is not charged, so it costs the same steps on any machine.
_FREE_MATCH_SECONDS = 0.0001


def matches(pattern: str, text: str, budget: Budget) -> bool:
    """Raises `UndecidedError` if the pattern cannot be compiled, or takes too long."""
    budget.spend(3)
    started = thread_time()
    try:
        compiled = _compile(pattern)
        if compiled is None:
            raise UndecidedError
        seconds_left = max(budget.steps_left / STEPS_A_SECOND, _SHORTEST_TIMEOUT_SECONDS)
        timeout = min(seconds_left, _LONGEST_TIMEOUT_SECONDS + len(text) / STEPS_A_SECOND)
        return compiled.search(text, timeout=timeout) is not None
    except (TimeoutError, MemoryError):
        raise UndecidedError from None
    finally:
        seconds = thread_time() - started
        if seconds > _FREE_MATCH_SECONDS:
            budget.spend(int(seconds * STEPS_A_SECOND))


def can_compile(pattern: str) -> bool:
    return _compile(pattern) is not None


@lru_cache(maxsize=256)
def _compile(pattern: str) -> "regex.Pattern[str] | None":
    import regex

    # In verbose mode, spaces could hide a count from the estimate.
    if len(pattern) > LONGEST_PATTERN or _VERBOSE_FLAG.search(pattern):
        return None
    if _estimate_unrolled_length(pattern) > _LONGEST_UNROLLED_PATTERN:
        return None
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError):
        return None


def _estimate_unrolled_length(pattern: str) -> int:
    """An upper bound, which supposes that each repeated group is inside the next."""
    group_counts = []
    length = len(pattern)
    for closing_bracket, digits in _COUNTED_REPEAT.findall(pattern):
        count = max(int(digits), 1)
        if closing_bracket:
            group_counts.append(count)
        else:
            length += count
    return length * math.prod(group_counts)
