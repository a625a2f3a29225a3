"""Where open approval requests are kept, so that each can be spent once."""

import os
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from crux_local import paths
from crux_local.errors import CruxError


class Ledger(Protocol):
    """A store shared by every process that may resume. Methods may be sync or async.

    Keys are hex digests. Records hold only digests, keyed with a nonce that the ledger never sees.
    """

    def put(self, key: str, record: str, ttl_secs: float) -> Awaitable[object] | object: ...

    def get(self, key: str) -> Awaitable[str | None] | str | None: ...

    def delete(self, key: str) -> Awaitable[bool] | bool:
        """Whether the key was there. Of any number of racing callers, only one may get true."""
        ...


class FileLedger:
    """A file for each request, shared by this user's processes on this machine."""

    def __init__(self, folder: Path | None = None):
        self._given_folder = folder
        self._next_sweep = 0.0

    @property
    def _folder(self) -> Path:
        return self._given_folder or paths.state_folder() / "approvals"

    def put(self, key: str, record: str, ttl_secs: float) -> None:
        now = time.time()
        try:
            folder = self._folder
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A file's modification time is its expiry.
            (folder / key).write_text(record)
            os.utime(folder / key, (now, now + ttl_secs))
        except OSError as error:
            advice = "Set CRUX_STATE_DIR to a writable folder, or give the prompt a ledger."
            raise CruxError(f"cannot record the approval request: {error.strerror}. {advice}") from None
        if now >= self._next_sweep:
            self._delete_expired(now)

    def _delete_expired(self, now: float) -> None:
        self._next_sweep = now + 60
        for path in self._folder.glob("[0-9a-f]" * 64):
            with suppress(FileNotFoundError):
                # A file that is being written does not have its expiry yet, so each is left for a minute longer.
                if path.stat().st_mtime < now - 60:
                    path.unlink()

    def get(self, key: str) -> str | None:
        try:
            return (self._folder / key).read_text()
        except FileNotFoundError:
            return None

    def delete(self, key: str) -> bool:
        try:
            (self._folder / key).unlink()
        except FileNotFoundError:
            return False
        return True


class MemoryLedger:
    """For requests that only this process may resume. It works on a full or read-only disk."""

    def __init__(self) -> None:
        # Each record, with its expiry.
        self._records: dict[str, tuple[str, float]] = {}

    def put(self, key: str, record: str, ttl_secs: float) -> None:
        now = time.time()
        self._records = {each: entry for each, entry in self._records.items() if entry[1] > now}
        self._records[key] = (record, now + ttl_secs)

    def get(self, key: str) -> str | None:
        return self._records[key][0] if key in self._records else None

    def delete(self, key: str) -> bool:
        return self._records.pop(key, None) is not None
