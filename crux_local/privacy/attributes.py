"""Decides, for each attribute, whether its value may be kept. Text is kept only where it is known to be safe."""

import re
from collections.abc import Container
from contextlib import suppress
from itertools import filterfalse
from math import inf, isfinite
from typing import Any, NamedTuple, get_args

import msgspec

from crux_local.limits import has_too_many_values, is_too_deep
from crux_local.privacy import names
from crux_local.privacy.digests import value_digest
from crux_local.privacy.keys import Rule, number_limit, rule_for
from crux_local.privacy.names import LONGEST_NAME
from crux_local.privacy.safe_keys import Form
from crux_local.privacy.secrets import MASK, TOKEN_PREFIX, query_names, scrub, scrub_value
from crux_local.privacy.settings import DEFAULT_PRIVACY, PrivacySettings
from crux_local.privacy.shapes import LONGEST_SHAPE, checked_shape, names_shape, shape
from crux_local.privacy.withheld import REASONS, Reason

LONGEST_CAPTURED = 16_384
_LONGEST_LIST = 32
_MOST_WORDS = 8
_REMEMBERED = 8000
_NUMBERS = {int, float}
_SCALARS = {*_NUMBERS, bool, type(None)}
_FORMS = frozenset(get_args(Form))
# Most values are ids and short words. Text of this form cannot hold anything that `names.safe_label` masks.
is_plain_word = re.compile(
    rf"(?!{TOKEN_PREFIX}|eyJ|\d{{3}}-\d)(?:(?:sha256:|mcp:)?[a-z0-9_.-]{{0,100}}+|[\w.-]{{0,31}}+)", re.ASCII
).fullmatch
_is_name_in_parts = re.compile(r"\w[\w.:/-]{0,99}+", re.ASCII).fullmatch
_starts_like_json = re.compile(r"\s*+[{\[]").match
_starts_like_an_address = re.compile(r"/|[\w+.-]++://|[\w.-]++(?::\d++)?/").match
_has_space = re.compile(r"\s").search
_is_route = re.compile(r"(?:[A-Z]{3,7} )?\S*").fullmatch
_is_executable = re.compile(r"\S*").fullmatch


class Withholding(NamedTuple):
    """What is stored in place of a value."""

    reason: Reason
    shape: str | None = None
    digest: str | None = None


class Captured(NamedTuple):
    """A value that is stored only because the user asked for its kind."""

    value: Any


class Redacted(NamedTuple):
    kept: dict[str, Any]
    withheld: dict[str, Withholding]
    # The keys in `kept` whose values were captured.
    captured: tuple[str, ...]


def _structure(value: Any) -> Any:
    """The value inside a string of JSON; anything else as it is."""
    if isinstance(value, str) and _starts_like_json(value) and not has_too_many_values(value):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _is_short_text(value: Any) -> bool:
    if type(value) is not str or len(value) > LONGEST_NAME or "\n" in value or "\0" in value:
        return False
    # Crux writes `[url]` in place of every URL.
    return value == "[url]" or not _starts_like_json(value)


def _is_short_list(value: Any) -> bool:
    if type(value) is not list or len(value) > _LONGEST_LIST:
        return False
    # In a list of command arguments, a secret is the item after its flag.
    return all(type(item) in _SCALARS or (_is_short_text(item) and not item.startswith("-")) for item in value)


def _in_form(form: Rule, text: str) -> str | None:
    """What may be kept of text under a safe key. None if it is not what that key should hold."""
    if (form == "url" or form == "target") and text not in ("[url]", "*"):
        if not _starts_like_an_address(text):
            return None
        origin = "//" if form == "target" else ""
        address = names.safe_address(origin + text[:LONGEST_CAPTURED]).removeprefix(origin)
        return None if _has_space(address) else address
    if not _is_short_text(text):
        return None
    match form:
        case "word":
            return None if _has_space(text) else names.safe_label(text)
        case "route":
            return names.safe_route(text) if _is_route(text) else None
        case "sentence":
            return names.safe_sentences(text)
        case "summary":
            return names.safe_span_name(text)
        case "file":
            return names.safe_label(text)
    # Of all names only a user agent runs to this many words, and that has slashes in it.
    is_sentence = text.count(" ") >= _MOST_WORDS and "/" not in text
    return None if is_sentence else names.safe_label(text)


def _is_personal_number(key: str, value: Any) -> bool:
    is_number = type(value) is int or (type(value) is float and isfinite(value))
    return is_number and abs(value) >= number_limit(key)


