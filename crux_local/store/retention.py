"""Deletes old runs, or the captured values of all runs, and gives their space back. The Catalog keeps its history."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from math import ceil
from typing import TypeVar

from msgspec import Struct

from crux_local.runs.run import assemble
from crux_local.store import discoveries, reports, runs, search_index, steps, traces
from crux_local.store.database import (
    Connection,
    explain_sqlite_errors,
    files_of,
    open_for_writing,
    pragma,
    size_on_disk,
)
from crux_local.store.inference import infer_servers
from crux_local.store.run_queries import totals
from crux_local.store.sql import IN_LIST, json_list
from crux_local.store.writer import Writer

T = TypeVar("T")

# Each transaction is short, so that ingest goes on between them.
_REPORTS_AT_ONCE = 5000
_RUNS_AT_ONCE = 1000
_PAGES_AT_ONCE = 1000
_FEW_SPANS = 20
# The WAL and its index, which stay on disk while any process has the database open.
_WAL_INDEX_BYTES = 128 * 1024
# A WAL that has started again holds only the page or two of the commit that cut it short.
_EMPTY_WAL_BYTES = 40 * 1024
_WAL_SECONDS = 5


class PruneResult(Struct):
    runs: int
    spans: int
    # These two include the WAL.
    bytes_before: int
    bytes_after: int
    # How many runs lost captured values.
    uncaptured_runs: int = 0
    # Set if another process kept the WAL from being emptied, so that removed values may still be in it.
    is_wal_in_use: bool = False


def prune(
    writer: Writer,
    *,
    older_than: timedelta | None,
    max_bytes: int | None,
    captured: bool = False,
    is_wanted: Callable[[], bool] = lambda: True,
) -> PruneResult:
    """Deletes the runs that ended too long ago, then the oldest of the rest until the database fits.

    With `captured`, the runs that stay lose their captured values. `is_wanted` is asked before each deletion.
    """
    pruner = _Pruner(writer, is_wanted)
    if older_than is not None:
        age_ns = older_than // timedelta(microseconds=1) * 1000
        pruner.delete_oldest(ended_before=max(time.time_ns() - age_ns, 0))
    if captured:
        pruner.remove_captured()
    if max_bytes is not None:
        pruner.delete_until_it_fits(max_bytes)
    pruner.shrink_file()
    if captured:
        pruner.result.is_wal_in_use = not pruner.wait_for_empty_wal()
    pruner.result.bytes_after = size_on_disk(writer.path)
    return pruner.result


def forget_server(db: Connection, server: str) -> None:
    """Takes a server and its history out of the Catalog. Its runs stay."""
    for table in ("discoveries", "called_tools", "diffs"):
        db.execute(f"DELETE FROM {table} WHERE server = ?", (server,))
    discoveries.raise_revisions(db, {server})
    infer_servers(db)


class _Pruner:
    def __init__(self, writer: Writer, is_wanted: Callable[[], bool]) -> None:
        self._writer = writer
        self._is_wanted = is_wanted
        self.result = PruneResult(runs=0, spans=0, bytes_before=size_on_disk(writer.path), bytes_after=0)

    def delete_oldest(self, *, ended_before: int = sys.maxsize, most_spans: int = sys.maxsize) -> bool:
        """Returns whether any run was deleted."""
        spans_left = most_spans

        def delete_some(db: Connection) -> list[int]:
            if not self._is_wanted():
                return []
            return _delete_oldest_runs(db, ended_before, min(spans_left, _REPORTS_AT_ONCE))

        while spans_left > 0:
            span_counts = self._commit(delete_some)
            if not span_counts:
                break
            self.result.runs += len(span_counts)
            self.result.spans += sum(span_counts)
            spans_left -= sum(span_counts)
        if spans_left == most_spans:
            return False
        self._delete_leftovers()
        return True

    def delete_until_it_fits(self, max_bytes: int) -> None:
        has_deleted = True
        while has_deleted:
            excess = self._commit(partial(_count_excess_spans, max_bytes=max_bytes))
            # Spans differ in size, so going only part of the way each time keeps us from deleting too many.
            has_deleted = self.delete_oldest(most_spans=excess if excess < _FEW_SPANS else excess * 3 // 4)

    def remove_captured(self) -> None:
        changed_runs: set[int] = set()
        last_report: int | None = 0
        while last_report is not None:
            last_report, more_runs = self._commit(partial(_remove_some_captured, after=last_report))
            changed_runs |= more_runs
        self.result.uncaptured_runs = len(changed_runs)
        # The rest is done even if nothing changed, which finishes an earlier attempt that was cut short.
        self._delete_leftovers()
        # When SQLite moves a row between pages, it can leave a copy in unused space. Only a rewrite clears that.
        with explain_sqlite_errors(self._writer.path), closing(open_for_writing(self._writer.path)) as db:
            db.execute("PRAGMA temp_store = FILE")  # The copy is as large as the database.
            db.execute("VACUUM")

    def shrink_file(self) -> None:
        while self._commit(_release_pages):
            pass
        self._writer.empty_wal().result()

    def wait_for_empty_wal(self) -> bool:
        """A page that is being read holds the WAL for a moment, so this tries for a while. False if it gave up."""
        wal = files_of(self._writer.path).wal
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
        self._commit(reports.delete_unused_origins)
        self._commit(steps.delete_unused_kinds)
        is_compacting = self._commit(partial(search_index.compact, is_first_call=True))
        while is_compacting:
            is_compacting = self._commit(partial(search_index.compact, is_first_call=False))
        last_word: str | None = ""
        while last_word is not None:
            last_word = self._commit(partial(search_index.delete_unused_words, after=last_word))

    def _commit(self, work: Callable[[Connection], T]) -> T:
        began = time.monotonic()
        result = self._writer.submit(work).result()
        # Another process only polls for the write lock, so it must often find the lock free.
        time.sleep(min((time.monotonic() - began) / 2, 0.05))
        return result


def _delete_oldest_runs(db: Connection, ended_before: int, most_reports: int) -> list[int]:
    """Deletes runs until about that many reports are gone. Returns the span count of each."""
    query = "SELECT n, report_count, span_count FROM runs WHERE started < ?1 AND ended < ?1 ORDER BY started LIMIT ?2"
    oldest = db.execute(query, (ended_before, min(most_reports, _RUNS_AT_ONCE))).fetchall()
    numbers = next(reports.batch_runs([(n, report_count) for n, report_count, _ in oldest], most_reports), [])
    if numbers:
        discoveries.detach(db, numbers)
        trace_numbers = reports.delete(db, numbers)
        traces.delete_if_empty(db, trace_numbers)
        runs.delete(db, numbers)
    return [span_count for _, _, span_count in oldest[: len(numbers)]]


def _remove_some_captured(db: Connection, after: int) -> tuple[int | None, set[int]]:
    """What was derived from a report goes in the same transaction, so that stopping half way leaves nothing behind."""
    last_report, changed_runs = reports.remove_captured(db, after, _REPORTS_AT_ONCE)
    numbers = sorted(changed_runs)
    search_index.remove_runs(db, numbers)
    search_index.add_to_queue(db, numbers)
    db.execute(f"UPDATE runs SET revision = revision + 1 WHERE n {IN_LIST}", (json_list(numbers),))
    for run in reports.delete_merged_spans(db, numbers):
        reports.save_merged_spans(db, run, assemble(reports.spans_of_run(db, run)).nodes)
    return last_report, changed_runs


def _count_excess_spans(db: Connection, max_bytes: int) -> int:
    """About how many spans must go for the database to fit."""
    used_bytes = (pragma(db, "page_count") - pragma(db, "freelist_count")) * pragma(db, "page_size")
    excess_bytes = used_bytes + _WAL_INDEX_BYTES - max_bytes
    _, span_count = totals(db)
    return ceil(span_count * excess_bytes / used_bytes)


def _release_pages(db: Connection) -> bool:
    """Returns whether the file got shorter."""
    free_pages = pragma(db, "freelist_count")
    for _ in range(min(free_pages, _PAGES_AT_ONCE)):
        # Python steps this statement only once, and a step releases one page.
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return pragma(db, "freelist_count") < free_pages
