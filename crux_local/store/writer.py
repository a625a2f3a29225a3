"""The process's one writer: a thread behind a bounded queue that commits waiting jobs together."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from crux_local.limits import MIB
from crux_local.store.checkpoints import Checkpoints
from crux_local.store.database import Connection, StoreUnavailable, explained, open_for_writing, transaction

T = TypeVar("T")

QUEUE_JOBS = 1000
QUEUE_BYTES = 96 * MIB
# A larger group would keep its first sender waiting for no gain.
_GROUP_BYTES = MIB
_CHORE_SECONDS = 0.25
_LONGEST_COURTESY = 0.1


@dataclass
class _Job:
    work: Callable[[Connection], Any]
    size: int
    future: Future[Any] = field(default_factory=Future)


class Writer:
    """A job may be run twice, if another in its group fails.

    `chore` runs soon after jobs have. `around_group` is entered for each group, inside its transaction.
    """

    def __init__(
        self,
        path: Path,
        chore: Callable[[Connection], object],
        around_group: Callable[[Connection], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.path = path
        self._db = open_for_writing(path)
        self._checkpoints = Checkpoints(path)
        self._chore, self._around_group = chore, around_group
        self._jobs: deque[_Job] = deque()
        self._queued_bytes = 0
        # By `time.monotonic`.
        self.last_submitted = 0.0
        self._closing = False
        self._changed = threading.Condition()
        self._no_reader = threading.Event()
        self._no_reader.set()
        self._thread = threading.Thread(target=self._run, name="crux-writer", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[Connection], T], size: int = 0) -> Future[T]:
        """The future is done only after the commit."""
        job = _Job(work, size)
        with self._changed:
            if self._closing:
                raise StoreUnavailable("Crux Local is stopping")
            if self._jobs and (len(self._jobs) >= QUEUE_JOBS or self._queued_bytes + size > QUEUE_BYTES):
                raise StoreUnavailable("the write queue is full")
            self._jobs.append(job)
            self.last_submitted = time.monotonic()
            self._queued_bytes += size
            self._changed.notify()
        return job.future

    @contextmanager
    def reader_first(self) -> Iterator[None]:
        """A query gives up the GIL at every row, and would wait out a busy writer each time."""
        self._no_reader.clear()
        try:
            yield
        finally:
            self._no_reader.set()

    def give_way(self) -> None:
        self._no_reader.wait(_LONGEST_COURTESY)

    def close(self) -> None:
        """Finish what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        chore_due: float | None = time.monotonic()
        pause = _CHORE_SECONDS
        while (group := self._next_group(chore_due)) is not None:
            if group:
                self.give_way()
                self._commit(group)
                self._checkpoints.note(sum(job.size for job in group))
                chore_due = chore_due or time.monotonic() + pause
            if chore_due and time.monotonic() >= chore_due:
                began = time.monotonic()
                done = self._do_chore()
                # A costly chore is put off for longer, so it never takes more than a tenth of the time.
                pause = max(_CHORE_SECONDS, 10 * (time.monotonic() - began)) if done else pause
                chore_due = None if done else time.monotonic() + pause
        self._do_chore()
        self._checkpoints.close()
        self._db.close()

    def _do_chore(self) -> bool:
        """False if it should be tried again."""
        try:
            with explained(self.path):
                self._chore(self._db)
        except StoreUnavailable:
            return False
        except Exception:
            # If this thread died, every sender would wait for ever.
            logging.getLogger(__name__).exception("the writer's chore failed")
        return True

    def _next_group(self, deadline: float | None) -> list[_Job] | None:
        with self._changed:
            timeout = None if deadline is None else deadline - time.monotonic()
            self._changed.wait_for(lambda: self._jobs or self._closing, timeout)
            if self._closing and not self._jobs:
                return None
            group, size = [], 0
            while self._jobs and size < _GROUP_BYTES:
                job = self._jobs.popleft()
                size += job.size
                # From here a sender that hangs up can no longer cancel the job.
                if job.future.set_running_or_notify_cancel():
                    group.append(job)
            self._queued_bytes -= size
            return group

    def _commit(self, group: list[_Job]) -> None:
        try:
            with explained(self.path), transaction(self._db), self._around_group(self._db):
                results = [job.work(self._db) for job in group]
        except Exception as error:
            for job in group:
                if len(group) == 1 or isinstance(error, StoreUnavailable):
                    job.future.set_exception(error)
                else:
                    self._commit([job])  # one bad job must not take the others with it
        else:
            for job, result in zip(group, results, strict=True):
                job.future.set_result(result)
