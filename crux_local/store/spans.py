"""Reports of spans, in and out: a row for each."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.runs.details import merged_detail
from crux_local.runs.spans import Clue, Detail, Event, Fact, Link, ModelCall, Origin, Report, Span, Wire, Withheld
from crux_local.runs.tree import Node
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list, encode


class _Meaning(Struct, omit_defaults=True, gc=False):
    """The fields of a `Span` that have no column of their own."""

    service: str | None = None
    is_root: bool = False
    facts: list[Fact] | None = None
    model: ModelCall | None = None
    clue: Clue | None = None
    wire: Wire = "otlp"
    prompt: str | None = None


class _Detail(Struct, omit_defaults=True, gc=False):
    """The fields of a `Detail` that have no column of their own."""

    kind: int = 1
    message: str = ""
    events: list[Event] | None = None
    links: list[Link] | None = None
    withheld: dict[str, Withheld] | None = None
    captured: tuple[str, ...] = ()


# A run seldom has more resources and scopes than this, and each can be large.
_ORIGINS_HELD = 8
_decode_meaning = msgspec.json.Decoder(_Meaning).decode
_decode_detail = msgspec.json.Decoder(_Detail).decode
_SPAN_COLUMNS = "traces.id, span_id, parent_id, name, started, ended, status, key, part, meaning"
_OF_RUN = "FROM reports CROSS JOIN traces ON traces.n = trace WHERE run = ?"
# Python binds None several times more slowly than text or a number, so the statement makes the NULLs.
_INSERT = """
    INSERT INTO reports
    VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, nullif(?, ''), ?, nullif(?, -1), nullif(?, -1), ?, ?, ?, ?)
"""


def attributes_json(attributes: dict[str, Any]) -> str:
    text = encode(attributes).decode()
    if "null" not in text:
        return text
    # JSON has no NaN or infinity. They are kept as text, as OTLP JSON keeps them, where msgspec would write null.
    return encode(json.loads(json.dumps(attributes), parse_constant=str)).decode()


def _origin_number(db: Connection, origin: Origin) -> int:
    text = encode(origin).decode()
    found = db.execute("SELECT n FROM origins WHERE json = ?", (text,)).fetchone()
    return int(found[0]) if found else db.execute("INSERT INTO origins VALUES (NULL, ?)", (text,)).lastrowid or 0


def insert(db: Connection, by_run: Mapping[int, list[Report]], traces: Mapping[str, int], loose: set[int]) -> None:
    """`traces` has the number of each trace, and `loose` the `id` of each loose report."""
    origin_number = cache(lambda origin: _origin_number(db, origin))
    rows = []
    for run, reports in by_run.items():
        for report in reports:
            span, detail = report.span, report.detail
            meaning = _Meaning(span.service, span.is_root, span.facts, span.model, span.clue, span.wire, span.prompt)
            rest = _Detail(detail.kind, detail.message, detail.events, detail.links, detail.withheld, detail.captured)
            row = (
                run,
                traces[span.trace_id],
                origin_number(detail.origin),
                1 if id(report) in loose else 0,
                span.key,
                span.part,
                span.span_id,
                span.parent_id or "",
                span.name,
                -1 if span.start is None else span.start,
                -1 if span.end is None else span.end,
                span.status,
                encode(meaning).decode(),
                attributes_json(detail.attributes),
                encode(rest).decode(),
            )
            rows.append(row)
    db.executemany(_INSERT, rows)


def _span(row: tuple[Any, ...]) -> Span:
    trace_id, span_id, parent_id, name, start, end, status, key, part, text = row
    meaning = _decode_meaning(text)
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_id=parent_id,
        name=name,
        start=start,
        end=end,
        status=status,
        key=key,
        part=part,
        service=meaning.service,
        is_root=meaning.is_root,
        facts=meaning.facts,
        model=meaning.model,
        clue=meaning.clue,
        wire=meaning.wire,
        prompt=meaning.prompt,
    )


def heads(db: Connection, run: int) -> list[Span]:
    """The run's reports without their attributes and events, which is enough to assemble it."""
    return [_span(row) for row in db.execute(f"SELECT {_SPAN_COLUMNS} {_OF_RUN}", (run,))]


def _detail_rows(db: Connection, run: int, keys: Collection[str] | None) -> Iterable[tuple[Any, ...]]:
    select = f"SELECT {_SPAN_COLUMNS}, origin, attributes, detail, reports.n {_OF_RUN}"
    if keys is None:
        return db.execute(select, (run,))
    return db.execute(f"{select} AND key {IN_LIST}", (run, as_list(keys)))


