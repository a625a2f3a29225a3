"""JavaScript writes half an emoji as a lone surrogate, which nothing downstream can parse or encode."""

import re

# An escaped backslash, a surrogate pair, or half of one.
_ESCAPE = re.compile(rb"\\\\|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|(\\u(?i:d[89a-f][0-9a-f]{2}))")


def mended(json_text: bytes, stand_in: bytes = b"?") -> bytes:
    if b"\\ud" not in json_text and b"\\uD" not in json_text:
        return json_text
    return _ESCAPE.sub(lambda escape: stand_in if escape[1] else escape[0], json_text)
