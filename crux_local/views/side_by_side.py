"""Two texts, such as two definitions of a tool, line against line."""

import json
from difflib import SequenceMatcher
from itertools import zip_longest

from msgspec import Struct, to_builtins

from crux_local.catalog.definitions import Definition

_CONTEXT = 4
# Matching is quadratic at worst.
MOST_LINES = 3000


class ComparedLine(Struct):
    changed: bool
    old: str | None
    new: str | None


def _lines(definition: Definition) -> list[str]:
    return json.dumps(to_builtins(definition), indent=2, sort_keys=True, ensure_ascii=False).split("\n")


def side_by_side(old: Definition, new: Definition) -> list[list[ComparedLine]] | None:
    return compare_lines(_lines(old), _lines(new))


def compare_lines(before: list[str], after: list[str]) -> list[list[ComparedLine]] | None:
    """Each changed stretch with some lines around it. None where the texts are too long."""
    if max(len(before), len(after)) > MOST_LINES:
        return None
    return [
        [
            ComparedLine(operation != "equal", left, right)
            for operation, old_start, old_end, new_start, new_end in group
            for left, right in zip_longest(before[old_start:old_end], after[new_start:new_end])
        ]
        for group in SequenceMatcher(None, before, after).get_grouped_opcodes(_CONTEXT)
    ]
