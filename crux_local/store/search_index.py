import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import filterfalse
from pathlib import Path

from crux_local.runs.run import assemble
from crux_local.store import reports
from crux_local.store.database import Checkpointer, Connection, explain_sqlite_errors, open_for_writing, transaction
from crux_local.store.search_words import RunWords, is_numbered
from crux_local.store.sql import IN_LIST, json_list

# Each step is short, so that requests and pages go on between them.
_REPORTS_A_STEP = 500

_MERGED_PAGES_A_STEP = 500

_WORDS_A_STEP = 5000

_STEPS_TO_A_CHECKPOINT = 40


class _Stopped(Exception):
    pass


def queue(db: Connection, runs: list[int]) -> None:
    db.execute("INSERT OR IGNORE INTO search_queue SELECT value FROM json_each(?)", (json_list(runs),))


def is_behind(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM search_queue").fetchone() is not None


def catch_up(path: Path, must_stop: Callable[[], bool] = lambda: False) -> bool:
    """Indexes the runs that are in the queue now. False if it was stopped first."""
    with (
        explain_sqlite_errors(path),
        closing(open_for_writing(path)) as db,
        closing(Checkpointer(path)) as checkpointer,
    ):
        for done, runs in enumerate(_steps(db), 1):
            # The words are gathered without the write lock. A run that changes meanwhile stays in the queue.
            with transaction(db, "DEFERRED"):
                revisions = _revisions(db, runs)
                try:
                    words = {run: _words_of(db, run, must_stop) for run, _ in revisions}
                except _Stopped:
                    return False
            with transaction(db):
                _save(db, {run: words[run] for run, _ in revisions & _revisions(db, runs)})
            if done % _STEPS_TO_A_CHECKPOINT == 0:
                checkpointer.run()
                # The WAL starts again only after a checkpoint during which nothing was written. This one is short.
                with transaction(db):
                    checkpointer.run()
    return True


def index_now(db: Connection) -> None:
    """As `catch_up`, for one who already holds the write lock."""
    for runs in _steps(db):
        _save(db, {run: _words_of(db, run, lambda: False) for run, _ in _revisions(db, runs)})


def _steps(db: Connection) -> Iterator[list[int]]:
    (last,) = db.execute("SELECT coalesce(max(run), 0) FROM search_queue").fetchone()
    query = """SELECT run, report_count FROM search_queue CROSS JOIN runs ON runs.n = run
               WHERE run > ? AND run <= ? ORDER BY run"""
    step = [0]
    while step:
        with closing(db.execute(query, (step[-1], last))) as queued:
            step, size = [], 0
            for run, report_count in queued:
                step.append(run)
                size += report_count
                if size >= _REPORTS_A_STEP:
                    break
        if step:
            yield step


def _revisions(db: Connection, runs: list[int]) -> set[tuple[int, int]]:
    """Of those that are still in the queue."""
    query = f"SELECT run, revision FROM search_queue CROSS JOIN runs ON runs.n = run WHERE run {IN_LIST}"
    return set(db.execute(query, (json_list(runs),)))


def _words_of(db: Connection, run: int, must_stop: Callable[[], bool]) -> RunWords:
    words, heads = RunWords(), []
    for span, detail in reports.reports_of_run(db, run):
        if must_stop():
            raise _Stopped
        words.add_report(span, detail)
        heads.append(span)
    words.add_outcome(assemble(heads))
    return words


def _save(db: Connection, by_run: dict[int, RunWords]) -> None:
    # FTS5 starts a new segment whenever a row comes out of order.
    texts = [(run, by_run[run].text()) for run in sorted(by_run)]
    delete(db, list(by_run))
    words = filterfalse(is_numbered, set[str]().union(*(each.words for each in by_run.values())))
    db.execute("INSERT OR IGNORE INTO search_words SELECT value FROM json_each(?)", (json_list(words),))
    db.executemany(
        "INSERT INTO search_texts VALUES (?, ?)", [(run, zlib.compress(text.encode())) for run, text in texts]
    )
    db.executemany("INSERT INTO search (rowid, words) VALUES (?, ?)", texts)


def delete(db: Connection, runs: list[int]) -> None:
    db.execute(f"DELETE FROM search_queue WHERE run {IN_LIST}", (json_list(runs),))
    stored = db.execute(f"DELETE FROM search_texts WHERE run {IN_LIST} RETURNING run, words", (json_list(runs),))
    texts = [(run, zlib.decompress(words).decode()) for run, words in sorted(stored)]
    db.executemany("INSERT INTO search (search, rowid, words) VALUES ('delete', ?, ?)", texts)


def delete_unused_words(db: Connection, after: str) -> str | None:
    """Looks at some of the words that sort after this one. Returns the last of them, or None at the end."""
    query = "SELECT max(word) FROM (SELECT word FROM search_words WHERE word > ? ORDER BY word LIMIT ?)"
    last: str | None = db.execute(query, (after, _WORDS_A_STEP)).fetchone()[0]
    is_unused = """NOT EXISTS (SELECT 1 FROM search WHERE search MATCH '"' || word || '"')"""
    db.execute(f"DELETE FROM search_words WHERE word > ? AND word <= ? AND {is_unused}", (after, last))
    return last


def compact(db: Connection, *, begins: bool) -> bool:
    """One step of rewriting the index, where FTS5 would keep the words of deleted rows. False when it is done."""
    before = db.total_changes
    pages = -_MERGED_PAGES_A_STEP if begins else _MERGED_PAGES_A_STEP
    db.execute("INSERT INTO search (search, rank) VALUES ('merge', ?)", (pages,))
    return db.total_changes - before > 1
