"""Reads the Catalog's evidence. A server can have any number of discoveries, so nothing here reads them all."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from crux_local.catalog.evidence import UPDATE, Outcome, Proof
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list, shared_json

END_OF_TIME = 2**63 - 1
# An index update and the spans of the same attempt are at most this far apart.
_SAME_ATTEMPT = 120 * 10**9
_decode_proof = msgspec.json.Decoder(Proof).decode


class DiscoveryRow(Struct, frozen=True, gc=False):
    at: int
    attempt: str
    signature: str
    lane: str
    outcome: int
    run: int


_COLUMNS = "at, attempt, signature, lane, outcome, run"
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
               OR EXISTS (SELECT 1 FROM proofs WHERE server = servers.server)"""
        )
    )


def outcome(db: Connection, n: int) -> Outcome:
    return msgspec.json.decode(shared_json(db, n), type=Outcome)


def firsts_and_lasts(db: Connection, server: str) -> list[DiscoveryRow]:
    """The first and the last discovery with each signature, found by hopping along the index."""
    of_kind = "FROM discoveries INDEXED BY discoveries_by_signature WHERE server = ?1 AND signature = kind"
    rows = db.execute(
        f"""WITH RECURSIVE kinds (kind) AS (
                SELECT min(signature) FROM discoveries WHERE server = ?1 UNION ALL
                SELECT (SELECT min(signature) FROM discoveries WHERE server = ?1 AND signature > kind)
                FROM kinds WHERE kind IS NOT NULL
            )
            SELECT {_COLUMNS} FROM kinds CROSS JOIN discoveries INDEXED BY discoveries_by_signature
            WHERE server = ?1 AND signature = kind
            AND at IN ((SELECT min(at) {of_kind}), (SELECT max(at) {of_kind}))""",
        (server,),
    )
    return [DiscoveryRow(*row) for row in rows]


def proofs(db: Connection, server: str) -> dict[Proof, int]:
    rows = db.execute("SELECT proof, max(at) FROM proofs WHERE server = ? GROUP BY proof", (server,))
    return {_decode_proof(proof): at for proof, at in rows}


def stretches(
    db: Connection, server: str, lane: Literal["whole", "selection"] | None, limit: int
) -> Iterator[tuple[DiscoveryRow, DiscoveryRow]]:
    """The first and last discovery of each unbroken stretch, newest first.

    In a lane, a stretch is of listings that mean the same. With no lane it is of failures, or of successes.
    """
    within = f"lane = '{lane}'" if lane else "1"
    differs = "signature != ?" if lane else "(lane = 'failed') != (? GLOB 'f*')"
    last = _one(db, f"{within} ORDER BY at DESC, attempt DESC", server)
    while last and (limit := limit - 1) >= 0:
        before = _one(
            db, f"{within} AND (at, attempt) < (?, ?) AND {differs} ORDER BY at DESC, attempt DESC",
            server, last.at, last.attempt, last.signature,
        )  # fmt: skip
        after = (before.at, before.attempt) if before else (-1, "")
        yield _one(db, f"{within} AND (at, attempt) > (?, ?) ORDER BY at, attempt", server, *after) or last, last
        last = before


def recent(db: Connection, server: str, limit: int) -> list[DiscoveryRow]:
    return [
        DiscoveryRow(*row) for row in db.execute(f"{_SELECT} ORDER BY at DESC, attempt DESC LIMIT ?", (server, limit))
    ]


def last_success(db: Connection, server: str, before: int) -> DiscoveryRow | None:
    return _one(db, "at < ? AND lane != 'failed' ORDER BY at DESC", server, before)


def first_listing_after(db: Connection, server: str, after: int) -> DiscoveryRow | None:
    return _one(db, "at > ? AND lane IN ('whole', 'selection') ORDER BY at", server, after)


def twin(db: Connection, server: str, row: DiscoveryRow) -> DiscoveryRow | None:
    """The same attempt as the other wire reported it: the span of an index update, or the update of a span."""
    attempt = row.attempt.removeprefix(UPDATE) if row.attempt.startswith(UPDATE) else UPDATE + row.attempt
    window = (max(row.at - _SAME_ATTEMPT, 0), min(row.at + _SAME_ATTEMPT, END_OF_TIME))
    return _one(db, "at BETWEEN ? AND ? AND attempt = ?", server, *window, attempt)


def of_run(db: Connection, run: int) -> list[tuple[str, DiscoveryRow]]:
    rows = db.execute(f"SELECT server, {_COLUMNS} FROM discoveries WHERE run = ? AND run != 0", (run,))
    return [(server, DiscoveryRow(*row)) for server, *row in rows]


def recent_outcomes(db: Connection, server: str, limit: int) -> list[int]:
    query = "SELECT DISTINCT outcome FROM (SELECT outcome FROM discoveries WHERE server = ? ORDER BY at DESC LIMIT ?)"
    return [n for (n,) in db.execute(query, (server, limit))]


def reviews(db: Connection, changes: list[str]) -> dict[str, int]:
    """For each reviewed change, when the occurrence that was reviewed took place."""
    return dict(db.execute(f"SELECT change, at FROM reviews WHERE change {IN_LIST}", (as_list(changes),)))
