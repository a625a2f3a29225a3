"""Decides, for each attribute, whether its value may be kept."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse
from typing import Any, Literal

import msgspec

from crux_local.limits import is_too_deep
from crux_local.privacy.capture import Capture
from crux_local.privacy.secrets import (
    TOKEN_PREFIX,
    is_secret_key,
    query_names,
    safe_path,
    safe_url,
    scrub,
    scrub_value,
    words_of,
)
from crux_local.privacy.shapes import shape

Reason = Literal[
    "payload", "error", "unrecognised", "secret", "header", "environment", "arguments", "meta", "binary", "digest"
]
Rule = Reason | Literal["plain", "count", "query", "target", "url", "command", "shape"]

# Why a value was withheld, and the `--capture` kind that would keep it.
REASONS: dict[str, tuple[str, str | None]] = {
    "payload": ("Arguments, results and prompts can hold personal data.", "payloads"),
    "unrecognised": ("A long, multi-line or JSON value can hold anything.", "payloads"),
    "error": ("Error text often quotes credentials and data.", "errors"),
    "secret": ("Its key or its form marks it as a secret.", None),
    "header": ("Header values carry credentials.", None),
    "environment": ("Environment values carry credentials.", None),
    "arguments": ("Command arguments carry credentials.", None),
    "meta": ("MCP `_meta` is private to the client and the server.", None),
    "binary": ("Binary data is not kept.", None),
    "digest": ("An unkeyed digest of private data can be guessed back.", None),
}

LONGEST_PLAIN = 256
LONGEST_CAPTURED = 16_384
_LONGEST_SHAPE = 1024
_REMEMBERED = 8000

_PAYLOAD = (
    "text|query|prompts?|messages?|inputs?|outputs?|preview|contents?|delta|body|filter|data|raw|base64|payload"
    "|results?|completions?|instructions|documents?|findings|statement|answer|question|msg|reasoning|choices?"
)
_ERROR_TEXT = "message|msg|description|text|details?|raw|cause|body|data|reason|value|repr|string"
# As in `input_value` and `args_json`.
_AS = r"(?: (?:value|json|str|string|template))?"
_ABOUT_PAYLOAD = "id|size|count|length|type|mime type|kind|format|version|name|role|index|finish reason"
# Keys are matched as lower-case words, with ` . ` between their dotted parts. The first match decides.
_RULES: list[tuple[Rule, str]] = [
    ("shape", r"^crux \. tool \. (?:arguments|result) \. shape$"),
    ("header", r"\bheaders?(?: \.|$)|\b(?:request|response) headers? (?!(?:size|count|length)$)|^rpc \..* metadata \."),
    ("environment", r"\b(?:environ|env vars?|environment variables?)(?: \.|$)|(?:^|\. )env(?: \.|$)"),
    ("environment", r"^(?:process \. )?environment \."),
    ("arguments", r"\b(?:command (?:args|line)|cmdline|argv|(?:process|stdio|transport|server|command) \. args)$"),
    ("command", r"\b(?:command|cmd)$"),
    ("query", r"^(?:url \. (?:query|search)|http \. query)$|\bquery ?string$"),
    ("target", r"^(?:url \. path|http \. (?:target|path))$"),
    ("secret", r"^url \. fragment$"),
    ("error", rf"\b(?:exception|error|err|failure|status|rpc)(?: \.)? (?:{_ERROR_TEXT})\b"),
    ("error", r"\b(?:stack|stacktrace|stack trace|traceback|stderr|stdout|error|exception)$(?<!is error)"),
    ("count", r"\b(?:tokens|token (?:count|usage|savings|limit))\b"),
    ("digest", r"^crux \. captured$|\bartifact \. hash$|^logfire \. exception \. fingerprint$"),
    ("payload", rf"\b(?:arguments?|args|kwargs|params|parameters?|variables){_AS}(?! \. (?:size|count)$)(?: \.|$)"),
    ("payload", rf"\b(?:{_PAYLOAD}){_AS}(?! \. (?:{_ABOUT_PAYLOAD})$)(?: \.|$)|\b(?:request|response)(?: \. value)?$"),
    ("url", r"^(?:url \. (?:full|original)|http \. url)$"),
]  # fmt: skip
_COMPILED = [(rule, re.compile(pattern)) for rule, pattern in _RULES]
# Most values are ids and short words. This shape cannot hold anything that `scrub` looks for.
_OBVIOUSLY_CLEAN = re.compile(
    rf"(?!{TOKEN_PREFIX}|eyJ)(?:(?:sha256:|mcp:)?[a-z0-9_.-]{{0,100}}+|[\w.-]{{0,31}}+)", re.ASCII
).fullmatch
_SCALARS = {int, float, bool, type(None)}
# A short text that is not clean is looked at again for what to keep of it.
_scrubbed = lru_cache(maxsize=256)(scrub)


@lru_cache(maxsize=_REMEMBERED)
def rule_for(key: str) -> Rule:
    if re.search(r"(?:^|\.)_meta(?:\.|$)", key):
        return "meta"
    words = " . ".join(words_of(part) for part in key.split("."))
    rule: Rule = next((rule for rule, pattern in _COMPILED if pattern.search(words)), "plain")
    return "secret" if rule in ("plain", "payload", "error", "command") and is_secret_key(key) else rule


def _structure(value: Any) -> Any:
    """The value inside a string of JSON; anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _is_opaque(text: str) -> bool:
    if len(text) > LONGEST_PLAIN or "\n" in text or "\0" in text:
        return True
    return text.lstrip()[:1] in ("{", "[") and text != "[url]"


