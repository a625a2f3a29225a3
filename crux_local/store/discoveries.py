"""Reads the discoveries, calls and reviews from which the Catalog is built."""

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

# Writes the discoveries, calls and reviews from which the Catalog is built.

NO_RUN = 0
_NO_TOOLS = pack(Listing((), "selection")).ref.id


@lru_cache(maxsize=1024)
def crux_safe_id(server: str) -> str:
    """How Crux spells a server's id in its Project Index."""
    spelled = re.sub(r"(?<=-)[^A-Za-z0-9_.:-]+", "", server.strip())
    return re.sub(r"[^A-Za-z0-9_.:-]+", "-", spelled).strip("-") or sha256(canonical_json(server)).hexdigest()[:16]


def server_for_safe_id(db: Connection, safe_id: str) -> str:
    """An update without tools has only the safe id. It means the server that is spelled so, if there is one."""
    known = [server for (server,) in db.execute("SELECT server FROM servers") if crux_safe_id(server) == safe_id]
    return str(max(known, key=lambda server: server != safe_id, default=safe_id))


def _touch(db: Connection, servers: set[str]) -> None:
    db.executemany(
        "INSERT INTO servers VALUES (?, 1) ON CONFLICT DO UPDATE SET revision = revision + 1",
        [(server,) for server in servers],
    )


def _claim_safe_ids(db: Connection, servers: set[str]) -> set[str]:
    """Take over the updates that were filed under a server's safe id before its real one was known."""
    emptied = set()
    listing = "(SELECT json_extract(json, '$.listing[0]') FROM outcomes WHERE n = outcome)"
    nameless = f"(attempt GLOB '{INDEX_UPDATE_PREFIX}*' AND coalesce({listing}, ?3) = ?3)"
    for server in servers:
        if (safe_id := crux_safe_id(server)) != server and not server.startswith(REPORTED):
            moved = db.execute(
                f"""UPDATE OR REPLACE discoveries SET server = ?1 WHERE server = ?2
                    AND NOT EXISTS (SELECT 1 FROM discoveries WHERE server = ?2 AND NOT {nameless})""",
                (server, safe_id, _NO_TOOLS),
            )
            emptied |= {safe_id} if moved.rowcount else set()
    return emptied


def _outcome_number(db: Connection, json: bytes) -> int:
    row = db.execute("SELECT n FROM outcomes WHERE json = ?", (json.decode(),)).fetchone()
    return int(row[0] if row else db.execute("INSERT INTO outcomes VALUES (NULL, ?)", (json.decode(),)).lastrowid or 0)


def _no_later_than(now: int, discoveries: list[tuple[int, Discovery]]) -> list[tuple[int, Discovery]]:
    """Nothing was observed later than it arrived. A clock that is ahead would otherwise outrank every true report."""
    future = sorted({each.at for _, each in discoveries if each.at > now}, reverse=True)
    if not future:
        return discoveries
    # A nanosecond apart, so that they keep their order.
    corrected = {at: now - place for place, at in enumerate(future)}
    return [(run, replace(each, at=corrected.get(each.at, each.at))) for run, each in discoveries]


def save(
    db: Connection, discoveries: list[tuple[int, Discovery]], called_tools: dict[tuple[int, CalledTool], int]
) -> None:
    """Takes each with the number of its run."""
    servers = {each.server for _, each in discoveries} | {called.server for _, called in called_tools}
    if not servers:
        return
    now = time.time_ns()
    discoveries = _no_later_than(now, discoveries)
    outcome_n = cache(lambda json: _outcome_number(db, json))
    db.executemany(
        """INSERT INTO discoveries VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
           (kind, outcome, run) = (excluded.kind, excluded.outcome, excluded.run) WHERE excluded.run != 0""",
        [
            (each.server, each.at, each.attempt, each.outcome.kind, outcome_n(encode(each.outcome)), run)
            for run, each in discoveries
        ],
    )
    db.executemany(
        "INSERT INTO called_tools VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET at = max(at, excluded.at)",
        [(*astuple(called), run, min(at, now)) for (run, called), at in called_tools.items()],
    )
    _touch(db, servers | _claim_safe_ids(db, servers))


def withdraw(db: Connection, runs: Iterable[int]) -> None:
    """Take back what was concluded from these runs, before concluding anew from more of their spans."""
    numbers = json_list(runs)
    servers = {
        server
        for table in ("discoveries", "called_tools")
        for (server,) in db.execute(
            f"DELETE FROM {table} WHERE run {IN_LIST} AND run != 0 RETURNING server", (numbers,)
        )
    }
    _touch(db, servers)


def detach(db: Connection, runs: Iterable[int]) -> None:
    """Keeps what the Catalog learned from runs that are being deleted."""
    numbers = json_list(runs)
    where = f"run {IN_LIST} AND run != 0"
    detached = db.execute(f"UPDATE discoveries SET run = 0 WHERE {where} RETURNING server", (numbers,))
    _touch(db, {server for (server,) in detached})
    db.execute(
        f"""INSERT INTO called_tools
            SELECT server, remote_name, tool, list_fingerprint, input_fingerprint, output_fingerprint, 0, at
            FROM called_tools WHERE {where}
            ON CONFLICT DO UPDATE SET at = max(at, excluded.at)""",
        (numbers,),
    )
    db.execute(f"DELETE FROM called_tools WHERE {where}", (numbers,))


# An index update and the spans of the same attempt are at most this far apart.
_SAME_ATTEMPT = 120 * 10**9
_decode_outcome = msgspec.json.Decoder(DiscoveryOutcome).decode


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


def outcome(db: Connection, n: int) -> DiscoveryOutcome:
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
    attempts = (attempt, INDEX_UPDATE_PREFIX + attempt)
    query = f"{_SELECT} AND at BETWEEN ? AND ? AND attempt IN (?, ?) ORDER BY abs(at - ?) DESC"
    window = (max(near - _SAME_ATTEMPT, 0), min(near + _SAME_ATTEMPT, END_OF_TIME))
    # One connection can list its tools several times, and then the nearest in time is meant.
    nearest = {row[1]: DiscoveryRow(*row) for row in db.execute(query, (server, *window, *attempts, near))}
    return [nearest[each] for each in attempts if each in nearest]


def of_run(db: Connection, run: int) -> list[tuple[str, DiscoveryRow]]:
    rows = db.execute(f"SELECT server, {_COLUMNS} FROM discoveries WHERE run = ? AND run != 0", (run,))
    return [(server, DiscoveryRow(*row)) for server, *row in rows]
