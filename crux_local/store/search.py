"""Full-text search. Each run has one row in FTS5, holding the words of all that its page shows.

The words are cut out and folded here, for a run and for a query alike. FTS5 only splits them at the spaces.
"""

import re
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import Any
from zlib import crc32

from crux_local.home import local_key
from crux_local.limits import SEARCHED_WORDS
from crux_local.privacy.digests import value_digest
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.spans import Detail, Origin, Report, Span, Withheld, server_name
from crux_local.runs.steps import Step
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list

# Letters, digits and marks of any script, with `_` and `-`. The ranges that are left out hold punctuation.
_WORD = re.compile("[0-9a-z_\\-\xc0-\u1fff\u2c00-\u2fff\u3040-\U0010ffff]{1,200}")
_ACCENTS = re.compile("[\u0300-\u036f]")
# Pages show only the start of a fingerprint.
_DIGEST = re.compile(r"(?<![0-9a-z])([0-9a-f]{16})[0-9a-f]{48}")
_is_id = re.compile(r"(?:mcp:|[a-z]{1,12}_)?[0-9a-f]{16,32}|[0-9a-f]{8}-[0-9a-f-]{27}").fullmatch
# Such words seldom come twice, and nobody looks for the middle of one.
_is_numbered = re.compile(r"=|[0-9a-f]{12}|-?[0-9]+$|(?:[^0-9]*+[0-9]){6}").match
_is_hex = re.compile(r"[0-9a-f]+").fullmatch
_TERM = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_KEY_AND_VALUE = re.compile(r'("[^"]+"|[^="]+)=(.+)', re.DOTALL)

# What the pages call each outcome, besides its own name.
OUTCOME_WORDS = {"error": "failed", "unknown": "not reported", "pending": "asked"}
_SHORTEST_ID_PREFIX = 6
_REMEMBERED = 8000
_LONGEST_REMEMBERED = 256
# Statuses and small counts repeat. Larger numbers seldom do.
_LARGEST_REMEMBERED = 600
# FTS5 asks each alternative about every row that it finds, so beyond this many a join is quicker.
_MOST_ALTERNATIVES = 64
_MERGED_PAGES_A_STEP = 500
_WORDS_A_STEP = 5000
# Names and attributes are cut into words when this many have gathered.
_CUT_AT_ONCE = 2000
_ORIGINS_HELD = 8


