"""What was sent and not stored, and why. Kept in memory, since the database may be the trouble."""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from threading import Lock

from msgspec import Struct

from crux_local.privacy.names import safe_sentences, safe_span_name

_KEPT = 20
_RECENT = timedelta(minutes=10)
# A sender that retries in ever new ways must not fill the terminal.
_ANNOUNCED = 50


class Notice(Struct):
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
        self.revision = 0
        # Requests, by signal.
        self.not_stored: Counter[str] = Counter()
        self._refusals: dict[tuple[str, ...], Notice] = {}
        self._announce, self._announced = announce, 0
        self._lock = Lock()

    def refuse(self, request: str, answer: int | str, reason: str, fix: str) -> None:
        key = (safe_span_name(request[:200]), str(answer), safe_sentences(reason[:600]), fix)
        with self._lock:
            earlier = self._refusals.pop(key, None)
            refusal = self._refusals[key] = Notice(datetime.now(UTC), *key, earlier.count + 1 if earlier else 1)
            if len(self._refusals) > _KEPT:
                del self._refusals[next(iter(self._refusals))]
            self.revision += 1
        if not earlier and self._announced < _ANNOUNCED:
            self._announced += 1
            self._announce(refusal)

    def drop(self, signal: str) -> None:
        with self._lock:
            self.not_stored[signal] += 1
            self.revision += 1

    def count_recent(self) -> int:
        return sum(datetime.now(UTC) - each.at < _RECENT for each in self.refusals())

    def refusals(self) -> list[Notice]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._refusals.values()))
