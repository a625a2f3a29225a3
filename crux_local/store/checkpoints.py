"""Copies the WAL into the database on a thread of its own, so that a busy writer seldom waits for the disk."""

import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

from crux_local.limits import MIB

# Of requests. The writer's own checkpoint comes after several times as much, and then finds little left to do.
_BYTES_BETWEEN = MIB


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self._path, self._written = path, 0
        self._thread: threading.Thread | None = None

    def note(self, written: int) -> None:
        self._written += written
        if self._written >= _BYTES_BETWEEN and not (self._thread and self._thread.is_alive()):
            self._written, self._thread = 0, threading.Thread(target=self._copy, name="crux-checkpoint")
            self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._thread.join()

    def _copy(self) -> None:
        existing = f"{self._path.absolute().as_uri()}?mode=rw"
        # Whatever is wrong, the writer will meet it too, and has someone to tell.
        with suppress(sqlite3.Error), closing(sqlite3.connect(existing, uri=True)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")
