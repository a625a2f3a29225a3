"""The process's one writer: a thread behind a bounded queue, which commits waiting requests together.

It keeps the database open only while there is work. At any other time the file is whole without its WAL, so a
person can copy, move, replace or delete it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from crux_local.limits import MIB
from crux_local.store.database import (
    Connection,
    StoreLocked,
    StoreUnavailable,
    WritableDatabase,
    explain_sqlite_errors,
    pragma,
    transaction,
)

T = TypeVar("T")

QUEUE_JOBS = 1000
QUEUE_BYTES = 96 * MIB
# A larger group would keep its first sender waiting for no gain.
_GROUP_BYTES = MIB
_CATCH_UP_SECONDS = 0.25
_IDLE_SECONDS = 0.3
_LONGEST_WAIT_FOR_READER = 0.1


class WriteBatch(Protocol):
    """Something that is ready to be written. Writing must not change it, as it may be written again."""

    def joined(self, others: list[Self]) -> Self: ...

    def write(self, db: Connection) -> None: ...


@dataclass
class _Job:
    # Either a function to call, or batches to make and write, after which the future gets `result`.
    work: Callable[[], Any] | Iterator[WriteBatch]
    result: Any = None
    size: int = 0
    future: Future[Any] = field(default_factory=Future)


class Writer:
    """Takes jobs from any thread, and does them on its own.

    `catch_up` is for work that jobs put off. It is given the connection soon after jobs have run, and begins its own
    transaction if it needs one. A `lazy` writer starts even if the database cannot be opened, and each job tries again.
    """

    def __init__(self, path: Path, catch_up: Callable[[Connection], object], *, lazy: bool = False) -> None:
        self.path = path
        self._open = None if lazy else WritableDatabase(path)
        self._catch_up = catch_up
        self._jobs: deque[_Job] = deque()
        self._queued_bytes = 0
        # The `time.monotonic` at which the latest job was done. None while there are jobs to do.
        self._idle_since: float | None = 0.0
        self._closing = False
        self._changed = threading.Condition()
        self._no_reader = threading.Event()
        self._no_reader.set()
        self._thread = threading.Thread(target=self._run, name="crux-writer", daemon=True)
        self._thread.start()

    @property
    def seconds_idle(self) -> float:
        """How long ago the last job was done, or 0 if one is under way."""
        idle_since = self._idle_since
        return 0 if idle_since is None else time.monotonic() - idle_since

    def submit(self, work: Callable[[Connection], T]) -> Future[T]:
        """Runs `work` in a transaction. The future is done only after the commit."""
        return self._enqueue(_Job(partial(self._commit, work)))

    def submit_batches(self, batches: Iterator[WriteBatch], result: T, size: int) -> Future[T]:
        """Each batch is made without the write lock. The future has `result` once the last one is committed."""
        return self._enqueue(_Job(batches, result, size))

    def empty_wal(self) -> Future[None]:
        """Gives the WAL's space back, unless another process is in the middle of using it."""
        return self._enqueue(_Job(self._empty_wal))

    @contextmanager
    def reader_first(self) -> Iterator[None]:
        """Pauses the writer for a moment. A query gives up the GIL at every row, and would wait for it each time."""
        self._no_reader.clear()
        try:
            yield
        finally:
            self._no_reader.set()

    def close(self) -> None:
        """Finishes what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _enqueue(self, job: _Job) -> Future[Any]:
        with self._changed:
            if self._closing:
                raise StoreUnavailable("Crux Local is stopping")
            if self._jobs and (len(self._jobs) >= QUEUE_JOBS or self._queued_bytes + job.size > QUEUE_BYTES):
                raise StoreUnavailable("the write queue is full")
            self._jobs.append(job)
            self._idle_since = None
            self._queued_bytes += job.size
            self._changed.notify()
        return job.future

    def _run(self) -> None:
        # When to catch up next, by `time.monotonic`. None while no job has run since the last time.
        catch_up_at: float | None = time.monotonic()
        pause = _CATCH_UP_SECONDS
        while not self._closing or self._jobs:
            timeout: float | None
            if catch_up_at is not None:
                timeout = catch_up_at - time.monotonic()
            else:
                timeout = _IDLE_SECONDS if self._open else None
            has_worked = self._do_next_group(timeout)

            if catch_up_at is None and has_worked:
                catch_up_at = time.monotonic() + pause
            elif catch_up_at is None:
                self._close_database()
            elif time.monotonic() >= catch_up_at:
                began = time.monotonic()
                if self._try_to_catch_up():
                    # Costly work is put off for longer, so that it never takes more than a tenth of the time.
                    pause = max(_CATCH_UP_SECONDS, 10 * (time.monotonic() - began))
                    catch_up_at = None
                else:
                    catch_up_at = time.monotonic() + pause
        self._try_to_catch_up()
        self._close_database()

    def _next_group(self, timeout: float | None) -> list[_Job]:
        with self._changed:
            if self._idle_since is None and not self._jobs:
                self._idle_since = time.monotonic()
            self._changed.wait_for(lambda: self._jobs or self._closing, timeout)
            group = []
            size = 0
            while self._jobs and size < _GROUP_BYTES:
                job = self._jobs.popleft()
                size += job.size
                # From here a sender that hangs up can no longer cancel the job.
                if job.future.set_running_or_notify_cancel():
                    group.append(job)
            self._queued_bytes -= size
            return group

    def _do_next_group(self, timeout: float | None) -> bool:
        """Returns whether any job came in time."""
        group = self._next_group(timeout)
        if not group:
            return False
        ready: list[tuple[_Job, WriteBatch]] = []
        for job in group:
            self._no_reader.wait(_LONGEST_WAIT_FOR_READER)
            try:
                if callable(job.work):
                    self._write_together(ready)
                    ready = []
                    job.future.set_result(job.work())
                else:
                    ready.append((job, self._write_all_but_last(job.work)))
            except Exception as error:
                job.future.set_exception(error)
        self._write_together(ready)
        if self._open:
            self._open.limit_wal()
        return True

    def _write_all_but_last(self, batches: Iterator[WriteBatch]) -> WriteBatch:
        """Returns the last batch. Only a large request has several, and others get the write lock between them."""
        last = next(batches)
        for batch in batches:
            self._commit(last.write)
            self._database().limit_wal()
            self._no_reader.wait(_LONGEST_WAIT_FOR_READER)
            last = batch
        return last

    def _write_together(self, ready: list[tuple[_Job, WriteBatch]]) -> None:
        if not ready:
            return
        first, *others = (batch for _, batch in ready)
        try:
            self._commit(first.joined(others).write)
        except Exception as error:
            for job, batch in ready:
                if not others or isinstance(error, StoreUnavailable):
                    job.future.set_exception(error)
                else:
                    # One bad request must not take the others with it.
                    self._write_together([(job, batch)])
        else:
            for job, _ in ready:
                job.future.set_result(job.result)

    def _commit(self, work: Callable[[Connection], T]) -> T:
        database = self._database()
        with explain_sqlite_errors(self.path), transaction(database.db):
            result = work(database.db)
            database.db.execute("UPDATE totals SET commits = commits + 1")
        if not database.is_in_place():
            self._close_database()
            raise StoreUnavailable(f"the database {self.path} was deleted or replaced during the write")
        return result

    def _empty_wal(self) -> None:
        database = self._database()
        database.checkpoint()
        # The first commit after a complete checkpoint cuts the WAL down to this limit.
        self._commit(partial(pragma, name="journal_size_limit = 0"))
        self._close_database()

    def _database(self) -> WritableDatabase:
        if self._open and not self._open.is_in_place():
            self._close_database()
        if self._open is None:
            self._open = WritableDatabase(self.path)
        return self._open

    def _close_database(self) -> None:
        if self._open:
            self._open.close()
            self._open = None

    def _try_to_catch_up(self) -> bool:
        """Returns False if another process held the write lock, so that it should be tried again."""
        try:
            if self._open and self._open.is_in_place():
                with explain_sqlite_errors(self.path):
                    self._catch_up(self._open.db)
        except StoreUnavailable as error:
            return not isinstance(error, StoreLocked)
        except Exception:
            # If this thread died, every sender would wait for ever.
            logging.getLogger(__name__).exception("the writer could not catch up")
        return True
