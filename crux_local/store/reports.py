"""The `reports` table, which has a row for each report of a span; and `merged_spans`, for spans with several."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType

from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.captured import without_captured
from crux_local.runs.spans import ErrorInfo, Event, Fact, Link, ModelCall, Origin, Report, Span, SpanDetail, SpanFormat
from crux_local.runs.tree import Node, merge_details
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, encode, insert_rows, json_list


class _StoredMeaning(Struct, omit_defaults=True, gc=False):
    """The JSON in the column `meaning`: the fields of a `Span` that have no column of their own."""

    # Left out where it is the service of the origin, as it nearly always is.
    service: str | UnsetType | None = UNSET
    is_root: bool = False
    facts: list[Fact] | None = None
    model: ModelCall | None = None
    error: ErrorInfo | None = None
    format: SpanFormat = "otlp"
    prompt: str | None = None


class _StoredDetail(Struct, omit_defaults=True, gc=False):
    """The JSON in the column `detail`: the fields of a `SpanDetail` that have no column of their own."""

    kind: int = 1
    message: str = ""
    events: list[Event] | None = None
    links: list[Link] | None = None
    withheld: dict[str, WithheldValue] | None = None
    captured: tuple[str, ...] = ()


class _OriginRow(NamedTuple):
    n: int
    service: str | None


# A run seldom has more resources and scopes than this, and each can be large.
_CACHED_ORIGINS = 8
# The attributes of this many spans are in memory at once while they are merged.
_MERGED_AT_ONCE = 50

_decode_meaning = msgspec.json.Decoder(_StoredMeaning).decode
_decode_detail = msgspec.json.Decoder(_StoredDetail).decode
_decode_origin = msgspec.json.Decoder(Origin).decode

# Python binds None several times more slowly than text or a number, so the statement makes the NULLs.
_VALUES = "(NULL, ?, ?, ?, ?, ?, ?, ?, nullif(?, ''), ?, nullif(?, -1), nullif(?, -1), ?, ?, ?, ?)"
_SPAN_COLUMNS = "traces.id, span_id, parent_id, name, started, ended, status, key, part, meaning, service"
_FROM_REPORTS = "FROM reports CROSS JOIN traces ON traces.n = trace CROSS JOIN origins ON origins.n = origin"


def insert(
    db: Connection, by_run: Mapping[int, list[Report]], traces: Mapping[str, int], without_run_id: set[int]
) -> None:
    """`traces` has the number of each trace, and `without_run_id` the `id` of each report that goes by its trace."""
    origins: dict[Origin, _OriginRow] = {}
    rows = []
    for run, reports in by_run.items():
        for report in reports:
            span, detail = report.span, report.detail
            if detail.origin not in origins:
                origins[detail.origin] = _find_or_add_origin(db, detail.origin, span.service)
            origin = origins[detail.origin]
            meaning = _StoredMeaning(
                service=UNSET if span.service == origin.service else span.service,
                is_root=span.is_root,
                facts=span.facts,
                model=span.model,
                error=span.error,
                format=span.format,
                prompt=span.prompt,
            )
            row = (
                run,
                traces[span.trace_id],
                origin.n,
                0 if id(report) in without_run_id else 1,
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
                _detail_json(detail),
            )
            rows.append(row)
    insert_rows(db, "INSERT INTO reports", _VALUES, rows)


def attributes_json(attributes: dict[str, Any]) -> str:
    text = encode(attributes).decode()
    if "null" not in text:
        return text
    # JSON has no NaN or infinity. They are kept as text, as OTLP JSON keeps them, where msgspec would write null.
    return encode(json.loads(json.dumps(attributes), parse_constant=str)).decode()


def spans_of_run(db: Connection, run: int) -> list[Span]:
    """The run's reports without their attributes and events, which is enough to assemble it."""
    # The subquery makes SQLite read the rows in the order in which they are stored, and not in the random order of
    # their keys. A large run is then read and assembled in two thirds of the time.
    query = f"SELECT {_SPAN_COLUMNS} {_FROM_REPORTS} WHERE reports.n IN (SELECT n FROM reports WHERE run = ?)"
    return [_read_span(row) for row in db.execute(query, (run,))]


