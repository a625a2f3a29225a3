"""Opens the database, and puts SQLite's failures into words."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crux_local.errors import CruxError
from crux_local.home import make_data_folder

# The number of migrations. Checking it spares every start the import of sqlite-utils.
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"Crux")
LOCK_WAIT_SECONDS = 3.0

Connection = sqlite3.Connection


class StoreUnavailable(CruxError):
    """Nothing was written, and the same write may work later."""


_WORDS = {
    sqlite3.SQLITE_BUSY: "is locked by another process",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, or run `crux prune`",
    sqlite3.SQLITE_IOERR: "could not be written or read: the disk may be full",
    sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or pass --db",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that its folder is writable, or pass --db",
    sqlite3.SQLITE_CORRUPT: "is corrupt, and was left as it is. Move it away to start afresh",
    sqlite3.SQLITE_NOTADB: "is not a SQLite database or is corrupt, and was left as it is. Move it away, or pass --db",
}


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if words := _WORDS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
            raise StoreUnavailable(f"the database {path} {words}") from error
        raise


@contextmanager
def transaction(db: Connection, mode: str = "IMMEDIATE") -> Iterator[None]:
    db.execute(f"BEGIN {mode}")
    try:
        yield
        db.execute("COMMIT")
    finally:
        db.rollback()


def _connect(location: Path | str) -> Connection:
    return sqlite3.connect(location, LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)


def _format_version(db: Connection, path: Path) -> int:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if version > FORMAT_VERSION:
        raise CruxError(
            f"the database {path} was written by a newer version of Crux Local (format {version}; "
            f"this one reads up to {FORMAT_VERSION}). Upgrade, or pass another --db"
        )
    if tables and application != APPLICATION_ID:
        raise CruxError(f"{path} is another program's database, and was left as it is. Pass another --db")
    return int(version)


def _migrate(db: Connection, path: Path) -> None:
    from crux_local.store.migrations import migrate

    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    # Switching to WAL does not wait for a lock, and several processes may be creating the file.
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA journal_mode = WAL")
            break
        time.sleep(0.01)
    with transaction(db):
        if _format_version(db, path) < FORMAT_VERSION:
            migrate(db)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def open_for_writing(path: Path) -> Connection:
    try:
        make_data_folder(path.parent)
        if not path.exists():
            # SQLite gives the WAL the same mode as this file.
            os.close(os.open(path, os.O_CREAT, 0o600))
    except OSError as error:
        raise CruxError(f"cannot create the database {path}: {error.strerror}. Pass --db") from error
    with explained(path):
        db = _open(path)
        # A commit survives a killed process. Only power loss can take the last few, and never corrupts.
        db.execute("PRAGMA synchronous = NORMAL")
        # Batches rewrite the same index pages, so rarer checkpoints copy far less.
        db.execute("PRAGMA wal_autocheckpoint = 4000")
        db.execute("PRAGMA journal_size_limit = 16777216")
        db.execute("PRAGMA cache_size = -24000")
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("PRAGMA temp_store = MEMORY")
    return db


def _open(path: Path, location: str | None = None) -> Connection:
    db = _connect(location or path)
    try:
        if _format_version(db, path) < FORMAT_VERSION:
            _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def open_for_reading(path: Path) -> Connection:
    """A missing database reads as an empty one, and is not created."""
    try:
        location = None if path.exists() else ":memory:"
    except OSError as error:
        raise CruxError(f"cannot read the database {path}: {error.strerror}") from error
    with explained(path):
        db = _open(path, location)
        db.execute("PRAGMA query_only = ON")
        db.execute("PRAGMA cache_size = -8000")
    return db


def size_on_disk(path: Path) -> int:
    total = 0
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            total += Path(f"{path}{suffix}").stat().st_size
    return total


def data_version(db: Connection) -> int:
    """Changes whenever another connection commits."""
    return int(db.execute("PRAGMA data_version").fetchone()[0])
