"""Reports of spans, in and out: a row for each."""

import json
from collections.abc import Collection, Iterator, Mapping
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


def details(db: Connection, run: int, keys: Collection[str] | None = None) -> Iterator[tuple[Span, Detail]]:
    """Whole reports in the order of their arrival: those under `keys`, or all of the run's."""

    @cache
    def origin(n: int) -> Origin:
        return msgspec.json.decode(db.execute("SELECT json FROM origins WHERE n = ?", (n,)).fetchone()[0], type=Origin)

    select = f"SELECT {_SPAN_COLUMNS}, origin, attributes, detail, reports.n {_OF_RUN}"
    if keys is None:
        rows = db.execute(select, (run,))
    else:
        rows = db.execute(f"{select} AND key {IN_LIST}", (run, as_list(keys)))
    # Sorting here spares SQLite from copying every row.
    for row in sorted(rows, key=lambda row: row[-1]):
        origin_number, attributes, text, _ = row[-4:]
        rest = _decode_detail(text)
        detail = Detail(
            origin=origin(origin_number),
            attributes=msgspec.json.decode(attributes),
            kind=rest.kind,
            message=rest.message,
            events=rest.events,
            links=rest.links,
            withheld=rest.withheld,
            captured=rest.captured,
        )
        yield _span(row[:-4]), detail


def has_any(db: Connection, run: int) -> bool:
    return db.execute("SELECT 1 FROM reports WHERE run = ?", (run,)).fetchone() is not None


def save_merged(db: Connection, run: int, nodes: list[Node], reports: list[Report]) -> None:
    """Gives the public `spans` view one row for each span that has several reports."""
    by_key: dict[str, list[Report]] = {}
    for report in reports:
        by_key.setdefault(report.span.key, []).append(report)
    merged_keys = set[str]()
    stored = dict(db.execute("SELECT key, report_count FROM merged_spans WHERE run = ?", (run,)))
    rows: list[tuple[object, ...]] = []
    for node in nodes:
        own = [(report.span, report.detail) for key in node.keys for report in by_key[key]]
        if len(own) == 1:
            continue
        merged_keys.update(node.keys)
        if stored.get(node.keys[0]) != len(own):
            span = node.span
            parent_id = node.parent.span.span_id if node.parent else span.parent_id
            attributes = attributes_json(merged_detail(own).attributes)
            columns = (span.trace_id, span.span_id, parent_id, span.name, span.start, span.end, span.status, attributes)
            rows.append((run, node.keys[0], len(own), *columns))
            rows += [(run, key, len(own), *[None] * len(columns)) for key in node.keys[1:]]
    db.executemany("INSERT OR REPLACE INTO merged_spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    moved_away = [(run, key) for key in stored.keys() - merged_keys]
    db.executemany("DELETE FROM merged_spans WHERE run = ? AND key = ?", moved_away)


def delete(db: Connection, runs: list[int]) -> set[int]:
    """Returns the numbers of the traces that the reports were in."""
    return {n for (n,) in db.execute(f"DELETE FROM reports WHERE run {IN_LIST} RETURNING trace", (as_list(runs),))}


def delete_unused_origins(db: Connection) -> None:
    db.execute("DELETE FROM origins WHERE n NOT IN (SELECT origin FROM reports INDEXED BY reports_by_run)")
