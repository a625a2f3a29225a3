"""Writes the discoveries, calls and reviews from which the Catalog is built."""

import re
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from hashlib import sha256

from msgspec.structs import astuple, replace

from crux_local.catalog.definitions import Listing
from crux_local.catalog.discoveries import UPDATE, CalledTool, Discovery
from crux_local.catalog.fingerprints import canonical_json
from crux_local.runs.spans import REPORTED
from crux_local.store.database import Connection
from crux_local.store.inference import infer_servers
from crux_local.store.listings import pack
from crux_local.store.shared import IN_LIST, as_list, encode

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
    nameless = f"(attempt GLOB '{UPDATE}*' AND coalesce({listing}, ?3) = ?3)"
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
    numbers = as_list(runs)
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
    numbers = as_list(runs)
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


def forget(db: Connection, server: str) -> None:
    """Takes a server and its history out of the Catalog. Its runs stay."""
    for table in ("discoveries", "called_tools", "diffs"):
        db.execute(f"DELETE FROM {table} WHERE server = ?", (server,))
    _touch(db, {server})
    infer_servers(db)


def mark_reviewed(db: Connection, change: str, at: int, is_accepted: bool) -> None:
    db.execute("INSERT OR REPLACE INTO reviews VALUES (?, ?, ?)", (change, at, is_accepted))
