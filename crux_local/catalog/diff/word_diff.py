"""The diff of two texts, word by word."""

import re
from difflib import Match, SequenceMatcher
from itertools import accumulate
from typing import Literal

Edit = Literal["equal", "delete", "insert"]
TextPiece = tuple[Edit, str]

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
# If more tokens than this lie between the first difference and the last, they are shown as replaced whole.
_MOST_TOKENS = 3000
_MOST_COMPARISONS_A_TOKEN = 200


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
        for tag, old_start, old_end, new_start, new_end in _BoundedMatcher(old_middle, new_middle).get_opcodes():
            if tag == "equal":
                pieces.append(("equal", old_middle[old_start:old_end]))
            else:
                pieces += [("delete", old_middle[old_start:old_end]), ("insert", new_middle[new_start:new_end])]
    pieces.append(("equal", old_tokens[len(old_tokens) - tail :]))
    return [(edit, "".join(tokens)) for edit, tokens in pieces if tokens]


class _BoundedMatcher(SequenceMatcher[str]):
    """Matching is cubic at worst. This finds no further match once it has made its share of comparisons."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._comparisons_left = _MOST_COMPARISONS_A_TOKEN * (len(old) + len(new))
        # A search compares each old token with each of its positions in the new text, which `b2j` lists.
        positions = self.b2j  # type: ignore[attr-defined]
        self._comparisons_before = [0, *accumulate(1 + len(positions.get(token, ())) for token in old)]

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        if self._comparisons_left <= 0:
            return Match(alo, blo, 0)
        self._comparisons_left -= self._comparisons_before[-1 if ahi is None else ahi] - self._comparisons_before[alo]
        return super().find_longest_match(alo, ahi, blo, bhi)


def _count_shared_start(one: list[str], other: list[str]) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)
