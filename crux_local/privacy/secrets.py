"""Recognises secrets by their key, their form or their place in text, and masks them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "•••"

# Keys that mark their value as a secret.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SECRET_WORDS = re.compile(
    r"pass(?:word|wd|phrase|code)|secret|credential|cookie|authorization|token\b|apikey"
    r"|\b(?:pwd?|pass|auth|bearer|jwt|otp|pin|cvv|ssn|dsn|signature|sig|creds?|pat)\b"
    r"|\b(?:api|access|private|signing|encryption|master|license|subscription|account|client|ssh|hmac|session"
    r"|app|admin|service|openai|anthropic|stripe) ?keys?\b"
    r"|\b(?:connection string|card number|credit card|mcp session id|jsessionid|phpsessid|url user ?info)\b"
)
_PAGING = re.compile(r"\b(?:page|paging|pagination|next|continuation|cursor|sync) token\b")

# Secrets that have a form of their own.
TOKEN_PREFIX = (
    r"(?:sk|pk|rk)[-_](?:live|test|proj|ant)[-_]|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|hf_|npm_"
    r"|pypi-|shp(?:at|ss|ca)_|whsec_|ntn_|secret_|lin_api_|dop_v1_|gsk_|xai-|AIza|ya29\.|A[KS]IA"
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,30}KEY-----|\Z)")
_KNOWN_FORMS = (
    r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{4,}+(?:\.[\w-]*+)?"
    rf"|(?<![\w.-])(?:{TOKEN_PREFIX})(?=[\w-]{{0,80}}[0-9A-Z])[\w-]{{12,}}+"
    r"|SG\.[\w-]{16,}+\.[\w-]{16,}+"
    # Telegram's token, which follows `bot` in a URL.
    r"|(?:bot)?\d{8,12}+:AA[\w-]{30,}+"
)
# A long unbroken mix of cases and digits. Hex ids and camelCase names do not match.
_RANDOM_FORM = r"(?=[A-Za-z0-9]{32})(?=[a-z0-9]*+[A-Z])(?=[A-Z0-9]*+[a-z])(?=(?:[A-Za-z]*+\d){3})[A-Za-z0-9]++"
# Every form starts a long word. Checking that first is several times faster.
_LONG_WORD = r"(?<![A-Za-z0-9])(?=[\w.:-]{11})"
KNOWN_TOKEN = re.compile(rf"{_LONG_WORD}(?:{_KNOWN_FORMS})", re.ASCII)
RANDOM_TOKEN = re.compile(rf"{_LONG_WORD}{_RANDOM_FORM}", re.ASCII)
_TOKEN = re.compile(rf"{_LONG_WORD}(?:{_KNOWN_FORMS}|{_RANDOM_FORM})", re.ASCII)
# No form is shorter than this, and most text has no word that long.
_has_room_for_a_token = re.compile(r"(?<![\w.-])[\w.-]{15}", re.ASCII).search

# Secrets that are known by their place in text.
_CREDENTIAL = re.compile(r"\b((?i:bearer)|Basic)\s++(?![a-z]{1,14}\b(?![-_.=]\w))[\w.~+/=-]{6,}+")
_ASSIGNED_KEY = re.compile(r"""(?<![\w.-])([\w.-]{2,64}+)\\?["']?[ \t]{0,3}(?:=>|[=:]|%3[Dd])[ \t]{0,3}""")
_QUOTED = r"""b?\\?"(?:[^"\n\\]|\\"(?=[^\s,}\]])|\\(?!"))*+\\?"?|b?'[^'\n]*+'?"""
_ASSIGNED_VALUE = re.compile(rf"""{_QUOTED}|(?:(?i:bearer|basic|token) +)?(?:[^\s,;&"'}}]|,(?=[^\s"']))++""")
# These headers hold several words or pairs, and any of them can be the secret.
_WHOLE_LINE_KEY = re.compile(r"(?:cookie|authorization)\Z", re.IGNORECASE)
_REST_OF_LINE = re.compile(rf"""{_QUOTED}|(?:=\\?"[^"\n]*+"|[^\n"'])++""")
_PLACEHOLDER = re.compile(r'"(?:Bearer )?<(?:token|key)>"')
_ELEMENT = re.compile(r"<([\w:.-]{2,64}+)>[^<]++(?=</)")
_FLAG = re.compile(r"(?<![\w-])(--[\w-]{2,64}+) +(?!-)(\S++)")
_LOGIN_FLAG = re.compile(r"""(?<!\S)((?:-u|--user) +["']?[^\s:]{1,64}+:)\S++""")
# User info in an address that has no scheme, as in a database's DSN.
_LOGIN = re.compile(r"""(?<![^\s"'=(/])(?!mailto:)[\w.%-]{1,64}+:[^\s@/"']{1,128}+@(?!sha256:)(?=[\w\[])""")
_ORACLE_LOGIN = re.compile(r"(?<=jdbc:oracle:)(\w{1,8}+:)[^\s@]{1,200}+(?=@)")

