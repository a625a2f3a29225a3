"""Recognises secrets by their key or their form, and masks them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

# The tokens, codes and secrets that authorization servers have issued to this process.
#
# A server can quote them back in an error or a result. They are not in any config, and they change with each refresh,
# so they are kept here for everything that masks text.

# A token is remembered anew at each use, so only those that were replaced long ago are dropped.
_MOST_REMEMBERED = 256
# Masking anything shorter would hide ordinary words.
_SHORTEST = 6

_secrets: dict[str, None] = {}


def remember_issued(*secrets: str | None) -> None:
    for secret in secrets:
        if secret and len(secret) >= _SHORTEST:
            _secrets.pop(secret, None)
            _secrets[secret] = None
    for oldest in list(_secrets)[:-_MOST_REMEMBERED]:
        _secrets.pop(oldest, None)


def find_issued(text: str) -> list[str]:
    """Those that the text holds."""
    return [secret for secret in list(_secrets) if secret in text] if _secrets else []


def all_issued() -> list[str]:
    """For a process that hands its messages to another one to be recorded."""
    return list(_secrets)


MASK = "•••"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SECRET_WORDS = re.compile(
    r"pass(?:word|wd|phrase|code)|secret|credential|cookie|authorization|token\b|apikey"
    r"|\b(?:pwd?|pass|auth|bearer|jwt|otp|pin|cvv|ssn|dsn|signature|sig|creds?|pat)\b"
    r"|\b(?:api|access|private|signing|encryption|master|license|subscription|account|client|ssh|hmac|session"
    r"|app|admin|service|openai|anthropic|stripe) ?keys?\b"
    r"|\b(?:connection string|card number|credit card|mcp session id|jsessionid|phpsessid|url user ?info)\b"
)

TOKEN_PREFIX = (
    r"(?:sk|pk|rk)[-_](?:live|test|proj|ant)[-_]|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|hf_|npm_"
    r"|pypi-|shp(?:at|ss|ca)_|whsec_|ntn_|secret_|lin_api_|dop_v1_|gsk_|xai-|AIza|ya29\.|A[KS]IA"
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,30}KEY-----|\Z)")
_KNOWN_FORMS = (
    r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{4,}+(?:\.[\w-]*+)?"
    rf"|(?<![\w.-])(?:{TOKEN_PREFIX})(?=[\w-]{{0,80}}[0-9A-Z])[\w-]{{12,}}+"
    r"|SG\.[\w-]{16,}+\.[\w-]{16,}+"
    # Telegram's, which follows `bot` in a URL.
    r"|(?:bot)?\d{8,12}+:AA[\w-]{30,}+"
)
# A long unbroken mix of cases and digits. Hex ids and camelCase names are not that.
_RANDOM_FORM = r"(?=[A-Za-z0-9]{32})(?=[a-z0-9]*+[A-Z])(?=[A-Z0-9]*+[a-z])(?=(?:[A-Za-z]*+\d){3})[A-Za-z0-9]++"
# Every form starts a long word. Checking that first is several times faster.
_LONG_WORD = r"(?<![A-Za-z0-9])(?=[\w.:-]{11})"
KNOWN_TOKEN = re.compile(rf"{_LONG_WORD}(?:{_KNOWN_FORMS})", re.ASCII)
RANDOM_TOKEN = re.compile(rf"{_LONG_WORD}{_RANDOM_FORM}", re.ASCII)
_TOKEN = re.compile(rf"{_LONG_WORD}(?:{_KNOWN_FORMS}|{_RANDOM_FORM})", re.ASCII)
# No form is shorter than this, and most text has no word that long.
_has_room_for_a_token = re.compile(r"[\w.-]{15}", re.ASCII).search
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
_DATA_URL = re.compile(r"\b(data:[a-z]{1,20}+/[\w.+;=-]{1,100}+,)[^\s\"')]++")
# A quote ends a URL only where nothing of the URL follows it.
_URL = re.compile(r"""(?<![A-Za-z0-9+])[A-Za-z][A-Za-z0-9+]{0,30}+://(?:[^\s"'<>`\\]|["'](?=\w))++""")
_URL_PARTS = re.compile(r"([^/?#]*://)?([^/?#]*)([^?#]*)(?:\?([^#]*))?", re.DOTALL)
_BROKEN_USER_INFO = re.compile(r"(?<=://)[^/?#:@\[]*+:(?!\d*+(?:[/?#]|$))[^@]*+@")
_QUERY_IN_TEXT = re.compile(r"([?&](?<=\S.)[\w.%\[\]-]{1,64}+=)[^\s&\"']++")
_CURSOR = re.compile(r"[\w+/.~-]++={0,2}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40,}+={0,2}")
# A reference in a config, or the parameter of a route: `${NAME}`, `{id}`, `:id`, `<int:id>`, `(?P<id>\d+)`, `[id]`.
_REFERENCE = re.compile(
    r"\$?\{[^{}]*\}|^[:*][A-Za-z_]+\??$|<[\w:]+>|\(\?P<\w+>[^()]*\)?|\[{1,2}[.A-Za-z_-]++\]{1,2}|^\^|\$$"
)
_READABLE_WORD = re.compile(r"[A-Za-z]{0,24}\d{0,4}|v\d{1,2}[a-z]{0,5}\d?|\d{1,3}[a-z]|[a-z]{1,2}\d{1,2}[a-z]{1,8}")
# Letters and digits by turns, which gives away even a short token.
_SCRAMBLED = re.compile(r"(?:[A-Za-z]*+\d++){3}[A-Za-z\d]*+")
_CAMEL_CASE = re.compile(r"[a-z]{0,15}+(?:[A-Z][a-z]{1,15}+){1,7}(?:ID|URL)?")
_LOWER_CASE_WORDS = re.compile(r"[a-z]{1,12}(?:[-_][a-z]{1,12}){0,4}")
_UNSPEAKABLE = re.compile(r"[b-df-hj-np-tv-xz]{7}")
_ONE_TIME_LINKS = frozenset({"reset", "reset-password", "verify", "confirm", "activate", "invite", "unsubscribe"})
_PAGING = re.compile(r"\b(?:page|paging|pagination|next|continuation|cursor|sync) token\b")


