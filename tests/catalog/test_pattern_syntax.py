"""`pattern_syntax` uses Python's private `re._parser`. These tests fail if a new Python changes what that returns."""

import re
from itertools import product

import pytest

from crux_local.catalog.json_schema.budget import Budget, UndecidedError
from crux_local.catalog.json_schema.pattern_syntax import (
    LAST_CODE_POINT,
    Alternation,
    Anchor,
    CharacterSet,
    Lookahead,
    Repetition,
    UnsupportedSyntax,
    find_pattern_features,
    parse_pattern,
)
from crux_local.catalog.solver.automata import Automaton

A, B = (CharacterSet(((code, code),)) for code in b"ab")


def parse(pattern):
    return parse_pattern(pattern, Budget(100_000))


@pytest.mark.parametrize(
    ("pattern", "tree"),
    [
        ("^ab$", [Anchor("^"), A, B, Anchor("$")]),
        ("(a)(?:b)(?<name>a)", [A, B, A]),
        ("ab|ba", [Alternation([[A, B], [B, A]])]),
        ("a{2,5}b*?", [Repetition([A], least=2, most=5), Repetition([B], least=0, most=None)]),
        (r"[b-d\da]", [CharacterSet(((48, 57), (97, 100)))]),
        ("[^a]", [CharacterSet(((0, 96), (98, LAST_CODE_POINT)))]),
        (r"[^\Da]", [CharacterSet(((48, 57),))]),
        (r"\p{ASCII}", [CharacterSet(((0, 127),))]),
        ("(?=a)(?!b)", [Lookahead([A], is_positive=True), Lookahead([B], is_positive=False)]),
        (r"\b(?<=a)", [UnsupportedSyntax(takes_characters=False)] * 2),
        (r"(a)\1", [A, UnsupportedSyntax(takes_characters=True)]),
    ],
)
def test_each_construct_has_its_node(pattern, tree):
    # Named tuples of different classes can be equal, but their `repr` differs.
    assert repr(parse(pattern)) == repr(tree)


@pytest.mark.parametrize("pattern", [r"^(a|b1)+$", r"a.?\d", r"^[^\W\d]{2,3}$", r"\S\s|^$", "(ab|a1)$", "^(a*)*b"])
def test_an_automaton_accepts_what_python_matches(pattern):
    automaton = Automaton(parse(pattern), must_match=True, budget=Budget(1_000_000))
    for text in ("".join(characters) for size in range(5) for characters in product("ab1 ", repeat=size)):
        states = automaton.start
        for character in text:
            states = automaton.step(states, ord(character))
        assert automaton.is_satisfied(states, at_start=not text) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("pattern", ["(", "a{2,1}", "(?i)a", "[[:alpha:]]", "[a[b--c]", r"a\Z", r"a\z", r"\p{Nothing}"])
def test_a_pattern_that_is_invalid_or_that_javascript_reads_otherwise_is_undecided(pattern):
    with pytest.raises(UndecidedError):
        parse(pattern)


def test_a_mistake_is_named():
    assert find_pattern_features("(a") == {"unreadable": "missing ), unterminated subpattern"}
