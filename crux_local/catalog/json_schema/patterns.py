"""Runs a server's regular expression without letting it hang us."""

import math
import re
import warnings
from functools import lru_cache
from importlib import import_module
from time import thread_time
from typing import TYPE_CHECKING

from crux_local.catalog.json_schema.budget import STEPS_A_SECOND, Budget, UndecidedError

# The features of a regular expression that some providers refuse.

# One escape or one character class at a time, so that `\\p` and `[(?=]` are not mistaken for features.
_TOKEN = re.compile(
    r"""
      (?P<unicode_property> \\[pP] (?: \{ [^{}]* \} | [A-Z] ) )
    | (?P<backreference> \\[1-9] | \\k< )
    | (?P<word_boundary> \\[bB] )
    | (?P<lookaround> \(\? <? [=!] )
    | \\. | \[ | \]
    """,
    re.VERBOSE | re.DOTALL,
)
# The parser finds the mistakes that compiling would. Compiling one wide character class can take milliseconds.
_parser = import_module("re._parser")


@lru_cache(maxsize=1024)
def features_of(pattern: str) -> dict[str, str]:
    """Each feature that the pattern uses, with its first spelling. For `unreadable`, the reason."""
    found: dict[str, str] = {}
    is_in_class = False
    for token in _TOKEN.finditer(pattern):
        if token[0] in ("[", "]"):
            is_in_class = token[0] == "["
        elif token.lastgroup == "unicode_property" or (token.lastgroup and not is_in_class):
            found.setdefault(token.lastgroup, token[0][:40])
    # Python cannot compile these two either, but they are already named more exactly.
    if found.keys().isdisjoint({"unicode_property", "lookaround"}):
        try:
            with warnings.catch_warnings(action="ignore"):
                _parser.parse(pattern)
        except re.error as error:
            found["unreadable"] = error.msg
        except (OverflowError, RecursionError, ValueError):
            found["unreadable"] = "it is beyond what `re` takes"
    return found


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


def can_compile(pattern: str) -> bool:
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
    raise UndecidedError
