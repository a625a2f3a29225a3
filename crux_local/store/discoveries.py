"""The discoveries and the called tools from which the Catalog is built. They outlive the runs that reported them."""

import re
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from hashlib import sha256

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from crux_local.catalog.definitions import Listing
from crux_local.catalog.discoveries import INDEX_UPDATE_PREFIX, CalledTool, Discovery, DiscoveryOutcome
from crux_local.catalog.fingerprints import canonical_json
from crux_local.runs.spans import REPORTED
from crux_local.store.database import Connection
from crux_local.store.listings import pack
from crux_local.store.sql import END_OF_TIME, IN_LIST, encode, json_list

# In the column `run`, for what came without a run or has outlived it.
NO_RUN = 0

# An index update and the spans of the same attempt are at most this far apart.
_SAME_ATTEMPT_NS = 120 * 10**9
_EMPTY_SELECTION_ID = pack(Listing((), "selection")).ref.id
_COLUMNS = "at, attempt, outcome, run"
_SELECT = f"SELECT {_COLUMNS} FROM discoveries WHERE server = ?"
# SQLite uses the partial indexes on `run` only if the query repeats their condition.
_IS_OF_RUNS = f"run {IN_LIST} AND run != 0"
_decode_outcome = msgspec.json.Decoder(DiscoveryOutcome).decode


class DiscoveryRow(Struct, frozen=True, gc=False):
    at: int
    attempt: str
    # The number of a row in `outcomes`.
    outcome: int
    run: int


def revisions(db: Connection) -> dict[str, int]:
    """Each server that has discoveries or called tools, with a number that changes whenever those do."""
    query = """SELECT server, revision FROM servers
               WHERE EXISTS (SELECT 1 FROM discoveries WHERE server = servers.server)
               OR EXISTS (SELECT 1 FROM called_tools WHERE server = servers.server)"""
    return dict(db.execute(query))


def outcome(db: Connection, n: int) -> DiscoveryOutcome:
    return _decode_outcome(db.execute("SELECT json FROM outcomes WHERE n = ?", (n,)).fetchone()[0])


def discoveries_after(db: Connection, server: str, after: int) -> list[tuple[int, str, int, int]]:
    """The fields of a `DiscoveryRow` for each, oldest first. There can be many, and plain rows are quicker."""
    return db.execute(f"{_SELECT} AND at > ? ORDER BY at, attempt", (server, after)).fetchall()


def checksum(db: Connection, server: str, until: int) -> tuple[int, ...]:
    """Changes when a discovery up to that time is added, deleted or altered."""
    query = """SELECT count(*), sum(at % 1000003 * (outcome + 1)), sum(run) FROM discoveries
               WHERE server = ? AND at <= ?"""
    return tuple(db.execute(query, (server, until)).fetchone())


def called_tools(db: Connection, server: str) -> dict[CalledTool, int]:
    """Each of the server's tools that was called, with the time of the latest call."""
    columns = "remote_name, tool, list_fingerprint, input_fingerprint, output_fingerprint"
    rows = db.execute(f"SELECT {columns}, max(at) FROM called_tools WHERE server = ? GROUP BY {columns}", (server,))
    return {CalledTool(server, *fields): at for *fields, at in rows}


def recent(db: Connection, server: str, limit: int) -> list[DiscoveryRow]:
    rows = db.execute(f"{_SELECT} ORDER BY at DESC, attempt DESC LIMIT ?", (server, limit))
    return [DiscoveryRow(*row) for row in rows]


def last_success(db: Connection, server: str, before: int) -> DiscoveryRow | None:
    row = db.execute(f"{_SELECT} AND at < ? AND kind != 'failed' ORDER BY at DESC LIMIT 1", (server, before)).fetchone()
    return DiscoveryRow(*row) if row else None


def find_reports(db: Connection, server: str, near: int, attempt: str) -> list[DiscoveryRow]:
    """A discovery as its spans and as its index update reported it, in that order. Either may be missing."""
    attempts = (attempt, INDEX_UPDATE_PREFIX + attempt)
    window = (max(near - _SAME_ATTEMPT_NS, 0), min(near + _SAME_ATTEMPT_NS, END_OF_TIME))
    # One connection can list its tools several times. The nearest in time is meant, so it comes last.
    query = f"{_SELECT} AND at BETWEEN ? AND ? AND attempt IN (?, ?) ORDER BY abs(at - ?) DESC"
    rows = [DiscoveryRow(*row) for row in db.execute(query, (server, *window, *attempts, near))]
    nearest = {row.attempt: row for row in rows}
    return [nearest[each] for each in attempts if each in nearest]


def in_run(db: Connection, run: int) -> list[tuple[str, DiscoveryRow]]:
    """The run's discoveries, each with its server."""
    rows = db.execute(f"SELECT server, {_COLUMNS} FROM discoveries WHERE run = ? AND run != 0", (run,))
    return [(server, DiscoveryRow(*row)) for server, *row in rows]


