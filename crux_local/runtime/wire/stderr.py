"""The last of what a child wrote to stderr."""

import re
from collections.abc import Collection

from crux_local.privacy.secrets import MASK, scrub

_KEPT_BYTES = 16 * 1024
_SHOWN_LINES = 12
_WORD = re.compile(r"[\w+=.~-]+")
_SHORTEST_TOKEN = 16
_SHORTEST_PIECE = 6


class StderrTail:
    def __init__(self, *, was_cut: bool = False) -> None:
        self._kept, self._was_cut = bytearray(), was_cut

    def add(self, data: bytes) -> None:
        self._kept += data
        self._was_cut |= len(self._kept) > _KEPT_BYTES
        del self._kept[:-_KEPT_BYTES]

    def scrubbed(self, private_values: Collection[str]) -> str:
        text = self._kept.decode(errors="replace")
        if self._was_cut:  # half a secret would not be recognised
            text = text.partition("\n")[2]
        text = _without_pieces(scrub(text, private_values), private_values)
        return "\n".join([line[:400].rstrip() for line in text.splitlines() if line.strip()][-_SHOWN_LINES:])


def _without_pieces(text: str, private_values: Collection[str]) -> str:
    """Loggers wrap and shorten long lines, as the Python SDK's does, which leaves a token in pieces."""
    words = {word for value in private_values for word in _WORD.findall(value)}
    tokens = [word for word in words if len(word) >= _SHORTEST_TOKEN and re.search(r"\d|[a-z][A-Z]", word)]
    pieces = {piece for token in tokens for piece in _pieces_of(token)}
    return _WORD.sub(lambda word: word[0] if pieces.isdisjoint(_pieces_of(word[0])) else MASK, text)


def _pieces_of(word: str) -> list[str]:
    return [word[start : start + _SHORTEST_PIECE] for start in range(len(word) - _SHORTEST_PIECE + 1)]
