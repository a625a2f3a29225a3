"""Decides, for each attribute, whether its value may be stored. Text is stored only where it is known to be safe.

`keys.rule_for` says how the value under a key is treated, and this module applies that rule to the value.
"""

import re
from collections.abc import Container
from contextlib import suppress
from math import inf, isfinite
from typing import Any, get_args

import msgspec
from msgspec import Struct

from crux_local.limits import has_too_many_values, is_too_deep
from crux_local.privacy import names
from crux_local.privacy.digests import value_digest
from crux_local.privacy.keys import Rule, number_limit, rule_for
from crux_local.privacy.names import LONGEST_NAME
from crux_local.privacy.safe_keys import Form
from crux_local.privacy.secrets import MASK, TOKEN_PREFIX, mask_query_values, scrub, scrub_value
from crux_local.privacy.settings import DEFAULT_PRIVACY, PrivacySettings
from crux_local.privacy.shapes import LONGEST_SHAPE, checked_shape, names_shape, shape
from crux_local.privacy.withheld import REASONS, Reason, WithheldValue

LONGEST_CAPTURED = 16_384
_LONGEST_LIST = 32
_MOST_SPACES_IN_A_LABEL = 7
_CACHE_SIZE = 8000
# A key with more values than this holds ids or data that seldom repeat, and caching those costs more than it saves.
_OUTCOMES_CACHED_A_KEY = 200
_SCALARS = {int, float, bool, type(None)}
_FORMS = frozenset(get_args(Form))
# Crux writes this in place of every URL.
_HIDDEN_URL = "[url]"
# The database holds JSON, in which a number that is not finite is written as a word.
_IMPERSONAL_TEXTS = frozenset(("", "NaN", "Infinity", "-Infinity"))
# Most values are ids and short words. Text of this form cannot hold anything that `names.safe_label` masks.
_is_plain_word = re.compile(
    rf"(?!{TOKEN_PREFIX}|eyJ|\d{{3}}-\d)(?:(?:sha256:|mcp:)?[a-z0-9_.-]{{0,100}}+|[\w.-]{{0,31}}+)", re.ASCII
).fullmatch
_is_name_in_parts = re.compile(r"\w[\w.:/-]{0,99}+", re.ASCII).fullmatch
_starts_like_json = re.compile(r"\s*+[{\[]").match
_starts_like_an_address = re.compile(r"/|[\w+.-]++://|[\w.-]++(?::\d++)?/").match
_has_no_space = re.compile(r"\S*+").fullmatch
_is_route = re.compile(r"(?:[A-Z]{3,7} )?\S*").fullmatch


class RedactedAttributes(Struct, gc=False):
    kept: dict[str, Any]
    withheld: dict[str, WithheldValue]
    # The keys in `kept` whose values were captured.
    captured: tuple[str, ...]


class _CapturedValue(Struct, gc=False):
    """A value that is stored only because the user asked for its kind."""

    value: Any


class _KnownKey(Struct, gc=False):
    # The key with any data in it masked.
    stored_as: str
    rule: Rule
    # What the rule made of short texts under this key.
    outcomes: dict[str, Any]


