"""Deletes old runs, or the captured values of all runs, and gives their space back. The Catalog keeps its history."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from itertools import accumulate
from math import ceil
from typing import TypeVar

from msgspec import Struct

from crux_local.runs.run import assemble
from crux_local.store import discoveries, runs, search_index, traces
from crux_local.store.database import Connection, explain_sqlite_errors, open_for_writing, pragma, size_on_disk
from crux_local.store.discoveries import _touch
from crux_local.store.inference import infer_servers
from crux_local.store.reports import delete, delete_unused_origins, remove_captured, save_merged, spans_of_run
from crux_local.store.run_queries import totals
from crux_local.store.sql import IN_LIST, json_list
from crux_local.store.writer import Writer


def forget_server(db: Connection, server: str) -> None:
    """Takes a server and its history out of the Catalog. Its runs stay."""
    for table in ("discoveries", "called_tools", "diffs"):
        db.execute(f"DELETE FROM {table} WHERE server = ?", (server,))
    _touch(db, {server})
    infer_servers(db)


T = TypeVar("T")

# Each step is one short transaction, so that ingest goes on between them.
_REPORTS_A_STEP = 5000
_PAGES_A_STEP = 1000
_FEW_SPANS = 20
# The WAL and its index, which stay on disk while any process has the database open.
_WAL_INDEX_BYTES = 128 * 1024
# A WAL that has started again holds only the page or two of the commit that cut it short.
_EMPTY_WAL_BYTES = 40 * 1024
_WAL_SECONDS = 5


class PruneResult(Struct):
    runs: int
    spans: int
    # With the WAL.
    bytes_before: int
    bytes_after: int
    # How many runs lost captured values.
    uncaptured_runs: int = 0
    # Set if another process kept the WAL from being emptied, so that removed values may still be in it.
    is_wal_in_use: bool = False


def _delete_oldest(db: Connection, ended_before: int, reports: int) -> list[int]:
    """Deletes runs until about that many reports are gone. Returns the span count of each."""
    query = "SELECT n, span_count, report_count FROM runs WHERE started < ?1 AND ended < ?1 ORDER BY started LIMIT ?2"
    oldest = db.execute(query, (ended_before, min(reports, 1000))).fetchall()
    chosen = oldest[: 1 + sum(total < reports for total in accumulate(row[2] for row in oldest))]
    numbers = [row[0] for row in chosen]
    if numbers:
        discoveries.detach(db, numbers)
        traces.delete_if_empty(db, delete(db, numbers))
        runs.delete(db, numbers)
    return [row[1] for row in chosen]


def _remove_some_captured(db: Connection, after: int) -> tuple[int | None, set[int]]:
    """What was derived from a report goes in the same transaction, so that stopping half way leaves nothing behind."""
    last, changed = remove_captured(db, after, _REPORTS_A_STEP)
    numbers = sorted(changed)
    listed = (json_list(numbers),)
    search_index.delete(db, numbers)
    search_index.queue(db, numbers)
    db.execute(f"UPDATE runs SET revision = revision + 1 WHERE n {IN_LIST}", listed)
    for (run,) in db.execute(f"SELECT DISTINCT run FROM merged_spans WHERE run {IN_LIST}", listed).fetchall():
        db.execute("DELETE FROM merged_spans WHERE run = ?", (run,))
        save_merged(db, run, assemble(spans_of_run(db, run)).nodes)
    return last, changed


def _excess_spans(db: Connection, max_bytes: int) -> int:
    """About how many spans must go for the database to fit."""
    used = (pragma(db, "page_count") - pragma(db, "freelist_count")) * pragma(db, "page_size")
    excess = used + _WAL_INDEX_BYTES - max_bytes
    return ceil(totals(db)[1] * excess / used)


def _release_pages(db: Connection) -> bool:
    """Whether the file got shorter."""
    free = pragma(db, "freelist_count")
    for _ in range(min(free, _PAGES_A_STEP)):
        # Python steps this statement only once, and a step releases one page.
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return pragma(db, "freelist_count") < free


class _Pruning:
    def __init__(self, writer: Writer, is_wanted: Callable[[], bool]) -> None:
        self._writer = writer
        self._is_wanted = is_wanted
        self.pruned = PruneResult(runs=0, spans=0, bytes_before=size_on_disk(writer.path), bytes_after=0)

    def step(self, work: Callable[[Connection], T]) -> T:
        began = time.monotonic()
        result = self._writer.submit(work).result()
        # Another process only polls for the write lock, so it must often find it free.
        time.sleep(min((time.monotonic() - began) / 2, 0.05))
        return result

    def delete(self, ended_before: int, most_spans: int) -> bool:
        """Whether any run was deleted."""

        def some(db: Connection) -> list[int]:
            return _delete_oldest(db, ended_before, min(left, _REPORTS_A_STEP)) if self._is_wanted() else []

        left = most_spans
        while left > 0:
            deleted = self.step(some)
            if not deleted:
                break
            self.pruned.runs += len(deleted)
            self.pruned.spans += sum(deleted)
            left -= sum(deleted)
        if left == most_spans:
            return False
        self._delete_leftovers()
        return True

    def remove_captured(self) -> None:
        changed: set[int] = set()
        last: int | None = 0
        while last is not None:
            last, more = self.step(partial(_remove_some_captured, after=last))
            changed |= more
        self.pruned.uncaptured_runs = len(changed)
        # The rest is done even if nothing changed, which finishes an earlier attempt that was cut short.
        self._delete_leftovers()
        # When SQLite moves a row between pages, it can leave a copy in unused space. Only a rewrite clears that.
        with explain_sqlite_errors(self._writer.path), closing(open_for_writing(self._writer.path)) as db:
            db.execute("PRAGMA temp_store = FILE")  # The copy is as large as the database.
            db.execute("VACUUM")

    def empty_wal_for_certain(self) -> bool:
        """A page that is being read holds the WAL for a moment, so this tries for a while."""
        wal = self._writer.path.with_name(f"{self._writer.path.name}-wal")
        deadline = time.monotonic() + _WAL_SECONDS
        while time.monotonic() < deadline:
            try:
                if wal.stat().st_size <= _EMPTY_WAL_BYTES:
                    return True
            except FileNotFoundError:
                return True
            time.sleep(0.05)
            self._writer.empty_wal().result()
        return False

    def _delete_leftovers(self) -> None:
        """No word or name that was deleted may stay in the file."""
        self.step(delete_unused_origins)
        self.step(runs.delete_unused_kinds)
        is_compacting = self.step(partial(search_index.compact, begins=True))
        while is_compacting:
            is_compacting = self.step(partial(search_index.compact, begins=False))
        word: str | None = ""
        while word is not None:
            word = self.step(partial(search_index.delete_unused_words, after=word))

    def shrink(self) -> None:
        while self.step(_release_pages):
            pass
        self._writer.empty_wal().result()


def prune(
    writer: Writer,
    *,
    older_than: timedelta | None,
    max_bytes: int | None,
    captured: bool = False,
    is_wanted: Callable[[], bool] = lambda: True,
) -> PruneResult:
    """Deletes the runs that ended too long ago, then the oldest of the rest until the database fits.

    With `captured`, the runs that stay lose their captured values.
    `is_wanted` is asked before each few runs are deleted.
    """
    pruning = _Pruning(writer, is_wanted)
    if older_than is not None:
        cutoff = max(time.time_ns() - older_than // timedelta(microseconds=1) * 1000, 0)
        pruning.delete(cutoff, sys.maxsize)
    if captured:
        pruning.remove_captured()
    while max_bytes is not None:
        excess = pruning.step(partial(_excess_spans, max_bytes=max_bytes))
        # Spans differ in size, so going part of a long way at a time keeps from deleting too many.
        if not pruning.delete(sys.maxsize, excess if excess < _FEW_SPANS else excess * 3 // 4):
            break
    pruning.shrink()
    if captured:
        pruning.pruned.is_wal_in_use = not pruning.empty_wal_for_certain()
    pruning.pruned.bytes_after = size_on_disk(writer.path)
    return pruning.pruned