# URLs.
_DATA_URL = re.compile(r"\b(data:[a-z]{1,20}+/[\w.+;=-]{1,100}+,)[^\s\"')]++")
# A quote ends a URL only where nothing of the URL follows it.
_URL = re.compile(r"""(?<![A-Za-z0-9+])[A-Za-z][A-Za-z0-9+]{0,30}+://(?:[^\s"'<>`\\]|["'](?=\w))++""")
_URL_PARTS = re.compile(r"([^/?#]*://)?([^/?#]*)([^?#]*)(?:\?([^#]*))?", re.DOTALL)
_BROKEN_USER_INFO = re.compile(r"(?<=://)[^/?#:@\[]*+:(?!\d*+(?:[/?#]|$))[^@]*+@")
_QUERY_IN_TEXT = re.compile(r"([?&](?<=\S.)[\w.%\[\]-]{1,64}+=)[^\s&\"']++")

# The values of fields in JSON.
_CURSOR = re.compile(r"[\w+/.~-]++={0,2}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40,}+={0,2}")

# The segments of a path.
# A reference in a config, or the parameter of a route: `${NAME}`, `{id}`, `:id`, `<int:id>`, `(?P<id>\d+)`, `[id]`.
_REFERENCE = re.compile(
    r"\$?\{[^{}]*\}|^[:*][A-Za-z_]+\??$|<[\w:]+>|\(\?P<\w+>[^()]*\)?|\[{1,2}[.A-Za-z_-]++\]{1,2}|^\^|\$$"
)
_READABLE_WORD = re.compile(r"[A-Za-z]{0,24}\d{0,4}|v\d{1,2}[a-z]{0,5}\d?|\d{1,3}[a-z]|[a-z]{1,2}\d{1,2}[a-z]{1,8}")
# Letters and digits by turns, which give away even a short token.
_SCRAMBLED = re.compile(r"(?:[A-Za-z]*+\d++){3}[A-Za-z\d]*+")
_WORD_SEPARATOR = re.compile(r"[-_.:]")
_CHANGE_OF_CASE = re.compile(r"[a-z][A-Z]")
_CAMEL_CASE = re.compile(r"[a-z]{0,15}+(?:[A-Z][a-z]{1,15}+){1,7}(?:ID|URL)?")
_LOWER_CASE_WORDS = re.compile(r"[a-z]{1,12}(?:[-_][a-z]{1,12}){0,4}")
_MANY_CONSONANTS = re.compile(r"[b-df-hj-np-tv-xz]{7}")
_ONE_TIME_LINKS = frozenset({"reset", "reset-password", "verify", "confirm", "activate", "invite", "unsubscribe"})
_SHORTEST_SECRET_SEGMENT = 8

# The tokens, codes and secrets that authorization servers have issued to this process, with the last used at the end.
# A server can quote them back in an error or a result. They are in no config, and they change with each refresh.
_issued: dict[str, None] = {}
_MOST_ISSUED_REMEMBERED = 256
# Masking anything shorter would hide ordinary words.
_SHORTEST_ISSUED = 6


