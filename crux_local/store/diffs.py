"""Diffs of tool lists that have been worked out before. Any of them can be worked out again."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from crux_local.catalog.diff import Severity
from crux_local.store.database import Connection


class StoredDiff(Struct, frozen=True):
    server: str
    # Equal for changes that have the same diff.
    key: str
    # Names the code that made it.
    judge: str
    severity: Severity
    harm: int
    json: str


def ranks(db: Connection, server: str, judge: str) -> dict[str, tuple[Severity, int]]:
    """The severity and harm of each, by key. `judge` names the code whose diffs are wanted."""
    rows = db.execute("SELECT key, severity, harm FROM diffs WHERE server = ? AND judge = ?", (server, judge))
    return {key: (severity, harm) for key, severity, harm in rows}


def json_of(db: Connection, server: str, key: str, judge: str) -> str | None:
    query = "SELECT json FROM diffs WHERE server = ? AND key = ? AND judge = ?"
    row = db.execute(query, (server, key, judge)).fetchone()
    return str(row[0]) if row else None


def save(db: Connection, diffs: Iterable[StoredDiff]) -> None:
    db.executemany(
        "INSERT OR REPLACE INTO diffs VALUES (?, ?, ?, ?, ?, ?)",
        map(astuple, diffs),
    )
