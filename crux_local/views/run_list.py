"""The list of runs."""

import re
from datetime import datetime
from typing import get_args

from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.runs.diagnosis import Phase
from crux_local.runs.run import RunStatus
from crux_local.store import run_queries
from crux_local.store.run_queries import RunFilter, RunRow
from crux_local.store.summaries import tagged
from crux_local.views.charts import Histogram, histogram
from crux_local.views.common import milliseconds, moment
from crux_local.views.reader import Reader

PAGE = 50
LARGEST_PAGE = 1000
CHARTED_RUNS = 2000
_LONGEST_FILTER = 300


class RunSummary(Struct):
    id: str
    name: str
    status: RunStatus
    started_at: datetime
    duration_ms: float
    span_count: int
    servers: list[str]
    # Why it is not `ok`.
    headline: str | None

    @classmethod
    def of(cls, row: RunRow) -> "RunSummary":
        duration = milliseconds(max(row.ended - row.started, 0)) if row.started else 0
        servers = tagged("server", row.tags)
        return cls(row.id, row.name, row.status, moment(row.started), duration, row.span_count, servers, row.headline)


class RunList(Struct):
    runs: list[RunSummary]
    next: str | None
    # Of the latest matching runs, on the first page only.
    chart: Histogram | None


def _check(wanted: RunFilter) -> None:
    if wanted.status and wanted.status not in get_args(RunStatus):
        raise CruxError(f"status must be one of {', '.join(get_args(RunStatus))}")
    if wanted.phase and wanted.phase.removesuffix(":failed") not in get_args(Phase):
        raise CruxError(f"phase must be one of {', '.join(get_args(Phase))}, alone or followed by :failed")
    for name in ("server", "tool", "q"):
        if len(text := getattr(wanted, name)) > _LONGEST_FILTER or "\0" in text:
            raise CruxError(f"{name} must be text of at most {_LONGEST_FILTER} characters")


def _position(cursor: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"([0-7]?[0-9a-f]{1,15})-([0-9a-f]{1,15})", cursor)):
        raise CruxError("the cursor is not one that this list gave out")
    return int(parts[1], 16), int(parts[2], 16)


def list_runs(reader: Reader, wanted: RunFilter, cursor: str = "", limit: int = PAGE) -> RunList:
    _check(wanted)
    if limit < 1:
        raise CruxError("limit must be at least 1")
    limit = min(limit, LARGEST_PAGE)
    before = _position(cursor) if cursor else None
    found = run_queries.matching(reader.db, wanted, before, limit + 1 if before else CHARTED_RUNS)
    page = found[:limit]
    rows = run_queries.by_numbers(reader.db, [n for _, n, _ in page])
    return RunList(
        [RunSummary.of(rows[n]) for _, n, _ in page],
        "{:x}-{:x}".format(*page[-1]) if len(found) > limit else None,
        None if before else histogram([(started, status == "error", None) for started, _, status in found if started]),
    )
