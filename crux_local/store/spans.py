"""Reports of spans, in and out. Those of one run that arrive together share a row, as a row each is slow to write.

A row is written without looking for repeats. Reading skips them: the first report with a key and a part stands.
"""

import json
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct

from crux_local.runs.spans import Detail, Event, Link, Origin, Report, Span, Withheld
from crux_local.store.database import Connection
from crux_local.store.run_queries import totals
from crux_local.store.shared import IN_LIST, as_list, encode, share, shared_json

# Opening one span reads its whole row.
_REPORTS_IN_A_ROW = 200
_IDS_SEARCHED = 16
_SPANS_TO_A_KEY_SET = 20
_INSERT = "INSERT INTO spans VALUES (?, ?, ?, ?, ?)"


class _Keyed(Struct, array_like=True, gc=False):
    """Attribute keys are much of a span's bytes, and nearly always repeat, so they are shared."""

    keys: int


class _StoredDetail(_Keyed):
    values: list[Any]
    kind: int
    message: str
    events: list[Event] | None
    links: list[Link] | None
    withheld: dict[str, Withheld] | None


_to_msgpack = msgspec.msgpack.Encoder().encode
_decode_heads = msgspec.msgpack.Decoder(list[Span]).decode
_split_details = msgspec.msgpack.Decoder(list[Raw]).decode
_decode_keys = msgspec.msgpack.Decoder(list[_Keyed]).decode
_decode_detail = msgspec.msgpack.Decoder(_StoredDetail).decode
identity = attrgetter("key", "part")
_head, _detail, _origin = attrgetter("span"), attrgetter("detail"), attrgetter("detail.origin")


def _packed(value: object, oversized: Callable[[str], object]) -> bytes:
    """`oversized` stands in for an integer beyond 64 bits, which JSON can bring and MessagePack cannot hold."""
    try:
        return _to_msgpack(value)
    except OverflowError:
        return _to_msgpack(json.loads(encode(value), parse_int=lambda n: oversized(n) if abs(int(n)) >> 63 else int(n)))


def _row(run: int, origin: int, heads: list[Span], details: list[Raw] | list[_StoredDetail]) -> tuple[object, ...]:
    return run, origin, " ".join([head.key for head in heads]), _packed(heads, lambda _: 0), _packed(details, float)


def insert(db: Connection, arrivals: list[tuple[int, list[Report]]]) -> None:
    """Takes reports with the number of their run."""
    share_keys = cache(lambda *keys: share(db, encode(keys)))
    share_origin = cache(lambda origin: share(db, encode(origin), is_origin=True))
    rows = []
    for run, reports in arrivals:
        for origin, [*alike] in groupby(reports, _origin):
            for first in range(0, len(alike), _REPORTS_IN_A_ROW):
                together = alike[first : first + _REPORTS_IN_A_ROW]
                details = [
                    _StoredDetail(
                        share_keys(*d.attributes), [*d.attributes.values()], d.kind, d.message, d.events, d.links,
                        d.withheld,
                    )
                    for d in map(_detail, together)
                ]  # fmt: skip
                rows.append(_row(run, share_origin(origin), [*map(_head, together)], details))
    db.executemany(_INSERT, rows)


def heads(db: Connection, run: int) -> list[Span]:
    rows = db.execute("SELECT heads FROM spans WHERE run = ? ORDER BY rowid", (run,))
    found = list(chain.from_iterable(_decode_heads(packed) for (packed,) in rows))
    if len(set(map(identity, found))) == len(found):
        return found
    return list({identity(head): head for head in reversed(found)}.values())


def heads_near(db: Connection, runs: list[int], span_ids: Collection[str]) -> Iterator[tuple[int, list[Span]]]:
    """At least the reports of these spans, with their runs. Searching a row is far quicker than decoding it."""
    wanted = [span_id.encode() for span_id in span_ids] if len(span_ids) <= _IDS_SEARCHED else [b""]
    for run, packed in db.execute(f"SELECT run, heads FROM spans WHERE run {IN_LIST}", (as_list(runs),)):
        if any(map(packed.__contains__, wanted)):
            yield run, _decode_heads(packed)


