"""Answers a search: finds the runs that have every term of a query. docs/reference.md says what a term can be."""

import re
import time
from collections.abc import Collection

import msgspec

from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.runs.approvals import outcome_words
from crux_local.runs.run import SILENCE_NS
from crux_local.runs.verdict import WENT_SILENT
from crux_local.store import approvals
from crux_local.store.database import Connection
from crux_local.store.search_words import ID, ID_MARK, pair_word, split_words
from crux_local.store.sql import IN_LIST, json_list
from crux_local.store.steps import IS_INFERRED, IS_NOT_MCP, NOT_MCP

_TERM = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_KEY_AND_VALUE = re.compile(r'("[^"]+"|[^="]+)=(.+)', re.DOTALL)
_HEX = re.compile(r"[0-9a-f]+")
_DIGIT = re.compile(r"[0-9]")

_SHORTEST_ID_PREFIX = 6
_MOST_IDS_OF_A_PREFIX = 1000
# FTS5 asks each alternative about every row that it finds, so beyond this many it is quicker to ask in groups.
_MOST_ALTERNATIVES = 64
_GROUP_SIZE = 8

_decode_numbers = msgspec.json.Decoder(list[int]).decode


def split_terms(query: str) -> list[str]:
    """Splits a query at its spaces. Quotes keep a value with spaces together."""
    return _TERM.findall(query)


def find_runs(db: Connection, terms: list[str]) -> Collection[int]:
    """Returns the numbers of the indexed runs that have every term. Punctuation alone finds nothing."""
    # The terms that FTS5 can answer alone go into one query, which is far quicker than a query for each.
    expressions = []
    found_by_term: list[Collection[int]] = []
    for term in terms:
        pair_words = _words_for_pair(term)
        if pair_words:
            expressions.append(_any_phrase([_phrase(word) for word in pair_words]))
            continue

        text = term.strip('"')
        words = split_words(text)
        if not words:
            continue
        whole = [_phrase(word) for word in _words_for_whole_text(text)]
        phrases = [_phrases_for_word(db, word) for word in words]
        unindexed = [_runs_that_show_unindexed(db, word) for word in words]
        with_id = _runs_with_id_prefix(db, text)
        if with_id or any(unindexed) or sum(map(len, phrases)) > _MOST_ALTERNATIVES:
            by_word = [runs.union(_match_any(db, each)) for runs, each in zip(unindexed, phrases, strict=True)]
            found_by_term.append(set.intersection(*by_word).union(with_id, _match_any(db, whole)))
        else:
            has_every_word = " AND ".join(map(_any_phrase, phrases))
            expressions.append(_any_phrase([has_every_word, *whole]))

    if expressions:
        found_by_term.append(_match_any(db, [" AND ".join(expressions)]))
    if not found_by_term:
        return []
    fewest, *others = sorted(found_by_term, key=len)
    return set(fewest).intersection(*others) if others else fewest


def is_found(column: str) -> str:
    """A condition that holds where the column has the number of a run in the parameter `found_bitmap`."""
    return f"substr(:found_bitmap, {column} + 1, 1) = x'01'"


def to_bitmap(runs: Collection[int]) -> bytearray:
    """One byte for each run number. SQLite would take far longer to build an index for `IN` from a long list."""
    bitmap = bytearray(max(runs, default=0) + 1)
    for run in runs:
        bitmap[run] = 1
    return bitmap


def has_term(words: str, term: str) -> bool:
    """Whether some words in the index's form, such as those of one span, have all of a term."""
    pair_words = _words_for_pair(term)
    if pair_words:
        return any(word in words for word in pair_words)
    if any(word in words for word in _words_for_whole_text(term.strip('"'))):
        return True
    return all(word in words for word in split_words(term))


def _words_for_pair(term: str) -> list[str]:
    """The words that can stand for a `key=value`, whether the value was kept or withheld. Other terms have none."""
    pair = _KEY_AND_VALUE.fullmatch(term)
    if pair is None:
        return []
    key, value = pair[1].strip('"'), pair[2].strip('"')
    words = [pair_word(key, value), pair_word(key, value_digest(local_key(), value))]
    if ID.fullmatch(value):
        # An id is indexed without its key.
        words.append(ID_MARK + value.removeprefix("mcp:"))
    return words


