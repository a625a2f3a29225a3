"""Times, durations and sizes as people type and read them."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from crux_local.errors import CruxError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DECIMAL_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BINARY_BYTES = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_BYTES = {name.lower(): size for name, size in (_DECIMAL_BYTES | _BINARY_BYTES).items()}
_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,6})?) *([A-Za-z]+)")
_CENTURY = 100 * 365 * _SECONDS["d"]


def to_datetime(nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=nanoseconds // 1000)


def to_milliseconds(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 3)


def _to_base_unit(text: str, units: Mapping[str, int]) -> float:
    """Returns zero unless the text is a number followed by one of the units."""
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        return 0
    number, unit = match.groups()
    return float(number) * units.get(unit, 0)


def parse_duration(text: str) -> timedelta:
    # Case matters here: someone who types 6M means months, and must not get minutes.
    seconds = _to_base_unit(text, _SECONDS)
    if not 0 < seconds <= _CENTURY:
        raise CruxError(f"{text!r} is not a duration: give a number above 0 and s, m, h, d or w, as in 30d")
    return timedelta(seconds=seconds)


def parse_size(text: str) -> int:
    size = int(_to_base_unit(text.lower(), _BYTES))
    if size < 1:
        raise CruxError(f"{text!r} is not a size: give a number above 0 and kB, MB, GB, MiB or GiB, as in 500MB")
    return size


def format_size(size: int) -> str:
    name = next((name for name in reversed(_DECIMAL_BYTES) if _DECIMAL_BYTES[name] <= size), "B")
    number = f"{size / _DECIMAL_BYTES[name]:.1f}".removesuffix(".0")
    return f"{number} {name}"