def reports_of_run(db: Connection, run: int, keys: Collection[str] | None = None) -> Iterator[tuple[Span, SpanDetail]]:
    """The run's whole reports, or only those under `keys`. They come one at a time, as a run can outgrow memory."""

    @lru_cache(_CACHED_ORIGINS)
    def read_origin(n: int) -> Origin:
        return _decode_origin(db.execute("SELECT json FROM origins WHERE n = ?", (n,)).fetchone()[0])

    select = f"SELECT origin, attributes, detail, {_SPAN_COLUMNS} {_FROM_REPORTS} WHERE run = ?"
    if keys is None:
        rows = db.execute(select, (run,))
    else:
        rows = db.execute(f"{select} AND key {IN_LIST}", (run, json_list(keys)))
    for origin, attributes, detail, *span_columns in rows:
        yield _read_span(span_columns), _read_detail(read_origin(origin), attributes, detail)


def has_any(db: Connection, run: int) -> bool:
    return db.execute("SELECT 1 FROM reports WHERE run = ?", (run,)).fetchone() is not None


def batch_runs(report_counts: Iterable[tuple[int, int]], reports: int) -> Iterator[list[int]]:
    """Takes the number and report count of each run, and yields the numbers in batches of about so many reports."""
    batch = []
    size = 0
    for run, report_count in report_counts:
        batch.append(run)
        size += report_count
        if size >= reports:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def delete(db: Connection, runs: list[int]) -> set[int]:
    """Deletes the reports of these runs. Returns the numbers of the traces that they were in."""
    return {n for (n,) in db.execute(f"DELETE FROM reports WHERE run {IN_LIST} RETURNING trace", (json_list(runs),))}


def delete_unused_origins(db: Connection) -> None:
    db.execute("DELETE FROM origins WHERE n NOT IN (SELECT origin FROM reports INDEXED BY reports_by_run)")


def _find_or_add_origin(db: Connection, origin: Origin, service: str | None) -> _OriginRow:
    text = encode(origin).decode()
    row = db.execute("SELECT n, service FROM origins WHERE json = ?", (text,)).fetchone()
    if row is None:
        row = db.execute("INSERT INTO origins VALUES (NULL, ?, ?) RETURNING n, service", (service, text)).fetchone()
    return _OriginRow(*row)


def _detail_json(detail: SpanDetail) -> str:
    stored = _StoredDetail(
        kind=detail.kind,
        message=detail.message,
        events=detail.events,
        links=detail.links,
        withheld=detail.withheld,
        captured=detail.captured,
    )
    return encode(stored).decode()


def _read_span(columns: Iterable[Any]) -> Span:
    trace_id, span_id, parent_id, name, start, end, status, key, part, meaning_json, service_of_origin = columns
    meaning = _decode_meaning(meaning_json)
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
        service=service_of_origin if meaning.service is UNSET else meaning.service,
        is_root=meaning.is_root,
        facts=meaning.facts,
        model=meaning.model,
        error=meaning.error,
        format=meaning.format,
        prompt=meaning.prompt,
    )


def _read_detail(origin: Origin, attributes: str, detail_json: str) -> SpanDetail:
    stored = _decode_detail(detail_json)
    return SpanDetail(
        origin=origin,
        attributes=msgspec.json.decode(attributes),
        kind=stored.kind,
        message=stored.message,
        events=stored.events,
        links=stored.links,
        withheld=stored.withheld,
        captured=stored.captured,
    )


def save_merged_spans(db: Connection, run: int, nodes: list[Node]) -> None:
    """Gives the public `spans` view one row for each span that has several reports."""
    report_counts = dict(db.execute("SELECT key, count(*) FROM reports WHERE run = ? GROUP BY key", (run,)))
    stored_counts = dict(db.execute("SELECT key, report_count FROM merged_spans WHERE run = ?", (run,)))
    changed = []
    for node in nodes:
        count = sum(report_counts[key] for key in node.keys)
        if count > 1:
            counts_before = [stored_counts.pop(key, 1) for key in node.keys]
            if counts_before[0] != count:
                changed.append(node)
    for start in range(0, len(changed), _MERGED_AT_ONCE):
        _write_merged_spans(db, run, changed[start : start + _MERGED_AT_ONCE])
    # The spans that are left have moved to another run.
    if stored_counts:
        db.execute(f"DELETE FROM merged_spans WHERE run = ? AND key {IN_LIST}", (run, json_list(stored_counts)))


def delete_merged_spans(db: Connection, runs: list[int]) -> set[int]:
    """Returns those of the runs that had any."""
    deleted = db.execute(f"DELETE FROM merged_spans WHERE run {IN_LIST} RETURNING run", (json_list(runs),))
    return {run for (run,) in deleted}