def _decoded(db: Connection, rows: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Span, Detail]]:
    origins: dict[int, Origin] = {}
    for row in rows:
        origin_number, attributes, text, _ = row[-4:]
        origin = origins.get(origin_number)
        if origin is None:
            (origin_json,) = db.execute("SELECT json FROM origins WHERE n = ?", (origin_number,)).fetchone()
            origin = msgspec.json.decode(origin_json, type=Origin)
            if len(origins) >= _ORIGINS_HELD:
                origins.clear()
            origins[origin_number] = origin
        rest = _decode_detail(text)
        detail = Detail(
            origin=origin,
            attributes=msgspec.json.decode(attributes),
            kind=rest.kind,
            message=rest.message,
            events=rest.events,
            links=rest.links,
            withheld=rest.withheld,
            captured=rest.captured,
        )
        yield _span(row[:-4]), detail


def details(db: Connection, run: int, keys: Collection[str] | None = None) -> Iterator[tuple[Span, Detail]]:
    """Whole reports in the order of their arrival: those under `keys`, or all of the run's."""
    # Sorting here spares SQLite from copying every row.
    return _decoded(db, sorted(_detail_rows(db, run, keys), key=lambda row: row[-1]))


class StoredReports:
    """The whole reports of a run that may be too large for memory. They are read one at a time, in no order."""

    def __init__(self, db: Connection, run: int) -> None:
        self._db = db
        self._run = run

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM reports WHERE run = ?", (self._run,)).fetchone()[0])

    def __iter__(self) -> Iterator[Report]:
        return self.under(None)

    def under(self, keys: Collection[str] | None) -> Iterator[Report]:
        return (Report(span, detail) for span, detail in _decoded(self._db, _detail_rows(self._db, self._run, keys)))


def stored_size(db: Connection, run: int) -> int:
    """About how many bytes of JSON the run's reports have. Zero if there are none."""
    query = """
        SELECT coalesce(sum(length(meaning) + length(attributes) + length(detail) + length(origins.json)), 0)
        FROM reports CROSS JOIN origins ON origins.n = origin WHERE run = ?
    """
    return int(db.execute(query, (run,)).fetchone()[0])


def has_any(db: Connection, run: int) -> bool:
    return db.execute("SELECT 1 FROM reports WHERE run = ?", (run,)).fetchone() is not None


def save_merged(db: Connection, run: int, nodes: list[Node], reports: list[Report] | StoredReports) -> None:
    """Gives the public `spans` view one row for each span that has several reports."""
    by_key: dict[str, list[Report]] = {}
    if isinstance(reports, list):
        for report in reports:
            by_key.setdefault(report.span.key, []).append(report)
        counts = {key: len(alike) for key, alike in by_key.items()}
    else:
        counts = dict(db.execute("SELECT key, count(*) FROM reports WHERE run = ? GROUP BY key", (run,)))
    merged_keys = set[str]()
    stored = dict(db.execute("SELECT key, report_count FROM merged_spans WHERE run = ?", (run,)))
    rows: list[tuple[object, ...]] = []
    for node in nodes:
        count = sum(counts[key] for key in node.keys)
        if count == 1:
            continue
        merged_keys.update(node.keys)
        if stored.get(node.keys[0]) != count:
            if by_key:
                own = [(report.span, report.detail) for key in node.keys for report in by_key[key]]
            else:
                # Only the attributes are wanted, and the rest can be large.
                own = [(head, Detail(Origin(), each.attributes)) for head, each in details(db, run, node.keys)]
            span = node.span
            parent_id = node.parent.span.span_id if node.parent else span.parent_id
            attributes = attributes_json(merged_detail(own).attributes)
            columns = (span.trace_id, span.span_id, parent_id, span.name, span.start, span.end, span.status, attributes)
            rows.append((run, node.keys[0], count, *columns))
            rows += [(run, key, count, *[None] * len(columns)) for key in node.keys[1:]]
    db.executemany("INSERT OR REPLACE INTO merged_spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    moved_away = [(run, key) for key in stored.keys() - merged_keys]
    db.executemany("DELETE FROM merged_spans WHERE run = ? AND key = ?", moved_away)


def delete(db: Connection, runs: list[int]) -> set[int]:
    """Returns the numbers of the traces that the reports were in."""
    return {n for (n,) in db.execute(f"DELETE FROM reports WHERE run {IN_LIST} RETURNING trace", (as_list(runs),))}


def delete_unused_origins(db: Connection) -> None:
    db.execute("DELETE FROM origins WHERE n NOT IN (SELECT origin FROM reports INDEXED BY reports_by_run)")
