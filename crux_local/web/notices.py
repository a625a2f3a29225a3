"""What was sent and not stored, and why. It is kept in memory, since the database may be what is failing."""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from threading import Lock

from msgspec import Struct

from crux_local.privacy.names import safe_sentences, safe_span_name

_MOST_KEPT = 20
_RECENT = timedelta(minutes=10)
# A sender that retries in ever new ways must not fill the terminal.
_MOST_ANNOUNCED = 50


class Notice(Struct):
    """A refusal, or a failure of background work, as Setup lists it."""

    at: datetime
    # Such as `POST /v1/traces`.
    request: str
    # The HTTP status, or gRPC's name for it.
    answer: str
    reason: str
    fix: str
    count: int = 1


class Notices:
    def __init__(self, announce: Callable[[Notice], None]) -> None:
        """`announce` is called with the first notice of each kind."""
        self.revision = 0
        # The number of requests that were dropped, by signal.
        self.not_stored: Counter[str] = Counter()
        self._refusals: dict[tuple[str, ...], Notice] = {}
        self._announce = announce
        self._announced = 0
        self._lock = Lock()

    def refuse(self, request: str, answer: int | str, reason: str, fix: str) -> None:
        notice = Notice(
            at=datetime.now(UTC),
            request=safe_span_name(request[:200]),
            answer=str(answer),
            reason=safe_sentences(reason[:600]),
            fix=fix,
        )
        key = (notice.request, notice.answer, notice.reason, notice.fix)
        with self._lock:
            # Taking a repeated notice out first moves it to the end, where the newest are.
            earlier = self._refusals.pop(key, None)
            if earlier:
                notice.count += earlier.count
            self._refusals[key] = notice
            if len(self._refusals) > _MOST_KEPT:
                del self._refusals[next(iter(self._refusals))]
            self.revision += 1
        if not earlier and self._announced < _MOST_ANNOUNCED:
            self._announced += 1
            self._announce(notice)

    def drop(self, signal: str) -> None:
        with self._lock:
            self.not_stored[signal] += 1
            self.revision += 1

    def count_recent(self) -> int:
        return sum(datetime.now(UTC) - each.at < _RECENT for each in self.refusals())

    def refusals(self) -> list[Notice]:
        """The newest comes first."""
        with self._lock:
            return list(reversed(self._refusals.values()))
