"""Keeps outside text from acting on a terminal or a Markdown renderer, or hiding from a reader."""

import re

# Controls, format characters, fillers, variation selectors, surrogates and tags.
INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    "\u2028-\u202e\u2060-\u206f\u2800\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
# Models read tag characters as the ASCII that they mirror, and a run of variation selectors can carry any bytes.
# The tags after a black flag only say whose flag it is.
_HIDDEN_MESSAGE = re.compile(
    "(?P<flag>\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f)"
    "|(?P<tags>[\U000e0020-\U000e007e]{2,})"
    "|(?P<selectors>[\ufe00-\ufe0f\U000e0100-\U000e01ef]{4,})"
)
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|#~!&@$]|(?<=\w):(?=//)|(?<=www)\.")


def code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


def visible(text: str) -> str:
    """The text with each invisible character as its code point. Newlines and tabs stay."""
    return INVISIBLE.sub(lambda match: f"⟨{code_point(match[0])}⟩", text.replace("\r\n", "\n"))


def hidden_messages(text: str) -> list[str]:
    """What the text spells in invisible characters."""
    return [_decode_hidden_message(match) for match in _HIDDEN_MESSAGE.finditer(text) if match.lastgroup != "flag"]


def reveal_hidden_messages(text: str) -> str:
    """The text with each hidden message spelled out in its place. This is for a person, never for a model."""

    def reveal(match: re.Match[str]) -> str:
        return match[0] if match.lastgroup == "flag" else f"⟨hidden: {_decode_hidden_message(match)}⟩"

    return _HIDDEN_MESSAGE.sub(reveal, text)


def one_line(text: str) -> str:
    """The `visible` text, with one space in place of each run of white space."""
    return " ".join(visible(text).split())


def escape_markdown(text: str) -> str:
    """One line that renders as itself: no markup, links or mentions."""
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def _decode_hidden_message(match: re.Match[str]) -> str:
    points = [ord(character) for character in match[0]]
    if match.lastgroup == "tags":
        return "".join(chr(point - 0xE0000) for point in points)
    octets = bytes(point - 0xFE00 if point < 0xE0100 else point - 0xE0100 + 16 for point in points)
    return octets.decode(errors="replace")