def folded(text: str) -> str:
    """The same whatever the case, the accents and the width of the letters."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed))


def _cut(text: str) -> list[str]:
    text = folded(text)
    if len(text) >= 64:
        text = _DIGEST.sub(r"\1", text)
    return _WORD.findall(text)


def _words(text: str) -> list[str]:
    words = _cut(text)
    # A word such as `model-a-20250101` is not in `search_words`, so its parts must be words themselves.
    compounds = [word for word in words if ("-" in word or "_" in word) and _is_numbered(word) and not _is_id(word)]
    return words + [part for word in compounds for part in re.split("[-_]", word) if part]


def _pair_word(key: str, value: str) -> str:
    """Stands for a key with its whole value."""
    return f"={crc32(folded(f'{key}={value}').encode(errors='replace')):x}"


def _value_words(key: str, value: object) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in _value_words(key, item)]
    text = str(value)
    return [*_words(text), _pair_word(key, text)]


# A name, or an attribute's key with its value.
_Shown = str | tuple[str, Any]
# The words of each. Most come again and again.
_remembered: dict[_Shown, list[str]] = {}
_remembering = threading.Lock()


class Words:
    """Gathers the words of one run."""

    def __init__(self) -> None:
        self.words: set[str] = set()
        # Words that are known to be ids or numbers, which spares a look at each when they are saved.
        self.ids: set[str] = set()
        self._shown: set[_Shown] = set()
        self._origins: set[Origin] = set()

    def text(self) -> str:
        return " ".join([*self.words, *self.ids])

    def is_full(self) -> bool:
        return len(self.words) + len(self.ids) >= SEARCHED_WORDS

    def cut(self) -> None:
        """Turns what was added into words."""
        # The writer's thread and the reader's both come here, and either may empty what is remembered.
        with _remembering:
            new = self._shown.difference(_remembered)
            self.words.update(*map(_remembered.__getitem__, self._shown - new))
        self._shown.clear()
        for shown in new:
            if isinstance(shown, str):
                self._remember(shown, shown, _words(shown))
                continue
            key, value = shown
            text = str(value)
            if type(value) is int and value > _LARGEST_REMEMBERED:
                self.ids.update((text, _pair_word(key, text)))
            elif _is_id(text):
                self.ids.add(text.rpartition(":")[2])
            elif not self.is_full():
                self._remember(shown, text, _value_words(key, value))

    def _remember(self, shown: _Shown, text: str, words: list[str]) -> None:
        self.words.update(words)
        if len(text) <= _LONGEST_REMEMBERED:
            with _remembering:
                if len(_remembered) > _REMEMBERED:
                    _remembered.clear()
                _remembered[shown] = words

    def add_report(self, span: Span, detail: Detail) -> None:
        self.ids.add(span.span_id)
        self._shown.add(span.name)
        self._add_attributes(detail.attributes, detail.withheld)
        if detail.message:
            self._shown.add(detail.message)
        for event in detail.events or ():
            self._shown.add(event.name)
            self._add_attributes(event.attributes, event.withheld)
        origin = detail.origin
        if origin not in self._origins:
            if len(self._origins) >= _ORIGINS_HELD:
                self._origins.clear()
            self._origins.add(origin)
            self._shown.add(origin.scope)
            self._add_attributes(origin.resource, origin.withheld)
        if len(self._shown) > _CUT_AT_ONCE:
            self.cut()

    def add_outcome(self, run: Run, headline: str) -> None:
        self._shown.update((run.name, run.status, OUTCOME_WORDS.get(run.status, ""), headline))
        for step in run.steps:
            self._add_step(step)

    def _add_step(self, step: Step) -> None:
        shown = self._shown
        shown.update((step.phase, server_name(step.server or ""), step.tool or "", step.remote or ""))
        if step.status != "ok":
            shown.update((step.status, OUTCOME_WORDS.get(step.status, "")))
        elif step.phase == "approval" and step.fact.status == "ok":
            shown.add("approved")
        if step.diagnosis:
            self._add_diagnosis(step.diagnosis)
        for warning in step.fact.warnings:
            self._add_diagnosis(warning)
        if step.phase != "call":
            shown.update(value for value in step.details.values() if type(value) is str)
        if step.fact.captured_reason:
            shown.add(step.fact.captured_reason)

    def _add_diagnosis(self, diagnosis: Diagnosis) -> None:
        self._shown.update((diagnosis.cause, diagnosis.summary, diagnosis.fix, *map(str, diagnosis.evidence.values())))

    def _add_attributes(self, attributes: dict[str, Any], withheld: dict[str, Withheld] | None) -> None:
        try:
            self._shown.update(attributes, attributes.items())
        except TypeError:  # A list cannot be in a set.
            for key, value in attributes.items():
                self.words.update(_value_words(key, value))
        for key, each in withheld.items() if withheld else ():
            self._shown.add(key)
            if each.shape and "{" in each.shape:
                self._shown.add(each.shape)
            for digest in (each.digest or "").split():
                self.ids.update((digest, _pair_word(key, digest)))


def words_of_run(run: Run, headline: str, reports: Iterable[Report]) -> Words:
    words = Words()
    # The outcome comes first, so that it is searched even in a run that has more words than the limit.
    words.add_outcome(run, headline)
    for report in reports:
        words.add_report(report.span, report.detail)
        if words.is_full():
            break
    words.cut()
    return words


def text_of_report(span: Span, detail: Detail) -> str:
    words = Words()
    words.add_report(span, detail)
    words.cut()
    return words.text()


def save(db: Connection, by_run: dict[int, Words]) -> None:
    words = filterfalse(_is_numbered, set[str]().union(*(each.words for each in by_run.values())))
    db.execute("INSERT OR IGNORE INTO search_words SELECT value FROM json_each(?)", (as_list(words),))
    # FTS5 starts a new segment whenever a row comes out of order.
    rows = [(run, by_run[run].text()) for run in sorted(by_run)]
    db.executemany("INSERT OR REPLACE INTO search (rowid, words) VALUES (?, ?)", rows)


def delete(db: Connection, runs: list[int]) -> None:
    db.execute(f"DELETE FROM search WHERE rowid {IN_LIST}", (as_list(runs),))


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
    forms = [_pair_word(key, value), _pair_word(key, _digest(value))]
    return [*forms, value.rpartition(":")[2]] if _is_id(value) else forms


def holds(text: str, term: str) -> bool:
    """Whether some folded words, such as those of one span, have all of a term."""
    forms = _forms_of_pair(term)
    if forms:
        return any(form in text for form in forms)
    return _digest(term.strip('"')) in text or all(word in text for word in _cut(term))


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


def condition(db: Connection, wanted: list[str], column: str) -> tuple[str, list[object]]:
    """SQL that holds where `column` is the number of a run that has every one of these terms, and its values."""
    matches = f"{column} IN (SELECT rowid FROM search WHERE search MATCH ?)"
    matches_any = f"{column} IN (SELECT search.rowid FROM json_each(?) CROSS JOIN search WHERE search MATCH value)"
    # Terms that FTS5 can answer alone go into one query, which is far quicker than a query for each.
    together: list[str] = []
    conditions: list[str] = []
    values: list[object] = []
    for term in wanted:
        if forms := _forms_of_pair(term):
            together.append("(" + " OR ".join(f'"{form}"' for form in forms) + ")")
            continue
        text = term.strip('"')
        parts = [list(_forms_of_word(db, word)) for word in _cut(text)]
        if not parts:
            continue
        digest, named = f'"{_digest(text)}"', _named_by(db, text)
        if not named and sum(map(len, parts)) <= _MOST_ALTERNATIVES:
            all_parts = " AND ".join("(" + " OR ".join(forms) + ")" for forms in parts)
            together.append(f"({all_parts} OR {digest})")
            continue
        for forms in parts:
            conditions.append(f"({matches_any} OR {column} {IN_LIST})")
            values += [as_list([*forms, digest]), as_list(named)]
    if together:
        conditions.append(matches)
        values.append(" AND ".join(together))
    # A search for punctuation alone finds nothing.
    return " AND ".join(conditions) or "0", values
