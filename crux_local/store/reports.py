"""Reports of spans, in and out: a row for each."""

import json
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.captured import without_captured
from crux_local.runs.spans import ErrorInfo, Event, Fact, Link, ModelCall, Origin, Report, Span, SpanDetail, SpanFormat
from crux_local.runs.tree import Node, merge_details
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, encode, json_list


class _StoredMeaning(Struct, omit_defaults=True, gc=False):
    """The fields of a `Span` that have no column of their own."""

    # Left out where it is that of the origin, as it nearly always is.
    service: str | UnsetType | None = UNSET
    is_root: bool = False
    facts: list[Fact] | None = None
    model: ModelCall | None = None
    clue: ErrorInfo | None = None
    wire: SpanFormat = "otlp"
    prompt: str | None = None


class _StoredDetail(Struct, omit_defaults=True, gc=False):
    """The fields of a `Detail` that have no column of their own."""

    kind: int = 1
    message: str = ""
    events: list[Event] | None = None
    links: list[Link] | None = None
    withheld: dict[str, WithheldValue] | None = None
    captured: tuple[str, ...] = ()


# A run seldom has more resources and scopes than this, and each can be large.
_ORIGINS_HELD = 8
_decode_meaning = msgspec.json.Decoder(_StoredMeaning).decode
_decode_origin = msgspec.json.Decoder(Origin).decode
_decode_detail = msgspec.json.Decoder(_StoredDetail).decode
_SPAN_COLUMNS = "traces.id, span_id, parent_id, name, started, ended, status, key, part, meaning, service"
_OF_RUN = "FROM reports CROSS JOIN traces ON traces.n = trace CROSS JOIN origins ON origins.n = origin WHERE run = ?"
_REWRITTEN = "origin, meaning, attributes, detail"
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


def _stored_origin(db: Connection, origin: Origin, service: str | None) -> tuple[int, str | None]:
    """Its number and its service."""
    text = encode(origin).decode()
    found = db.execute("SELECT n, service FROM origins WHERE json = ?", (text,)).fetchone()
    if found:
        return found[0], found[1]
    return db.execute("INSERT INTO origins VALUES (NULL, ?, ?)", (service, text)).lastrowid or 0, service


def insert(db: Connection, by_run: Mapping[int, list[Report]], traces: Mapping[str, int], loose: set[int]) -> None:
    """`traces` has the number of each trace, and `loose` the `id` of each loose report."""
    origins: dict[Origin, tuple[int, str | None]] = {}
    rows = []
    for run, reports in by_run.items():
        for report in reports:
            span, detail = report.span, report.detail
            if detail.origin not in origins:
                origins[detail.origin] = _stored_origin(db, detail.origin, span.service)
            origin, usual_service = origins[detail.origin]
            service = UNSET if span.service == usual_service else span.service
            meaning = _StoredMeaning(service, span.is_root, span.facts, span.model, span.clue, span.wire, span.prompt)
            rest = _StoredDetail(
                detail.kind, detail.message, detail.events, detail.links, detail.withheld, detail.captured
            )
            row = (
                run,
                traces[span.trace_id],
                origin,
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
    trace_id, span_id, parent_id, name, start, end, status, key, part, text, usual_service = row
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
        service=usual_service if meaning.service is UNSET else meaning.service,
        is_root=meaning.is_root,
        facts=meaning.facts,
        model=meaning.model,
        clue=meaning.clue,
        wire=meaning.wire,
        prompt=meaning.prompt,
    )


def spans_of_run(db: Connection, run: int) -> list[Span]:
    """The run's reports without their attributes and events, which is enough to assemble it."""
    return [_span(row) for row in db.execute(f"SELECT {_SPAN_COLUMNS} {_OF_RUN}", (run,))]


def reports_of_run(db: Connection, run: int, keys: Collection[str] | None = None) -> Iterator[tuple[Span, SpanDetail]]:
    """Whole reports, one at a time since a run can be too large for memory: those under `keys`, or all of them."""

    @lru_cache(_ORIGINS_HELD)
    def origin(n: int) -> Origin:
        return _decode_origin(db.execute("SELECT json FROM origins WHERE n = ?", (n,)).fetchone()[0])

    select = f"SELECT {_SPAN_COLUMNS}, origin, attributes, detail {_OF_RUN}"
    if keys is None:
        rows = db.execute(select, (run,))
    else:
        rows = db.execute(f"{select} AND key {IN_LIST}", (run, json_list(keys)))
    for row in rows:
        origin_number, attributes, text = row[-3:]
        rest = _decode_detail(text)
        detail = SpanDetail(
            origin=origin(origin_number),
            attributes=msgspec.json.decode(attributes),
            kind=rest.kind,
            message=rest.message,
            events=rest.events,
            links=rest.links,
            withheld=rest.withheld,
            captured=rest.captured,
        )
        yield _span(row[:-3]), detail


