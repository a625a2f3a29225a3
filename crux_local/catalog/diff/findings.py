"""The results of a diff. They encode as the JSON of `crux diff`."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from msgspec import Struct

Severity = Literal["breaking", "risky", "compatible", "cosmetic"]
Verdict = Literal["breaking", "compatible", "cosmetic", "unknown"]
WORST_FIRST: tuple[Severity, ...] = get_args(Severity)


class Change(Struct, frozen=True, omit_defaults=True):
    # `description`, `annotations.readOnlyHint`, `inputSchema.filter.tags[]`; a tool or rule for a list.
    path: str
    # For `text`, `old` and `new` are strings or None, ready for `word_diff`.
    kind: str
    severity: Severity
    # A lower-case clause that reads on from the path. It may quote the server: escape it to show it.
    message: str
    old: Any = None
    new: Any = None


class ToolDiff(Struct, frozen=True):
    # For callers that send only the properties that the old schema declares.
    input: Verdict
    # With `breaking`: arguments that the old schema accepts and the new one rejects.
    witness: Any
    # Worst first. Empty when nothing is known to differ.
    changes: tuple[Change, ...]
    severity: Severity
    output: Verdict = "cosmetic"
    # A result that the new output schema allows and the old one ruled out.
    output_witness: Any = None


class Rename(Struct, frozen=True, rename={"old": "from", "new": "to"}):
    old: str
    new: str


class ListDiff(Struct, frozen=True):
    # A rename is also in `added` and `removed`.
    added: tuple[str, ...]
    removed: tuple[str, ...]
    renamed: tuple[Rename, ...]
    changed: dict[str, ToolDiff]
    # About the list itself, such as that it is suddenly empty.
    findings: tuple[Change, ...]
    severity: Severity


def worst(severities: Iterable[Severity]) -> Severity:
    return min(severities, key=WORST_FIRST.index, default="cosmetic")


def worst_first(changes: Iterable[Change]) -> tuple[Change, ...]:
    return tuple(sorted(changes, key=lambda change: (WORST_FIRST.index(change.severity), change.path)))
