"""The diff of two texts, word by word."""

import re
from difflib import SequenceMatcher
from typing import Literal

Edit = Literal["equal", "delete", "insert"]
TextPiece = tuple[Edit, str]

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
# Matching is cubic at worst, so where more tokens than this lie between the first difference and the last, they are
# shown as replaced whole.
_MOST_TOKENS = 3000


def word_diff(old: str | None, new: str | None) -> list[TextPiece]:
    """Pieces that spell `old` without the inserts, and `new` without the deletes. The text is not escaped."""
    old_tokens = _TOKEN.findall(old or "")
    new_tokens = _TOKEN.findall(new or "")
    head = _count_shared_start(old_tokens, new_tokens)
    tail = _count_shared_start(old_tokens[head:][::-1], new_tokens[head:][::-1])
    old_middle = old_tokens[head : len(old_tokens) - tail]
    new_middle = new_tokens[head : len(new_tokens) - tail]

    pieces: list[tuple[Edit, list[str]]] = [("equal", old_tokens[:head])]
    if len(old_middle) + len(new_middle) > _MOST_TOKENS:
        pieces += [("delete", old_middle), ("insert", new_middle)]
    else:
        for tag, old_start, old_end, new_start, new_end in SequenceMatcher(None, old_middle, new_middle).get_opcodes():
            if tag == "equal":
                pieces.append(("equal", old_middle[old_start:old_end]))
            else:
                pieces += [("delete", old_middle[old_start:old_end]), ("insert", new_middle[new_start:new_end])]
    pieces.append(("equal", old_tokens[len(old_tokens) - tail :]))
    return [(edit, "".join(tokens)) for edit, tokens in pieces if tokens]


def _count_shared_start(one: list[str], other: list[str]) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)
