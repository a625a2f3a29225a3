"""Runs a server's regular expression without letting it hang us."""

import math
import re
from functools import lru_cache
from time import thread_time
from typing import TYPE_CHECKING

from crux_local.catalog.diff.proof.budget import STEPS_A_SECOND, Budget, Undecided

if TYPE_CHECKING:
    import regex

LONGEST_PATTERN = 10_000
# `regex` unrolls counted repeats as it compiles, where no timeout applies.
_MOST_UNROLLED = 200_000
_LONGEST_MATCH_SECS = 0.1
# An ordinary match is quicker than this, and so costs the same on any machine.
_FREE_MATCH_SECS = 0.0001
_COUNT = re.compile(r"(\))?\{(\d{1,12})")


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> "regex.Pattern[str] | None":
    import regex

    if len(pattern) > LONGEST_PATTERN or re.search(r"\(\?[a-zA-Z0-9]*x", pattern):
        return None  # in verbose mode, spaces could hide a count
    counts = [(bool(after_group), max(int(count), 1)) for after_group, count in _COUNT.findall(pattern)]
    of_groups = math.prod(count for after_group, count in counts if after_group)
    if of_groups * (len(pattern) + sum(n for after_group, n in counts if not after_group)) > _MOST_UNROLLED:
        return None
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError):
        return None


def is_readable(pattern: str) -> bool:
    return _compiled(pattern) is not None


def matches(pattern: str, text: str, budget: Budget) -> bool:
    budget.spend(3)
    started = thread_time()
    try:
        if compiled := _compiled(pattern):
            timeout = min(max(budget.left / STEPS_A_SECOND, 0.01), _LONGEST_MATCH_SECS + len(text) / 1e6)
            return compiled.search(text, timeout=timeout) is not None
    except (TimeoutError, MemoryError):
        pass
    finally:
        if (seconds := thread_time() - started) > _FREE_MATCH_SECS:
            budget.spend(int(seconds * STEPS_A_SECOND))
    raise Undecided