def _write_merged_spans(db: Connection, run: int, nodes: list[Node]) -> None:
    # Only the attributes are wanted, and events can be large.
    reports_by_key: dict[str, list[tuple[Span, SpanDetail]]] = {key: [] for node in nodes for key in node.keys}
    query = f"SELECT attributes, {_SPAN_COLUMNS} {_FROM_REPORTS} WHERE run = ? AND key {IN_LIST}"
    no_origin = Origin()
    for attributes, *span_columns in db.execute(query, (run, json_list(reports_by_key))):
        span = _read_span(span_columns)
        reports_by_key[span.key].append((span, SpanDetail(no_origin, msgspec.json.decode(attributes))))

    rows: list[tuple[object, ...]] = []
    for node in nodes:
        reports = [report for key in node.keys for report in reports_by_key[key]]
        attributes = attributes_json(merge_details(reports).attributes)
        span = node.span
        parent_id = node.parent.span.span_id if node.parent else span.parent_id
        columns = (span.trace_id, span.span_id, parent_id, span.name, span.start, span.end, span.status, attributes)
        first_key, *other_keys = node.keys
        rows.append((run, first_key, len(reports), *columns))
        # These rows only keep the span's other reports out of the view.
        rows += [(run, key, len(reports), *[None] * len(columns)) for key in other_keys]
    db.executemany("INSERT OR REPLACE INTO merged_spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


class _CleanOrigin(NamedTuple):
    """An origin without captured values, which takes the place of one that has some."""

    n: int
    has_lost_service: bool


def remove_captured(db: Connection, after: int, count: int) -> tuple[int | None, set[int]]:
    """Rewrites `count` reports without their captured values, starting with the report after number `after`.

    Returns the number of the last of those reports, or None at the end of the table; and the runs that changed.
    """
    clean_origins = _add_clean_origins(db)
    query = "SELECT max(n) FROM (SELECT n FROM reports WHERE n > ? ORDER BY n LIMIT ?)"
    (last,) = db.execute(query, (after, count)).fetchone()
    # Events and links are stored as arrays, so the list of their captured keys has no name to look for.
    query = f"""
        SELECT n FROM reports WHERE n > ? AND n <= ? AND (
            origin {IN_LIST} OR instr(meaning, '"captured_reason":') OR instr(detail, '"captured":')
            OR instr(detail, '"message":') OR instr(detail, '"events":') OR instr(detail, '"links":')
        )
    """
    changed_runs = set()
    columns = "origin, meaning, attributes, detail"
    for (n,) in db.execute(query, (after, last, json_list(clean_origins))).fetchall():
        run, *stored = db.execute(f"SELECT run, {columns} FROM reports WHERE n = ?", (n,)).fetchone()
        clean = _columns_without_captured(stored, clean_origins)
        if clean != stored:
            db.execute(f"UPDATE reports SET ({columns}) = (?, ?, ?, ?) WHERE n = ?", (*clean, n))
            changed_runs.add(run)
    return last, changed_runs


def _add_clean_origins(db: Connection) -> dict[int, _CleanOrigin]:
    """Returns them by the number of the origin that each replaces."""
    clean_origins = {}
    query = """SELECT n, service, json FROM origins WHERE instr(json, '"captured":')"""
    for n, service, text in db.execute(query).fetchall():
        origin = _decode_origin(text)
        if origin.captured:
            has_lost_service = "service.name" in origin.captured
            clean = without_captured(SpanDetail(origin, {})).origin
            row = _find_or_add_origin(db, clean, None if has_lost_service else service)
            clean_origins[n] = _CleanOrigin(row.n, has_lost_service)
    return clean_origins


def _columns_without_captured(columns: list[Any], clean_origins: dict[int, _CleanOrigin]) -> list[Any]:
    origin, meaning_json, attributes, detail_json = columns
    meaning = _decode_meaning(meaning_json)
    for fact in meaning.facts or ():
        fact.captured_reason = None
    if origin in clean_origins:
        origin, has_lost_service = clean_origins[origin]
        if has_lost_service:
            meaning.service = None

    detail = _read_detail(Origin(), attributes, detail_json)
    clean = without_captured(detail)
    if detail.captured:
        attributes = attributes_json(clean.attributes)
    return [origin, encode(meaning).decode(), attributes, _detail_json(clean)]
