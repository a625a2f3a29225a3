"""Small schemas that ask for vast work. Each gets the right answer or `unknown`, and never a wrong answer."""

import json
from itertools import count

import pytest

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.schemas import ToolBudgets
from crux_local.catalog.diff.tools import diff_tools
from crux_local.catalog.diff.word_diff import word_diff
from crux_local.catalog.form import form_fields
from crux_local.catalog.json_schema import budget
from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.portability.reshaping import reshape_schema
from crux_local.catalog.portability.rules import DEFAULT_MODES
from tests.drift.test_compatibility import INTEGER, NUMBER, STRING, array, diff, obj

FIRST = {"$ref": "#/$defs/d0"}


def chain(link, innermost):
    """A schema with forty definitions, each of which `link` makes from a reference to the next."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(40)}
    return json.loads(json.dumps(obj(["v"], v=FIRST) | {"$defs": definitions | {"d40": innermost}}))


def used_often(definition):
    return obj(**{f"p{n}": dict(FIRST) for n in range(2_000)}) | {"$defs": {"d0": definition}}


def diff_within(solver_steps, old, new):
    return diff_tools(Definition("t", input_schema=old), Definition("t", input_schema=new), ToolBudgets(solver_steps))


@pytest.mark.parametrize(
    "link",
    [
        lambda inner: obj("ab", a=inner, b=inner),
        lambda inner: array(items=inner, minItems=2),
        lambda inner: {"type": "object", "additionalProperties": inner, "minProperties": 2},
        lambda inner: {"allOf": [inner, inner], "unevaluatedProperties": False},
    ],
)
def test_a_widening_behind_definitions_that_double_is_proven(link):
    assert diff(chain(link, INTEGER), chain(link, NUMBER)).input == "compatible"


@pytest.mark.parametrize(
    "link",
    [
        lambda inner: obj("ab", a=inner, b=inner),
        lambda inner: array(items=inner, minItems=2, uniqueItems=True),
        lambda inner: array(items=inner, minItems=1_000_000),
        lambda inner: {"allOf": [inner | {"minLength": 1}, inner | {"maxLength": 9}]},
        lambda inner: {"anyOf": [inner | {"minLength": 1}, inner | {"maxLength": 9}]},
    ],
)
def test_a_break_that_is_too_costly_to_show_is_never_called_compatible(link):
    assert diff_within(50_000, chain(link, NUMBER), chain(link, INTEGER)).input in ("unknown", "breaking")


def test_running_out_of_steps_at_any_point_gives_no_wrong_answer():
    old = obj(narrowed=NUMBER, widened=INTEGER)
    new = obj(narrowed=INTEGER, widened=NUMBER)
    outcomes = set()
    for steps in range(1, 500, 3):
        result = diff_within(steps, old, new)
        severities = {change.path: change.severity for change in result.changes}
        outcomes.add((result.input, severities["inputSchema.widened"]))
    assert outcomes == {("unknown", "risky"), ("breaking", "risky"), ("breaking", "compatible")}


def test_a_large_definition_that_is_used_often_is_not_repeated_without_end():
    old, new = (used_often({"default": "x" * 100_000 + end}) for end in "ab")
    changes = diff(old, new).changes
    assert len(changes) < 200
    assert "too intricate to list every change" in [change.message for change in changes]
    assert form_fields(new)[0].properties == []


def test_a_budget_ends_when_its_steps_take_too_long(monkeypatch):
    hundredths = count()
    monkeypatch.setattr(budget, "thread_time", lambda: next(hundredths) / 100)
    limited = Budget(10**9, seconds=0.5)
    for _ in range(45):
        limited.spend(2_000)
    with pytest.raises(BudgetExhaustedError):
        for _ in range(10):
            limited.spend(2_000)


def test_one_long_pause_does_not_end_a_budget(monkeypatch):
    monkeypatch.setattr(budget, "thread_time", lambda: 0)
    limited = Budget(10**9, seconds=0.5)
    monkeypatch.setattr(budget, "thread_time", lambda: 60)
    for _ in range(10):
        limited.spend(2_000)
    assert not limited.is_exhausted


def test_reshaping_does_not_multiply_nested_maps():
    schema = STRING
    for _ in range(12):
        schema = {"type": "object", "required": ["a", "b"], "additionalProperties": schema}
    reshaped = reshape_schema(obj(v=schema), DEFAULT_MODES)
    assert reshaped.refusals == []
    assert len(json.dumps(reshaped.schema)) < 20_000


def test_reshaping_keeps_true_apart_from_1():
    branches = [obj(v={"const": 1}), obj(v={"const": True})]
    reshaped = reshape_schema({"type": "object", "anyOf": branches}, DEFAULT_MODES)
    assert json.dumps(reshaped.schema["properties"]["v"]) == '{"anyOf": [{"const": 1}, {"const": true}]}'


def test_a_word_diff_gives_up_on_texts_that_are_costly_to_match():
    symbols = [chr(0x2200 + n % 100) for n in range(990)]
    old, new = "".join(symbols), "!".join(symbols)
    pieces = word_diff(old, new)
    assert len(pieces) < 200
    assert "".join(text for edit, text in pieces if edit != "insert") == old
    assert "".join(text for edit, text in pieces if edit != "delete") == new
