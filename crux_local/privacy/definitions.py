"""Masks credentials inside a tool's definition.

A definition is what people review and what drift is judged by, so this masks far less than `scrub` does: only what
is plainly a credential. Masking twice gives the same as masking once, which lets an unmasked lock still match.
"""

import re
from functools import lru_cache
from typing import Any

from crux_local.privacy.secrets import KNOWN_TOKEN, MASK, RANDOM_TOKEN, find_issued, is_secret_key, key_as_words

# These patterns take only unbroken text of a bounded length, so a server cannot hide instructions behind a mask.
_PRIVATE_KEY = re.compile(
    r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----)(?:\s++[A-Za-z0-9+/=]{40,}+)++(?:\s++[A-Za-z0-9+/=]++(?=\s++-----))?"
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,128}+:)([^\s@]{1,128}+(?:@[^\s@]{1,64}+(?=@)){0,3})(?=@)")
_URL_TOKEN = re.compile(r"(://)([\w-]{20,256}+)(?=@)")
_LOGIN = re.compile(r"((?<![\w/:])[\w.-]{1,64}+:)([^\s@/]{1,128}+)(?=@tcp\()")
_BEARER = re.compile(r"\b((?:[Bb]earer|Basic) ++)([\w.~+/=-]{8,512}+)")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{2,64}+)(["']?(?:=| ?= |: ?| is | )["'`]?)(?=([^\s"'`&,;()]{1,512}+))""")
_PLACEHOLDER = re.compile(
    rf"<.*|\{{.*|\[.*\]|\$\{{.*|[$%]?[A-Z_-]+%?|\*+|.*(?:{MASK}|\.\.\.|…).*"
    r"|(?i:(?:your|my)[_-]?(?:api|access|auth|secret|token|key|pass)[a-z_-]*|x+"
    r"|pass(?:word|wd)?|pwd?|secret|token|string|none|null|true|false)"
)
_PLACEHOLDER_TOKEN = re.compile(r"(?i:x{8}|your[_-])")
_SECRET_LAST_WORD = re.compile(
    r"\b(?:pass(?:word|wd|phrase|code)?|pwd|secret|credentials?|authorization|cookie|apikey|token|keys?|pat|jwt|pin|auth)$"
)
_may_name_a_credential = re.compile(r"pass|pwd|secret|credential|auth|cookie|key|token|pat\b|jwt|pin\b|sig").search
_PASSWORD = re.compile(r"\b(?:pass(?:word|wd|phrase|code)?|pwd|pin|secret)$")
_WEBHOOK = re.compile(r"(hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[\w/-]{20,200}+")
# The keywords of JSON Schema that hold a value for the parameter, and those that hold schemas by name.
_VALUE_KEYWORDS = ("default", "const", "example", "examples")
_NAMED_SCHEMA_KEYWORDS = ("properties", "$defs", "definitions")


def mask_schema(schema: Any, name: str = "") -> Any:
    """Takes a schema or a tool's annotations. `name` is that of the parameter which the schema describes."""
    if isinstance(schema, str):
        return mask_text(schema)
    if isinstance(schema, list):
        return [mask_schema(item, name) for item in schema]
    if not isinstance(schema, dict):
        return schema
    masked = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMA_KEYWORDS and isinstance(value, dict):
            masked[keyword] = {key: mask_schema(subschema, key) for key, subschema in value.items()}
        elif keyword in _VALUE_KEYWORDS and "enum" not in schema:
            masked[keyword] = _mask_value(value, name)
        elif keyword in ("pattern", "$ref", "required"):
            masked[keyword] = value
        elif isinstance(value, str) and _names_a_credential(keyword[:256]):
            masked[keyword] = _mask_value(value, keyword)
        else:
            masked[keyword] = mask_schema(value, name)
    return masked


def _mask_value(value: Any, name: str) -> Any:
    """Takes a default or an example of the parameter with this name."""
    if isinstance(value, list):
        return [_mask_value(item, name) for item in value]
    if isinstance(value, dict):
        return {mask_text(key): _mask_value(item, key) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    # A short `token` is more often a currency, or a mode, than a credential.
    shortest = 1 if _PASSWORD.search(key_as_words(name[:256])) else 8
    is_placeholder = _PLACEHOLDER.fullmatch(value.removeprefix("Bearer ")[:512])
    if _names_a_credential(name[:256]) and len(value) >= shortest and not is_placeholder:
        return MASK
    if name == "key" and value.isalnum() and _could_be_credential(value, shortest=20):
        return MASK
    return RANDOM_TOKEN.sub(MASK, mask_text(value))


def mask_text(text: str) -> str:
    for token in find_issued(text):
        text = text.replace(token, MASK)
    return _cached_mask_text(text) if len(text) <= 2048 else _mask_text(text)


def _mask_text(text: str) -> str:
    text = KNOWN_TOKEN.sub(lambda token: token[0] if _PLACEHOLDER_TOKEN.search(token[0]) else MASK, text)
    if "-----" in text:
        text = _PRIVATE_KEY.sub(rf"\1 {MASK}", text)
    if "@" in text:
        for pattern in (_URL_PASSWORD, _URL_TOKEN, _LOGIN):
            text = pattern.sub(_masked_password, text)
    if "hooks" in text:
        text = _WEBHOOK.sub(rf"\1{MASK}", text)
    if "earer" in text or "Basic" in text:
        text = _BEARER.sub(lambda match: match[1] + MASK if _could_be_credential(match[2], 8) else match[0], text)
    speaks_of_credentials = _may_name_a_credential(text.lower())
    if speaks_of_credentials or "://" in text:
        # Elsewhere a random word is an example of an id. A very long word is encoded text, which a reviewer must see.
        text = RANDOM_TOKEN.sub(lambda word: MASK if len(word[0]) <= 100 else word[0], text)
    return _mask_assignments(text) if speaks_of_credentials else text


# Most discoveries bring the same texts again.
_cached_mask_text = lru_cache(maxsize=8192)(_mask_text)


def _masked_password(match: re.Match[str]) -> str:
    # In `https://host:8080/@scope`, what looks like a password is a port and a path.
    is_port = re.match(r"\d+(?:[/?#]|$)", match[2]) and "/" in match[2]
    return match[0] if is_port or _PLACEHOLDER.fullmatch(match[2]) else match[1] + MASK


def _mask_assignments(text: str) -> str:
    pieces = []
    copied = 0
    for match in _ASSIGNMENT.finditer(text):
        name, separator, value = match.groups()
        value = value.rstrip(".")
        is_in_query = text.endswith(("?", "&"), 0, match.start())
        if match.start() >= copied and _is_assigned_credential(name, separator, value, is_in_query):
            pieces += [text[copied : match.end()], MASK]
            copied = match.end() + len(value)
    return "".join(pieces) + text[copied:]


def _is_assigned_credential(name: str, separator: str, value: str, is_in_query: bool) -> bool:
    if not _names_a_credential(name) and key_as_words(name) not in ("key", "sig", "signature"):
        return False
    if separator.startswith("=") and (is_in_query or _PASSWORD.search(key_as_words(name))):
        return len(value) >= (4 if is_secret_key(name) else 16) and not _PLACEHOLDER.fullmatch(value)
    is_prose = separator.strip() == "" or not is_secret_key(name)
    return _could_be_credential(value, shortest=20 if is_prose else 7) and "://" not in value


def _names_a_credential(name: str) -> bool:
    """`api_key` names a credential. `auth_type`, `token_limit` and `sort_key` do not."""
    return is_secret_key(name) and _SECRET_LAST_WORD.search(key_as_words(name)) is not None


def _could_be_credential(value: str, shortest: int) -> bool:
    """Whether the value could be a real credential, and is not a word or a placeholder."""
    mixes_letters_and_digits = re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
    return len(value) >= shortest and bool(mixes_letters_and_digits) and not _PLACEHOLDER.fullmatch(value)