def has_any(db: Connection, run: int) -> bool:
    return db.execute("SELECT 1 FROM spans WHERE run = ?", (run,)).fetchone() is not None


def _rows(db: Connection, run: int, keys: Collection[str] | None) -> Iterator[tuple[int, int, list[Span], list[Raw]]]:
    """At least the rows that hold these keys, oldest first, each with its rowid and origin."""
    listed = db.execute("SELECT rowid, origin, keys FROM spans WHERE run = ? ORDER BY rowid", (run,)).fetchall()
    words = {word for key in keys or () for word in key.split(" ")}
    for rowid, origin, held in listed:
        if keys is None or not words.isdisjoint(held.split(" ")):
            packed = db.execute("SELECT heads, details FROM spans WHERE rowid = ?", (rowid,)).fetchone()
            yield rowid, origin, _decode_heads(packed[0]), _split_details(packed[1])


def details(db: Connection, run: int, keys: Collection[str] | None = None) -> Iterator[tuple[Span, Detail]]:
    """Whole reports: those under `keys`, or all of the run's."""
    origin_of = cache(lambda n: msgspec.json.decode(shared_json(db, n), type=Origin))
    keys_of = cache(lambda n: msgspec.json.decode(shared_json(db, n)))
    seen = set()
    for _, origin, row_heads, row_details in _rows(db, run, keys):
        for head, packed in zip(row_heads, row_details, strict=True):
            if (keys is None or head.key in keys) and identity(head) not in seen:
                seen.add(identity(head))
                d = _decode_detail(packed)
                attributes = dict(zip(keys_of(d.keys), d.values, strict=True))
                yield head, Detail(origin_of(origin), attributes, d.kind, d.message, d.events, d.links, d.withheld)


def _take_out(db: Connection, run: int, keys: set[str] | None, leaves: Callable[[Span], bool], to: int | None) -> None:
    for rowid, origin, row_heads, row_details in _rows(db, run, keys):
        leaving: tuple[list[Span], list[Raw]] = ([], [])
        staying: tuple[list[Span], list[Raw]] = ([], [])
        for head, detail in zip(row_heads, row_details, strict=True):
            side = leaving if leaves(head) else staying
            side[0].append(head)
            side[1].append(detail)
        if leaving[0]:
            db.execute("DELETE FROM spans WHERE rowid = ?", (rowid,))
            sides = ((run, staying), (to, leaving))
            db.executemany(_INSERT, [_row(n, origin, *side) for n, side in sides if n is not None and side[0]])


def move(db: Connection, source: int, target: int, keys: set[str]) -> None:
    _take_out(db, source, keys, lambda head: head.key in keys, target)


def delete(db: Connection, runs: list[int]) -> None:
    db.execute(f"DELETE FROM spans WHERE run {IN_LIST}", (as_list(runs),))


def delete_unused_shared(db: Connection) -> None:
    """Origins and attribute keys that no span has any more."""
    db.execute("DELETE FROM shared WHERE is_origin AND n NOT IN (SELECT origin FROM spans INDEXED BY spans_by_run)")
    # Finding the keys in use reads every span. That pays only where senders put ids into their keys.
    are_keys = "substr(json, 1, 1) = CAST('[' AS BLOB)"
    if db.execute(f"SELECT count(*) FROM shared WHERE {are_keys}").fetchone()[0] * _SPANS_TO_A_KEY_SET > totals(db)[1]:
        used = {each.keys for (packed,) in db.execute("SELECT details FROM spans") for each in _decode_keys(packed)}
        db.execute(f"DELETE FROM shared WHERE {are_keys} AND n NOT {IN_LIST}", (as_list(used),))


def drop_repeats(db: Connection, run: int) -> None:
    seen: set[tuple[str, str]] = set()

    def is_repeat(head: Span) -> bool:
        known = identity(head) in seen
        seen.add(identity(head))
        return known

    _take_out(db, run, None, is_repeat, None)
