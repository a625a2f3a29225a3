"""JSON values, which JSON Schema calls instances: how they are compared, and how they are written in a message.

Python's `==` will not do, since it takes `true` for `1`, and nor will its floats, by which 0.3 is no multiple of 0.1.
"""

import json
from fractions import Fraction
from typing import Any

ExactNumber = int | Fraction

# From here on, every float is an integer and not every integer is a float.
FLOAT_PRECISION_LIMIT = 2**53
_LONGEST_IN_MESSAGE = 80
_KIND_BY_TYPE = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array", type(None): "null"}

# The digests of stored definitions are made from this text, so it must not change.
sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode
_readable_json = json.JSONEncoder(sort_keys=True, ensure_ascii=False).encode


def is_same_json(one: Any, other: Any) -> bool:
    return one == other and sorted_json(one) == sorted_json(other)


def format_values(*values: Any) -> str:
    """The values as JSON with commas between them, cut short to fit a message."""
    text = _readable_json(values)[1:-1]
    return text if len(text) <= _LONGEST_IN_MESSAGE else text[: _LONGEST_IN_MESSAGE - 1] + "…"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def value_kind(value: Any) -> str:
    """The value's JSON Schema type, except that a number which is not an integer is a `fraction`."""
    kind = _KIND_BY_TYPE.get(type(value))
    if kind is not None:
        return kind
    return "integer" if value.is_integer() else "fraction"


def exact_number(number: float) -> ExactNumber:
    """The number as it was written: 0.1 is a tenth."""
    if isinstance(number, int):
        return number
    return Fraction(repr(number)) if abs(number) < FLOAT_PRECISION_LIMIT else Fraction(number)


def is_multiple(value: float, step: float) -> bool:
    return exact_number(value) % exact_number(step) == 0


def all_distinct(values: list[Any]) -> bool:
    return len(set(map(_equality_key, values))) == len(values)


def _equality_key(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((name, _equality_key(member)) for name, member in value.items())
    if isinstance(value, list):
        return ("array", *map(_equality_key, value))
    return (value_kind(value), value)
