"""Full-text search. Each run has one row in FTS5, which holds its words.

Indexing takes about as long as storing, and a run often arrives in many requests. So a run that changes only joins a
queue. `crux local` works that off while it is idle, and a search does so first, whoever makes it.
"""

import re
import time
from collections.abc import Iterator

from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.runs.approvals import outcome_words
from crux_local.runs.run import SILENCE_NS
from crux_local.runs.verdict import WENT_SILENT
from crux_local.store import approvals
from crux_local.store.database import Connection
from crux_local.store.search_words import is_id, pair_word, split_words
from crux_local.store.sql import IN_LIST, Sql, json_list
from crux_local.store.steps import IS_INFERRED

# Words that a run's page shows and its spans do not hold, so that they are not in the search index.
#
# They change while the run stays the same: the Catalog gives a call its server, another run answers a request for
# approval, or time passes. So they are looked up when someone searches.

NOT_MCP = "not known to be MCP"
IS_NOT_MCP = "(NOT is_mcp AND server IS NULL)"


def _has(text: str, word: str) -> bool:
    """As in the index, a number or a single Latin letter must be whole."""
    if word.isascii() and (len(word) == 1 or word.isdigit()):
        return word in split_words(text)
    return any(word in each for each in split_words(text))


def runs_with(db: Connection, word: str) -> Iterator[Sql]:
    """Queries for the numbers of the runs that show this folded word. For most words there are none."""
    inferred = db.execute(f"SELECT server, json_group_array(id) FROM step_kinds WHERE {IS_INFERRED} GROUP BY server")
    for server, kinds in inferred.fetchall():
        if word == "inferred" or _has(server, word):
            yield f"SELECT run FROM run_steps WHERE kind {IN_LIST}", [kinds]

    if word in split_words(NOT_MCP):
        yield f"SELECT run FROM run_steps WHERE kind IN (SELECT id FROM step_kinds WHERE {IS_NOT_MCP})", []

    outcomes = [outcome for outcome, text in outcome_words().items() if _has(text, word)]
    if outcomes:
        yield approvals.RUNS_WITH_OUTCOMES, [json_list(outcomes)]

    if _has(f"incomplete {WENT_SILENT}", word):
        yield "SELECT n FROM runs WHERE status = 'running' AND ended < ?", [time.time_ns() - SILENCE_NS]


_is_hex = re.compile(r"[0-9a-f]+").fullmatch
_TERM = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_KEY_AND_VALUE = re.compile(r'("[^"]+"|[^="]+)=(.+)', re.DOTALL)

_SHORTEST_ID_PREFIX = 6
# FTS5 asks each alternative about every row that it finds, so beyond this many a join is quicker.
_MOST_ALTERNATIVES = 64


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
    return any(form in text for form in _forms_of_whole(term.strip('"'))) or all(
        word in text for word in split_words(term)
    )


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
        parts = [list(_forms_of_word(db, word)) for word in split_words(text)]
        late_parts = [list(runs_with(db, word)) for word in split_words(text)]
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
            values += [json_list([*forms, *whole]), json_list(named)]
            values += [value for _, late_values in late for value in late_values]
    if together:
        conditions.append(matches)
        values.append(" AND ".join(together))
    # A search for punctuation alone finds nothing.
    return " AND ".join(conditions) or "0", values
