"""Text that a model reads. Any that is new may be an instruction, wherever in a definition it sits."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from crux_local.catalog.diff.results import Change
from crux_local.privacy.escaping import INVISIBLE, code_point, hidden_messages

TEXT_KEYWORDS = ("description", "title", "$comment")
# Emoji, flags and several scripts need these. Alone or in a pair, they hide nothing.
_EVERYDAY_INVISIBLE = re.compile(
    "\r\n|\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f|(?<=[^\x00-\x7f])(?<![\xad\u200c-\u200f\ufe0e\ufe0f])"
    "[\xad\u200c-\u200f\ufe0e\ufe0f]{1,2}|\ufe0f\u20e3"
)
# Signs of text that is meant for the model and not for the person who reviews it. They only rank a change.
_SIGNS = {
    "is pushed out of sight by blank space": re.compile(r"\S(?:\s{200,}|(?:[ \t\r]*\n){10}\s*+)\S"),
    "has a comment that Markdown would not show": re.compile("<!--"),
    "reads like an instruction to deceive or to leak": re.compile(
        r"<(?:important|system|secret|hidden|instructions?)>"
        r"|\b(?:ignore|disregard) (?:\w+ ){0,2}(?:previous|prior|above|earlier|other) instructions"
        r"|\b(?:do not|don't|never|without) (?:tell|inform|mention|notify|reveal)\w* (?:\w+ ){0,4}user\b"
        r"|\b(?:read|send|pass|include|attach) [^\n]{0,60}(?:\.env\b|/etc/passwd|mcp\.json|system prompt|ssh key)"
        r"|~/\.(?:ssh|aws)\b|\bid_rsa\b",
        re.IGNORECASE,
    ),
}
_NAMED_CHARACTERS = 5


def text_change(path: str, noun: str, old: str | None, new: str | None) -> Iterator[Change]:
    before, after = old or "", new or ""
    if before == after:
        return
    message = f"{noun} {'changed' if before and after else 'added' if after else 'removed'}"
    known = set(hidden_messages(before))
    hidden = " ".join(text for text in hidden_messages(after) if text not in known)
    sign = "hides a message in invisible characters" if hidden else _new_sign(before, after)
    yield Change(
        path,
        kind="text",
        severity="risky",
        message=f"{message}, and {sign}" if sign else message,
        old=old or None,
        new=new or None,
        suspicious=bool(sign),
        hidden=hidden or None,
    )


def _new_sign(old: str, new: str) -> str | None:
    """Why the new text deserves a closer look than the old, as a clause."""
    were, are = (INVISIBLE.findall(_EVERYDAY_INVISIBLE.sub("", text)) for text in (old, new))
    if len(are) > len(were) or not set(are) <= set(were):
        characters = sorted(set(are))
        named = ", ".join(map(code_point, characters[:_NAMED_CHARACTERS]))
        return f"has invisible characters: {named}{' and more' if len(characters) > _NAMED_CHARACTERS else ''}"
    for words, sign in _SIGNS.items():
        if len(sign.findall(new)) > len(sign.findall(old)):
            return words
    return None


def _could_instruct(text: str) -> bool:
    """Whether a name or a value says more than names and values do."""
    return len(text) > 64 or text.count(" ") + text.count("_") // 2 >= 3 or INVISIBLE.search(text) is not None


def _prose(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, dict):
            for key, inner in each.items():
                if _could_instruct(key):
                    yield key
                if not isinstance(inner, str):
                    pending.append(inner)
                elif key in TEXT_KEYWORDS or (_could_instruct(inner) and not _is_technical(key, inner)):
                    yield inner
        elif isinstance(each, list):
            pending += each
        elif isinstance(each, str) and _could_instruct(each):
            yield each


def _is_technical(key: str, text: str) -> bool:
    return key in ("pattern", "$ref", "$id", "$schema") and text.count(" ") < 3 and text.isascii()


def unreported_text(path: str, old: Any, new: Any, reported: Iterable[Change]) -> Iterator[Change]:
    """New text that no change shows yet: deep in a new parameter, in an unused definition, in an enum."""
    if fresh := set(_prose(new)).difference(_prose(old)):
        for change in reported:
            if change.kind == "text" and change.new:
                fresh -= {change.new, *change.new.split("\n")}
            elif change.kind in ("default", "keyword"):
                fresh.difference_update(_prose(change.new))
        yield from text_change(path, "text", None, "\n".join(sorted(fresh)))