def _numbered(key: str, number: int) -> str:
    return key.replace(MASK, f"{MASK}{number}", 1) if MASK in key else f"{key}.{number}"


def _whole(structure: Any) -> Any:
    """A value of any size, with recognisable secrets masked."""
    if type(structure) in _SCALARS:
        return structure
    if isinstance(structure, str):
        text = scrub(structure[: 2 * LONGEST_CAPTURED])
    else:
        # A character takes at most four bytes. Decoding all of a large value would take four times its size again.
        text = msgspec.json.encode(scrub_value(structure))[: 4 * (LONGEST_CAPTURED + 2)].decode(errors="ignore")
    return text if len(text) <= LONGEST_CAPTURED else text[:LONGEST_CAPTURED] + "…"


class Redactor:
    """Several threads may share one. What it remembers is only ever added to or emptied, each in a single step."""

    def __init__(self, settings: PrivacySettings, digest_key: bytes) -> None:
        self.settings = settings
        self._digest_key = digest_key
        # The stored form of each key, and its rule.
        self._keys: dict[str, tuple[str, Rule]] = {}
        # The keys under which a plain word is kept as it is, and how large a number may be under each key.
        self._word_keys: set[str] = set()
        self._number_limits: dict[str, float] = {}
        self.plain_words: set[str | None] = {None}
        # What became of short texts that were not simply kept, by key, rule and text.
        self._judged: dict[tuple[str, Rule, str], Any] = {}

    def keeps_all(self, given: dict[str, Any]) -> bool:
        """A quick way to learn that `attributes` would change nothing. It may say no when in doubt."""
        for key in filterfalse(self._word_keys.__contains__, given):
            if not self._keeps_scalar(key, given[key]):
                return False
        try:
            for value in filterfalse(self.plain_words.__contains__, given.values()):
                if type(value) not in _SCALARS and not (type(value) is str and self.is_plain(value)):
                    return False
        except TypeError:  # A list or an object cannot be looked up.
            return False
        return True

    def _keeps_scalar(self, key: str, value: Any) -> bool:
        if type(value) in _NUMBERS:
            return bool(abs(value) < self._number_limits.get(key, 0))
        return type(value) in _SCALARS and key in self._number_limits

    def is_plain(self, text: str) -> bool:
        """Whether the text is one word with nothing in it to mask."""
        if text in self.plain_words:
            return True
        if not is_plain_word(text) and not (_is_name_in_parts(text) and names.safe_label(text) == text):
            return False
        if len(self.plain_words) > _REMEMBERED:
            self.plain_words.intersection_update((None,))
        self.plain_words.add(text)
        return True

    def attributes(
        self, given: dict[str, Any], payloads: Container[str] = (), *, trust_shapes: bool = False
    ) -> Redacted:
        """`payloads` has keys that hold a payload here, though they are safe elsewhere."""
        kept: dict[str, Any] = {}
        withheld: dict[str, Withholding] = {}
        captured: list[str] = []
        for key, value in given.items():
            is_kept_as_it_is = (
                key in self._word_keys and self.is_plain(value)
                if type(value) is str
                else self._keeps_scalar(key, value)
            )
            if is_kept_as_it_is:
                kept[key] = value
                continue
            stored_key, rule = self._keys.get(key) or self._learn(key)
            if key in payloads:
                rule = "payload"
            outcome = self._shape(value, trust_shapes) if rule == "shape" else self._remembered(key, rule, value)
            if stored_key in kept or stored_key in withheld:
                # Two keys can differ only in what was masked.
                stored_key = _numbered(stored_key, len(kept) + len(withheld))
            if type(outcome) is Withholding:
                withheld[stored_key] = outcome
            elif type(outcome) is Captured:
                kept[stored_key] = outcome.value
                captured.append(stored_key)
            else:
                kept[stored_key] = outcome
        return Redacted(kept, withheld, tuple(captured))

    def _learn(self, key: str) -> tuple[str, Rule]:
        if len(key) > LONGEST_NAME:
            return names.safe_key(key), "secret"
        stored_key, rule = names.safe_key(key), rule_for(key)
        if self.settings.keeps(key):
            stored_key = names.without_secrets(key)
        if len(self._keys) > _REMEMBERED:
            for remembered in (self._keys, self._word_keys, self._number_limits):
                remembered.clear()
        self._keys[key] = stored_key, rule
        if stored_key == key:
            if rule in ("word", "label") or (rule == "unknown_key" and self.settings.keeps(key)):
                self._word_keys.add(key)
            if rule in _FORMS or rule in ("unknown_key", "count"):
                self._number_limits[key] = inf if self.settings.keeps(key) else number_limit(key)
        return stored_key, rule

    def _remembered(self, key: str, rule: Rule, value: Any) -> Any:
        if type(value) is not str or len(value) > LONGEST_NAME:
            return self._judge(key, rule, value)
        outcome = self._judged.get((key, rule, value))
        if outcome is None:
            if len(self._judged) > _REMEMBERED:
                self._judged.clear()
            outcome = self._judged[key, rule, value] = self._judge(key, rule, value)
        return outcome

    def _judge(self, key: str, rule: Rule, value: Any) -> Any:
        """The value to keep, or a `Captured`, or a `Withholding`."""
        if isinstance(value, bytes):
            return Withholding("binary", shape(value))
        if rule in _FORMS:
            return self._under_safe_key(key, rule, value)
        match rule:
            case "unknown_key":
                return self._under_unknown_key(key, value)
            case "payload" | "error":
                return self._captured_or_shape(key, rule, value)
            case "count":
                return value if type(value) in _SCALARS else Withholding("secret")
            case "query":
                return names.safe_label(query_names(str(value)[:LONGEST_CAPTURED]))
            case "command":
                if type(value) is not str or not _is_executable(value):
                    return Withholding("arguments")
                if key in ("process.command", "container.command"):
                    return self._under_safe_key(key, "file", value)
                return self._under_unknown_key(key, value)
            case "header" | "environment":
                pairs = _structure(value)
                return Withholding(rule, names_shape(pairs) if isinstance(pairs, dict) else None)
            case "meta":
                pairs = _structure(value)
                return Withholding(rule, shape(pairs) if isinstance(pairs, dict) else None)
            case "arguments" | "digest":
                return Withholding(rule)
        return Withholding("secret")

    def _shape(self, value: Any, is_trusted: bool) -> Any:
        checked = checked_shape(value, names_only_fields=is_trusted) if type(value) is str else None
        return Withholding("payload", shape(value)) if checked is None else checked

    def _under_safe_key(self, key: str, form: Rule, value: Any) -> Any:
        """A value that is not what its key should hold, or is nothing but a secret or an address, is not safe."""
        if type(value) is str:
            safe = _in_form(form, value)
            if safe is not None and safe != MASK:
                return safe
        # Some senders write a list, such as that of finish reasons, as JSON.
        items = _structure(value) if type(value) is str and len(value) <= LONGEST_NAME else value
        if _is_short_list(items) and all(type(item) is not str or _in_form(form, item) == item for item in items):
            return value
        return self._under_unknown_key(key, value)

    def _under_unknown_key(self, key: str, value: Any) -> Any:
        if type(value) in _SCALARS:
            scrubbed = value
            can_be_personal = _is_personal_number(key, value)
        elif _is_short_text(value):
            scrubbed = value if is_plain_word(value) else scrub(value)
            if scrubbed == MASK:
                return Withholding("secret")
            # The database holds JSON, in which a number that is not finite is written as a word.
            can_be_personal = value not in ("", "NaN", "Infinity", "-Infinity")
        elif _is_short_list(value):
            scrubbed = scrub_value(value)
            can_be_personal = any(type(item) is str or _is_personal_number(key, item) for item in value)
        else:
            return self._captured_or_shape(key, "unrecognised", value)
        if not can_be_personal or (self.settings.keep and self.settings.keeps(key)):
            return scrubbed
        if "payloads" in self.settings.capture:
            return Captured(scrubbed)
        # A digest of a secret would confirm a guess at it.
        return Withholding("unknown_key", shape(value), self._digest(value) if scrubbed == value else None)

    def _digest(self, value: Any) -> str:
        items = value if type(value) is list else [value]
        return " ".join(value_digest(self._digest_key, str(item)) for item in items)

    def _captured_or_shape(self, key: str, reason: Reason, value: Any) -> Any:
        structure = _structure(value)
        # A pattern in `keep` does not reach these, so that `order.*` cannot take in `order.message` unawares.
        is_wanted = REASONS[reason].capture in self.settings.capture or key in self.settings.keep
        if is_wanted and not is_too_deep(structure):
            return Captured(_whole(structure))
        return Withholding(reason, shape(structure)[:LONGEST_SHAPE])


_BY_DEFAULT = Redactor(DEFAULT_PRIVACY, digest_key=b"")


def is_kept_by_default(key: str, value: Any) -> bool:
    """Whether the default settings would store this attribute exactly as it is."""
    return _BY_DEFAULT.attributes({key: value}).kept == {key: value}