class AttributeRedactor:
    """Several threads may share a redactor, since its caches are only added to or emptied, each in a single step."""

    def __init__(self, settings: PrivacySettings, digest_key: bytes) -> None:
        self._settings = settings
        self._digest_key = digest_key
        # The texts that `is_plain` has accepted. None is among them, so that an absent name passes too.
        self.plain_words: set[str | None] = {None}
        self._known_keys: dict[str, _KnownKey] = {}
        # How many keys and outcomes have been put into `_known_keys` since it was last emptied.
        self._cached_count = 0
        # The keys under which a plain word is stored as it is.
        self._word_keys: set[str] = set()
        # The keys under which a boolean or a null is stored as it is, and so is a number below the limit.
        self._number_limits: dict[str, float] = {}

    def redact(self, attributes: dict[str, Any], payload_keys: Container[str] = ()) -> RedactedAttributes:
        """`payload_keys` hold a payload here, though they are safe elsewhere."""
        return self.redact_keys(attributes, self.keys_to_check(attributes), payload_keys)

    def keys_to_check(self, attributes: dict[str, Any]) -> set[str]:
        """Most attributes are a plain word or a small number under a known key. Returns the keys of the others."""
        word_keys = self._word_keys
        plain_words = self.plain_words
        keys = set()
        for key, value in attributes.items():
            if type(value) is str:
                if key in word_keys and (value in plain_words or self.is_plain(value)):
                    continue
            elif type(value) in _SCALARS and key in self._number_limits:
                is_number = type(value) is int or type(value) is float
                if not is_number or abs(value) < self._number_limits.get(key, 0):
                    continue
            keys.add(key)
        return keys

    def redact_keys(
        self, attributes: dict[str, Any], keys: set[str], payload_keys: Container[str], *, trust_shapes: bool = False
    ) -> RedactedAttributes:
        """Like `redact`, for a caller that already has the result of `keys_to_check`.

        `trust_shapes` says that the shapes which the sender made name only fields, and never the keys of a map.
        """
        kept: dict[str, Any] = {}
        withheld: dict[str, WithheldValue] = {}
        captured: list[str] = []
        for key, value in attributes.items():
            if key not in keys:
                kept[key] = value
                continue
            known = self._known_keys.get(key) or self._learn_key(key)
            if key in payload_keys:
                outcome = self._apply_rule("payload", key, value)
            elif known.rule == "shape":
                outcome = _senders_shape(value, is_trusted=trust_shapes)
            elif type(value) is not str or len(value) > LONGEST_NAME:
                outcome = self._apply_rule(known.rule, key, value)
            elif value in known.outcomes:
                outcome = known.outcomes[value]
            else:
                outcome = self._apply_rule(known.rule, key, value)
                if len(known.outcomes) < _OUTCOMES_CACHED_A_KEY:
                    known.outcomes[value] = outcome
                    self._count_cached()

            stored_key = known.stored_as
            if stored_key in kept or stored_key in withheld:
                # Two keys can differ only in what was masked.
                stored_key = _numbered_key(stored_key, len(kept) + len(withheld))
            if type(outcome) is WithheldValue:
                withheld[stored_key] = outcome
            elif type(outcome) is _CapturedValue:
                kept[stored_key] = outcome.value
                captured.append(stored_key)
            else:
                kept[stored_key] = outcome
        return RedactedAttributes(kept, withheld, tuple(captured))

    def is_plain(self, text: str) -> bool:
        """Whether the text is one word with nothing in it to mask."""
        plain_words = self.plain_words
        if text in plain_words:
            return True
        if not _is_plain_word(text) and not (_is_name_in_parts(text) and names.safe_label(text) == text):
            return False
        if len(plain_words) > _CACHE_SIZE:
            plain_words.intersection_update((None,))
        plain_words.add(text)
        return True

    def _learn_key(self, key: str) -> _KnownKey:
        if len(key) > LONGEST_NAME:
            return _KnownKey(names.safe_key(key), "secret", {})
        rule = rule_for(key)
        is_kept_by_settings = self._settings.keeps(key)
        stored_key = names.without_secrets(key) if is_kept_by_settings else names.safe_key(key)
        self._count_cached()
        known = self._known_keys[key] = _KnownKey(stored_key, rule, {})
        if stored_key == key:
            if rule in ("word", "label") or (rule == "unknown_key" and is_kept_by_settings):
                self._word_keys.add(key)
            # A sentence can be among the `payload_keys`, and then not even a number in its place is stored.
            if rule != "sentence" and (rule in _FORMS or rule in ("unknown_key", "count")):
                self._number_limits[key] = inf if is_kept_by_settings else number_limit(key)
        return known

    def _count_cached(self) -> None:
        self._cached_count += 1
        if self._cached_count > 2 * _CACHE_SIZE:
            self._cached_count = 0
            self._known_keys.clear()
            self._word_keys.clear()
            self._number_limits.clear()

    def _apply_rule(self, rule: Rule, key: str, value: Any) -> Any:
        """Returns the value to store, or a `_CapturedValue`, or a `WithheldValue`."""
        if type(value) is bytes:
            return WithheldValue("binary", shape(value))
        if rule == "unknown_key":
            return self._under_unknown_key(key, value)
        if rule in _FORMS:
            return self._under_safe_key(key, rule, value)
        match rule:
            case "payload" | "error":
                return self._capture_or_withhold(key, rule, value)
            case "count" if type(value) in _SCALARS:
                return value
            case "query":
                return names.safe_label(mask_query_values(str(value)[:LONGEST_CAPTURED]))
            case "command":
                return self._under_command_key(key, value)
            case "header" | "environment":
                pairs = _parse_if_json(value)
                return WithheldValue(rule, names_shape(pairs) if isinstance(pairs, dict) else None)
            case "meta":
                pairs = _parse_if_json(value)
                return WithheldValue(rule, shape(pairs) if isinstance(pairs, dict) else None)
            case "arguments" | "digest":
                return WithheldValue(rule)
        return WithheldValue("secret")

    def _under_safe_key(self, key: str, form: Rule, value: Any) -> Any:
        """A value that is not what its key should hold, or is nothing but a secret or an address, is not safe."""
        if type(value) is str:
            safe = _safe_text(form, value)
            if safe is not None and safe != MASK:
                return safe
        # Some senders write a list, such as that of finish reasons, as JSON.
        items = _parse_if_json(value) if type(value) is str and len(value) <= LONGEST_NAME else value
        if _is_short_list(items) and all(type(item) is not str or _safe_text(form, item) == item for item in items):
            return value
        return self._under_unknown_key(key, value)

    def _under_command_key(self, key: str, value: Any) -> Any:
        """A command with a space in it has arguments, which can be credentials."""
        if type(value) is not str or not _has_no_space(value):
            return WithheldValue("arguments")
        if key in ("process.command", "container.command"):
            return self._under_safe_key(key, "file", value)
        return self._under_unknown_key(key, value)

    def _under_unknown_key(self, key: str, value: Any) -> Any:
        if type(value) is str and _is_plain_word(value):
            scrubbed: Any = value
            can_be_personal = value not in _IMPERSONAL_TEXTS
        elif type(value) in _SCALARS:
            scrubbed = value
            can_be_personal = _is_personal_number(key, value)
        elif _is_short_text(value):
            scrubbed = scrub(value)
            if scrubbed == MASK:
                return WithheldValue("secret")
            can_be_personal = True
        elif _is_short_list(value):
            scrubbed = scrub_value(value)
            can_be_personal = any(type(item) is str or _is_personal_number(key, item) for item in value)
        else:
            return self._capture_or_withhold(key, "unrecognised", value)

        settings = self._settings
        if not can_be_personal or (settings.keep and settings.keeps(key)):
            return scrubbed
        if "payloads" in settings.capture:
            return _CapturedValue(scrubbed)
        if scrubbed != value:
            # A digest of a secret would confirm a guess at it.
            digest = None
        elif type(value) is list:
            digest = " ".join(value_digest(self._digest_key, str(item)) for item in value)
        else:
            digest = value_digest(self._digest_key, str(value))
        return WithheldValue("unknown_key", shape(value), digest)

    def _capture_or_withhold(self, key: str, reason: Reason, value: Any) -> _CapturedValue | WithheldValue:
        structure = _parse_if_json(value)
        # Only a key written in full counts here, so that the pattern `order.*` cannot take in `order.message` unawares.
        is_wanted = REASONS[reason].capture in self._settings.capture or key in self._settings.keep
        if is_wanted and not is_too_deep(structure):
            return _CapturedValue(_captured_form(structure))
        return WithheldValue(reason, shape(structure)[:LONGEST_SHAPE])


