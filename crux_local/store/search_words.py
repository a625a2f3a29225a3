"""The words by which a run is found: those of all that its page shows, cut out and folded as a query's are."""

import re
import threading
import unicodedata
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

# Letters, digits and marks of any script, with `_` and `-`. The ranges that are left out hold punctuation.
_WORD = re.compile("[0-9a-z_\\-\xc0-\u1fff\u2c00-\u2fff\u3040-\U0010ffff]{1,200}")
_ACCENTS = re.compile("[\u0300-\u036f]")
# Pages show only the start of a fingerprint.
_DIGEST = re.compile(r"(?<![0-9a-z])([0-9a-f]{16})[0-9a-f]{48}")
is_id = re.compile(r"(?:mcp:|[a-z]{1,12}_)?[0-9a-f]{16,32}|[0-9a-f]{8}-[0-9a-f-]{27}").fullmatch
# Such words seldom come twice, and nobody looks for the middle of one.
is_numbered = re.compile(r"=|[0-9a-f]{12}|-?[0-9]+$|(?:[^0-9]*+[0-9]){6}").match

# What the pages call each outcome, besides its own name.
OUTCOME_WORDS = {"error": "failed", "unknown": "not reported", "pending": "asked"}
# The values by which an attribute says that what its key names did not happen.
_NOTHING = (False, "none")
_REMEMBERED = 8000
_LONGEST_REMEMBERED = 256
# Statuses and small counts repeat. Larger numbers seldom do.
_LARGEST_REMEMBERED = 600
# Names and attributes are cut into words when this many have gathered.
_CUT_AT_ONCE = 2000
_ORIGINS_HELD = 8
_MOST_FIELDS = 100


def folded(text: str) -> str:
    """The same whatever the case, the accents and the width of the letters."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed))


def split_words(text: str) -> list[str]:
    text = folded(text)
    if len(text) >= 64:
        text = _DIGEST.sub(r"\1", text)
    return _WORD.findall(text)


def _words(text: str) -> list[str]:
    words = split_words(text)
    # A word such as `model-a-20250101` is not in `search_words`, so its parts must be words themselves.
    compounds = [word for word in words if ("-" in word or "_" in word) and is_numbered(word) and not is_id(word)]
    return words + [part for word in compounds for part in re.split("[-_]", word) if part]


def pair_word(key: str, value: str) -> str:
    """Stands for a key with its whole value."""
    return f"={crc32(folded(f'{key}={value}').encode(errors='replace')):x}"


def _value_words(key: str, value: object) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in _value_words(key, item)]
    text = str(value)
    return [*_words(text), pair_word(key, text)]


# A name, or an attribute's key with its value.
_Shown = str | tuple[str, Any]
# The words of each. Most come again and again.
_remembered: dict[_Shown, list[str]] = {}
_remembering = threading.Lock()


class RunWords:
    """Gathers the words of one run."""

    def __init__(self) -> None:
        self.words: set[str] = set()
        # Words that are known to be ids or numbers, which spares a look at each when they are saved.
        self.ids: set[str] = set()
        self._shown: set[_Shown] = set()
        self._origins: set[Origin] = set()

    def text(self) -> str:
        self._cut_shown()
        return " ".join([*self.words, *self.ids])

    def _is_full(self) -> bool:
        return len(self.words) + len(self.ids) >= SEARCHED_WORDS

    def _cut_shown(self) -> None:
        """Turns what was added into words."""
        # Another thread could empty what is remembered between these two steps.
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
                self.ids.update((text, pair_word(key, text)))
            elif is_id(text):
                self.ids.add(text.rpartition(":")[2])
            elif not self._is_full():
                self._remember(shown, text, _value_words(key, value))

    def _remember(self, shown: _Shown, text: str, words: list[str]) -> None:
        self.words.update(words)
        if len(text) <= _LONGEST_REMEMBERED:
            with _remembering:
                if len(_remembered) > _REMEMBERED:
                    _remembered.clear()
                _remembered[shown] = words

    def add_report(self, span: Span, detail: SpanDetail) -> None:
        if self._is_full():
            return
        self.ids.add(span.span_id)
        self._shown.add(span.name)
        self._add_attributes(detail.attributes, detail.withheld)
        for key in detail.captured:
            self._add_fields(parsed_if_json(detail.attributes.get(key)))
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
            self._cut_shown()

    def add_outcome(self, run: Run) -> None:
        """These words are added even to a run that has more than the limit."""
        headline = "" if run.status == "ok" else build_verdict(run).headline
        self._shown.update((run.name, run.status, OUTCOME_WORDS.get(run.status, ""), headline))
        for step in run.steps:
            self._add_step(step)
        if run.status == "suspended":
            # Its headline will count the answers, as in "2 approved, 1 denied".
            requests = sum(step.phase == "approval" for step in run.steps)
            self._shown.update(map(str, range(1, requests)))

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

    def _add_fields(self, captured: object) -> None:
        """A page shows captured arguments as keys with values, so `key=value` finds them too."""
        if isinstance(captured, dict):
            fields = [(key, value) for key, value in captured.items() if isinstance(value, str | int | float)]
            self.ids.update(pair_word(key, str(value)) for key, value in fields[:_MOST_FIELDS])

    def _add_attributes(self, attributes: dict[str, Any], withheld: dict[str, WithheldValue] | None) -> None:
        # "denied" must not find every run that has `deniedToolCount=0`, so such a key is found only whole.
        self._shown.update([(key, "") if value in _NOTHING else key for key, value in attributes.items()])
        try:
            self._shown.update(attributes.items())
        except TypeError:  # A list cannot be in a set.
            for key, value in attributes.items():
                self.words.update(_value_words(key, value))
        for key, each in withheld.items() if withheld else ():
            self._shown.add(key)
            if each.shape and "{" in each.shape:
                self._shown.add(each.shape)
            for digest in (each.digest or "").split():
                self.ids.update((digest, pair_word(key, digest)))