def _words_for_whole_text(text: str) -> list[str]:
    """The words that stand for all of this text: as a withheld value, and as the key of a false or zero value."""
    return [ID_MARK + value_digest(local_key(), text), pair_word(text, "")]


def _phrases_for_word(db: Connection, word: str) -> list[str]:
    """FTS5 phrases for the ordinary words that contain this word, and for the ids that begin with it."""
    if len(word) == 1 and word.isascii():
        ordinary = [word]
    else:
        ordinary = [each for (each,) in db.execute("SELECT word FROM search_words WHERE instr(word, ?)", (word,))]
    # A short number, or a word such as "add" or "call", begins many ids by chance.
    is_id_prefix = len(word) >= _SHORTEST_ID_PREFIX or (_DIGIT.search(word) and not _HEX.fullmatch(word))
    as_id = _phrase(ID_MARK + word) + ("*" if is_id_prefix else "")
    return [as_id, *map(_phrase, ordinary)]


def _phrase(word: str) -> str:
    # No word has a quote in it, so nothing that a person types is read as FTS5's syntax.
    return f'"{word}"'


def _any_phrase(phrases: list[str]) -> str:
    return f"({' OR '.join(phrases)})"


def _match_any(db: Connection, expressions: list[str]) -> list[int]:
    """The runs that match any of these FTS5 expressions. With many expressions, a run can be given twice."""
    groups = [expressions[start : start + _GROUP_SIZE] for start in range(0, len(expressions), _GROUP_SIZE)]
    query = "SELECT search.rowid AS run FROM json_each(?) CROSS JOIN search WHERE search MATCH value"
    return _select_runs(db, query, json_list(map(_any_phrase, groups)))


def _select_runs(db: Connection, query: str, *values: object) -> list[int]:
    """Returns the column `run`. One JSON value comes back far quicker than a row for each run."""
    (numbers,) = db.execute(f"SELECT json_group_array(run) FROM ({query})", values).fetchone()
    return _decode_numbers(numbers)


def _runs_with_id_prefix(db: Connection, prefix: str) -> list[int]:
    """The runs whose id, or the id of one of whose traces, begins with the prefix."""
    if len(prefix) < _SHORTEST_ID_PREFIX:
        return []
    # Each of the two indexes by trace is partial, so it takes two selects.
    query = """
        WITH named AS (SELECT n FROM traces WHERE id BETWEEN lower(?1) AND lower(?1) || '~' LIMIT ?2)
        SELECT n AS run FROM (SELECT n FROM runs WHERE id BETWEEN ?1 AND ?1 || char(1114111) LIMIT ?2)
        UNION SELECT run FROM reports WHERE trace IN named AND has_run_id
        UNION SELECT run FROM reports WHERE trace IN named AND NOT has_run_id
    """
    return _select_runs(db, query, prefix, _MOST_IDS_OF_A_PREFIX)


def _runs_that_show_unindexed(db: Connection, word: str) -> set[int]:
    """The runs whose pages show this word although their spans do not hold it. For most words there are none.

    Such words change while the run stays the same: the Catalog gives a call its server, another run answers a request
    for approval, or time passes. So they are not in the index, and are looked up now.
    """
    kinds = [
        kind
        for kind, server in db.execute(f"SELECT id, server FROM step_kinds WHERE {IS_INFERRED}")
        if word == "inferred" or _text_has_word(server, word)
    ]
    if word in split_words(NOT_MCP):
        kinds += [kind for (kind,) in db.execute(f"SELECT id FROM step_kinds WHERE {IS_NOT_MCP}")]
    runs = set(_select_runs(db, f"SELECT run FROM run_steps WHERE kind {IN_LIST}", json_list(kinds)))

    outcomes = [outcome for outcome, text in outcome_words().items() if _text_has_word(text, word)]
    if outcomes:
        runs.update(_select_runs(db, approvals.RUNS_WITH_OUTCOMES, json_list(outcomes)))

    if _text_has_word(f"incomplete {WENT_SILENT}", word):
        query = "SELECT n AS run FROM runs WHERE status = 'running' AND ended < ?"
        runs.update(_select_runs(db, query, time.time_ns() - SILENCE_NS))
    return runs


def _text_has_word(text: str, word: str) -> bool:
    """As in the index, a number or a single Latin letter must be a whole word, and anything else may be part of one."""
    if word.isascii() and (len(word) == 1 or word.isdigit()):
        return word in split_words(text)
    return any(word in each for each in split_words(text))
