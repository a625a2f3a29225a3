"""Reads the syntax of a regular expression: as a tree for the solver, and as the features that providers refuse.

The tree means what JSON Schema means, by ECMA-262: `\\d` and `\\w` are ASCII, and `$` is the very end.

This is the only module that uses `re._parser`. The standard library has no public parser, and nor has `regex`.
`re.compile` would find the same mistakes, but takes milliseconds for one wide character class.
`tests/catalog/test_pattern_syntax.py` fails if a new Python changes what the parser returns.
"""

import re
import warnings
from array import array
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.patterns import LONGEST_PATTERN, can_compile

_parser = import_module("re._parser")

# Each range is of code points, and includes both of its ends.
Ranges = tuple[tuple[int, int], ...]
LAST_CODE_POINT = 0x10FFFF


class CharacterSet(NamedTuple):
    # The ranges are in order, and do not overlap.
    ranges: Ranges


class Alternation(NamedTuple):
    branches: list["PatternTree"]


class Repetition(NamedTuple):
    body: "PatternTree"
    least: int
    # None where there is no limit.
    most: int | None


class Anchor(NamedTuple):
    symbol: Literal["^", "$"]


class Lookahead(NamedTuple):
    body: "PatternTree"
    is_positive: bool


class UnsupportedSyntax(NamedTuple):
    """A word boundary, a lookbehind, a backreference, or anything that a later Python adds."""

    takes_characters: bool


PatternNode = CharacterSet | Alternation | Repetition | Anchor | Lookahead | UnsupportedSyntax
PatternTree = list[PatternNode]

# Escapes and brackets are read one at a time, so that `\\p` and `[(?=]` are not mistaken for features.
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
# Python reads these otherwise than ECMA-262 does, or warns about them.
_AMBIGUOUS = re.compile(r"\[\[|\[\^?\]|\{,|\(\?[a-zA-Z-]+[:)]|\\[AZz]|\[[^\[\]]*(?:--|&&|~~|\|\|)")
_NAMED_GROUP = re.compile(r"(?<!\\)\(\?<(?=\w)")
_UNICODE_PROPERTY = re.compile(r"\\[pP]\{[\w=]+\}")
_STEPS_A_UNICODE_PROPERTY = 20_000

_LINE_ENDS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_SPACES = (32, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF)
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": ((9, 13), (0x2000, 0x200A), *((code, code) for code in _SPACES)),
}


def parse_pattern(pattern: str, budget: Budget) -> PatternTree:
    """Raises `UndecidedError` for a pattern that cannot be read with certainty."""
    if len(pattern) > LONGEST_PATTERN or _AMBIGUOUS.search(pattern):
        raise UndecidedError
    in_python_syntax = _NAMED_GROUP.sub("(?P<", _expand_unicode_properties(pattern, budget))
    try:
        return _convert_sequence(_parser.parse(in_python_syntax))
    except (re.error, OverflowError, ValueError):
        raise UndecidedError from None


@lru_cache(maxsize=1024)
def find_pattern_features(pattern: str) -> dict[str, str]:
    """Each feature that the pattern uses, with its first spelling. The feature `unreadable` has the reason."""
    features: dict[str, str] = {}
    for token, is_in_class in _scan_tokens(pattern):
        if token.lastgroup == "unicode_property" or (token.lastgroup and not is_in_class):
            features.setdefault(token.lastgroup, token[0][:40])
    # Python may refuse these two as well, but they are already named more exactly.
    if features.keys().isdisjoint({"unicode_property", "lookaround"}):
        try:
            with warnings.catch_warnings(action="ignore"):
                _parser.parse(pattern)
        except re.error as error:
            features["unreadable"] = error.msg
        except (OverflowError, RecursionError, ValueError):
            features["unreadable"] = "it is beyond what `re` takes"
    return features


def _scan_tokens(pattern: str) -> Iterator[tuple[re.Match[str], bool]]:
    """Each escape and lookaround, with whether it is inside a character class."""
    is_in_class = False
    for token in _TOKEN.finditer(pattern):
        if token[0] in ("[", "]"):
            is_in_class = token[0] == "["
        else:
            yield token, is_in_class


def _expand_unicode_properties(pattern: str, budget: Budget) -> str:
    """Python's parser does not know `\\p{L}`, so it is given the ranges of characters instead."""
    pieces = []
    copied_until = 0
    for token, is_in_class in _scan_tokens(pattern):
        if _UNICODE_PROPERTY.fullmatch(token[0]):
            budget.spend(_STEPS_A_UNICODE_PROPERTY)
            ranges = _spell_out_property(token[0])
            pieces += [pattern[copied_until : token.start()], ranges if is_in_class else f"[{ranges}]"]
            copied_until = token.end()
    return "".join(pieces) + pattern[copied_until:]


@lru_cache(maxsize=64)
def _spell_out_property(escape: str) -> str:
    """A Unicode property, such as `\\p{L}`, as the inside of a character class."""
    import regex

    runs = list(regex.finditer(f"{escape}+", _every_character())) if can_compile(escape) else []
    if not runs:
        raise UndecidedError
    return "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in runs)


@cache
def _every_character() -> str:
    # Joining a million separate characters would take 90 MB.
    return array("I", range(LAST_CODE_POINT + 1)).tobytes().decode("utf-32", "surrogatepass")


def _convert_sequence(parsed: Iterable[tuple[Any, Any]]) -> PatternTree:
    tree: PatternTree = []
    for opcode, argument in parsed:
        if str(opcode) == "SUBPATTERN":
            *_, body = argument
            tree += _convert_sequence(body)
        else:
            tree.append(_convert_node(str(opcode), argument))
    return tree


def _convert_node(opcode: str, argument: Any) -> PatternNode:
    match opcode:
        case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
            # Taking the complement twice sorts the ranges, and joins those that overlap.
            return CharacterSet(_complement(_complement(_convert_characters(opcode, argument))))
        case "BRANCH":
            _, branches = argument
            return Alternation([_convert_sequence(branch) for branch in branches])
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = argument
            return Repetition(_convert_sequence(body), least, None if most == _parser.MAXREPEAT else most)
        case "AT" if str(argument) == "AT_BEGINNING":
            return Anchor("^")
        case "AT" if str(argument) == "AT_END":
            return Anchor("$")
        case "ASSERT" | "ASSERT_NOT":
            direction, body = argument
            if direction == 1:
                return Lookahead(_convert_sequence(body), is_positive=opcode == "ASSERT")
    return UnsupportedSyntax(takes_characters=opcode not in ("AT", "ASSERT", "ASSERT_NOT"))


def _convert_characters(opcode: str, argument: Any) -> Ranges:
    match opcode:
        case "LITERAL":
            return ((argument, argument),)
        case "NOT_LITERAL":
            return _complement([(argument, argument)])
        case "RANGE":
            return (argument,)
        case "ANY":
            return _complement(_LINE_ENDS)
        case "CATEGORY":
            ranges = _CATEGORIES[str(argument).rpartition("_")[2]]
            return _complement(ranges) if "NOT" in str(argument) else ranges
        case "IN":
            is_negated = str(argument[0][0]) == "NEGATE"
            members = argument[1:] if is_negated else argument
            ranges = tuple(each for kind, value in members for each in _convert_characters(str(kind), value))
            return _complement(ranges) if is_negated else ranges
    raise UndecidedError


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps = []
    start = 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    if start <= LAST_CODE_POINT:
        gaps.append((start, LAST_CODE_POINT))
    return tuple(gaps)
