"""A limit on the work that one schema can cause.

Work is counted in steps, so that the result is the same on a busy machine. A step takes about a microsecond. Since no
count of steps foresees every schema, a budget can also limit processor time.
"""

import math
from time import thread_time

STEPS_A_SECOND = 1_000_000
_STEPS_BETWEEN_CHECKS = 1_000
# No step is charged more time than this, so that an import or a garbage collection does not use up a budget.
_MOST_SECONDS_A_STEP = 50 / STEPS_A_SECOND


class BudgetExhaustedError(Exception):
    """The budget is spent, so no further question can be answered."""


class UndecidedError(Exception):
    """One question has no certain answer. Other questions still may have."""


class WorkTimer:
    """The processor time that some work has taken. Budgets that share a timer limit the same total."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_read_at = thread_time()

    def add_time_for(self, steps: int) -> None:
        now = thread_time()
        self.seconds += min(now - self._last_read_at, steps * _MOST_SECONDS_A_STEP)
        self._last_read_at = now


class Budget:
    def __init__(self, steps: int, seconds: float = math.inf, timer: WorkTimer | None = None) -> None:
        self.steps_left = steps
        self._most_seconds = seconds
        self._timer = WorkTimer() if timer is None else timer
        self._schedule_check()

    @property
    def is_exhausted(self) -> bool:
        return self.steps_left <= 0

    def spend(self, steps: int = 1) -> None:
        self.steps_left -= steps
        if self.steps_left < self._next_check:
            self._check()

    def exhaust(self) -> None:
        self.steps_left = 0

    def _check(self) -> None:
        self._timer.add_time_for(self._steps_at_last_check - self.steps_left)
        if self.steps_left < 0 or self._timer.seconds > self._most_seconds:
            self.exhaust()
            raise BudgetExhaustedError
        self._schedule_check()

    def _schedule_check(self) -> None:
        self._steps_at_last_check = self.steps_left
        self._next_check = max(self.steps_left - _STEPS_BETWEEN_CHECKS, 0)
