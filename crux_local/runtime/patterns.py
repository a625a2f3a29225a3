"""How a rule's pattern matches tool names, and what to tell an author whose pattern matches none."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache

from crux_local.errors import CruxError
from crux_local.privacy.escaping import one_line
from crux_local.privacy.secrets import scrub

_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_LONGEST_QUOTED = 140


@lru_cache(maxsize=1024)
def glob(pattern: str) -> Callable[[str], bool]:
    """A case-sensitive test of a whole name, with `*`, `?`, `[a-z]` and `{a,b}`."""
    from wcmatch import fnmatch  # It is slow to import, and most configs have no glob.

    flags = fnmatch.BRACE | fnmatch.CASE | fnmatch.DOTMATCH | fnmatch.FORCEUNIX
    try:
        return fnmatch.compile(pattern, flags=flags).match
    except Exception:  # wcmatch exports no exception class for its limit on brace expansion.
        raise CruxError(f"{pattern!r} is not a usable glob") from None


def may_mean(pattern: str, name: str) -> bool:
    """Whether the pattern matches the name as a glob, if case, spaces and `-` for `_` are overlooked."""
    try:
        if "[" in pattern:  # In a range such as [A-Z], the case and the dash are deliberate.
            return glob(pattern)(name)
        return glob(_normalise(pattern))(_normalise(name))
    except CruxError:  # A list of exact names may hold anything.
        return False


def _normalise(text: str) -> str:
    return text.casefold().replace(" ", "").replace("-", "_")


def unmatched_parts(pattern: str, names: Collection[str]) -> list[str]:
    """The glob itself if it matches no name, and otherwise each alternative in its braces that matches none."""
    if not any(map(glob(pattern), names)):
        return [pattern]
    return [part for part in _alternatives(pattern) if not any(map(glob(part), names))]


def _alternatives(pattern: str) -> Iterator[str]:
    """One pair of braces is opened at a time, since `{get,set}_{a,b}` does not claim that all four tools exist."""
    for braces in _ALTERNATIVES.finditer(pattern):
        for choice in braces[1].split(","):
            yield pattern[: braces.start()] + choice + pattern[braces.end() :]


def suggest_correction(pattern: str, names: Collection[str]) -> str:
    """Advice, in whole sentences, for a pattern that matches none of the names."""
    if pattern.startswith("!"):
        return "A pattern cannot be negated. Name the tools that it is for."
    closest = [name for name in names if may_mean(pattern, name)]
    if not closest:
        closest = get_close_matches(pattern[:_LONGEST_QUOTED], names, n=1)
    question = f"Did you mean {quote_name(closest[0])}? " if closest else ""
    return f"{question}Correct the rule, or remove it."


def describe_near_matches(names: Sequence[str]) -> str:
    """The words after "matches no tool", for a rule that is applied to the tools that it may have been meant for."""
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f" as it is written, so it is applied to {quote_name(names[0])}{others}"


def quote_name(name: str) -> str:
    """A name or a pattern in quotes, made safe to show and to store."""
    shown = one_line(scrub(name[:_LONGEST_QUOTED])) or " "
    return f'"{shown}"'