class Redactor:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        # What earlier judgements let through unchanged. Most of a span is found here.
        self._plain_keys: set[str] = set()
        self._count_keys: set[str] = set()
        self._clean: set[str | None] = {None}

    def name(self, text: str) -> str:
        """A span name, id or other label: one short line with any secret in it masked."""
        if text in self._clean or self._is_clean(text):
            return text
        # SQLite takes a NUL for the end of the text.
        return scrub(text[: 8 * LONGEST_PLAIN]).partition("\n")[0][:LONGEST_PLAIN].replace("\0", "\ufffd")

    def attributes(self, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, tuple[Reason, str | None]] | None]:
        """What is kept; and for each withheld key the reason, and the shape of its value."""
        kept: dict[str, Any] = {}
        withheld = {}
        for key, value in given.items():
            if key in self._plain_keys and (self._is_clean(value) if type(value) is str else type(value) in _SCALARS):
                kept[key] = value
                continue
            safe_key, rule = self.name(key), rule_for(key) if len(key) <= LONGEST_PLAIN else "secret"
            value, reason = self._judge(rule, value)
            if reason:
                withheld[safe_key] = (reason, value)
            else:
                kept[safe_key] = value
            keys = self._plain_keys if rule == "plain" else self._count_keys if rule == "count" else None
            if keys is not None and safe_key == key and len(keys) < _REMEMBERED:
                keys.add(key)
        return kept, withheld or None

    def keeps_all(self, given: dict[str, Any]) -> bool:
        """A quick way to learn that `attributes` would change nothing. It may say no when in doubt."""
        for key in filterfalse(self._plain_keys.__contains__, given):
            if key not in self._count_keys or type(given[key]) is not int:
                return False
        try:
            for value in filterfalse(self._clean.__contains__, given.values()):
                if type(value) not in _SCALARS and not (type(value) is str and self._is_clean(value)):
                    return False
        except TypeError:  # a list or an object
            return False
        return True

    def _is_clean(self, text: str) -> bool:
        clean = self._clean
        if text not in clean:
            if not _OBVIOUSLY_CLEAN(text) and (_is_opaque(text) or _scrubbed(text) != text):
                return False
            if len(clean) > _REMEMBERED:
                clean.intersection_update((None,))
            clean.add(text)
        return True

    def _judge(self, rule: Rule, value: Any) -> tuple[Any, Reason | None]:
        """The value to keep; or its shape, and the reason for keeping no more."""
        if isinstance(value, bytes):
            return shape(value), "binary"
        match rule:
            case "count":
                return (value, None) if type(value) in _SCALARS else (None, "secret")
            case "query":
                return query_names(str(value)[:LONGEST_CAPTURED])[:LONGEST_PLAIN], None
            case "target":
                return safe_url("//" + str(value)[:LONGEST_CAPTURED])[2:LONGEST_PLAIN], None
            case "url" if isinstance(value, str):
                return self._judge_plain(safe_url(value[:LONGEST_CAPTURED]))
            case "command":
                is_executable = not isinstance(value, list | dict) and len(str(value).split()) < 2
                return self._judge_plain(value) if is_executable else (None, "arguments")
            case "shape":
                return scrub_shape(str(value)), None
            case "plain" | "url":
                return self._judge_plain(value)
            case "payload" | "error":
                return self._captured_or_shape(rule, value)
            case "header" | "environment" | "meta":
                names = _structure(value)
                return (
                    shape(dict.fromkeys(names, "…")).replace(": string(1)", "") if isinstance(names, dict) else None
                ), rule
            case _:
                return None, rule

    def _judge_plain(self, value: Any) -> tuple[Any, Reason | None]:
        if type(value) in _SCALARS:
            return value, None
        if isinstance(value, str) and not _is_opaque(value):
            scrubbed = _scrubbed(value)
            return (None, "secret") if not scrubbed.strip("•") and value else (scrubbed, None)
        if isinstance(value, str) and re.fullmatch(r"\w+://\S+", value):
            return safe_url(value[:LONGEST_CAPTURED])[:LONGEST_PLAIN], None
        if isinstance(value, list) and len(value) <= 32:
            is_flag = any(isinstance(item, str) and item.startswith("-") for item in value)
            if not is_flag and all(
                type(item) in _SCALARS or (type(item) is str and self._is_clean(item)) for item in value
            ):
                return value, None
        return self._captured_or_shape("unrecognised", value)

    def _captured_or_shape(self, reason: Reason, value: Any) -> tuple[Any, Reason | None]:
        structure = _structure(value)
        if REASONS[reason][1] not in self.capture or is_too_deep(structure):
            return shape(structure)[:_LONGEST_SHAPE], reason
        if type(structure) in _SCALARS:
            return structure, None
        if isinstance(structure, str):
            text = scrub(structure[: 2 * LONGEST_CAPTURED])
        else:
            text = msgspec.json.encode(scrub_value(structure)).decode()
        return (text if len(text) <= LONGEST_CAPTURED else text[:LONGEST_CAPTURED] + "…"), None


def scrub_shape(text: str) -> str:
    """A shape that a sender computed. Its `password: string(8)` is no secret, so words are judged alone."""
    return re.sub(r"[^\s{}(),:]+", lambda word: safe_path(word[0]), text[:_LONGEST_SHAPE])


_BY_DEFAULT = Redactor(frozenset())


def is_kept_by_default(key: str, value: Any) -> bool:
    return key in _BY_DEFAULT.attributes({key: value})[0]
