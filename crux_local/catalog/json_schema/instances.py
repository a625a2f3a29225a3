import json
from fractions import Fraction
from typing import Any


def format_values(*values: Any) -> str:
    text = json.dumps(values, ensure_ascii=False, sort_keys=True)[1:-1]
    return text if len(text) <= 80 else text[:79] + "…"


_KIND_OF = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array", type(None): "null"}


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value)) or ("integer" if value.is_integer() else "fraction")


def exact(number: float) -> Fraction:
    """The number as it was written: 0.1 is a tenth."""
    return Fraction(repr(number)) if isinstance(number, float) and abs(number) < 2**53 else Fraction(number)


# Unlike `==`, this tells `true` from `1`.
sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _identity(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((name, _identity(each)) for name, each in value.items())
    return ("array", *map(_identity, value)) if isinstance(value, list) else (kind_of(value), value)


def all_distinct(values: list[Any]) -> bool:
    return len(set(map(_identity, values))) == len(values)


def is_multiple(value: float, step: float) -> bool:
    return exact(value) % exact(step) == 0