def words_of(key: str) -> str:
    """`apiKey`, `API_KEY` and `api-key` all give `api key`."""
    return " ".join(_WORD.findall(key)).lower()


@lru_cache(maxsize=4096)
def is_secret_key(key: str) -> bool:
    return _SECRET_WORDS.search(_PAGING.sub("", words_of(key))) is not None


def _is_token_like(segment: str) -> bool:
    if len(segment) < 12:
        return len(segment) >= 8 and _SCRAMBLED.fullmatch(segment) is not None
    plain = _REFERENCE.sub("", segment)
    if len(plain) < 12:
        return False
    return not all(map(_is_readable, re.split(r"[-_.:]", plain))) or _TOKEN.search(plain) is not None


def _is_readable(word: str) -> bool:
    if _UNSPEAKABLE.search(word):
        return False
    if _READABLE_WORD.fullmatch(word) and len(re.findall(r"[a-z][A-Z]", word)) <= 3:
        return True
    return _CAMEL_CASE.fullmatch(word) is not None


def _is_secret_after(before: str, segment: str) -> bool:
    if len(segment) < 8 or _REFERENCE.fullmatch(segment):
        return False
    if before in _ONE_TIME_LINKS:
        return len(segment) >= 12 and segment.isalnum()
    # As in `/auth/callback` and `/password/forgotten`.
    is_next_step = before in ("auth", "password") and _LOWER_CASE_WORDS.fullmatch(segment) is not None
    return is_secret_key(before[:64]) and not is_next_step


def safe_path(path: str) -> str:
    """The path with token-like segments masked, and any segment that follows one such as `token`."""
    if len(path) < 8:
        return path
    segments = path.split("/")
    return "/".join(
        MASK if _is_token_like(segment) or _is_secret_after(before, segment) else segment
        for before, segment in zip(["", *segments], segments, strict=False)
    )


