"""Writes the Catalog's evidence."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from hashlib import sha256

from crux_local.catalog.definitions import Listing
from crux_local.catalog.evidence import UPDATE, Discovery, Outcome, Proof
from crux_local.catalog.fingerprints import canonical_json
from crux_local.runs.spans import REPORTED
from crux_local.store.database import Connection
from crux_local.store.listings import pack
from crux_local.store.shared import IN_LIST, as_list, encode, share

NO_RUN = 0
_NO_TOOLS = Outcome("listed", pack(Listing((), "selection")).ref)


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
    nameless = f"(attempt GLOB '{UPDATE}*' AND signature IN ('failed', ?3))"
    for server in servers:
        if (safe_id := crux_safe_id(server)) != server and not server.startswith(REPORTED):
            moved = db.execute(
                f"""UPDATE OR REPLACE discoveries SET server = ?1 WHERE server = ?2
                    AND NOT EXISTS (SELECT 1 FROM discoveries WHERE server = ?2 AND NOT {nameless})""",
                (server, safe_id, _NO_TOOLS.signature),
            )
            emptied |= {safe_id} if moved.rowcount else set()
    return emptied


def save(db: Connection, discoveries: list[tuple[int, Discovery]], proofs: dict[tuple[int, Proof], int]) -> None:
    """Takes each with the number of its run."""
    servers = {each.server for _, each in discoveries} | {proof.server for _, proof in proofs}
    if not servers:
        return
    outcome_n = cache(lambda json: share(db, json))
    db.executemany(
        """INSERT INTO discoveries VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
           (signature, lane, outcome, run) = (excluded.signature, excluded.lane, excluded.outcome, excluded.run)
           WHERE excluded.run != 0""",
        [
            (d.server, d.at, d.attempt, d.outcome.signature, d.outcome.lane, outcome_n(encode(d.outcome)), run)
            for run, d in discoveries
        ],
    )
    db.executemany(
        "INSERT INTO proofs VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET at = max(at, excluded.at)",
        [(proof.server, encode(proof).decode(), run, at) for (run, proof), at in proofs.items()],
    )
    _touch(db, servers | _claim_safe_ids(db, servers))


def withdraw(db: Connection, runs: Iterable[int]) -> None:
    """Take back what was concluded from these runs, before concluding anew from more of their spans."""
    numbers = as_list(runs)
    servers = {
        server
        for table in ("discoveries", "proofs")
        for (server,) in db.execute(
            f"DELETE FROM {table} WHERE run {IN_LIST} AND run != 0 RETURNING server", (numbers,)
        )
    }
    _touch(db, servers)


def detach(db: Connection, runs: Iterable[int]) -> None:
    """Keep the evidence of runs that are being deleted."""
    numbers = as_list(runs)
    where = f"run {IN_LIST} AND run != 0"
    detached = db.execute(f"UPDATE discoveries SET run = 0 WHERE {where} RETURNING server", (numbers,))
    _touch(db, {server for (server,) in detached})
    db.execute(
        f"""INSERT INTO proofs SELECT server, proof, 0, at FROM proofs WHERE {where}
            ON CONFLICT DO UPDATE SET at = max(at, excluded.at)""",
        (numbers,),
    )
    db.execute(f"DELETE FROM proofs WHERE {where}", (numbers,))


def mark_reviewed(db: Connection, change: str, at: int) -> None:
    db.execute("INSERT INTO reviews VALUES (?, ?) ON CONFLICT DO UPDATE SET at = max(at, excluded.at)", (change, at))


def mark_unreviewed(db: Connection, change: str, at: int) -> None:
    db.execute("UPDATE reviews SET at = min(at, ? - 1) WHERE change = ?", (at, change))
