"""Which findings fail a check."""

from collections.abc import Iterable

from crux_local.catalog.diff.findings import Change, ListDiff

# A threshold fails on its own level and on those before it.
THRESHOLDS = ("never", "breaking", "unknown", "risky", "compatible")
DEFAULT_THRESHOLD = "risky"


def reaches(level: str, threshold: str) -> bool:
    return level in THRESHOLDS[: THRESHOLDS.index(threshold) + 1]


def failing(changes: Iterable[Change], threshold: str) -> list[Change]:
    return [
        change for change in changes if reaches("unknown" if change.kind == "unsettled" else change.severity, threshold)
    ]


def fails(diff: ListDiff, threshold: str = DEFAULT_THRESHOLD) -> bool:
    changes = [*diff.findings, *(change for tool in diff.changed.values() for change in tool.changes)]
    return reaches(diff.severity, threshold) or bool(failing(changes, threshold))
