import pytest

from crux_local.views.words import sentence


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        ("the server is gone", "The server is gone."),
        ("there is no such run", "There is no such run."),
        ("it has no tools.", "It has no tools."),
        ("search is held back", "search is held back."),
        ("crm and notes both expose it", "crm and notes both expose it."),
        ("env.TOKEN holds a reference", "env.TOKEN holds a reference."),
    ],
)
def test_a_sentence_gets_a_capital_unless_it_begins_with_a_name(clause, expected):
    assert sentence(clause) == expected
