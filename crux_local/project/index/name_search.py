"""Finds where a name is written in a source file.

Visiting a syntax tree from Python costs several times as much as parsing it, and a declaration depends on few names.
So the readers search the text for each name that they need, and visit only those parts of the tree.
"""

import re
from collections import defaultdict
from functools import cached_property

_WORD = re.compile(rb"[\w$]+")
_AFTER_WORD_CHARACTER = re.compile(rb"(?<=[\w$])")
# After this many searches, listing every word of the file once is cheaper than going on searching.
_MOST_SEARCHES = 100


class NameSearch:
    def __init__(self, source: bytes) -> None:
        self._source = source
        self._searches = 0

    def find(self, name: str) -> list[int]:
        """The byte offset of each place where the name is written, also in comments and strings."""
        word = name.encode()
        self._searches += 1
        if self._searches > _MOST_SEARCHES and _WORD.fullmatch(word):
            return self._offsets_by_word.get(word, [])

        offsets = []
        start = self._source.find(word) if word else -1
        while start >= 0:
            end = start + len(word)
            if not _AFTER_WORD_CHARACTER.match(self._source, start) and not _WORD.match(self._source, end, end + 1):
                offsets.append(start)
            start = self._source.find(word, end)
        return offsets

    @cached_property
    def _offsets_by_word(self) -> dict[bytes, list[int]]:
        offsets = defaultdict(list)
        for match in _WORD.finditer(self._source):
            offsets[match[0]].append(match.start())
        return offsets
