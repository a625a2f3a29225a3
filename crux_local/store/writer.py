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
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from crux_local.limits import MIB
from crux_local.store.database import (
    WAL_BYTES,
    Checkpointer,
    Connection,
    StoreLocked,
    StoreUnavailable,
    explain_sqlite_errors,
    files_of,
    open_for_writing,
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
_CHECKPOINT_SECONDS = 0.03
_LONGEST_COURTESY = 0.1


class WriteBatch(Protocol):
    """Something that is ready to be written. Writing must not change it, as it may be written again."""

    def joined(self, others: list[Self]) -> Self: ...

    def write(self, db: Connection) -> None: ...


@dataclass
class _Job:
    # Something to call; or batches to make ready and write, and then the result to give.
    work: Callable[[], Any] | Iterator[WriteBatch]
    result: Any = None
    size: int = 0
    future: Future[Any] = field(default_factory=Future)


def _identity(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class _OpenDatabase:
    def __init__(self, path: Path) -> None:
        self.db = open_for_writing(path)
        self._path = path
        self._identities = [_identity(file) for file in files_of(path)]
        self._checkpointer = Checkpointer(path)
        self._copying: threading.Thread | None = None
        self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
        self._wal_bytes = 0

    def is_in_place(self) -> bool:
        """SQLite goes on writing to a deleted file without complaint."""
        return [_identity(file) for file in files_of(self._path)] == self._identities

    def tend_wal(self) -> None:
        """Most of the copying is done on another thread, so that a busy writer seldom waits for the disk."""
        if self._wal_bytes > WAL_BYTES:
            # The WAL starts again only after a checkpoint during which nothing was written.
            self.checkpoint()
        elif time.monotonic() > self._next_checkpoint and not (self._copying and self._copying.is_alive()):
            self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
            self._copying = threading.Thread(target=self._copy, name="crux-checkpoint")
            self._copying.start()

    def _copy(self) -> None:
        self._wal_bytes = self._checkpointer.run()

    def checkpoint(self) -> None:
        if self._copying:
            self._copying.join()
        self._checkpointer.run()
        self._wal_bytes = 0

    def close(self) -> None:
        # Even a file that was moved away gets all that was written to it.
        self.checkpoint()
        if _identity(self._path) != self._identities[0]:
            # Its WAL is found by name, and would corrupt whatever database now has that name.
            for file, identity in zip(files_of(self._path)[1:], self._identities[1:], strict=True):
                if _identity(file) == identity:
                    with suppress(OSError):
                        file.unlink()
        self._checkpointer.close()
        self.db.close()


class Writer:
    """`catch_up` is given the connection soon after jobs have run, and begins its own transaction if it needs one.

    A writer that is `lazy` starts even if the database cannot be opened. Each job then tries again.
    """

    def __init__(self, path: Path, catch_up: Callable[[Connection], object], *, lazy: bool = False) -> None:
        self.path = path
        self._open = None if lazy else _OpenDatabase(path)
        self._catch_up = catch_up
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
        """A query gives up the GIL at every row, and would wait out a busy writer each time."""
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
            self.last_submitted = time.monotonic()
            self._queued_bytes += job.size
            self._changed.notify()
        return job.future

    def _run(self) -> None:
        catch_up_at: float | None = time.monotonic()
        pause = _CATCH_UP_SECONDS
        while True:
            if catch_up_at:
                group = self._next_group(catch_up_at - time.monotonic())
            else:
                group = self._next_group(_IDLE_SECONDS if self._open else None)
            if group:
                self._do(group)
                catch_up_at = catch_up_at or time.monotonic() + pause
            elif self._closing and not self._jobs:
                break
            elif not catch_up_at:
                self._close_database()
            if catch_up_at and time.monotonic() >= catch_up_at:
                began = time.monotonic()
                if self._try_to_catch_up():
                    # Costly work is put off for longer, so that it never takes more than a tenth of the time.
                    pause = max(_CATCH_UP_SECONDS, 10 * (time.monotonic() - began))
                    catch_up_at = None
                else:
                    catch_up_at = time.monotonic() + pause
            # The jobs hold the bodies of their requests.
            del group
        self._try_to_catch_up()
        self._close_database()

    def _next_group(self, timeout: float | None) -> list[_Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing, timeout)
            group, size = [], 0
            while self._jobs and size < _GROUP_BYTES:
                job = self._jobs.popleft()
                size += job.size
                # From here a sender that hangs up can no longer cancel the job.
                if job.future.set_running_or_notify_cancel():
                    group.append(job)
            self._queued_bytes -= size
            return group

    def _do(self, group: list[_Job]) -> None:
        ready: list[tuple[_Job, WriteBatch]] = []
        for job in group:
            self._no_reader.wait(_LONGEST_COURTESY)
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
            self._open.tend_wal()

    def _write_all_but_last(self, batches: Iterator[WriteBatch]) -> WriteBatch:
        """Only a large request has several. Other processes get the write lock between them."""
        last = next(batches)
        for batch in batches:
            self._commit(last.write)
            self._database().tend_wal()
            self._no_reader.wait(_LONGEST_COURTESY)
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
        # The first commit after a whole checkpoint cuts the WAL to this limit.
        self._commit(partial(pragma, name="journal_size_limit = 0"))
        self._close_database()

    def _database(self) -> _OpenDatabase:
        if self._open and not self._open.is_in_place():
            self._close_database()
        if self._open is None:
            self._open = _OpenDatabase(self.path)
        return self._open

    def _close_database(self) -> None:
        if self._open:
            self._open.close()
            self._open = None

    def _try_to_catch_up(self) -> bool:
        """False if it should be tried again."""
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
