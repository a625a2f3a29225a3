"""Masks the data that finds its way into names: of spans, of attributes, of routes and of files."""

import ipaddress
import re
from collections.abc import Iterable

from crux_local.privacy.escaping import one_line
from crux_local.privacy.safe_keys import FIELD_WORDS
from crux_local.privacy.secrets import MASK, mask_tokens, mask_values, safe_path, safe_url, scrub

LONGEST_NAME = 256

# The domain must end in letters, so that `package@1.2.3` and `model@20240620` are not addresses.
_EMAIL = re.compile(r"(?<![\w.%+'-])[\w.%+'-]+?(?:@|%40)(?:[\w-]++\.)+[^\W\d_]{2,}")
_IP_ADDRESS = re.compile(
    r"(?<!\w)(?<!\d\.)(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)|(?<![\w:])(?:[\da-fA-F]{0,4}:){2,7}[\da-fA-F]{1,4}\b"
)
# Nine digits or more, as in a phone, card or social security number. A date or a model's version does not match.
_LONG_NUMBER = re.compile(r"(?<![\w.-])(?!\d{4}-\d\d-\d\d(?!\d))[+(]?\d(?:[ ()-]{0,2}\d){8,}+")
# Dots join the parts of a version too, so only the grouping of a phone number counts.
_DOTTED_PHONE = re.compile(r"(?<![\w.])(?:\+?\d{1,3}\.)?\d{3}\.\d{3}\.\d{4}(?!\w|\.\d)")
# An id can be any run of digits, so this takes only what is written as a phone or social security number.
_is_phone_number = re.compile(r"(?:\w++:)?\+\d[\d ()-]{8,}+|\d{3}-\d{2,3}-\d{4}").fullmatch
_MAC_ADDRESS = re.compile(r"(?<![\w:])(?:[\da-fA-F]{2}:){5}[\da-fA-F]{2}(?![\w:])")
# Within a log message: capitalised words in a row, as in a person's name or a street, and a number such as a code.
_NAMED_IN_MESSAGE = re.compile(r"\b[A-Z][a-z]++(?: [A-Z][a-z]++)++\b|(?<= )\d{6,}+(?![\w-]|\.\d)")
# A quote inside a word is an apostrophe. A literal that was cut short runs to the end.
_LITERAL = re.compile(
    r"""(?:(?<!\w)|(?<=\b[ENXbrux]))(['"`]).*?(?:\1(?![\w'"`])|$)|\u201c.*?(?:\u201d|$)|\u2018.*?(?:\u2019(?!\w)|$)"""
    r"|\$\$.*?(?:\$\$|$)"
)
_ASSIGNED = re.compile(rf"""(?<=\w=)(?!\d{{1,4}}\b|['"`?$]|{MASK})[^\s,;&)]++""")
# A UUID, or a long run of letters with digits scattered among them.
_RANDOM_ID = re.compile(
    r"(?<![A-Za-z0-9])(?:[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}"
    r"|(?=[A-Za-z0-9]{16})(?=(?:[A-Za-z]*+\d){3})[A-Za-z0-9]++"
    r"|(?=[A-Za-z0-9]{12})(?=(?:[A-Za-z]*+\d++){3})[A-Za-z0-9]++)"
)
# A path begins with a slash or a host. Some frameworks leave out both, so after an HTTP method any word is one.
_PATH = re.compile(
    r"(?<![^\s(=:])/(?!/)\S++|(?<!\S)[\w-]++(?:\.[\w-]++)++(?::\d++)?/\S++"
    r"|^(?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) (?!\w+://)\S++"
)
# In a URL, the segment after one of these words names a person, unless it is a small number or a common word.
_PERSON = re.compile(
    r"(/(?:u|[Uu]sers?|people|customers?|members?|patients?|profiles?|employees?|home(?=/[^/?]++/))/|/~)"
    r"(?!(?:me|\d{1,6})(?:[/?]|$))([^/?]++)"
)
_COMMON_PAGES = FIELD_WORDS | {"login", "logout", "signin", "signup", "register", "profile", "settings", "dashboard"}
_ENCODED_SEGMENT = re.compile(r"(?<=/)[^/?%]*+%[^/?]*+")
_HOME = re.compile(r"(?<![^\s(=/:])(?:(?:/var|/usr)?/home|(?:/mnt/[a-z])?/Users|[A-Za-z]:[\\/]Users)[\\/][^\\/]++")
_starts_with_method = re.compile(r"(?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) /").match
# A parameter of a route, as in `{id}`, `:id`, `<int:id>`, `[id]` and `*rest`.
_PARAMETER = re.compile(r"[{:<\[*]")
# A part of a key that has a space or a long number in it is data.
_KEY_DATA = re.compile(r"[^.]*?(?:\s|\d{5}|\d{3}-\d)[^.]*+")
_could_name_a_tool = re.compile(r"[\w./:-]{0,128}").fullmatch

# Most names hold none of the above, which these patterns find out far more quickly.
_reads_as_a_sentence = re.compile(r" [a-z]").search
_has_digit = re.compile(r"\d").search
_has_quote = re.compile("['\"`$\u201c\u2018]").search
_has_nine_digits = re.compile(r"\d(?:[ ()-]{0,2}\d){8}").search
_has_long_word = re.compile(r"[\w-]{12}", re.ASCII).search


def without_secrets(text: str) -> str:
    """One short line with any secret masked, for a name that its author chose."""
    return _scrubbed_first_line(text)[:LONGEST_NAME]


def safe_label(text: str) -> str:
    """The name of a service, a tool or a model: one short line without secrets, addresses or a home folder."""
    label = _without_home(_without_emails(_scrubbed_first_line(text)))
    return MASK if _is_phone_number(label) else label[:LONGEST_NAME]


