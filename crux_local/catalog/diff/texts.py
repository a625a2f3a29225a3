"""Text that a model reads. Any that is new may be an instruction, wherever in a definition it sits."""

from collections.abc import Iterable, Iterator
from typing import Any

from crux_local.catalog.diff.findings import Change
from crux_local.privacy.inert import INVISIBLE, code_point

_TEXT_KEYWORDS = frozenset({"description", "title", "$comment"})


def text_change(path: str, noun: str, old: str | None, new: str | None) -> Iterator[Change]:
    if (old or "") == (new or ""):
        return
    message = f"{noun} {'changed' if old and new else 'added' if new else 'removed'}"
    hidden = sorted(set(INVISIBLE.findall(new or "")) - set(old or "") - {"\r"})
    if hidden:
        more = " and more" if len(hidden) > 5 else ""
        message += f", with invisible characters: {', '.join(map(code_point, hidden[:5]))}{more}"
    yield Change(path, "text", "risky", message, old or None, new or None)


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
                elif key in _TEXT_KEYWORDS or (_could_instruct(inner) and not _is_technical(key, inner)):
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
