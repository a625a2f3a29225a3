"""What changed between two tool definitions or lists, whether it breaks callers, and the proof."""

from crux_local.catalog.diff.findings import (
    Change,
    Harm,
    ListDiff,
    Rename,
    Severity,
    ToolDiff,
    ToolEntry,
    Verdict,
    harm_of,
    ranked_tools,
    worst,
)
from crux_local.catalog.diff.lists import diff_lists
from crux_local.catalog.diff.tools import diff_tools
from crux_local.catalog.diff.words import word_diff

__all__ = [
    "Change",
    "Harm",
    "ListDiff",
    "Rename",
    "Severity",
    "ToolDiff",
    "ToolEntry",
    "Verdict",
    "diff_lists",
    "diff_tools",
    "harm_of",
    "ranked_tools",
    "word_diff",
    "worst",
]