def scrub(text: str, known: Iterable[str] = ()) -> str:
    """The text without the known values and without anything that looks like a secret."""
    if known or _issued:
        text = mask_values(text, known)
    # Looking for a few characters is far quicker than running the pattern that needs them.
    if "://" in text:
        text = _URL.sub(lambda url: safe_url(url[0]), text)
    if "@" in text and ":" in text:
        text = _LOGIN.sub(f"{MASK}@", _ORACLE_LOGIN.sub(rf"\1{MASK}", text))
    if "data:" in text:
        text = _DATA_URL.sub(rf"\1{MASK}", text)
    if "</" in text:
        text = _ELEMENT.sub(lambda tag: f"<{tag[1]}>{MASK}" if is_secret_key(tag[1]) else tag[0], text)
    if "-u" in text:
        text = _LOGIN_FLAG.sub(rf"\1{MASK}", text)
    if "=" in text:
        text = _QUERY_IN_TEXT.sub(lambda pair: pair[1] + MASK, text)
    if "=" in text or ":" in text or "%3" in text:
        text = _mask_assignments(text)
    if "--" in text:
        text = _FLAG.sub(lambda flag: f"{flag[1]} {MASK}" if is_secret_key(flag[1]) else flag[0], text)
    if "earer" in text or "Basic" in text or "EARER" in text:
        text = _CREDENTIAL.sub(rf"\1 {MASK}", text)
    if "-----" in text:
        text = _PRIVATE_KEY.sub(MASK, text)
    return mask_tokens(text)


def mask_tokens(text: str) -> str:
    return _TOKEN.sub(MASK, text) if _has_room_for_a_token(text) else text


def mask_values(text: str, known: Iterable[str]) -> str:
    """Masks each known value, also where it was URL-encoded, and any OAuth token that this process holds."""
    values = frozenset(known)
    issued = find_issued(text)
    for form in _forms_to_mask(values.union(issued) if issued else values):
        if form in text:
            # A value as short as "1" is masked only where it stands alone, or nothing would be left to read.
            text = text.replace(form, MASK) if len(form) > 3 else re.sub(rf"\b{re.escape(form)}\b", MASK, text)
    return text


@lru_cache(maxsize=32)
def _forms_to_mask(values: frozenset[str]) -> list[str]:
    """Each value as it is and URL-encoded. The longest come first, so that no part of one is left unmasked."""
    forms = {form for value in values if value for form in (value, quote(value, safe=""), quote_plus(value))}
    return sorted(forms, key=len, reverse=True)


def _mask_assignments(text: str) -> str:
    """Masks the value in `password=...`, `"secret": "..."` and their like."""
    pieces = []
    copied = 0
    for key in _ASSIGNED_KEY.finditer(text):
        if key.start() < copied or not is_secret_key(key[1]) or _PLACEHOLDER.match(text, key.end()):
            continue
        pattern = _REST_OF_LINE if _WHOLE_LINE_KEY.search(key[1]) else _ASSIGNED_VALUE
        value = pattern.match(text, key.end())
        if value:
            pieces += [text[copied : key.end()], MASK]
            copied = value.end()
    return "".join(pieces) + text[copied:]


def scrub_value(value: Any, known: Iterable[str] = ()) -> Any:
    """Applies `scrub` throughout a JSON value, and also masks what its keys mark as secret."""
    return _scrub_value(value, frozenset(known), {})


def _scrub_value(value: Any, known: frozenset[str], scrubbed_keys: dict[str, str]) -> Any:
    """The objects in an array have the same keys, so each key is scrubbed once and then kept in `scrubbed_keys`."""
    if isinstance(value, str):
        text = scrub(value, known)
        # A URL loses its user info and its fragment without a trace. Whoever repeats a call must see that it changed.
        return text if text == value or MASK in text else text + MASK
    if isinstance(value, dict):
        fields = {}
        for given_key, item in value.items():
            key = str(given_key)
            if key not in scrubbed_keys:
                scrubbed_keys[key] = scrub(key, known)
            fields[scrubbed_keys[key]] = _scrub_field(key, item, known, scrubbed_keys)
        return fields
    if isinstance(value, bytes):
        return f"bytes({len(value)})"
    if isinstance(value, list | tuple):
        return [_scrub_value(item, known, scrubbed_keys) for item in value]
    return value


def _scrub_field(key: str, value: Any, known: frozenset[str], scrubbed_keys: dict[str, str]) -> Any:
    if _is_never_kept(key, value):
        return MASK
    if isinstance(value, str) and _is_cursor_key(key[:256]) and _CURSOR.fullmatch(value):
        # A paging cursor looks as random as any secret, and a call cannot be repeated without it.
        return KNOWN_TOKEN.sub(MASK, mask_values(value, known))
    return _scrub_value(value, known, scrubbed_keys)


