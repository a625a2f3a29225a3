"""The words by which a search finds a run: those of everything that its page shows.

The index has three sorts of word:

- ordinary words, such as `refund`. They are also listed in `search_words`, so that any part of one can be found.
- ids and numbers, which begin with `ID_MARK`. There are too many to list, so only their beginnings can be found.
- attributes with their whole values, which begin with `PAIR_MARK`.

To search by a prefix, FTS5 reads every row of every word that has it. The mark keeps common words out of that.
"""

import re
import unicodedata
from functools import lru_cache
from typing import Any
from zlib import crc32

from crux_local.limits import SEARCHED_WORDS
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.call_values import parsed_if_json
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.spans import Origin, Span, SpanDetail, server_name
from crux_local.runs.steps import Step
from crux_local.runs.verdict import build_verdict

ID_MARK = "#"
PAIR_MARK = "="

# Letters, digits and marks of any script, with `_` and `-`. The ranges that are left out hold punctuation.
_WORD = re.compile("[0-9a-z_\\-\xc0-\u1fff\u2c00-\u2fff\u3040-\U0010ffff]{1,200}")
_ACCENTS = re.compile("[\u0300-\u036f]")
# Pages show only the start of a fingerprint.
_SHA_256 = re.compile(r"(?<![0-9a-z])([0-9a-f]{16})[0-9a-f]{48}")
# The ids of spans, traces, runs and calls, and UUIDs.
ID = re.compile(r"(?:mcp:|[a-z]{1,12}_)?[0-9a-f]{16,32}|[0-9a-f]{8}-[0-9a-f-]{27}")
# A word that begins with a long hex number, is a whole number, or has six digits. Such a word seldom comes twice.
_NUMBERED = re.compile(r"[0-9a-f]{12}|-?[0-9]+$|(?:[^0-9]*+[0-9]){6}")
# The name before a number, as in `order1234567`. Hex digits alone are no name.
_LEADING_NAME = re.compile(r"(?=[a-f]*[^0-9a-f_-])[^0-9_-]{2,}")

# What the pages call each status, besides its own name.
_STATUS_WORDS = {"error": "failed", "unknown": "not reported", "pending": "asked"}
# The values by which an attribute says that what its key names did not happen.
_NEGATIVE_VALUES = (False, "none")
_LONGEST_CACHED_TEXT = 256
# Statuses and small counts repeat. Larger numbers seldom do.
_LARGEST_CACHED_NUMBER = 600
# A large run's texts are split into words whenever this many have gathered, which bounds its memory.
_MOST_UNSPLIT_TEXTS = 2000
_MOST_ARGUMENTS = 100


def folded(text: str) -> str:
    """Returns a form of the text that is the same whatever the case, the accents and the width of its letters."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed))


def split_words(text: str) -> list[str]:
    """Splits a run's text and a query alike."""
    text = folded(text)
    if len(text) >= 64:
        text = _SHA_256.sub(r"\1", text)
    return _WORD.findall(text)


def pair_word(key: str, value: str) -> str:
    """The word that stands for a key with its whole value."""
    pair = folded(f"{key}={value}").encode(errors="replace")
    return f"{PAIR_MARK}{crc32(pair):x}"


def _index_words(text: str) -> list[str]:
    words = []
    for word in split_words(text):
        if not _NUMBERED.match(word):
            words.append(word)
            continue
        words.append(ID_MARK + word)
        if not ID.fullmatch(word):
            words += _parts_of_numbered_word(word)
    return words


def _parts_of_numbered_word(word: str) -> list[str]:
    """The middle of a word such as `model-a-20250101` cannot be searched, so its parts are words too."""
    parts = [part for part in re.split("[-_]", word) if part and part != word]
    name = _LEADING_NAME.match(word)
    if name:
        parts.append(name[0])
    return [ID_MARK + part if _NUMBERED.match(part) else part for part in parts]


def _attribute_words(key: str, value: object) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in _attribute_words(key, item)]
    text = str(value)
    return [*_index_words(text), pair_word(key, text)]


# Most names and attributes come again in run after run.
_cached_index_words = lru_cache(4096)(_index_words)
_cached_attribute_words = lru_cache(4096)(_attribute_words)


