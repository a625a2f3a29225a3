"""Full-text search. Each run has one row in FTS5, which holds its words.

Indexing takes about as long as storing, and a run often arrives in many requests. So a run that changes only joins a
queue. `crux local` works that off while it is idle, and a search does so first, whoever makes it.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import filterfalse
from pathlib import Path

from crux_local.home import local_key
from crux_local.privacy.digests import value_digest
from crux_local.runs.run import assemble
from crux_local.store import late_words, spans
from crux_local.store.database import Checkpointer, Connection, explained, open_for_writing, transaction
from crux_local.store.shared import IN_LIST, as_list
from crux_local.store.words import Words, cut, is_id, is_numbered, pair_word

_is_hex = re.compile(r"[0-9a-f]+").fullmatch
_TERM = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_KEY_AND_VALUE = re.compile(r'("[^"]+"|[^="]+)=(.+)', re.DOTALL)

_SHORTEST_ID_PREFIX = 6
# FTS5 asks each alternative about every row that it finds, so beyond this many a join is quicker.
_MOST_ALTERNATIVES = 64
# Each step is short, so that requests and pages go on between them.
_REPORTS_A_STEP = 500
_MERGED_PAGES_A_STEP = 500
_WORDS_A_STEP = 5000
_STEPS_TO_A_CHECKPOINT = 40


class _Stopped(Exception):
    pass


def queue(db: Connection, runs: list[int]) -> None:
    db.execute("INSERT OR IGNORE INTO search_queue SELECT value FROM json_each(?)", (as_list(runs),))


def is_behind(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM search_queue").fetchone() is not None


def catch_up(path: Path, must_stop: Callable[[], bool] = lambda: False) -> bool:
    """Indexes the runs that are in the queue now. False if it was stopped first."""
    with explained(path), closing(open_for_writing(path)) as db, closing(Checkpointer(path)) as checkpointer:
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
    return set(db.execute(query, (as_list(runs),)))


def _words_of(db: Connection, run: int, must_stop: Callable[[], bool]) -> Words:
    words, heads = Words(), []
    for span, detail in spans.details(db, run):
        if must_stop():
            raise _Stopped
        words.add_report(span, detail)
        heads.append(span)
    words.add_outcome(assemble(heads))
    return words


def _save(db: Connection, by_run: dict[int, Words]) -> None:
    # FTS5 starts a new segment whenever a row comes out of order.
    texts = [(run, by_run[run].text()) for run in sorted(by_run)]
    delete(db, list(by_run))
    words = filterfalse(is_numbered, set[str]().union(*(each.words for each in by_run.values())))
    db.execute("INSERT OR IGNORE INTO search_words SELECT value FROM json_each(?)", (as_list(words),))
    db.executemany(
        "INSERT INTO search_texts VALUES (?, ?)", [(run, zlib.compress(text.encode())) for run, text in texts]
    )
    db.executemany("INSERT INTO search (rowid, words) VALUES (?, ?)", texts)


def delete(db: Connection, runs: list[int]) -> None:
    db.execute(f"DELETE FROM search_queue WHERE run {IN_LIST}", (as_list(runs),))
    stored = db.execute(f"DELETE FROM search_texts WHERE run {IN_LIST} RETURNING run, words", (as_list(runs),))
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


def terms(query: str) -> list[str]:
    """What is between the spaces. Quotes keep a value with spaces together."""
    return _TERM.findall(query)


def _digest(text: str) -> str:
    return value_digest(local_key(), text)


def _forms_of_pair(term: str) -> list[str] | None:
    """The words that can stand for a `key=value`, whether that value was kept or withheld."""
    pair = _KEY_AND_VALUE.fullmatch(term)
    if pair is None:
        return None
    key, value = pair[1].strip('"'), pair[2].strip('"')
    forms = [pair_word(key, value), pair_word(key, _digest(value))]
    return [*forms, value.rpartition(":")[2]] if is_id(value) else forms


def _forms_of_whole(text: str) -> list[str]:
    """The words that stand for all of this text: as a withheld value, and as the key of a false or zero value."""
    return [_digest(text), pair_word(text, "")]


def holds(text: str, term: str) -> bool:
    """Whether some folded words, such as those of one span, have all of a term."""
    forms = _forms_of_pair(term)
    if forms:
        return any(form in text for form in forms)
    return any(form in text for form in _forms_of_whole(term.strip('"'))) or all(word in text for word in cut(term))


def _forms_of_word(db: Connection, word: str) -> Iterator[str]:
    """As FTS5 phrases: the word itself, and longer words that have it in them."""
    # A short number, or a word such as "add", begins many ids by chance.
    as_prefix = len(word) >= _SHORTEST_ID_PREFIX or (len(word) > 1 and not _is_hex(word))
    yield f'"{word}"*' if as_prefix else f'"{word}"'
    if len(word) > 1 or not word.isascii():
        longer = db.execute("SELECT word FROM search_words WHERE instr(word, ?) > ?", (word, int(as_prefix)))
        yield from (f'"{each}"' for (each,) in longer)


def _named_by(db: Connection, prefix: str) -> list[int]:
    """The runs whose id, or the id of one of whose traces, begins so."""
    if len(prefix) < _SHORTEST_ID_PREFIX:
        return []
    query = """
        WITH named AS (SELECT n FROM traces WHERE id BETWEEN lower(?1) AND lower(?1) || '~' LIMIT 1000)
        SELECT n FROM (SELECT n FROM runs WHERE id BETWEEN ?1 AND ?1 || char(1114111) LIMIT 1000)
        UNION SELECT run FROM reports WHERE trace IN named AND is_loose
        UNION SELECT run FROM reports WHERE trace IN named AND NOT is_loose
    """
    return [n for (n,) in db.execute(query, (prefix,))]


def condition(db: Connection, wanted: list[str], column: str, lowest_run: int = 0) -> tuple[str, list[object]]:
    """SQL that holds where `column` is the number of a run that has every one of these terms, and its values.

    Runs with a number below `lowest_run` may be missed.
    """
    where = f"WHERE search.rowid >= {lowest_run:d} AND search MATCH"
    matches = f"{column} IN (SELECT rowid FROM search {where} ?)"
    matches_any = f"{column} IN (SELECT search.rowid FROM json_each(?) CROSS JOIN search {where} value)"
    # Terms that FTS5 can answer alone go into one query, which is far quicker than a query for each.
    together: list[str] = []
    conditions: list[str] = []
    values: list[object] = []
    for term in wanted:
        if forms := _forms_of_pair(term):
            together.append("(" + " OR ".join(f'"{form}"' for form in forms) + ")")
            continue
        text = term.strip('"')
        parts = [list(_forms_of_word(db, word)) for word in cut(text)]
        late_parts = [list(late_words.runs_with(db, word)) for word in cut(text)]
        if not parts:
            continue
        named = _named_by(db, text)
        whole = [f'"{form}"' for form in _forms_of_whole(text)]
        if not named and not any(late_parts) and sum(map(len, parts)) <= _MOST_ALTERNATIVES:
            all_parts = " AND ".join("(" + " OR ".join(forms) + ")" for forms in parts)
            together.append("(" + " OR ".join([all_parts, *whole]) + ")")
            continue
        for forms, late in zip(parts, late_parts, strict=True):
            is_late = "".join(f" OR {column} IN ({query})" for query, _ in late)
            conditions.append(f"({matches_any} OR {column} {IN_LIST}{is_late})")
            values += [as_list([*forms, *whole]), as_list(named)]
            values += [value for _, late_values in late for value in late_values]
    if together:
        conditions.append(matches)
        values.append(" AND ".join(together))
    # A search for punctuation alone finds nothing.
    return " AND ".join(conditions) or "0", values
