"""Two texts, such as two definitions of a tool, line against line."""

import json
from difflib import SequenceMatcher
from itertools import zip_longest

from msgspec import Struct, to_builtins

from crux_local.catalog.definitions import Definition

_CONTEXT_LINES = 4
# Matching is quadratic at worst.
_MOST_LINES = 3000


class ComparedLine(Struct):
    changed: bool
    old: str | None
    new: str | None


def side_by_side(old: Definition, new: Definition) -> list[list[ComparedLine]] | None:
    return compare_lines(_json_lines(old), _json_lines(new))


def compare_lines(before: list[str], after: list[str]) -> list[list[ComparedLine]] | None:
    """Returns the hunks, each of changed lines with a few around them, or None if the texts are too long."""
    if max(len(before), len(after)) > _MOST_LINES:
        return None
    hunks = []
    for operations in SequenceMatcher(None, before, after).get_grouped_opcodes(_CONTEXT_LINES):
        hunk = []
        for operation, old_start, old_end, new_start, new_end in operations:
            for old, new in zip_longest(before[old_start:old_end], after[new_start:new_end]):
                hunk.append(ComparedLine(changed=operation != "equal", old=old, new=new))
        hunks.append(hunk)
    return hunks


def _json_lines(definition: Definition) -> list[str]:
    return json.dumps(to_builtins(definition), indent=2, sort_keys=True, ensure_ascii=False).split("\n")
