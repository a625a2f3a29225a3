"""What several views share."""

import threading
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.runs.run import RunStatus
from crux_local.store.run_queries import RunRow

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Held around a late import of anything that loads the runtime. Two threads that enter one package by different
# modules can each hold the import lock that the other needs, and Python then raises in one of them.
IMPORTING = threading.RLock()


class NotFound(CruxError):
    pass


def moment(nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=nanoseconds // 1000)


def milliseconds(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 3)


class RunLink(Struct):
    id: str
    name: str
    status: RunStatus
    started_at: datetime

    @classmethod
    def of(cls, row: RunRow) -> "RunLink":
        return cls(row.id, row.name, row.status, moment(row.started))