_DEFAULT_REDACTOR = AttributeRedactor(DEFAULT_PRIVACY, digest_key=b"")


def is_kept_by_default(key: str, value: Any) -> bool:
    """Whether the default settings would store this attribute exactly as it is."""
    return _DEFAULT_REDACTOR.redact({key: value}).kept == {key: value}


def _safe_text(form: Rule, text: str) -> str | None:
    """What may be stored of text under a safe key. None if the text is not what that key should hold."""
    if (form == "url" or form == "target") and text not in (_HIDDEN_URL, "*"):
        if not _starts_like_an_address(text):
            return None
        # A target has no origin, and with an empty one before it, it reads as a URL.
        origin = "//" if form == "target" else ""
        address = names.safe_address(origin + text[:LONGEST_CAPTURED]).removeprefix(origin)
        return address if _has_no_space(address) else None
    if not _is_short_text(text):
        return None
    match form:
        case "word":
            return names.safe_label(text) if _has_no_space(text) else None
        case "route":
            return names.safe_route(text) if _is_route(text) else None
        case "sentence":
            return names.safe_sentences(text)
        case "summary":
            return names.safe_span_name(text)
        case "file":
            return names.safe_label(text)
    # Of all labels only a user agent runs to this many words, and that has slashes in it.
    is_sentence = text.count(" ") > _MOST_SPACES_IN_A_LABEL and "/" not in text
    return None if is_sentence else names.safe_label(text)


def _senders_shape(value: Any, *, is_trusted: bool) -> str | WithheldValue:
    checked = checked_shape(value, names_only_fields=is_trusted) if type(value) is str else None
    return WithheldValue("payload", shape(value)) if checked is None else checked


def _captured_form(structure: Any) -> Any:
    """A value of any size with recognisable secrets masked, and cut to the longest that is captured."""
    if type(structure) in _SCALARS:
        return structure
    if isinstance(structure, str):
        text = scrub(structure[: 2 * LONGEST_CAPTURED])
    else:
        # A character takes at most four bytes. Decoding all of a large value would take four times its size again.
        encoded = msgspec.json.encode(scrub_value(structure))
        text = encoded[: 4 * (LONGEST_CAPTURED + 2)].decode(errors="ignore")
    return text if len(text) <= LONGEST_CAPTURED else text[:LONGEST_CAPTURED] + "…"


def _parse_if_json(value: Any) -> Any:
    """Returns the object or array inside a string of JSON, and any other value as it is."""
    if isinstance(value, str) and _starts_like_json(value) and not has_too_many_values(value):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _is_short_text(value: Any) -> bool:
    if type(value) is not str or len(value) > LONGEST_NAME or "\n" in value or "\0" in value:
        return False
    return value == _HIDDEN_URL or not _starts_like_json(value)


def _is_short_list(value: Any) -> bool:
    if type(value) is not list or len(value) > _LONGEST_LIST:
        return False
    # In a list of command arguments, a secret is the item after its flag.
    return all(type(item) in _SCALARS or (_is_short_text(item) and not item.startswith("-")) for item in value)


def _is_personal_number(key: str, value: Any) -> bool:
    is_number = type(value) is int or (type(value) is float and isfinite(value))
    return is_number and abs(value) >= number_limit(key)


def _numbered_key(key: str, number: int) -> str:
    return key.replace(MASK, f"{MASK}{number}", 1) if MASK in key else f"{key}.{number}"