class RunWords:
    """Gathers the words of one run. Its spans repeat each other, so each different text is split only once."""

    def __init__(self) -> None:
        self._words: set[str] = set()
        self._texts: set[str] = set()
        self._attributes: set[tuple[str, Any]] = set()
        self._last_origin: Origin | None = None

    def words(self) -> set[str]:
        self._split()
        return self._words

    def add_report(self, span: Span, detail: SpanDetail) -> None:
        if self._is_full():
            return
        self._words.add(ID_MARK + span.span_id)
        self._texts.add(span.name)
        self._texts.add(detail.message)
        self._add_attributes(detail.attributes, detail.withheld)
        for key in detail.captured:
            self._add_captured_arguments(parsed_if_json(detail.attributes.get(key)))
        for event in detail.events or ():
            self._texts.add(event.name)
            self._add_attributes(event.attributes, event.withheld)

        origin = detail.origin
        if origin is not self._last_origin:
            self._last_origin = origin
            self._texts.add(origin.scope)
            self._add_attributes(origin.resource, origin.withheld)
        if len(self._texts) + len(self._attributes) > _MOST_UNSPLIT_TEXTS:
            self._split()

    def add_verdict_and_steps(self, run: Run) -> None:
        """These words are added even to a run that already has more than the limit."""
        self._texts.update((run.name, run.status, _STATUS_WORDS.get(run.status, "")))
        if run.status != "ok":
            self._texts.add(build_verdict(run).headline)
        for step in run.steps:
            self._add_step(step)
        if run.status == "suspended":
            # The run's headline will count the answers as they come, as in "2 approved, 1 denied".
            requests = sum(step.phase == "approval" for step in run.steps)
            self._texts.update(map(str, range(1, requests)))

    def _is_full(self) -> bool:
        return len(self._words) >= SEARCHED_WORDS

    def _split(self) -> None:
        words = self._words
        for text in self._texts:
            words.update(_cached_index_words(text) if len(text) <= _LONGEST_CACHED_TEXT else _index_words(text))
        for key, value in self._attributes:
            text = str(value)
            if type(value) is int and value > _LARGEST_CACHED_NUMBER:
                words.update((ID_MARK + text, pair_word(key, text)))
            elif len(text) >= 16 and ID.fullmatch(text):
                words.add(ID_MARK + text.removeprefix("mcp:"))
            elif len(text) <= _LONGEST_CACHED_TEXT:
                words.update(_cached_attribute_words(key, text))
            elif not self._is_full():
                words.update(_attribute_words(key, text))
        self._texts.clear()
        self._attributes.clear()

    def _add_step(self, step: Step) -> None:
        texts = self._texts
        texts.update((step.phase, server_name(step.server or ""), step.tool or "", step.remote or ""))
        if step.status != "ok":
            texts.update((step.status, _STATUS_WORDS.get(step.status, "")))
        elif step.phase == "approval" and step.fact.status == "ok":
            texts.add("approved")
        if step.diagnosis:
            self._add_diagnosis(step.diagnosis)
        for warning in step.fact.warnings:
            self._add_diagnosis(warning)
        if step.phase != "call":
            texts.update(value for value in step.details.values() if type(value) is str)
        if step.fact.captured_reason:
            texts.add(step.fact.captured_reason)

    def _add_diagnosis(self, diagnosis: Diagnosis) -> None:
        self._texts.update((diagnosis.cause, diagnosis.summary, diagnosis.fix))
        self._texts.update(map(str, diagnosis.evidence.values()))

    def _add_captured_arguments(self, captured: object) -> None:
        """A page shows captured arguments as keys with values, so `key=value` finds them too."""
        if isinstance(captured, dict):
            arguments = [(key, value) for key, value in captured.items() if isinstance(value, str | int | float)]
            self._words.update(pair_word(key, str(value)) for key, value in arguments[:_MOST_ARGUMENTS])

    def _add_attributes(self, attributes: dict[str, Any], withheld: dict[str, WithheldValue] | None) -> None:
        for key, value in attributes.items():
            if value in _NEGATIVE_VALUES:
                # "denied" must not find every run that has `deniedToolCount=0`, so such a key is found only whole.
                self._attributes.add((key, ""))
            else:
                self._texts.add(key)
        try:
            self._attributes.update(attributes.items())
        except TypeError:  # A list cannot be in a set.
            for key, value in attributes.items():
                self._words.update(_attribute_words(key, value))

        for key, stand_in in withheld.items() if withheld else ():
            self._texts.add(key)
            if stand_in.shape and "{" in stand_in.shape:
                self._texts.add(stand_in.shape)
            for digest in (stand_in.digest or "").split():
                self._words.update((ID_MARK + digest, pair_word(key, digest)))
