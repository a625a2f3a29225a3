"""What the server's own validator takes is not refused here, and no schema can hold up the process."""

import pytest

from crux_local.runtime import validation
from crux_local.runtime.validation import SchemaChecker

RUNAWAY, BAIT = r"^(a|aa|a?)+\1$", "a" * 80 + "!"
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": {}}


def check(schema, **root):
    return SchemaChecker({"type": "object", "properties": {"v": schema}, **root})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 9, "exclusiveMaximum": True}, 1, 9),
        ({"pattern": r"^\W\uD83D\uDE00$"}, "é😀", "e😀"),
        ({"pattern": r"^\w+$"}, "é", "é!"),
        ({"type": "string", "nullable": True}, None, 1),
        ({"patternProperties": {r"^\p{L}+$": {"type": "integer"}}, "additionalProperties": False}, {"é": 1}, {"1": 1}),
        ({"uniqueItems": True}, [{"n": n} for n in range(20_000)] + [1, True], [{"n": 1}, {"n": 1.0}]),
    ],
)
def test_values_are_validated_as_servers_validate_them(schema, good, bad):
    for find_violation in (check(schema).check_arguments, check(schema).check_result):
        assert find_violation({"v": good}) is None and "is not met" in find_violation({"v": bad}).rule


def test_a_pattern_too_large_to_compile_is_left_to_the_server():
    assert check({"pattern": "^((a{1000}){1000}){1000}$"}).check_arguments({"v": "a"}) is None


@pytest.mark.parametrize(
    ("hostile", "value"),
    [
        (check({"pattern": RUNAWAY}), BAIT),
        (check({"patternProperties": {RUNAWAY: {}}, "unevaluatedProperties": False}), {BAIT: 1}),
        (check({"$ref": "#/elsewhere"}, elsewhere={"patternProperties": {RUNAWAY: {}}}), {BAIT: 1}),
        (check({"$ref": "#/$defs/d0"}, **{"$defs": DOUBLING}), 1),
    ],
)
def test_what_cannot_be_checked_stops_a_call_but_costs_no_result(hostile, value, monkeypatch):
    monkeypatch.setattr(validation, "_RESULT_STEPS", 10_000)
    assert "could not be applied" in hostile.check_arguments({"v": value}).rule
    assert hostile.check_result({"v": value}) is None
