"""Which findings fail a check."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from crux_local.catalog.diff.words import Op, word_diff
from crux_local.privacy.escaping import reveal_hidden_messages

# A diff of two texts, word by word.


# The results of a diff, which encode as the JSON of `crux diff`, and the order in which people are shown them.

Severity = Literal["breaking", "risky", "compatible", "cosmetic"]
Compatibility = Literal["breaking", "compatible", "cosmetic", "unknown"]
WORST_FIRST: tuple[Severity, ...] = get_args(Severity)


class Change(Struct, frozen=True, omit_defaults=True):
    # `description`, `annotations.readOnlyHint`, `inputSchema.filter.tags[]`; a tool or rule for a list.
    path: str
    # For `text`, `old` and `new` are strings or None.
    kind: str
    severity: Severity
    # A lower-case clause that reads on from the path. It may quote the server: escape it to show it.
    message: str
    old: Any = None
    new: Any = None
    # For `text`: whether it is concealed from a person, or reads like an attack on the model.
    suspicious: bool = False
    # For `text`: what its invisible characters spell, where they spell anything.
    hidden: str | None = None

    def passages(self) -> list[tuple[Op, str]]:
        return self.word_diff()

    def word_diff(self) -> list[tuple[Op, str]]:
        """For `text`: what was kept, deleted and inserted, for a person to read, with hidden messages spelled out."""
        return word_diff(reveal_hidden_messages(self.old or ""), reveal_hidden_messages(self.new or ""))


class ToolDiff(Struct, frozen=True):
    # For callers that send only the properties that the old schema declares.
    input: Compatibility
    # With `breaking`: arguments that the old schema accepts and the new one rejects.
    witness: Any
    # The most harmful first. Empty when nothing is known to differ.
    changes: tuple[Change, ...]
    severity: Severity
    output: Compatibility = "cosmetic"
    # A result that the new output schema allows and the old one ruled out.
    output_witness: Any = None
    # True when no witness was found that a server would still reject after filling in the schema's defaults.
    witness_lacks_defaults: bool = False

    @property
    def witness_label(self) -> str:
        if self.witness_lacks_defaults:
            return "Accepted before, and now only if the server fills in the default"
        return "Accepted before, rejected now"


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
    # For each name in `added`: all that a model reads of it, or for a rename, how it differs from the old tool.
    new_tools: dict[str, ToolDiff] = {}


def worst_severity(severities: Iterable[Severity]) -> Severity:
    return min(severities, key=WORST_FIRST.index, default="cosmetic")


class Priority(IntEnum):
    """How much a change can hurt, worst first.

    A severity decides whether a check fails, and harm decides what a person reads first. The first three reach beyond
    the callers of one tool, so they outrank a break.
    """

    SUSPICIOUS_TEXT = 1
    ESCAPED_RULE = 2
    NOT_PORTABLE = 3
    REMOVED = 4
    BREAKS_CALLERS = 5
    NEEDS_DEFAULT = 6
    RUNS_CODE = 7
    UNSETTLED = 8
    LESS_SAFE = 9
    NEW_TOOL = 10
    OTHER_RISK = 11
    NEW_TEXT = 12
    NEW_TITLE = 13
    COMPATIBLE = 14
    COSMETIC = 15


_BREAKING_BY_KIND = {
    "block_escaped": Priority.ESCAPED_RULE,
    "approval_escaped": Priority.ESCAPED_RULE,
    "required_with_default": Priority.NEEDS_DEFAULT,
}
_RISKY_BY_KIND = {
    "not_portable": Priority.NOT_PORTABLE,
    "runs_code": Priority.RUNS_CODE,
    "unsettled": Priority.UNSETTLED,
    "hint": Priority.LESS_SAFE,
    "text": Priority.NEW_TEXT,
}


def change_priority(change: Change) -> Priority:
    if change.suspicious:
        return Priority.SUSPICIOUS_TEXT
    match change.severity:
        case "breaking":
            return _BREAKING_BY_KIND.get(change.kind, Priority.BREAKS_CALLERS)
        case "risky" if change.kind == "text" and change.path in ("title", "annotations.title"):
            return Priority.NEW_TITLE
        case "risky":
            return _RISKY_BY_KIND.get(change.kind, Priority.OTHER_RISK)
        case "compatible":
            return Priority.COMPATIBLE
    return Priority.COSMETIC


def sort_by_priority(changes: Iterable[Change]) -> tuple[Change, ...]:
    return tuple(sorted(changes, key=lambda change: (change_priority(change), change.path)))


class RankedTool(NamedTuple):
    name: str
    kind: Literal["added", "removed", "renamed", "changed"]
    severity: Severity
    # None for a removed tool.
    diff: ToolDiff | None = None
    former_name: str | None = None

    @property
    def harm(self) -> Priority:
        return self.priority

    @property
    def priority(self) -> Priority:
        harms = [change_priority(change) for change in self.diff.changes] if self.diff else []
        if self.kind != "changed":
            harms.append(Priority.NEW_TOOL if self.kind == "added" else Priority.REMOVED)
        return min(harms, default=Priority.COSMETIC)


def rank_tools(diff: ListDiff) -> list[RankedTool]:
    """The most harmful first. A tool that was renamed has one entry, under its new name."""
    former_names = {rename.new: rename.old for rename in diff.renamed}
    renamed_away = set(former_names.values())
    entries = [RankedTool(name, "changed", tool.severity, tool) for name, tool in diff.changed.items()]
    entries += [RankedTool(name, "removed", "breaking") for name in diff.removed if name not in renamed_away]
    for name, tool in diff.new_tools.items():
        if name in former_names:
            entries.append(RankedTool(name, "renamed", "breaking", tool, former_name=former_names[name]))
        else:
            entries.append(RankedTool(name, "added", "risky", tool))
    return sorted(entries, key=lambda entry: (entry.harm, entry.name))


# A threshold fails on its own level and on those before it.
THRESHOLDS = ("never", "breaking", "unknown", "risky", "compatible")
DEFAULT_THRESHOLD = "risky"


def reaches_threshold(level: str, threshold: str) -> bool:
    return level in THRESHOLDS[: THRESHOLDS.index(threshold) + 1]


def failing_changes(changes: Iterable[Change], threshold: str) -> list[Change]:
    return [
        change
        for change in changes
        if reaches_threshold("unknown" if change.kind == "unsettled" else change.severity, threshold)
    ]


def fails_threshold(diff: ListDiff, threshold: str = DEFAULT_THRESHOLD) -> bool:
    changes = [*diff.findings, *(change for tool in diff.changed.values() for change in tool.changes)]
    return reaches_threshold(diff.severity, threshold) or bool(failing_changes(changes, threshold))


# The diff of one tool, and what there is to review in a new one.


# The diff of two tool lists.


# What changed between two tool definitions or lists, whether it breaks callers, and the proof.

_PUBLIC_NAMES = [
    "Change",
    "Priority",
    "ListDiff",
    "Rename",
    "Severity",
    "ToolDiff",
    "RankedTool",
    "Compatibility",
    "diff_lists",
    "diff_tools",
    "change_priority",
    "rank_tools",
    "word_diff",
    "worst_severity",
]
