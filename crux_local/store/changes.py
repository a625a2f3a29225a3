"""What is stored about changes to listings: which a person has reviewed, and the diffs that have been worked out."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from crux_local.catalog.diff.results import Severity
from crux_local.store.database import Connection


class StoredDiff(Struct, frozen=True):
    """Finding a witness takes long, so a diff is kept. It can always be worked out again."""

    server: str
    # Equal for changes that have the same diff.
    key: str
    # A digest of the code that made the diff.
    code_digest: str
    severity: Severity
    priority: int
    json: str


def save_diffs(db: Connection, diffs: Iterable[StoredDiff]) -> None:
    db.executemany("INSERT OR REPLACE INTO diffs VALUES (?, ?, ?, ?, ?, ?)", map(astuple, diffs))


def diff_ranks(db: Connection, server: str, code_digest: str) -> dict[str, tuple[Severity, int]]:
    """The severity and priority of each of a server's diffs that this code made, by the diff's key."""
    query = "SELECT key, severity, priority FROM diffs WHERE server = ? AND code_digest = ?"
    return {key: (severity, priority) for key, severity, priority in db.execute(query, (server, code_digest))}


def diff_json(db: Connection, server: str, key: str, code_digest: str) -> str | None:
    query = "SELECT json FROM diffs WHERE server = ? AND key = ? AND code_digest = ?"
    row = db.execute(query, (server, key, code_digest)).fetchone()
    return str(row[0]) if row else None


def mark_reviewed(db: Connection, change: str, at: int, is_accepted: bool) -> None:
    db.execute("INSERT OR REPLACE INTO reviews VALUES (?, ?, ?)", (change, at, is_accepted))


def reviews(db: Connection) -> dict[str, list[tuple[int, bool]]]:
    """For each change's id: the time of each occurrence that a person has marked, and whether it is accepted."""
    marks: dict[str, list[tuple[int, bool]]] = {}
    for change, at, is_accepted in db.execute("SELECT change, at, is_accepted FROM reviews ORDER BY change, at"):
        marks.setdefault(change, []).append((at, bool(is_accepted)))
    return marks


def format_1_reviews(db: Connection) -> dict[str, int]:
    """For each id that format 1 gave a change: the time up to which its occurrences are accepted."""
    return dict(db.execute("SELECT change, at FROM format_1_reviews"))
