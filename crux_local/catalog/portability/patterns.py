"""The features of a regular expression that some providers refuse."""

import re
import warnings
from functools import lru_cache
from importlib import import_module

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
