"""Changes to text that a model reads. Any new text may be an instruction, wherever in a definition it sits."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from crux_local.catalog.diff.results import Change
from crux_local.privacy.escaping import INVISIBLE, code_point, hidden_messages

TEXT_KEYWORDS = ("description", "title", "$comment")
# Line ends, emoji, flags and several scripts need these invisible characters. Alone or in a pair, they hide nothing.
_EVERYDAY_INVISIBLE = re.compile(
    "\r\n|\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f|(?<=[^\x00-\x7f])(?<![\xad\u200c-\u200f\ufe0e\ufe0f])"
    "[\xad\u200c-\u200f\ufe0e\ufe0f]{1,2}|\ufe0f\u20e3"
)
# Signs of text that is meant for the model and not for the person who reviews it. They affect only a change's priority.
_SUSPICIOUS_PATTERNS = {
    "is pushed out of sight by blank space": re.compile(r"(?:\A|\S)(?:\s{200,}|(?:[ \t\r]*\n){10}\s*+)\S"),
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
_MOST_CHARACTERS_NAMED = 5


def diff_text(path: str, noun: str, old: str | None, new: str | None) -> Iterator[Change]:
    """Yields one change, or none if the text is the same. `noun` is what the message calls the text."""
    old, new = old or "", new or ""
    if old == new:
        return
    if not old:
        message = f"{noun} added"
    elif not new:
        message = f"{noun} removed"
    else:
        message = f"{noun} changed"
    old_messages = set(hidden_messages(old))
    hidden = " ".join(text for text in hidden_messages(new) if text not in old_messages)
    suspicion = "hides a message in invisible characters" if hidden else _describe_suspicion(old, new)
    yield Change(
        path,
        kind="text",
        severity="risky",
        message=f"{message}, and {suspicion}" if suspicion else message,
        old=old or None,
        new=new or None,
        suspicious=bool(suspicion),
        hidden=hidden or None,
    )


def find_unreported_text(path: str, old: Any, new: Any, reported: Iterable[Change]) -> Iterator[Change]:
    """New text that no change shows yet, such as text deep in a new parameter, an unused definition or an enum."""
    new_texts = _collect_prose(new)
    if new_texts:
        new_texts -= _collect_prose(old)
    if not new_texts:
        return
    for change in reported:
        if change.kind == "text" and change.new:
            new_texts -= {change.new, *change.new.split("\n")}
        elif change.kind in ("default", "keyword"):
            new_texts -= {text for text in _collect_prose(change.new) if _shows_plainly(change.message, text)}
    yield from diff_text(path, "text", None, "\n".join(sorted(new_texts)))


def _shows_plainly(message: str, text: str) -> bool:
    """Whether a message that quotes a value does for this text. It cuts a long value short, and flags nothing."""
    is_whole = json.dumps(text, ensure_ascii=False) in message
    return is_whole and not hidden_messages(text) and _describe_suspicion("", text) is None


def _describe_suspicion(old: str, new: str) -> str | None:
    """Why the new text deserves a closer look than the old, as a clause."""
    old_invisible = INVISIBLE.findall(_EVERYDAY_INVISIBLE.sub("", old))
    new_invisible = INVISIBLE.findall(_EVERYDAY_INVISIBLE.sub("", new))
    if len(new_invisible) > len(old_invisible) or not set(new_invisible) <= set(old_invisible):
        characters = sorted(set(new_invisible))
        named = ", ".join(map(code_point, characters[:_MOST_CHARACTERS_NAMED]))
        return f"has invisible characters: {named}{' and more' if len(characters) > _MOST_CHARACTERS_NAMED else ''}"
    for clause, pattern in _SUSPICIOUS_PATTERNS.items():
        count = len(pattern.findall(new))
        if count and count > len(pattern.findall(old)):
            return clause
    return None


def _collect_prose(root: Any) -> set[str]:
    """Each description, title and comment in some JSON, and each key or other string that could be an instruction."""
    prose = set()
    # Most keys and values recur, so each is tested only once.
    other_strings: set[str] = set()
    values = [root]
    for value in values:
        if isinstance(value, dict):
            other_strings.update(value)
            for key, member in value.items():
                if not isinstance(member, str):
                    values.append(member)
                elif key in TEXT_KEYWORDS:
                    prose.add(member)
                elif not _is_pattern_or_address(key, member):
                    other_strings.add(member)
        elif isinstance(value, list):
            values += value
        elif isinstance(value, str):
            other_strings.add(value)
    return prose.union(filter(_could_be_an_instruction, other_strings))


def _could_be_an_instruction(text: str) -> bool:
    """Whether a name or a value says more than names and values usually do."""
    if len(text) > 64:
        return True
    if text.isascii() and text.isalnum():
        return False
    return text.count(" ") + text.count("_") // 2 >= 3 or INVISIBLE.search(text) is not None


def _is_pattern_or_address(key: str, text: str) -> bool:
    return key in ("pattern", "$ref", "$id", "$schema") and text.count(" ") < 3 and text.isascii()