def safe_sentences(text: str) -> str:
    """Text that code wrote for a person, and that may have had an address put into it."""
    return _without_emails(scrub(text))


def safe_span_name(text: str) -> str:
    """Instrumentations make the names of spans and events from paths, SQL and log messages."""
    name = _without_emails(_scrubbed_first_line(text))
    if _has_quote(name):
        name = _LITERAL.sub(_masked_literal, name)
    if "=" in name:
        name = _ASSIGNED.sub(MASK, name)
    name = _without_home(name)
    if "/" in name:
        name = _PATH.sub(_masked_path, name)
    if _has_digit(name):
        name = _without_long_numbers(_without_ids(name))
    return name[:LONGEST_NAME]


def safe_event_name(text: str) -> str:
    """A bridge from a logging library names each event with its whole message."""
    name = safe_span_name(text)
    return _NAMED_IN_MESSAGE.sub(MASK, name) if _reads_as_a_sentence(name) else name


def safe_key(key: str) -> str:
    """A flattened map puts its keys, which are data, into the attribute's own: `roles.ada@example.com`."""
    label = safe_label(key)
    if _has_digit(label):
        label = _without_ids(label)
    return ".".join(MASK if _KEY_DATA.fullmatch(part) else part for part in label.split("."))


def safe_address(url: str) -> str:
    """A URL without credentials or query values, and without the personal data that shows in its path."""
    address = safe_url(url)
    # A host can be a token, and a path can have parameters of its own, as in `/cart;jsessionid=1`.
    address = scrub(address) if "=" in address.partition("?")[0] else mask_tokens(address)
    if "%" in address:
        address = _ENCODED_SEGMENT.sub(MASK, address)
    if address.startswith("file:"):
        address = _HOME.sub("/~", address)
    address = _PERSON.sub(_masked_person, address)
    return _without_long_numbers(_without_emails(address))[:LONGEST_NAME]


def safe_route(route: str) -> str:
    """The app's author wrote a route, but a sender that knows no route may give the request's own path instead."""
    segments = _without_emails(_scrubbed_first_line(route))[:LONGEST_NAME].split("/")
    return "/".join(safe_span_name(f"/{each}")[1:] if _has_digit(each) else each for each in segments)


def without_parameters(address: str, route: str) -> str:
    """Masks what a URL or a path has in place of the route's parameters. A small number names nobody, and stays."""
    if not _PARAMETER.search(route):
        return address
    parts = route.strip("/").split("/")
    path, question_mark, query = address.partition("?")
    segments = path.split("/")
    # An application can be mounted under a prefix, so the route begins where its first part is found.
    first = 3 if "://" in path else 1
    if parts[0] in segments[first:]:
        first = segments.index(parts[0], first)
    for place in range(first, len(segments)):
        segment = segments[place]
        is_small_number = segment.isdigit() and len(segment) < 7
        if segment and segment not in parts and not is_small_number:
            segments[place] = MASK
    return "/".join(segments) + question_mark + query


def safe_unlisted_name(name: str) -> str:
    """A called name that matches no tool is whatever the model wrote, so all that could be data is masked."""
    return safe_path(safe_span_name(name)) if _could_name_a_tool(name) else MASK


def safe_method_name(method: str) -> str:
    """A client or a server can send any text as a JSON-RPC method, so only what looks like a method is kept."""
    return method if re.fullmatch(r"[A-Za-z_$/]{1,64}", method) else "request"


def safe_reported_name(value: object, private_values: Iterable[str]) -> str | None:
    """For the name or version that a client or a server gives for itself. Returns None if it is not text."""
    if not isinstance(value, str):
        return None
    # Short configured values are everyday words, such as a package's name, that a server also goes by.
    long_values = [each for each in private_values if len(each) >= 16]
    return one_line(mask_values(value, long_values)[:1024])[:128]


def _without_emails(text: str) -> str:
    return _EMAIL.sub(MASK, text) if "@" in text or "%40" in text else text


def _masked_literal(match: re.Match[str]) -> str:
    quote = match[1] or ""
    return quote + MASK + quote


def _masked_ip(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    return match[0] if address.is_loopback or address.is_unspecified else MASK


def _masked_person(match: re.Match[str]) -> str:
    names_nobody = match[2].lower() in _COMMON_PAGES or _PARAMETER.match(match[2])
    return match[0] if names_nobody else match[1] + MASK


def _without_home(text: str) -> str:
    """A home folder carries its owner's name. In `GET /home/news` there is no folder."""
    may_have_folder = ("home" in text or "Users" in text) and not _starts_with_method(text)
    return _HOME.sub("~", text) if may_have_folder else text


def _masked_path(match: re.Match[str]) -> str:
    method, space, path = match[0].rpartition(" ")
    return method + space + _PERSON.sub(_masked_person, safe_path(path))


def _without_ids(text: str) -> str:
    if _has_long_word(text):
        text = _RANDOM_ID.sub(MASK, text)
    if text.count(".") >= 3 or text.count(":") >= 2:
        text = _MAC_ADDRESS.sub(MASK, _IP_ADDRESS.sub(_masked_ip, text))
    return text


def _without_long_numbers(text: str) -> str:
    if text.count(".") >= 2:
        text = _DOTTED_PHONE.sub(MASK, text)
    return _LONG_NUMBER.sub(MASK, text) if _has_nine_digits(text) else text


def _scrubbed_first_line(text: str) -> str:
    # SQLite takes a NUL for the end of the text.
    return scrub(text[: 8 * LONGEST_NAME]).partition("\n")[0].replace("\0", "\ufffd")
