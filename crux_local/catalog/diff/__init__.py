"""What changed between two tool definitions or lists, whether it breaks callers, and the proof."""

from crux_local.catalog.diff.findings import (
    Change,
    ListDiff,
    Rename,
    Severity,
    ToolDiff,
    Verdict,
    worst,
)
from crux_local.catalog.diff.lists import diff_lists
from crux_local.catalog.diff.tools import diff_tools
from crux_local.catalog.diff.words import word_diff

__all__ = [
    "Change", "ListDiff", "Rename", "Severity", "ToolDiff", "Verdict", "diff_lists", "diff_tools",
    "word_diff", "worst",
]  # fmt: skip
