"""Reads the discoveries, calls and reviews from which the Catalog is built."""

import msgspec
from msgspec import Struct

from crux_local.catalog.discoveries import UPDATE, CalledTool, Outcome
from crux_local.store.database import Connection

END_OF_TIME = 2**63 - 1
# An index update and the spans of the same attempt are at most this far apart.
_SAME_ATTEMPT = 120 * 10**9
_decode_outcome = msgspec.json.Decoder(Outcome).decode


class DiscoveryRow(Struct, frozen=True, gc=False):
    at: int
    attempt: str
    outcome: int
    run: int


_COLUMNS = "at, attempt, outcome, run"
_SELECT = f"SELECT {_COLUMNS} FROM discoveries WHERE server = ?"


def _one(db: Connection, query: str, *values: object) -> DiscoveryRow | None:
    row = db.execute(f"{_SELECT} AND {query} LIMIT 1", values).fetchone()
    return DiscoveryRow(*row) if row else None


def revisions(db: Connection) -> dict[str, int]:
    """Each server that has evidence, with a number that changes whenever that does."""
    return dict(
        db.execute(
            """SELECT server, revision FROM servers
               WHERE EXISTS (SELECT 1 FROM discoveries WHERE server = servers.server)
               OR EXISTS (SELECT 1 FROM called_tools WHERE server = servers.server)"""
        )
    )


def outcome(db: Connection, n: int) -> Outcome:
    return _decode_outcome(db.execute("SELECT json FROM outcomes WHERE n = ?", (n,)).fetchone()[0])


def discoveries_after(db: Connection, server: str, after: int) -> list[tuple[int, str, int, int]]:
    """The time, attempt, outcome and run of each, oldest first."""
    query = "SELECT at, attempt, outcome, run FROM discoveries WHERE server = ? AND at > ? ORDER BY at, attempt"
    return db.execute(query, (server, after)).fetchall()


def checksum(db: Connection, server: str, until: int) -> tuple[int, ...]:
    """Changes when a discovery up to that time is added, deleted or altered."""
    query = """SELECT count(*), sum(at % 1000003 * (outcome + 1)), sum(run) FROM discoveries
               WHERE server = ? AND at <= ?"""
    return tuple(db.execute(query, (server, until)).fetchone())


def called_tools(db: Connection, server: str) -> dict[CalledTool, int]:
    """The time of the latest call of each kind."""
    columns = "remote_name, tool, list_fingerprint, input_fingerprint, output_fingerprint"
    rows = db.execute(f"SELECT {columns}, max(at) FROM called_tools WHERE server = ? GROUP BY {columns}", (server,))
    return {CalledTool(server, *fields): at for *fields, at in rows}


def recent(db: Connection, server: str, limit: int) -> list[DiscoveryRow]:
    return [
        DiscoveryRow(*row) for row in db.execute(f"{_SELECT} ORDER BY at DESC, attempt DESC LIMIT ?", (server, limit))
    ]


def last_success(db: Connection, server: str, before: int) -> DiscoveryRow | None:
    return _one(db, "at < ? AND kind != 'failed' ORDER BY at DESC", server, before)


def reports_of(db: Connection, server: str, near: int, attempt: str) -> list[DiscoveryRow]:
    """An attempt as its spans and as its index update reported it, in that order. Either may be missing."""
    attempts = (attempt, UPDATE + attempt)
    query = f"{_SELECT} AND at BETWEEN ? AND ? AND attempt IN (?, ?) ORDER BY abs(at - ?) DESC"
    window = (max(near - _SAME_ATTEMPT, 0), min(near + _SAME_ATTEMPT, END_OF_TIME))
    # One connection can list its tools several times, and then the nearest in time is meant.
    nearest = {row[1]: DiscoveryRow(*row) for row in db.execute(query, (server, *window, *attempts, near))}
    return [nearest[each] for each in attempts if each in nearest]


def of_run(db: Connection, run: int) -> list[tuple[str, DiscoveryRow]]:
    rows = db.execute(f"SELECT server, {_COLUMNS} FROM discoveries WHERE run = ? AND run != 0", (run,))
    return [(server, DiscoveryRow(*row)) for server, *row in rows]


def reviews(db: Connection) -> dict[str, list[tuple[int, bool]]]:
    """By the id of a change: the time of each occurrence that a person has marked, and whether it is accepted."""
    marks: dict[str, list[tuple[int, bool]]] = {}
    for change, at, is_accepted in db.execute("SELECT change, at, is_accepted FROM reviews ORDER BY change, at"):
        marks.setdefault(change, []).append((at, bool(is_accepted)))
    return marks


def format_1_reviews(db: Connection) -> dict[str, int]:
    """By the id that format 1 gave a change: the time up to which its occurrences are accepted."""
    return dict(db.execute("SELECT change, at FROM format_1_reviews"))
