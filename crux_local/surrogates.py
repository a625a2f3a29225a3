"""Finds and replaces half an emoji. JavaScript writes such a lone surrogate, and UTF-8 and our parsers refuse it."""

import io
import re

# Matches an escaped backslash or a surrogate pair, which are skipped, or in group 1 a lone surrogate.
_ESCAPE = re.compile(rb"\\\\|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|(\\u(?i:d[89a-f][0-9a-f]{2}))")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def has_surrogate(text: str) -> bool:
    return _SURROGATE.search(text) is not None


def replace_lone_surrogates(json_text: bytes, stand_in: bytes = b"?") -> bytes:
    if b"\\ud" not in json_text and b"\\uD" not in json_text:
        return json_text
    # `re.sub` would hold an object for every escape, and a text can have millions.
    result = io.BytesIO()
    original = memoryview(json_text)
    copied = 0
    for escape in _ESCAPE.finditer(json_text):
        if escape[1]:
            result.write(original[copied : escape.start()])
            result.write(stand_in)
            copied = escape.end()
    if not copied:
        return json_text
    result.write(original[copied:])
    return result.getvalue()
