"""Counts and latencies over time."""

from collections.abc import Sequence
from datetime import datetime
from math import ceil

from msgspec import Struct

from crux_local.views.common import milliseconds, moment

BUCKETS = 60
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_WIDTHS = (*(unit * n for unit in (1, _MINUTE) for n in (1, 2, 5, 15, 30)), _HOUR, 3 * _HOUR, 12 * _HOUR, _DAY)


class Bucket(Struct):
    count: int
    failures: int
    p50_ms: float | None
    p95_ms: float | None


class Histogram(Struct):
    start: datetime
    end: datetime
    bucket_seconds: int
    count: int
    failures: int
    buckets: list[Bucket]


def percentile(ordered: Sequence[int], share: float) -> float | None:
    """By nearest rank, in milliseconds."""
    return milliseconds(ordered[ceil(share * len(ordered)) - 1]) if ordered else None


def histogram(points: Sequence[tuple[int, bool, int | None]]) -> Histogram | None:
    """Takes the time, whether it failed, and the duration of each point, newest first."""
    if not points:
        return None
    needed = (points[0][0] - points[-1][0]) / 10**9 / (BUCKETS - 1)
    seconds = next((width for width in _WIDTHS if width >= needed), ceil(needed / _DAY) * _DAY)
    width = seconds * 10**9
    first = points[0][0] // width - BUCKETS + 1
    counts, failures = [0] * BUCKETS, [0] * BUCKETS
    durations: list[list[int]] = [[] for _ in range(BUCKETS)]
    for at, failed, duration in points:
        place = at // width - first
        counts[place] += 1
        failures[place] += failed
        if duration is not None:
            durations[place].append(duration)
    buckets = [
        Bucket(count, failed, percentile(ordered, 0.5), percentile(ordered, 0.95))
        for count, failed, ordered in zip(counts, failures, map(sorted, durations), strict=True)
    ]
    return Histogram(
        moment(first * width), moment((first + BUCKETS) * width), seconds, len(points), sum(failures), buckets
    )
