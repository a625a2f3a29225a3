"""The results of a diff, the order in which people are shown them, and which of them fail a check.

The structs encode as the JSON of `crux diff`, and are stored in that form.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from crux_local.catalog.diff.word_diff import TextPiece, word_diff
from crux_local.privacy.escaping import reveal_hidden_messages

Severity = Literal["breaking", "risky", "compatible", "cosmetic"]
# Whether a new schema takes all that the old schema took. It is `cosmetic` if they take exactly the same.
Compatibility = Literal["breaking", "compatible", "cosmetic", "unknown"]
WORST_FIRST: tuple[Severity, ...] = get_args(Severity)

# The values of `--fail-on`. A threshold fails on its own level and on the levels before it.
THRESHOLDS = ("never", "breaking", "unknown", "risky", "compatible")
DEFAULT_THRESHOLD = "risky"


class Change(Struct, frozen=True, omit_defaults=True):
    # Such as `description` or `inputSchema.filter.tags[]`. A change to the listing has a tool's name or a rule here.
    path: str
    kind: str
    severity: Severity
    # A lower-case clause that reads on from the path. It may quote the server, so it must be escaped to be shown.
    message: str
    # For the kind `text`, these are strings or None.
    old: Any = None
    new: Any = None
    # For the kind `text`: whether the text is concealed from a person, or reads like an attack on the model.
    suspicious: bool = False
    # For the kind `text`: what its invisible characters spell, where they spell anything.
    hidden: str | None = None

    def word_diff(self) -> list[TextPiece]:
        """For the kind `text`: what was kept, deleted and inserted, with hidden messages spelled out."""
        return word_diff(reveal_hidden_messages(self.old or ""), reveal_hidden_messages(self.new or ""))


class ToolDiff(Struct, frozen=True):
    # This is for callers that send only the properties that the old schema declares.
    input: Compatibility
    # Where `input` is `breaking`: arguments that the old schema accepts and the new schema rejects.
    witness: Any
    # In order of priority. Empty when nothing is known to differ.
    changes: tuple[Change, ...]
    severity: Severity
    output: Compatibility = "cosmetic"
    # A result that the new output schema allows and the old output schema ruled out.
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
    # A renamed tool is also in `added` and in `removed`.
    added: tuple[str, ...]
    removed: tuple[str, ...]
    renamed: tuple[Rename, ...]
    changed: dict[str, ToolDiff]
    # Changes to the listing as a whole, such as that it is suddenly empty.
    findings: tuple[Change, ...]
    severity: Severity
    # For each name in `added`: all that a model reads of the tool, or for a rename, how it differs from the old tool.
    new_tools: dict[str, ToolDiff] = {}


def worst_severity(severities: Iterable[Severity]) -> Severity:
    return min(severities, key=WORST_FIRST.index, default="cosmetic")


class Priority(IntEnum):
    """What a person should read first. A change's severity, in contrast, decides whether a check fails.

    The first three reach beyond the callers of one tool, so they come before a break.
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


_BREAKING_PRIORITY_BY_KIND = {
    "block_escaped": Priority.ESCAPED_RULE,
    "approval_escaped": Priority.ESCAPED_RULE,
    "required_with_default": Priority.NEEDS_DEFAULT,
}
_RISKY_PRIORITY_BY_KIND = {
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
            return _BREAKING_PRIORITY_BY_KIND.get(change.kind, Priority.BREAKS_CALLERS)
        case "risky" if change.kind == "text" and change.path in ("title", "annotations.title"):
            return Priority.NEW_TITLE
        case "risky":
            return _RISKY_PRIORITY_BY_KIND.get(change.kind, Priority.OTHER_RISK)
        case "compatible":
            return Priority.COMPATIBLE
    return Priority.COSMETIC


def sort_by_priority(changes: Iterable[Change]) -> tuple[Change, ...]:
    return tuple(sorted(changes, key=lambda change: (change_priority(change), change.path)))


class RankedTool(NamedTuple):
    """One tool of a `ListDiff`, as people are shown it."""

    name: str
    kind: Literal["added", "removed", "renamed", "changed"]
    severity: Severity
    # None for a removed tool.
    diff: ToolDiff | None = None
    former_name: str | None = None

    @property
    def priority(self) -> Priority:
        priorities = [change_priority(change) for change in self.diff.changes] if self.diff else []
        if self.kind != "changed":
            priorities.append(Priority.NEW_TOOL if self.kind == "added" else Priority.REMOVED)
        return min(priorities, default=Priority.COSMETIC)


def rank_tools(diff: ListDiff) -> list[RankedTool]:
    """The tools in order of priority. A tool that was renamed comes once, under its new name."""
    former_names = {rename.new: rename.old for rename in diff.renamed}
    old_names = set(former_names.values())
    tools = [RankedTool(name, "changed", tool_diff.severity, tool_diff) for name, tool_diff in diff.changed.items()]
    tools += [RankedTool(name, "removed", "breaking") for name in diff.removed if name not in old_names]
    for name, tool_diff in diff.new_tools.items():
        if name in former_names:
            tools.append(RankedTool(name, "renamed", "breaking", tool_diff, former_name=former_names[name]))
        else:
            tools.append(RankedTool(name, "added", "risky", tool_diff))
    return sorted(tools, key=lambda tool: (tool.priority, tool.name))


def fails_threshold(diff: ListDiff, threshold: str = DEFAULT_THRESHOLD) -> bool:
    changes = [*diff.findings, *(change for tool in diff.changed.values() for change in tool.changes)]
    return reaches_threshold(diff.severity, threshold) or bool(failing_changes(changes, threshold))


def failing_changes(changes: Iterable[Change], threshold: str) -> list[Change]:
    return [
        change
        for change in changes
        if reaches_threshold("unknown" if change.kind == "unsettled" else change.severity, threshold)
    ]


def reaches_threshold(level: str, threshold: str) -> bool:
    """`level` is a severity, or `unknown`."""
    return level in THRESHOLDS[: THRESHOLDS.index(threshold) + 1]
