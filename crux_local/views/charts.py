"""The bar charts of counts, failures and latencies over time, for runs, calls and a tool."""

from collections.abc import Sequence
from datetime import datetime
from math import ceil

from msgspec import Struct

from crux_local.units import to_datetime, to_milliseconds

MOST_BARS = 60
# A chart of a few seconds is padded to this many bars, so that no bar is very wide.
FEWEST_BARS = 24
_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
# The widths that a bar may have, in seconds. A wider bar is a whole number of days.
# Each is at most 2.5 times the width before it, so that any longer range fills `FEWEST_BARS`.
_ROUND_WIDTHS = (
    *(1, 2, 5, 10, 15, 30),
    *(_MINUTE, 2 * _MINUTE, 5 * _MINUTE, 10 * _MINUTE, 15 * _MINUTE, 30 * _MINUTE),
    *(_HOUR, 2 * _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR, _DAY),
)


class Bucket(Struct):
    count: int
    failures: int
    p50_ms: float | None = None
    p95_ms: float | None = None


class Histogram(Struct):
    start: datetime
    end: datetime
    bucket_seconds: int
    count: int
    failures: int
    buckets: list[Bucket]


def percentile(ordered: Sequence[int], share: float) -> float | None:
    """The percentile of sorted nanoseconds by nearest rank, in milliseconds."""
    return to_milliseconds(ordered[ceil(share * len(ordered)) - 1]) if ordered else None


def bucket_edges(first: int, last: int) -> list[int]:
    """The round times, in nanoseconds, at which the bars begin and end. The bars run from `first` to `last`."""
    needed = (last - first) / 10**9 / (MOST_BARS - 1)
    whole_days = ceil(needed / _DAY) * _DAY
    width = 10**9 * next((seconds for seconds in _ROUND_WIDTHS if seconds >= needed), whole_days)
    end = (last // width + 1) * width
    start = min(first // width * width, end - FEWEST_BARS * width)
    return list(range(start, end + 1, width))


def histogram_from_buckets(edges: list[int], buckets: list[Bucket]) -> Histogram:
    return Histogram(
        start=to_datetime(edges[0]),
        end=to_datetime(edges[-1]),
        bucket_seconds=(edges[1] - edges[0]) // 10**9,
        count=sum(bucket.count for bucket in buckets),
        failures=sum(bucket.failures for bucket in buckets),
        buckets=buckets,
    )


def histogram(points: Sequence[tuple[int, bool, int | None]]) -> Histogram | None:
    """Takes the time, whether it failed, and the duration of each point, newest first."""
    if not points:
        return None
    edges = bucket_edges(points[-1][0], points[0][0])
    start, width = edges[0], edges[1] - edges[0]
    bars = len(edges) - 1
    counts = [0] * bars
    failures = [0] * bars
    durations: list[list[int]] = [[] for _ in range(bars)]
    for at, failed, duration in points:
        place = (at - start) // width
        counts[place] += 1
        failures[place] += failed
        if duration is not None:
            durations[place].append(duration)
    buckets = [
        Bucket(count, failed, percentile(ordered, 0.5), percentile(ordered, 0.95))
        for count, failed, ordered in zip(counts, failures, map(sorted, durations), strict=True)
    ]
    return histogram_from_buckets(edges, buckets)