def save(
    db: Connection, discoveries: list[tuple[int, Discovery]], called_tools: dict[tuple[int, CalledTool], int]
) -> None:
    """Takes each discovery and each called tool with the number of its run, and for a called tool the call's time."""
    servers = {each.server for _, each in discoveries} | {called.server for _, called in called_tools}
    if not servers:
        return
    now = time.time_ns()

    @cache
    def outcome_number(json: bytes) -> int:
        return _find_or_add_outcome(db, json.decode())

    db.executemany(
        """INSERT INTO discoveries VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
           (kind, outcome, run) = (excluded.kind, excluded.outcome, excluded.run) WHERE excluded.run != 0""",
        [
            (each.server, each.at, each.attempt, each.outcome.kind, outcome_number(encode(each.outcome)), run)
            for run, each in _no_later_than(now, discoveries)
        ],
    )
    db.executemany(
        "INSERT INTO called_tools VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET at = max(at, excluded.at)",
        [(*astuple(called), run, min(at, now)) for (run, called), at in called_tools.items()],
    )
    raise_revisions(db, servers | _move_from_safe_ids(db, servers))


def withdraw(db: Connection, runs: Iterable[int]) -> None:
    """Takes back what was concluded from these runs, before it is concluded again from more of their spans."""
    numbers = (json_list(runs),)
    servers = set()
    for table in ("discoveries", "called_tools"):
        deleted = db.execute(f"DELETE FROM {table} WHERE {_IS_OF_RUNS} RETURNING server", numbers)
        servers |= {server for (server,) in deleted}
    raise_revisions(db, servers)


def detach(db: Connection, runs: Iterable[int]) -> None:
    """Keeps what the Catalog learned from runs that are being deleted."""
    numbers = (json_list(runs),)
    detached = db.execute(f"UPDATE discoveries SET run = 0 WHERE {_IS_OF_RUNS} RETURNING server", numbers)
    raise_revisions(db, {server for (server,) in detached})
    db.execute(
        f"""INSERT INTO called_tools
            SELECT server, remote_name, tool, list_fingerprint, input_fingerprint, output_fingerprint, 0, at
            FROM called_tools WHERE {_IS_OF_RUNS}
            ON CONFLICT DO UPDATE SET at = max(at, excluded.at)""",
        numbers,
    )
    db.execute(f"DELETE FROM called_tools WHERE {_IS_OF_RUNS}", numbers)


def raise_revisions(db: Connection, servers: set[str]) -> None:
    """Tells readers that what they have worked out about these servers is out of date."""
    db.executemany(
        "INSERT INTO servers VALUES (?, 1) ON CONFLICT DO UPDATE SET revision = revision + 1",
        [(server,) for server in servers],
    )


@lru_cache(maxsize=1024)
def crux_safe_id(server: str) -> str:
    """How Crux spells a server's id in its Project Index. Crux calls that the safe id."""
    spelled = re.sub(r"(?<=-)[^A-Za-z0-9_.:-]+", "", server.strip())
    spelled = re.sub(r"[^A-Za-z0-9_.:-]+", "-", spelled).strip("-")
    return spelled or sha256(canonical_json(server)).hexdigest()[:16]


def server_for_safe_id(db: Connection, safe_id: str) -> str:
    """An index update without tools has only the safe id. It means a known server that is spelled so, if any is."""
    for (server,) in db.execute("SELECT server FROM servers").fetchall():
        if server != safe_id and crux_safe_id(server) == safe_id:
            return str(server)
    return safe_id


def _move_from_safe_ids(db: Connection, servers: set[str]) -> set[str]:
    """Gives each server the index updates that were stored under its safe id before its real id was known.

    Returns the safe ids that lost theirs. Nothing moves if the safe id is also the real id of another server.
    """
    listing_id = "(SELECT json_extract(json, '$.listing[0]') FROM outcomes WHERE n = outcome)"
    is_update_without_tools = f"(attempt GLOB '{INDEX_UPDATE_PREFIX}*' AND coalesce({listing_id}, :empty) = :empty)"
    query = f"""UPDATE OR REPLACE discoveries SET server = :server WHERE server = :safe_id
                AND NOT EXISTS (SELECT 1 FROM discoveries WHERE server = :safe_id AND NOT {is_update_without_tools})"""
    emptied = set()
    for server in servers:
        safe_id = crux_safe_id(server)
        if safe_id == server or server.startswith(REPORTED):
            continue
        moved = db.execute(query, {"server": server, "safe_id": safe_id, "empty": _EMPTY_SELECTION_ID})
        if moved.rowcount:
            emptied.add(safe_id)
    return emptied


def _find_or_add_outcome(db: Connection, json: str) -> int:
    row = db.execute("SELECT n FROM outcomes WHERE json = ?", (json,)).fetchone()
    if row is None:
        row = db.execute("INSERT INTO outcomes VALUES (NULL, ?) RETURNING n", (json,)).fetchone()
    return int(row[0])


def _no_later_than(now: int, discoveries: list[tuple[int, Discovery]]) -> list[tuple[int, Discovery]]:
    """Nothing happened later than it arrived. A sender whose clock is ahead would otherwise outrank every other."""
    future = sorted({each.at for _, each in discoveries if each.at > now}, reverse=True)
    if not future:
        return discoveries
    # They are put a nanosecond apart, so that they keep their order.
    corrected = {at: now - place for place, at in enumerate(future)}
    return [(run, replace(each, at=corrected.get(each.at, each.at))) for run, each in discoveries]
