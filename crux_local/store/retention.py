"""Deletes old runs and gives their space back. The Catalog keeps its history."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import TypeVar

from msgspec import Struct

from crux_local.store import evidence, spans, summaries, traces
from crux_local.store.database import Connection, explained, open_for_writing, size_on_disk
from crux_local.store.run_queries import totals
from crux_local.store.writer import Writer

T = TypeVar("T")

# Each step is one short transaction, so that ingest goes on between them.
_REPORTS_A_STEP = 5000
_PAGES_A_STEP = 1000
_CHECKPOINT_TRIES = 10
# SQLite's index of the WAL, which stays on disk while any process has the database open.
_WAL_INDEX_BYTES = 128 * 1024


class Pruned(Struct):
    runs: int
    spans: int
    # With the WAL.
    bytes_before: int
    bytes_after: int


def _pragma(db: Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _delete_oldest(db: Connection, ended_before: int, reports: int) -> list[int]:
    """Deletes runs until about that many reports are gone. Returns the span count of each."""
    query = "SELECT n, span_count, report_count FROM runs WHERE started < ?1 AND ended < ?1 ORDER BY started LIMIT ?2"
    oldest = db.execute(query, (ended_before, min(reports, 1000))).fetchall()
    chosen = oldest[: 1 + sum(total < reports for total in accumulate(row[2] for row in oldest))]
    if runs := [row[0] for row in chosen]:
        traces.forget_runs(db, runs, {head.trace_id for run in runs for head in spans.heads(db, run)})
        evidence.detach(db, runs)
        spans.delete(db, runs)
        summaries.delete(db, runs)
    return [row[1] for row in chosen]


def _delete_excess(db: Connection, max_bytes: int) -> list[int]:
    used = (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")
    if (excess := used + _WAL_INDEX_BYTES - max_bytes) <= 0:
        return []
    # Spans differ in size, so going half of the likely way at a time keeps from deleting too many.
    likely = totals(db)[1] * excess // used
    deleted = _delete_oldest(db, 2**63 - 1, min(likely // 2 + 1, _REPORTS_A_STEP))
    if likely < _REPORTS_A_STEP:
        spans.delete_unused_shared(db)
    return deleted


def _release_pages(db: Connection) -> bool:
    """Whether the file got shorter."""
    free = _pragma(db, "freelist_count")
    for _ in range(min(free, _PAGES_A_STEP)):
        # Python steps this statement only once, and a step releases one page.
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return _pragma(db, "freelist_count") < free


def _step(writer: Writer, work: Callable[[Connection], T]) -> T:
    began = time.monotonic()
    result = writer.submit(work).result()
    # Another process only polls for the write lock, so it must often find it free.
    time.sleep(min((time.monotonic() - began) / 2, 0.05))
    return result


def _empty_wal(writer: Writer) -> None:
    with closing(open_for_writing(writer.path)) as db, explained(writer.path):
        # Writers are held up while this waits for readers.
        db.execute("PRAGMA busy_timeout = 100")
        for _ in range(_CHECKPOINT_TRIES):
            if not _pragma(db, "wal_checkpoint(TRUNCATE)"):
                return
            time.sleep(0.1)


def prune(writer: Writer, *, older_than: timedelta | None, max_bytes: int | None) -> Pruned:
    """Deletes the runs that ended too long ago, then the oldest of the rest until the database fits."""
    pruned = Pruned(0, 0, size_on_disk(writer.path), 0)
    rules = []
    if older_than is not None:
        cutoff = max(time.time_ns() - older_than // timedelta(microseconds=1) * 1000, 0)
        rules.append(partial(_delete_oldest, ended_before=cutoff, reports=_REPORTS_A_STEP))
    if max_bytes is not None:
        rules.append(partial(_delete_excess, max_bytes=max_bytes))
    for rule in rules:
        while deleted := _step(writer, rule):
            pruned.runs += len(deleted)
            pruned.spans += sum(deleted)
        if pruned.runs:
            _step(writer, spans.delete_unused_shared)
    while _step(writer, _release_pages):
        pass
    _empty_wal(writer)
    pruned.bytes_after = size_on_disk(writer.path)
    return pruned
