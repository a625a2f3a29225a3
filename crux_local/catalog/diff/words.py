import re
from difflib import SequenceMatcher
from typing import Literal

Op = Literal["equal", "delete", "insert"]

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)

# Matching is cubic at worst, so a longer stretch is shown as replaced whole.
_MOST_TOKENS = 3000


def _shared_start(one: list[str], other: list[str]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def word_diff(old: str | None, new: str | None) -> list[tuple[Op, str]]:
    """Pieces that spell `old` without the inserts and `new` without the deletes. The text is unescaped."""
    before, after = _TOKEN.findall(old or ""), _TOKEN.findall(new or "")
    head = _shared_start(before, after)
    tail = _shared_start(before[head:][::-1], after[head:][::-1])
    gone, come = before[head : len(before) - tail], after[head : len(after) - tail]
    blocks = [(0, 0, 0), (len(gone), len(come), 0)]
    if len(gone) + len(come) <= _MOST_TOKENS:
        blocks = [(a, b, size) for a, b, size in SequenceMatcher(None, gone, come).get_matching_blocks()]

    pieces: list[tuple[Op, list[str]]] = [("equal", before[:head])]
    old_done = new_done = 0
    for old_start, new_start, size in blocks:
        pieces += [("delete", gone[old_done:old_start]), ("insert", come[new_done:new_start])]
        pieces.append(("equal", gone[old_start : old_start + size]))
        old_done, new_done = old_start + size, new_start + size
    pieces.append(("equal", before[len(before) - tail :]))
    return [(op, "".join(tokens)) for op, tokens in pieces if tokens]
