"""The status of each running gateway, in files beside the database. Pages import this module, so it imports little.

Each gateway holds a file lock for as long as it lives, so that a gateway that was killed never looks connected.
"""

import os
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct

from crux_local import paths
from crux_local.runs.diagnosis import Diagnosis

if sys.platform != "win32":
    import fcntl

UpstreamState = Literal["connected", "pending", "failed"]


class UpstreamStatus(Struct, frozen=True):
    id: str
    state: UpstreamState
    # The number of tools that a client can call now.
    tool_count: int = 0
    next_retry_at: datetime | None = None
    diagnosis: Diagnosis | None = None
    # The run of the latest connect or discovery.
    run_id: str | None = None
    # Why each selected tool is withheld, by exposed name: drift from the lock, a collision, a bad schema.
    withheld: dict[str, str] = {}
    # A warning for each of the server's rules that matches no tool.
    warnings: list[Diagnosis] = []


class GatewayStatus(Struct, frozen=True):
    pid: int
    started_at: datetime
    # The name that the latest client gave itself. It is untrusted.
    client: str | None
    plan: bool
    # The number of tools that the client reaches only through `invoke_tool`.
    deferred: int
    dropped_spans: int
    # Why spans cannot be written at present. Releases print this as `trouble` in `crux status --json`.
    recording_error: str | None = msgspec.field(name="trouble")
    servers: list[UpstreamStatus]
    # Why each of the config's other servers is not started, by id.
    skipped: dict[str, str] = {}
    # A warning for each hook whose pattern matches no tool.
    warnings: list[Diagnosis] = []
    # For each hook that has not returned in time, the number of calls in which it is still running.
    stuck_hooks: dict[str, int] = {}


def running_gateways(database: Path) -> list[GatewayStatus]:
    """Returns the live gateways that record in this database, oldest first."""
    found = []
    for path in _status_folder(database).glob("*.json"):
        # A gateway may end while its file is read, or be of a version that writes something else.
        with suppress(OSError, msgspec.DecodeError):
            if _is_held(path.with_suffix(".lock")):
                found.append(msgspec.json.decode(path.read_bytes(), type=GatewayStatus))
    return sorted(found, key=lambda gateway: gateway.started_at)


class StatusFile:
    """One gateway's status file. It is made at the first write, and made again if it has been deleted."""

    def __init__(self, database: Path):
        self._path = _status_folder(database) / f"{os.getpid()}-{token_hex(4)}.json"
        self._file_lock: BinaryIO | None = None
        self._written: GatewayStatus | None = None

    def write(self, status: GatewayStatus) -> None:
        """Raises `OSError`, after which it may be tried again."""
        if self._file_lock is None or not self._path.with_suffix(".lock").exists():
            self._take_file_lock()
        elif status == self._written and self._path.exists():
            return
        draft = self._path.with_suffix(".draft")
        content = msgspec.json.encode(status)
        try:
            draft.write_bytes(content)
            draft.replace(self._path)
        except OSError:
            # A full disk is worth reporting, and the blocks that the file already has can still be written.
            with self._path.open("r+b") as file:
                file.write(content)
                file.truncate()
        self._written = status

    def close(self) -> None:
        if self._file_lock:
            self._file_lock.close()
            self._file_lock = None
        _remove_entry(self._path)

    def _take_file_lock(self) -> None:
        self.close()
        folder = self._path.parent
        paths.make_data_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        for path in folder.glob("*.json"):
            if not _is_held(path.with_suffix(".lock")):
                _remove_entry(path)
        self._file_lock = self._path.with_suffix(".lock").open("wb")
        if sys.platform != "win32":
            fcntl.flock(self._file_lock, fcntl.LOCK_EX)


def _status_folder(database: Path) -> Path:
    return database.with_name(f"{database.name}-gateways")


def _remove_entry(entry: Path) -> None:
    for suffix in (".lock", ".draft", ".json"):
        with suppress(OSError):
            entry.with_suffix(suffix).unlink()


def _is_held(lock: Path) -> bool:
    try:
        if sys.platform == "win32":
            lock.unlink()  # Windows refuses this while the gateway has the file open.
        else:
            with lock.open("rb") as file:
                # The file lock is shared, so that one reader never takes another for a gateway.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
