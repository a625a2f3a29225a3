"""How long to wait before the next connection attempt."""

LONGEST_WAIT_SECS = 300
# A server that keeps dying just after it starts is treated as one that does not start.
_QUICK_RESTARTS = 3


class Backoff:
    def __init__(self, first_secs: float):
        self._first = self._next = first_secs
        self._short_lives = 0

    def after_failure(self) -> float:
        wait, self._next = self._next, max(min(self._next * 2, LONGEST_WAIT_SECS), self._first)
        return wait

    def after_loss(self, lived_secs: float) -> float:
        self._short_lives = self._short_lives + 1 if lived_secs < self._first else 0
        if self._short_lives > _QUICK_RESTARTS:
            return self.after_failure()
        self._next = self._first
        return 0
