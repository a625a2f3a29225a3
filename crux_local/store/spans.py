"""Reports of spans, in and out."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.runs.spans import Detail, Event, Link, Origin, Report, Span, Withheld
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list, encode, share, shared_json


class _StoredDetail(Struct, array_like=True, omit_defaults=True, gc=False):
    """Attribute keys and the origin are most of a span's bytes, and nearly always repeat, so they are shared."""

    values: list[Any]
    kind: int = 0
    withheld: dict[str, Withheld] | None = None
    events: list[Event] | None = None
    message: str = ""
    links: list[Link] | None = None


_decode_head = msgspec.json.Decoder(Span).decode
_decode_detail = msgspec.json.Decoder(_StoredDetail).decode

Row = tuple[int, str, str, int, int, bytes, bytes]


class RowMaker:
    """Valid within one transaction, as a rollback takes shared rows with it."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._keys: dict[tuple[str, ...], int] = {}
        self._origins: dict[int, tuple[int, Origin]] = {}

    def rows(self, run: int, reports: list[Report]) -> list[Row]:
        rows = []
        for report in reports:
            span, detail = report.span, report.detail
            keys = tuple(detail.attributes)
            if (keys_n := self._keys.get(keys)) is None:
                keys_n = self._keys[keys] = share(self._db, encode(keys))
            if (origin := self._origins.get(id(detail.origin))) is None:
                origin = self._origins[id(detail.origin)] = (share(self._db, encode(detail.origin)), detail.origin)
            stored = _StoredDetail(
                list(detail.attributes.values()),
                detail.kind,
                detail.withheld,
                detail.events,
                detail.message,
                detail.links,
            )
            rows.append((run, span.key, report.part, origin[0], keys_n, encode(span), encode(stored)))
        return rows


def insert(db: Connection, rows: list[Row]) -> int:
    """Returns how many were not repeats."""
    return db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?, ?, ?, ?)", rows).rowcount


def contradicted(db: Connection, rows: list[Row]) -> list[str]:
    """The parts of those rows whose place is taken by a different report."""
    query = "SELECT head, detail FROM spans WHERE run = ? AND key = ? AND part = ?"
    return [row[2] for row in rows if db.execute(query, row[:3]).fetchone() != row[5:]]


def heads(db: Connection, run: int) -> list[Span]:
    return [_decode_head(head) for (head,) in db.execute("SELECT head FROM spans WHERE run = ?", (run,))]


def move(db: Connection, source: int, target: int, keys: Iterable[str]) -> None:
    where, values = f"run = ? AND key {IN_LIST}", (source, as_list(keys))
    db.execute(f"UPDATE OR IGNORE spans SET run = ? WHERE {where}", (target, *values))
    db.execute(f"DELETE FROM spans WHERE {where}", values)


def details(db: Connection, run: int, keys: list[str] | None = None) -> Iterator[tuple[Span, Detail]]:
    """Whole reports: those under `keys`, or all of the run's."""
    origin_of = cache(lambda n: msgspec.json.decode(shared_json(db, n), type=Origin))
    keys_of = cache(lambda n: msgspec.json.decode(shared_json(db, n)))
    query = "SELECT origin, attribute_keys, head, detail FROM spans WHERE run = ?"
    rows = db.execute(query, (run,)) if keys is None else db.execute(f"{query} AND key {IN_LIST}", (run, as_list(keys)))
    for origin, attribute_keys, head, detail in rows.fetchall():
        stored = _decode_detail(detail)
        attributes = dict(zip(keys_of(attribute_keys), stored.values, strict=True))
        yield (
            _decode_head(head),
            Detail(
                origin_of(origin), attributes, stored.kind, stored.message, stored.events, stored.links, stored.withheld
            ),
        )
