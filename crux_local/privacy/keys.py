"""What an attribute's key says about its value: whether it is a safe name, a payload, an error, a secret and so on."""

import re
from functools import lru_cache
from math import inf
from typing import Literal

from crux_local.privacy.safe_keys import SAFE_KEYS, Form
from crux_local.privacy.secrets import is_secret_key, key_as_words
from crux_local.privacy.withheld import Reason

# How the value under a key is treated: it is stored in a safe form, or withheld for a reason, or it is one of these:
# a `count` of a model's tokens, a URL's `query`, a `command` that may have arguments, or a sender's own `shape`.
Rule = Form | Reason | Literal["count", "query", "command", "shape"]


_PAYLOAD = (
    "text|query|prompts?|messages?|inputs?|outputs?|preview|contents?|delta|body|filter|data|raw|base64|payload"
    "|results?|completions?|instructions|documents?|findings|statement|answer|question|msg|reasoning|choices?"
)
_ERROR_TEXT = "message|msg|description|text|details?|raw|cause|body|data|reason|value|repr|string"
# A key may end by saying how its payload is written, as `input_value` and `args_json` do.
_AS = r"(?: (?:value|json|str|string|template))?"
# A key such as `output.size` only describes a payload.
_ABOUT_PAYLOAD = "id|size|count|length|type|mime type|kind|format|version|name|role|index|finish reason"
# Keys are matched as lower-case words, with ` . ` between their dotted parts. The first match decides.
_RULES: list[tuple[Rule, str]] = [
    ("shape", r"^crux \. tool \. (?:arguments|result) \. shape$"),
    ("header", r"\bheaders?(?: \.|$)|\b(?:request|response) headers? (?!(?:size|count|length)$)"),
    ("header", r"^rpc \..* (?:metadata|trailer) \."),
    ("environment", r"\b(?:environ|env vars?|environment variables?)(?: \.|$)|(?:^|\. )env(?: \.|$)"),
    ("environment", r"^(?:process \. )?environment \."),
    ("arguments", r"\b(?:command (?:args|line)|cmdline|argv|(?:process|stdio|transport|server|command) \. args)$"),
    ("command", r"\b(?:command|cmd)$"),
    ("query", r"^(?:url \. (?:query|search)|http \. query|http \. request \. query string)$"),
    ("secret", r"^url \. fragment$|\bquery ?string$"),
    ("error", rf"\b(?:exception|error|err|failure|status|rpc)(?: \.)? (?:{_ERROR_TEXT})\b"),
    ("error", r"\b(?:stack|stacktrace|stack trace|traceback|stderr|stdout|error|exception)$(?<!is error)"),
    ("count", r"\b(?:tokens|token (?:count|usage|savings|limit)|(?:first|output) token)\b"),
    ("digest", r"^crux \. captured$|\bartifact \. hash$|^logfire \. exception \. fingerprint$"),
    ("payload", rf"\b(?:args?|arguments?|kwargs|params?|parameters?|variables){_AS}(?! \. (?:size|count)$)(?: \.|$)"),
    ("payload", rf"\b(?:{_PAYLOAD}){_AS}(?! \. (?:{_ABOUT_PAYLOAD})$)(?: \.|$)|\b(?:request|response)(?: \. value)?$"),
]
_COMPILED_RULES = [(rule, re.compile(pattern)) for rule, pattern in _RULES]
_INDEX = re.compile(r"(?<=\.)\d{1,4}(?=\.)")
_META = re.compile(r"(?:^|\.)_meta(?:\.|$)")

# Nine digits are enough for a phone, card or social security number.
_LONG_NUMBER = 100_000_000
_NAMES_OR_LOCATES_A_PERSON = re.compile(
    r"\b(?:user|enduser|customer|patient|member|employee|person|account|card)(?: (?:id|number))?$"
    r"|\b(?:phone|mobile|msisdn|passport|zip|zipcode|postcode|postal code|dob|birthday|birthdate|birth)(?: number)?$"
    r"|\b(?:lat|latitude|lon|lng|longitude)$"
)
_IS_A_MEASURE = re.compile(
    r"\b(?:time|timestamp|ts|at|created|epoch|deadline|expires|reset|duration|elapsed|latency|timeout|ttl"
    r"|ns|us|ms|nanos?|micros|millis|(?:nano|micro|milli)?seconds|secs"
    r"|bytes|sizes?|lengths?|memory|heap|rss|offsets?|counts?|total|limit|max|tokens|rows|seed|thread id)\b"
)


@lru_cache(maxsize=8000)
def rule_for(key: str) -> Rule:
    form = SAFE_KEYS.get(_INDEX.sub("#", key))
    if form is not None:
        return form
    if _META.search(key):
        return "meta"
    words = " . ".join(key_as_words(part) for part in key.split("."))
    rule: Rule = next((rule for rule, pattern in _COMPILED_RULES if pattern.search(words)), "unknown_key")
    if rule in ("unknown_key", "payload", "error", "command") and is_secret_key(key):
        return "secret"
    return rule


@lru_cache(maxsize=8000)
def number_limit(key: str) -> float:
    """Numbers nearer to zero than this are kept under the key. Larger numbers are withheld, as text is."""
    if rule_for(key) != "unknown_key":
        return inf
    words = key_as_words(key.replace(".", " "))
    if _NAMES_OR_LOCATES_A_PERSON.search(words):
        return 0
    return inf if _IS_A_MEASURE.search(words) else _LONG_NUMBER
