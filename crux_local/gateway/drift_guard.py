"""Holds live tools against `crux.lock`, following the file while the gateway runs."""

import logging
from pathlib import Path

from crux_local.errors import CruxError
from crux_local.project.lock import LOCK_NAME, read_lock
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.selection import RawTool
from crux_local.runtime.sources import Source

logger = logging.getLogger(__name__)

_FIX = "Review the change with `crux check`, then accept it with `crux lock`."


class DriftGuard:
    """Making one raises `CruxError` if there is a lock that cannot be read."""

    def __init__(self, root: Path):
        self.path = root / LOCK_NAME
        self._version = self._version_on_disk()
        self.lock = read_lock(self.path)

    def reload(self) -> None:
        """`lock` is replaced only if it has changed. One that was deleted or broken, as by a merge, stays in force."""
        version = self._version_on_disk()
        if version == self._version:
            return
        self._version = version
        try:
            if (lock := read_lock(self.path)) is None:
                raise CruxError(f"{self.path} is gone")
        except CruxError as error:
            logger.warning("%s. The gateway carries on with what it had read before.", str(error).rstrip("."))
            return
        if lock != self.lock:
            self.lock = lock

    def knows(self, server: str) -> bool:
        return self.lock is None or server in self.lock.servers

    def problem(self, server: str, name: str, raw: RawTool) -> Diagnosis | None:
        objection = self.lock.objection(server, raw) if self.lock else None
        return Diagnosis("discover", "drift", f"{name} is held back, as {objection}", _FIX) if objection else None

    def locked_names(self, source: Source) -> set[str]:
        return source.selection.exposed_names(self.lock.servers.get(source.id, ())) if self.lock else set()

    def _version_on_disk(self) -> tuple[int, ...] | None:
        try:
            facts = self.path.stat()
        except OSError:
            return None
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
