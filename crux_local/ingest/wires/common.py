"""What the wire formats share: ids, times and errors."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from zlib import crc32

from crux_local.errors import CruxError
from crux_local.limits import REJECTED_SPANS, TooDeep
from crux_local.runs.spans import Origin, Span, SpanStatus, Wire

_LATEST_TIME = 2**63 - 1


class BadRequest(CruxError):
    """The whole body is unusable."""


class BadSpan(CruxError):
    """One span is unusable. The rest of its batch is kept."""


class Receipt:
    """What could not be kept of a request."""

    def __init__(self) -> None:
        self.spans = 0
        self.rejected: Counter[str] = Counter()

    def reject(self, why: object, spans: int = 1) -> None:
        reason = str(why)[:200]
        self.rejected[reason if len(self.rejected) < 5 or reason in self.rejected else "other faults"] += spans
        if self.rejected.total() > REJECTED_SPANS:
            # Millions of them fit in one request, and would hold up every other sender.
            raise BadRequest(f"more than the limit of {REJECTED_SPANS:,} spans are unusable: {self.message()}")

    def message(self) -> str:
        return "; ".join(f"{count} rejected: {why}" for why, count in self.rejected.most_common())


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """A fault that would cost one span costs the request, where it is in something that all of them need."""
    try:
        yield
    except (BadSpan, TooDeep) as error:
        raise BadRequest(f"{what} is unusable: {error}") from None


def checked_time(nanoseconds: float) -> int:
    if not 0 <= nanoseconds <= _LATEST_TIME:
        raise BadSpan("a time is out of range")
    return int(nanoseconds)


def new_span(
    trace_id: str,
    span_id: str,
    parent_id: str | None,
    name: str,
    start: int,
    end: int,
    status: SpanStatus,
    wire: Wire = "otlp",
) -> Span:
    if not 0 < start <= end <= _LATEST_TIME:
        start = checked_time(start) or checked_time(end) or time.time_ns()
        end = max(start, checked_time(end))
    return Span(trace_id, span_id, parent_id, name, start, end, status, wire=wire)


def own_key(span: Span) -> str:
    """For a span with no Crux id. Span ids need only be unique within a trace, and a run can hold several."""
    return f"{span.span_id}-{crc32(span.trace_id.encode()):x}"


def origin_of(resource: dict[str, Any], scope: str) -> Origin:
    # A copy, as each origin is redacted in place.
    return Origin(scope, dict(resource))
