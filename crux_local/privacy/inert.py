"""Keeps outside text from acting on a terminal or a Markdown renderer, or hiding from a reader."""

import re

# Controls, format characters, fillers, variation selectors, surrogates and tags.
INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    "\u2028-\u202e\u2060-\u206f\u2800\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|#~!&@$]|(?<=\w):(?=//)|(?<=www)\.")


def code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


def visible(text: str) -> str:
    """The text with each invisible character as its code point. Newlines and tabs stay."""
    return INVISIBLE.sub(lambda match: f"⟨{code_point(match[0])}⟩", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(visible(text).split())


def markdown(text: str) -> str:
    """One line that renders as itself: no markup, links or mentions."""
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))
