"""Turns a client's session with the tap or the gateway into runs.

A session is one run. It can last for days, so it goes on in a new run after many calls or a long pause.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from secrets import token_hex

from opentelemetry.context import Context
from opentelemetry.trace import TracerProvider

from crux_local.privacy.escaping import one_line
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.runs import vocabulary
from crux_local.runtime.tracing import TracedRun

CALLS_A_RUN = 500
# A client may also do nothing but read resources.
_REQUESTS_A_RUN = 4 * CALLS_A_RUN
IDLE_NS = 30 * 60 * 10**9
_LONGEST_CLIENT_NAME = 64


class SessionRuns:
    """The runs of one session. Times are Unix nanoseconds, and default to now. Use it from one thread."""

    def __init__(self, server: str, provider: TracerProvider, capture: Capture = NO_CAPTURE) -> None:
        self.id = token_hex(8)
        self.client: str | None = None
        self._server = server
        self._provider = provider
        self._capture = capture
        # The run that takes new steps. The first step after a rollover starts another.
        self._current: TracedRun | None = None
        self._calls = 0
        self._requests = 0
        self._last_used = 0
        # Each run that has not ended, with the number of its steps that are under way.
        self._under_way: dict[TracedRun, int] = {}

    def name_client(self, name: str) -> None:
        """`name` is what the client calls itself."""
        self.client = one_line(name)[:_LONGEST_CLIENT_NAME] or None
        for run in self._under_way:
            self._name(run)

    def hold(self, *, is_call: bool = False, at: int | None = None) -> TracedRun:
        """The run for a step that starts. It stays open, even past a rollover, until it is given to `release`."""
        at = at or time.time_ns()
        self.end_if_idle(at)
        if (is_call and self._calls >= CALLS_A_RUN) or self._requests >= _REQUESTS_A_RUN:
            self._roll_over(at)
        if self._current is None:
            self._current = self._start(at)
        self._under_way[self._current] += 1
        self._calls += is_call
        self._requests += 1
        self._last_used = at
        return self._current

    def release(self, run: TracedRun, at: int | None = None) -> None:
        if run not in self._under_way:
            return  # The session was closed first.
        at = at or time.time_ns()
        self._under_way[run] -= 1
        if run is self._current:
            self._last_used = max(self._last_used, at)
        else:
            self._end_if_done(run, at)

    @contextmanager
    def use(self, *, is_call: bool = False) -> Iterator[TracedRun]:
        run = self.hold(is_call=is_call)
        try:
            yield run
        finally:
            self.release(run)

    def end_if_idle(self, now: int | None = None) -> None:
        """Call this now and then, so that a run does not wait for the next request to end."""
        if self._current is None or self._under_way[self._current]:
            return
        if (now or time.time_ns()) - self._last_used >= IDLE_NS:
            self._roll_over(self._last_used)

    def close(self, failure: str | None = None, at: int | None = None) -> None:
        """`failure` is as for `TracedRun.end`."""
        for run in self._under_way:
            run.end(failure if run is self._current else None, at)
        self._under_way.clear()
        self._current = None

    def _start(self, at: int) -> TracedRun:
        # An empty context keeps the run out of the trace of whichever request happens to start it.
        run = TracedRun(
            self._server, self._provider, self._capture, {vocabulary.SESSION: self.id}, at, parent=Context()
        )
        self._name(run)
        self._under_way[run] = 0
        return run

    def _name(self, run: TracedRun) -> None:
        if self.client:
            run.name = f"{self.client} → {self._server}"
            run.root.update_name(run.name)
            run.root.set_attribute(vocabulary.CLIENT, self.client)

    def _roll_over(self, at: int) -> None:
        finished, self._current = self._current, None
        self._calls = self._requests = 0
        if finished is not None:
            self._end_if_done(finished, at)

    def _end_if_done(self, run: TracedRun, at: int) -> None:
        if self._under_way[run] == 0:
            del self._under_way[run]
            run.end(at=at)
