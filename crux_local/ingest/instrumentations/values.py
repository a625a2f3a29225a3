"""Reads the value of an attribute, which can be of any type whatever its key. The wrong type gives None."""

from typing import TypeVar

import msgspec

from crux_local.limits import TooDeep, check_nesting, has_too_many_values

T = TypeVar("T")


def as_text(value: object) -> str | None:
    return value if type(value) is str and value else None


def as_integer(value: object) -> int | None:
    """Takes an integer or its digits, if it is small enough for JavaScript to read exactly."""
    if type(value) is int:
        return value if -(2**53) < value < 2**53 else None
    if type(value) is str and len(value) < 16 and value.isascii() and value.removeprefix("-").isdigit():
        return int(value)
    return None


def parse_json(value: object, kind: type[T]) -> T | None:
    """Takes JSON text or a structured value. JSON that was cut short, or is past a limit, also gives None."""
    if value is None or (isinstance(value, str) and has_too_many_values(value)):
        return None
    try:
        decoded = msgspec.json.decode(value) if isinstance(value, str) else value
        check_nesting(decoded)
        return msgspec.convert(decoded, kind)
    except (ValueError, RecursionError, TooDeep):
        return None
