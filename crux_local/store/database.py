"""The database file: opening it in the present format, keeping its WAL small, and explaining SQLite's errors."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from crux_local.errors import CruxError
from crux_local.limits import MIB
from crux_local.paths import make_data_folder
from crux_local.store import schema
from crux_local.store.schema import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"Crux")
LOCK_WAIT_SECONDS = 3.0
# Past this size the writer waits for the write-ahead log to start again, and the file is then cut back to it.
# Commits write many of the same pages, so a larger log leaves less to copy.
WAL_BYTES = 32 * MIB
_CHECKPOINT_SECONDS = 0.1
# The first version with STRICT tables.
OLDEST_SQLITE = (3, 37)

Connection = sqlite3.Connection


class StoreUnavailable(CruxError):
    """The database cannot be used now. The same write may work later."""


class StoreLocked(StoreUnavailable):
    """Another process holds the write lock."""


_ADVICE_BY_CODE = {
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, or run `crux prune`",
    sqlite3.SQLITE_IOERR: "could not be written or read: the disk may be full",
    sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or pass --db",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that its folder is writable, or pass --db",
    sqlite3.SQLITE_CORRUPT: "is corrupt, and was left as it is. Move it away to start afresh",
    sqlite3.SQLITE_NOTADB: "is not a SQLite database or is corrupt, and was left as it is. Move it away, or pass --db",
}


@contextmanager
def explain_sqlite_errors(path: Path) -> Iterator[None]:
    """Turns the errors that a person can put right into `StoreUnavailable`."""
    try:
        yield
    except sqlite3.Error as error:
        # The low byte of an extended result code is the primary code.
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise StoreLocked(f"the database {path} is locked by another process") from error
        if code in _ADVICE_BY_CODE:
            raise StoreUnavailable(f"the database {path} {_ADVICE_BY_CODE[code]}") from error
        raise


@contextmanager
def transaction(db: Connection, mode: str = "IMMEDIATE") -> Iterator[None]:
    db.execute(f"BEGIN {mode}")
    try:
        yield
        db.execute("COMMIT")
    finally:
        db.rollback()


def pragma(db: Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _connect(location: Path | str) -> Connection:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        needed = ".".join(map(str, OLDEST_SQLITE))
        raise StoreUnavailable(
            f"Crux Local needs SQLite {needed} or later, and this Python has {sqlite3.sqlite_version}. "
            "Install it with a newer Python, such as one from `uv python install`"
        )
    db = sqlite3.connect(location, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
    # SQLite's own checkpoints are not safe beside another writer. See `_Checkpointer`.
    db.execute("PRAGMA wal_autocheckpoint = 0")
    return db


def _format_version(db: Connection, path: Path) -> int:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if version > FORMAT_VERSION:
        raise StoreUnavailable(
            f"the database {path} was written by a newer version of Crux Local (format {version}; "
            f"this one reads up to {FORMAT_VERSION}). Upgrade, or pass another --db"
        )
    if tables and application != APPLICATION_ID:
        raise StoreUnavailable(f"{path} is another program's database, and was left as it is. Pass another --db")
    return int(version)


def _create(db: Connection, path: Path) -> None:
    # A span takes most of a kilobyte, so smaller pages would leave much of each one empty.
    db.execute("PRAGMA page_size = 8192")
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    # Switching to WAL does not wait for a lock, and several processes may be creating the file.
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA journal_mode = WAL")
            break
        time.sleep(0.01)
    with transaction(db):
        if _format_version(db, path) == 0:
            try:
                schema.create(db, schema.RUN_TABLES + schema.CATALOG_TABLES)
            except sqlite3.OperationalError as error:
                if ("ENABLE_FTS5",) in db.execute("PRAGMA compile_options"):
                    raise
                raise StoreUnavailable("Crux Local needs a Python whose SQLite was built with FTS5") from error
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _open(path: Path, location: Path | str) -> Connection:
    db = _connect(location)
    try:
        if _format_version(db, path) == 0:
            _create(db, path)
        if _format_version(db, path) == 1:
            from crux_local.store import format_1  # Only a migration needs what this imports.

            format_1.migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def open_for_writing(path: Path) -> Connection:
    try:
        make_data_folder(path.parent)
        if not path.exists():
            # SQLite gives the WAL the same mode as this file.
            os.close(os.open(path, os.O_CREAT, 0o600))
    except OSError as error:
        raise StoreUnavailable(f"cannot create the database {path}: {error.strerror}. Pass --db") from error
    with explain_sqlite_errors(path):
        db = _open(path, path)
        # A commit survives a killed process. A power cut can take the last few commits, and corrupts nothing.
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        db.execute("PRAGMA cache_size = -24000")
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("PRAGMA temp_store = MEMORY")
    return db


def limit_memory(size: int) -> None:
    """Keeps all of this process's connections to about this many bytes, by caching fewer pages."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"PRAGMA soft_heap_limit = {size}")


