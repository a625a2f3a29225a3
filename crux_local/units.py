"""Durations and sizes as people type and read them."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from crux_local.errors import CruxError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_datetime(nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=nanoseconds // 1000)


def to_milliseconds(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 3)


_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DECIMAL_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BYTES = {name.lower(): size for name, size in _DECIMAL_BYTES.items()} | {
    f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)
}
_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,6})?) *([A-Za-z]+)")
_CENTURY = 100 * 365 * _SECONDS["d"]


def _amount(text: str, units: Mapping[str, int]) -> float:
    """Zero unless the text is a number followed by one of the units."""
    parts = _QUANTITY.fullmatch(text.strip())
    return float(parts[1]) * units.get(parts[2], 0) if parts else 0


def parse_duration(text: str) -> timedelta:
    # Case matters here: someone who types 6M means months, and must not get minutes.
    if not 0 < (seconds := _amount(text, _SECONDS)) <= _CENTURY:
        raise CruxError(f"{text!r} is not a duration: give a number above 0 and s, m, h, d or w, as in 30d")
    return timedelta(seconds=seconds)


def parse_size(text: str) -> int:
    if (size := int(_amount(text.lower(), _BYTES))) < 1:
        raise CruxError(f"{text!r} is not a size: give a number above 0 and kB, MB, GB, MiB or GiB, as in 500MB")
    return size


def format_size(size: int) -> str:
    name, unit = max(
        ((name, unit) for name, unit in _DECIMAL_BYTES.items() if unit <= max(size, 1)), key=lambda u: u[1]
    )
    return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