def _is_never_kept(key: str, value: Any) -> bool:
    if key in ("data", "blob") and isinstance(value, str):
        return _BASE64.fullmatch(value) is not None
    return key in ("_meta", "headers", "env") or is_secret_key(key[:256])


@lru_cache(maxsize=4096)
def _is_cursor_key(key: str) -> bool:
    words = key_as_words(key)
    return words.endswith("cursor") or _PAGING.search(words) is not None


@lru_cache(maxsize=4096)
def is_secret_key(key: str) -> bool:
    return _SECRET_WORDS.search(_PAGING.sub("", key_as_words(key))) is not None


def key_as_words(key: str) -> str:
    """`apiKey`, `API_KEY` and `api-key` all give `api key`."""
    return " ".join(_WORD.findall(key)).lower()


def safe_url(url: str) -> str:
    """The URL's origin, its path and the names in its query, without user info, query values or fragment."""
    if "@" in url:
        # Past the last `@` there is no user info, and looking for it there would take quadratic time.
        end = url.rindex("@") + 1
        url = _BROKEN_USER_INFO.sub("", url[:end]) + url[end:]
    parts = _URL_PARTS.match(url)
    assert parts is not None
    scheme, authority, path, query = parts.groups("")
    address = scheme + authority.rpartition("@")[2] + safe_path(path)
    return f"{address}?{mask_query_values(query)}" if query else address


def mask_query_values(query: str) -> str:
    pairs = []
    for pair in query.removeprefix("?").split("&"):
        name, equals, _ = pair.partition("=")
        if equals:
            pairs.append(f"{safe_path(name)}={MASK}")
        elif name:
            pairs.append(MASK)
    return "&".join(pairs)


def safe_path(path: str) -> str:
    """The path with token-like segments masked, and any segment that follows one such as `token`."""
    if len(path) < _SHORTEST_SECRET_SEGMENT:
        return path
    segments = []
    previous = ""
    for segment in path.split("/"):
        is_long = len(segment) >= _SHORTEST_SECRET_SEGMENT
        is_secret = is_long and (_is_token_like(segment) or _is_secret_after(previous, segment))
        segments.append(MASK if is_secret else segment)
        previous = segment
    return "/".join(segments)


def _is_token_like(segment: str) -> bool:
    if len(segment) < 12:
        return _SCRAMBLED.fullmatch(segment) is not None
    plain = _REFERENCE.sub("", segment)
    if len(plain) < 12:
        return False
    return not all(map(_is_readable, _WORD_SEPARATOR.split(plain))) or _TOKEN.search(plain) is not None


def _is_readable(word: str) -> bool:
    if _MANY_CONSONANTS.search(word):
        return False
    if _READABLE_WORD.fullmatch(word) and len(_CHANGE_OF_CASE.findall(word)) <= 3:
        return True
    return _CAMEL_CASE.fullmatch(word) is not None


def _is_secret_after(previous: str, segment: str) -> bool:
    if previous in _ONE_TIME_LINKS:
        return len(segment) >= 12 and segment.isalnum()
    if not is_secret_key(previous[:64]) or _REFERENCE.fullmatch(segment):
        return False
    # In `/auth/callback` and `/password/forgotten`, the second segment names a page.
    is_page = previous in ("auth", "password") and _LOWER_CASE_WORDS.fullmatch(segment) is not None
    return not is_page


def remember_issued(*secrets: str | None) -> None:
    """A token is remembered anew at each use, so only tokens that were replaced long ago are forgotten."""
    for secret in secrets:
        if secret and len(secret) >= _SHORTEST_ISSUED:
            _issued.pop(secret, None)
            _issued[secret] = None
    for oldest in list(_issued)[:-_MOST_ISSUED_REMEMBERED]:
        _issued.pop(oldest, None)


def find_issued(text: str) -> list[str]:
    """The issued secrets that the text holds."""
    return [secret for secret in list(_issued) if secret in text] if _issued else []


def all_issued() -> list[str]:
    """For a process that hands its messages to another process, which must mask the same secrets."""
    return list(_issued)