def open_for_reading(path: Path) -> Connection:
    """A missing database reads as an empty one, and is not created."""
    try:
        location = path if path.exists() else ":memory:"
    except OSError as error:
        raise CruxError(f"cannot read the database {path}: {error.strerror}") from error
    with explain_sqlite_errors(path):
        db = _open(path, location)
        db.execute("PRAGMA query_only = ON")
        db.execute("PRAGMA cache_size = -8000")
        db.execute("PRAGMA temp_store = MEMORY")
    return db


class WritableDatabase:
    """A connection for many transactions in a row, which keeps the WAL from growing meanwhile."""

    def __init__(self, path: Path) -> None:
        self.db = open_for_writing(path)
        self._files = files_of(path)
        self._inodes = {file: _inode(file) for file in self._files}
        self._checkpointer = _Checkpointer(path)
        self._checkpoint_thread: threading.Thread | None = None
        self._next_checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
        self._wal_bytes = 0

    def is_in_place(self) -> bool:
        """Whether the path still names these files. SQLite goes on writing to a deleted file without complaint."""
        return all(map(self._is_same_file, self._files))

    def limit_wal(self) -> None:
        """Must be called between transactions. Most copying is done on another thread, so that we seldom wait."""
        if self._wal_bytes > WAL_BYTES:
            self._wait_for_checkpoint()
            # The WAL starts again only after a checkpoint during which nobody wrote, so we hold the write lock.
            with suppress(sqlite3.Error), transaction(self.db):
                self.checkpoint()
            return
        is_copying = self._checkpoint_thread is not None and self._checkpoint_thread.is_alive()
        if not is_copying and time.monotonic() > self._next_checkpoint_at:
            self._next_checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
            self._checkpoint_thread = threading.Thread(target=self._checkpoint_and_measure, name="crux-checkpoint")
            self._checkpoint_thread.start()

    def checkpoint(self) -> None:
        self._wait_for_checkpoint()
        self._checkpointer.run()
        self._wal_bytes = 0

    def close(self) -> None:
        # Even a file that was moved away gets all that was written to it.
        self.checkpoint()
        if not self._is_same_file(self._files.main):
            # SQLite finds a WAL by its name, so ours would corrupt whatever database now has the path.
            for file in filter(self._is_same_file, (self._files.wal, self._files.wal_index)):
                with suppress(OSError):
                    file.unlink()
        self._checkpointer.close()
        self.db.close()

    def _wait_for_checkpoint(self) -> None:
        if self._checkpoint_thread:
            self._checkpoint_thread.join()

    def _checkpoint_and_measure(self) -> None:
        self._wal_bytes = self._checkpointer.run()

    def _is_same_file(self, file: Path) -> bool:
        return _inode(file) == self._inodes[file]


class _Checkpointer:
    """Copies the WAL into the database while others go on writing.

    SQLite before 3.51.3 can lose commits if another connection starts the WAL again just as a checkpoint begins
    (sqlite.org/wal.html, "The WAL-Reset Bug"). An open read transaction rules that out, in every process: either
    it reads from the WAL, which then cannot start again, or it does not, and then the checkpoint copies nothing.
    """

    def __init__(self, path: Path) -> None:
        # SQLite opens a file at the first read. By the time of a checkpoint, the path may name another file.
        with explain_sqlite_errors(path):
            self._reader = _connect(path)
            self._db = _connect(path)
            pragma(self._reader, "user_version")
            pragma(self._db, "user_version")

    def run(self) -> int:
        """Returns how many bytes the WAL holds."""
        # The next write will meet the same error, and it has a sender to report it to.
        with suppress(sqlite3.Error), transaction(self._reader, "DEFERRED"):
            pragma(self._reader, "user_version")
            _, pages, _ = self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            return int(pages) * pragma(self._db, "page_size")
        return 0

    def close(self) -> None:
        self._reader.close()
        self._db.close()


def checkpoint(path: Path) -> None:
    with closing(_Checkpointer(path)) as checkpointer:
        checkpointer.run()


class DatabaseFiles(NamedTuple):
    main: Path
    wal: Path
    wal_index: Path


def files_of(path: Path) -> DatabaseFiles:
    return DatabaseFiles(path, Path(f"{path}-wal"), Path(f"{path}-shm"))


def _inode(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def size_on_disk(path: Path) -> int:
    total = 0
    for file in files_of(path):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def last_change(path: Path) -> list[tuple[int, int, int]]:
    """Differs after any process has committed, and after the file was deleted or replaced."""
    marks = []
    for file in (path, files_of(path).wal):
        with suppress(OSError):
            status = file.stat()
            # Reading makes an empty WAL.
            if status.st_size:
                marks.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return marks
