"""Keeps the full-text index up to date. Each run has one row in FTS5, which holds its words.

Indexing takes about as long as storing, and a run often arrives in many requests. So a run that changes only joins a
queue. `crux local` works through the queue while it is idle, and a search does so first, whoever makes it.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from crux_local.runs.run import assemble
from crux_local.store import reports
from crux_local.store.database import Connection, WritableDatabase, explain_sqlite_errors, transaction
from crux_local.store.search_words import ID_MARK, PAIR_MARK, RunWords
from crux_local.store.sql import IN_LIST, json_list

# Each transaction is short, so that requests and pages go on between them.
_REPORTS_AT_ONCE = 500
_MERGED_PAGES_AT_ONCE = 500
_WORDS_AT_ONCE = 5000


class _IndexingStopped(Exception):
    pass


def add_to_queue(db: Connection, runs: list[int]) -> None:
    db.execute("INSERT OR IGNORE INTO search_queue SELECT value FROM json_each(?)", (json_list(runs),))


def is_behind(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM search_queue").fetchone() is not None


def catch_up(path: Path, must_stop: Callable[[], bool] = lambda: False) -> bool:
    """Indexes the runs that are in the queue now. Returns False if it was stopped first."""
    with explain_sqlite_errors(path), closing(WritableDatabase(path)) as database:
        db = database.db
        for runs in _queued_batches(db):
            # The words are gathered without the write lock. A run that changes meanwhile stays in the queue.
            with transaction(db, "DEFERRED"):
                revisions = _queued_revisions(db, runs)
                try:
                    words = {run: _read_words(db, run, must_stop) for run in revisions}
                except _IndexingStopped:
                    return False
            with transaction(db):
                unchanged = revisions.items() & _queued_revisions(db, runs).items()
                _save_words(db, {run: words[run] for run, _ in unchanged})
            database.limit_wal()
    return True


def index_queued_runs(db: Connection) -> None:
    """Does what `catch_up` does, for a caller that already holds the write lock."""
    for runs in _queued_batches(db):
        _save_words(db, {run: _read_words(db, run, must_stop=lambda: False) for run in runs})


def remove_runs(db: Connection, runs: list[int]) -> None:
    """Takes the runs out of the index and out of the queue."""
    numbers = (json_list(runs),)
    db.execute(f"DELETE FROM search_queue WHERE run {IN_LIST}", numbers)
    stored = db.execute(f"DELETE FROM search_texts WHERE run {IN_LIST} RETURNING run, words", numbers)
    texts = [(run, zlib.decompress(words).decode()) for run, words in sorted(stored)]
    db.executemany("INSERT INTO search (search, rowid, words) VALUES ('delete', ?, ?)", texts)


def delete_unused_words(db: Connection, after: str) -> str | None:
    """Looks at some of the words that sort after this one. Returns the last of them, or None at the end."""
    query = "SELECT max(word) FROM (SELECT word FROM search_words WHERE word > ? ORDER BY word LIMIT ?)"
    last: str | None = db.execute(query, (after, _WORDS_AT_ONCE)).fetchone()[0]
    is_unused = """NOT EXISTS (SELECT 1 FROM search WHERE search MATCH '"' || word || '"')"""
    db.execute(f"DELETE FROM search_words WHERE word > ? AND word <= ? AND {is_unused}", (after, last))
    return last


def compact(db: Connection, *, is_first_call: bool) -> bool:
    """Rewrites part of the index, since FTS5 keeps the words of deleted rows until then. False when all is done."""
    changes_before = db.total_changes
    # A negative count tells FTS5 to begin merging all segments into one.
    pages = -_MERGED_PAGES_AT_ONCE if is_first_call else _MERGED_PAGES_AT_ONCE
    db.execute("INSERT INTO search (search, rank) VALUES ('merge', ?)", (pages,))
    return db.total_changes - changes_before > 1


def _queued_batches(db: Connection) -> Iterator[list[int]]:
    """Yields the runs that are in the queue at the start, a few at a time. No query stays open between batches."""
    (last_run,) = db.execute("SELECT coalesce(max(run), 0) FROM search_queue").fetchone()
    query = """SELECT run, report_count FROM search_queue CROSS JOIN runs ON runs.n = run
               WHERE run > ? AND run <= ? ORDER BY run"""
    after = 0
    while True:
        with closing(db.execute(query, (after, last_run))) as queued:
            batch = next(reports.batch_runs(queued, _REPORTS_AT_ONCE), None)
        if batch is None:
            return
        yield batch
        after = batch[-1]


def _queued_revisions(db: Connection, runs: list[int]) -> dict[int, int]:
    """The revision of each of these runs that is still in the queue."""
    query = f"SELECT run, revision FROM search_queue CROSS JOIN runs ON runs.n = run WHERE run {IN_LIST}"
    return dict(db.execute(query, (json_list(runs),)))


def _read_words(db: Connection, run: int, must_stop: Callable[[], bool]) -> set[str]:
    words = RunWords()
    spans = []
    for span, detail in reports.reports_of_run(db, run):
        if must_stop():
            raise _IndexingStopped
        words.add_report(span, detail)
        spans.append(span)
    words.add_verdict_and_steps(assemble(spans))
    return words.words()


def _save_words(db: Connection, words_by_run: dict[int, set[str]]) -> None:
    remove_runs(db, list(words_by_run))
    all_words = set[str]().union(*words_by_run.values())
    ordinary_words = [word for word in all_words if not word.startswith((ID_MARK, PAIR_MARK))]
    db.execute("INSERT OR IGNORE INTO search_words SELECT value FROM json_each(?)", (json_list(ordinary_words),))

    # FTS5 starts a new segment whenever a row comes out of order.
    texts = [(run, " ".join(words_by_run[run])) for run in sorted(words_by_run)]
    compressed = [(run, zlib.compress(text.encode())) for run, text in texts]
    db.executemany("INSERT INTO search_texts VALUES (?, ?)", compressed)
    db.executemany("INSERT INTO search (rowid, words) VALUES (?, ?)", texts)
