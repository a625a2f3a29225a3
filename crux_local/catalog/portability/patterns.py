"""The features of a regular expression that some providers refuse."""

import re
import warnings
from functools import lru_cache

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
# Compiling takes time that grows faster than a pattern's length.
_LONGEST_COMPILED = 2000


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
    if found.keys().isdisjoint({"unicode_property", "lookaround"}) and len(pattern) <= _LONGEST_COMPILED:
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(pattern)
        except re.error as error:
            found["unreadable"] = error.msg
        except (OverflowError, RecursionError, ValueError):
            found["unreadable"] = "it is beyond what `re` takes"
    return found