def has_any(db: Connection, run: int) -> bool:
    return db.execute("SELECT 1 FROM reports WHERE run = ?", (run,)).fetchone() is not None


def save_merged(db: Connection, run: int, nodes: list[Node]) -> None:
    """Gives the public `spans` view one row for each span that has several reports."""
    counts = dict(db.execute("SELECT key, count(*) FROM reports WHERE run = ? GROUP BY key", (run,)))
    stored = dict(db.execute("SELECT key, report_count FROM merged_spans WHERE run = ?", (run,)))
    for node in nodes:
        count = sum(counts[key] for key in node.keys)
        stored_counts = [stored.pop(key, 1) for key in node.keys] if count > 1 else [count]
        if stored_counts[0] == count:
            continue
        # Only the attributes are wanted, and the rest can be large.
        reports = [
            (head, SpanDetail(detail.origin, detail.attributes)) for head, detail in reports_of_run(db, run, node.keys)
        ]
        attributes = attributes_json(merge_details(reports).attributes)
        span = node.span
        parent_id = node.parent.span.span_id if node.parent else span.parent_id
        columns = (span.trace_id, span.span_id, parent_id, span.name, span.start, span.end, span.status, attributes)
        first, *others = node.keys
        rows = [(run, first, count, *columns), *((run, key, count, *[None] * len(columns)) for key in others)]
        db.executemany("INSERT OR REPLACE INTO merged_spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    # What is left has moved to another run.
    db.executemany("DELETE FROM merged_spans WHERE run = ? AND key = ?", [(run, key) for key in stored])


def _remove_captured_from_origins(db: Connection) -> dict[int, tuple[int, bool]]:
    """For each origin that has captured values: the number of one without, and whether its service was among them."""
    replacements = {}
    query = """SELECT n, service, json FROM origins WHERE instr(json, '"captured":')"""
    for n, service, text in db.execute(query).fetchall():
        origin = _decode_origin(text)
        if origin.captured:
            loses_service = "service.name" in origin.captured
            clean = without_captured(SpanDetail(origin, {})).origin
            replacements[n] = _stored_origin(db, clean, None if loses_service else service)[0], loses_service
    return replacements


def remove_captured(db: Connection, after: int, count: int) -> tuple[int | None, set[int]]:
    """Rewrites so many of the reports that come after this one, without their captured values.

    Returns the number of the last of them, or None at the end; and the runs that changed.
    """
    origins = _remove_captured_from_origins(db)
    last = db.execute("SELECT max(n) FROM (SELECT n FROM reports WHERE n > ? ORDER BY n LIMIT ?)", (after, count))
    (last_number,) = last.fetchone()
    # Events and links are arrays, in which the marks have no name to look for.
    query = f"""
        SELECT n FROM reports WHERE n > ? AND n <= ? AND (
            origin {IN_LIST} OR instr(meaning, '"captured_reason":') OR instr(detail, '"captured":')
            OR instr(detail, '"message":') OR instr(detail, '"events":') OR instr(detail, '"links":')
        )
    """
    changed = set()
    for (n,) in db.execute(query, (after, last_number, json_list(origins))).fetchall():
        run, *stored = db.execute(f"SELECT run, {_REWRITTEN} FROM reports WHERE n = ?", (n,)).fetchone()
        clean = _columns_without_captured(*stored, origins=origins)
        if clean != tuple(stored):
            db.execute(f"UPDATE reports SET ({_REWRITTEN}) = (?, ?, ?, ?) WHERE n = ?", (*clean, n))
            changed.add(run)
    return last_number, changed


def _columns_without_captured(
    origin: int, meaning_json: str, attributes: str, detail_json: str, *, origins: dict[int, tuple[int, bool]]
) -> tuple[int, str, str, str]:
    meaning, rest = _decode_meaning(meaning_json), _decode_detail(detail_json)
    origin, loses_service = origins.get(origin, (origin, False))
    if loses_service:
        meaning.service = None
    for fact in meaning.facts or ():
        fact.captured_reason = None
    detail = without_captured(
        SpanDetail(
            origin=Origin(),
            attributes=msgspec.json.decode(attributes),
            events=rest.events,
            links=rest.links,
            withheld=rest.withheld,
            captured=rest.captured,
        )
    )
    clean = _StoredDetail(kind=rest.kind, events=detail.events, links=detail.links, withheld=detail.withheld)
    if rest.captured:
        attributes = attributes_json(detail.attributes)
    return origin, encode(meaning).decode(), attributes, encode(clean).decode()


def delete(db: Connection, runs: list[int]) -> set[int]:
    """Returns the numbers of the traces that the reports were in."""
    return {n for (n,) in db.execute(f"DELETE FROM reports WHERE run {IN_LIST} RETURNING trace", (json_list(runs),))}


def delete_unused_origins(db: Connection) -> None:
    db.execute("DELETE FROM origins WHERE n NOT IN (SELECT origin FROM reports INDEXED BY reports_by_run)")