def query_names(query: str) -> str:
    pairs = (pair.partition("=") for pair in query.removeprefix("?").split("&") if pair)
    return "&".join(f"{safe_path(name)}={MASK}" if equals else MASK for name, equals, _ in pairs)


def safe_url(url: str) -> str:
    """Origin and path, and the names in the query. No user info, values or fragment."""
    # Past the last `@` there is no user info, and looking for it would be quadratic.
    start, at, rest = url.rpartition("@")
    parts = _URL_PARTS.match(_BROKEN_USER_INFO.sub("", start + at) + rest if at else url)
    assert parts is not None
    scheme, authority, path, query = parts.groups("")
    return scheme + authority.rpartition("@")[2] + safe_path(path) + (query and "?" + query_names(query))


def _mask_assignments(text: str) -> str:
    pieces, done = [], 0
    for key in _ASSIGNED_KEY.finditer(text):
        if key.start() < done or not is_secret_key(key[1]) or _PLACEHOLDER.match(text, key.end()):
            continue
        if value := (_REST_OF_LINE if _WHOLE_LINE_KEY.search(key[1]) else _ASSIGNED_VALUE).match(text, key.end()):
            pieces += [text[done : key.end()], MASK]
            done = value.end()
    return "".join(pieces) + text[done:]


def mask_values(text: str, known: Iterable[str]) -> str:
    """Mask each known value, also where it was URL-encoded, and any OAuth token that this process holds."""
    known = [*known, *find_issued(text)]
    forms = {form for value in known if value for form in (value, quote(value, safe=""), quote_plus(value))}
    for form in sorted(forms, key=len, reverse=True):
        # A value as short as "1" is masked only where it stands alone, or nothing would be left to read.
        text = text.replace(form, MASK) if len(form) > 3 else re.sub(rf"\b{re.escape(form)}\b", MASK, text)
    return text


def mask_tokens(text: str) -> str:
    return _TOKEN.sub(MASK, text) if _has_room_for_a_token(text) else text


def scrub(text: str, known: Iterable[str] = ()) -> str:
    """The text without the known values and without anything that looks like a secret."""
    text = mask_values(text, known) if known or find_issued(text) else text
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
    return mask_tokens(_PRIVATE_KEY.sub(MASK, text) if "-----" in text else text)


def _is_never_kept(key: str, value: Any) -> bool:
    if key in ("data", "blob") and isinstance(value, str):
        return _BASE64.fullmatch(value) is not None
    return key in ("_meta", "headers", "env") or is_secret_key(key[:256])


def _scrub_field(key: str, value: Any, known: Iterable[str]) -> Any:
    if _is_never_kept(key, value):
        return MASK
    if isinstance(value, str) and _is_cursor_key(key[:256]) and _CURSOR.fullmatch(value):
        # A paging cursor looks as random as any secret, and a call cannot be repeated without it.
        return KNOWN_TOKEN.sub(MASK, mask_values(value, known))
    return scrub_value(value, known)


@lru_cache(maxsize=4096)
def _is_cursor_key(key: str) -> bool:
    words = words_of(key)
    return words.endswith("cursor") or _PAGING.search(words) is not None


def scrub_value(value: Any, known: Iterable[str] = ()) -> Any:
    """`scrub` through a JSON value, also masking what its keys mark as secret."""
    if isinstance(value, str):
        text = scrub(value, known)
        # A URL loses its user info and its fragment without a trace. Whoever repeats a call must see that it changed.
        return text if text == value or MASK in text else text + MASK
    if isinstance(value, dict):
        return {scrub(str(key), known): _scrub_field(str(key), item, known) for key, item in value.items()}
    if isinstance(value, bytes):
        return f"bytes({len(value)})"
    if isinstance(value, list | tuple):
        return [scrub_value(item, known) for item in value]
    return value
