"""Diffs of tool lists that have been worked out before. Any of them can be worked out again."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from crux_local.catalog.diff.results import Severity
from crux_local.store.database import Connection


def mark_reviewed(db: Connection, change: str, at: int, is_accepted: bool) -> None:
    db.execute("INSERT OR REPLACE INTO reviews VALUES (?, ?, ?)", (change, at, is_accepted))


def reviews(db: Connection) -> dict[str, list[tuple[int, bool]]]:
    """By the id of a change: the time of each occurrence that a person has marked, and whether it is accepted."""
    marks: dict[str, list[tuple[int, bool]]] = {}
    for change, at, is_accepted in db.execute("SELECT change, at, is_accepted FROM reviews ORDER BY change, at"):
        marks.setdefault(change, []).append((at, bool(is_accepted)))
    return marks


def format_1_reviews(db: Connection) -> dict[str, int]:
    """By the id that format 1 gave a change: the time up to which its occurrences are accepted."""
    return dict(db.execute("SELECT change, at FROM format_1_reviews"))


class StoredDiff(Struct, frozen=True):
    server: str
    # Equal for changes that have the same diff.
    key: str
    # Names the code that made it.
    judge: str
    severity: Severity
    harm: int
    json: str


def diff_ranks(db: Connection, server: str, judge: str) -> dict[str, tuple[Severity, int]]:
    """The severity and harm of each, by key. `judge` names the code whose diffs are wanted."""
    rows = db.execute("SELECT key, severity, harm FROM diffs WHERE server = ? AND judge = ?", (server, judge))
    return {key: (severity, harm) for key, severity, harm in rows}


def diff_json(db: Connection, server: str, key: str, judge: str) -> str | None:
    query = "SELECT json FROM diffs WHERE server = ? AND key = ? AND judge = ?"
    row = db.execute(query, (server, key, judge)).fetchone()
    return str(row[0]) if row else None


def save_diffs(db: Connection, diffs: Iterable[StoredDiff]) -> None:
    db.executemany(
        "INSERT OR REPLACE INTO diffs VALUES (?, ?, ?, ?, ?, ?)",
        map(astuple, diffs),
    )
