"""Migrates a database from format 1, which packed a run's reports into MessagePack.

It is done in place and in one transaction. A kill or a full disk therefore leaves format 1 as it was, and a writer of
the old release that is still running finds its tables gone and is refused.
"""

import shutil
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from rich.console import Console
from rich.progress import track
from sqlite_utils import Database

from crux_local.catalog.definitions import Definition
from crux_local.catalog.digest import entry_digest
from crux_local.privacy.escaping import one_line
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.captured import mark_format_1
from crux_local.runs.run import assemble
from crux_local.runs.spans import Event, Link, Origin, Report, Span, SpanDetail
from crux_local.store import reports, runs, schema, search_index, traces
from crux_local.store.database import LOCK_WAIT_SECONDS, Connection, StoreUnavailable, checkpoint, pragma, transaction
from crux_local.store.runs import AssembledRun, StoredRun
from crux_local.store.sql import IN_LIST, encode, json_list
from crux_local.units import format_size

_REPORTS_A_STEP = 2000
# The new rows are about half as large again as the old ones, and pass through the WAL.
_ROOM_NEEDED = 2
# Another process may be migrating the same file.
_LOCK_WAIT_MS = 600_000
_CONVERTED = ("runs", "spans", "traces", "cues", "joins")
_CATALOG = ("servers", "discoveries", "proofs", "listings", "definitions", "reviews", "shared")
_DERIVED = ("indexed_calls", "recent_calls", "approvals", "totals", "_sqlite_migrations")


class _PackedDetail(Struct, array_like=True, gc=False):
    # The number of a row in `shared`.
    keys: int
    values: list[Any]
    kind: int
    message: str
    events: list[Event] | None
    links: list[Link] | None
    withheld: dict[str, WithheldValue] | None


_decode_heads = msgspec.msgpack.Decoder(list[Span]).decode
_decode_details = msgspec.msgpack.Decoder(list[_PackedDetail]).decode


class _OldReports:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._origin = lru_cache(1024)(lambda n: self._shared(n, Origin))
        self._keys = lru_cache(4096)(lambda n: self._shared(n, list[str]))

    def _shared(self, n: int, kind: Any) -> Any:
        (json,) = self._db.execute("SELECT json FROM old_shared WHERE n = ?", (n,)).fetchone()
        return msgspec.json.decode(json, type=kind)

    def of_run(self, run: int) -> list[Report]:
        """Format 1 could hold a report twice, and went by the first."""
        reports: dict[tuple[str, str], Report] = {}
        query = "SELECT origin, heads, details FROM old_spans WHERE run = ? ORDER BY rowid"
        for origin, heads, details in self._db.execute(query, (run,)):
            for span, packed in zip(_decode_heads(heads), _decode_details(details), strict=True):
                detail = SpanDetail(
                    origin=self._origin(origin),
                    attributes=dict(zip(self._keys(packed.keys), packed.values, strict=True)),
                    kind=packed.kind,
                    message=packed.message,
                    events=packed.events,
                    links=packed.links,
                    withheld=packed.withheld,
                )
                mark_format_1(span, detail)
                reports.setdefault((span.key, span.part), Report(span, detail))
        return list(reports.values())


def _steps(db: Connection) -> Iterator[list[StoredRun]]:
    step: list[StoredRun] = []
    size = 0
    for n, run_id, report_count in db.execute("SELECT n, id, report_count FROM old_runs ORDER BY n").fetchall():
        step.append(StoredRun(n, run_id))
        size += report_count
        if size >= _REPORTS_A_STEP:
            yield step
            step, size = [], 0
    yield step


def _convert(db: Connection, old: _OldReports, step: list[StoredRun]) -> None:
    by_run = {run.n: old.of_run(run.n) for run in step}
    trace_ids = {report.span.trace_id: None for reports in by_run.values() for report in reports}
    numbers = {trace: stored.n for trace, stored in traces.find_or_add(db, trace_ids).items()}
    homes = set(
        db.execute(f"SELECT trace, run FROM old_traces WHERE loose AND trace {IN_LIST}", (json_list(trace_ids),))
    )
    loose = {
        id(report) for run, reports in by_run.items() for report in reports if (report.span.trace_id, run) in homes
    }

    # The new rows take the pages that this frees.
    db.execute(f"DELETE FROM old_spans WHERE run {IN_LIST}", (json_list(by_run),))
    reports.insert(db, by_run, numbers, loose)
    assembled = [
        AssembledRun(run, len(by_run[run.n]), assemble([report.span for report in by_run[run.n]]))
        for run in step
        if by_run[run.n]
    ]
    runs.save(db, assembled)
    search_index.index_now(db)


def _set_old_tables_aside(db: Connection) -> None:
    tables = Database(db, recursive_triggers=False, execute_plugins=False)
    tables.view("calls").drop()
    for name in _DERIVED:
        tables.table(name).drop()
    for name in ("runs_by_start", "cues_by_trace", "joins_by_leader", "discoveries_by_run"):
        db.execute(f"DROP INDEX {name}")
    for name in _CONVERTED + _CATALOG:
        tables.rename_table(name, f"old_{name}")


def _convert_definitions(db: Connection) -> None:
    """Format 1 kept a credential in a definition. Listings get the masked one's digest, as a new discovery will."""
    for id, json in db.execute("SELECT id, json FROM old_definitions"):
        stored = msgspec.json.decode(json, type=Definition)
        masked = stored.without_credentials()
        db.execute("INSERT INTO definitions VALUES (?, ?)", (id, encode(masked).decode()))
        if masked != stored:
            old, new = (f'"{id}","{entry_digest(each)}"' for each in (stored, masked))
            db.execute("UPDATE listings SET json = replace(json, ?1, ?2) WHERE instr(json, ?1)", (old, new))


def _convert_catalog(db: Connection) -> None:
    db.execute("INSERT INTO servers SELECT server, revision FROM old_servers")
    db.execute("INSERT INTO listings SELECT id, CAST(json AS TEXT) FROM old_listings")
    _convert_definitions(db)
    db.execute("INSERT INTO format_1_reviews SELECT change, at FROM old_reviews")
    db.execute(
        """INSERT INTO outcomes
           SELECT n, CAST(json AS TEXT) FROM old_shared WHERE n IN (SELECT outcome FROM old_discoveries)"""
    )
    # Format 1 believed a clock that was ahead, and such a report would outrank every true one until its time came.
    now = time.time_ns()
    db.execute(
        """INSERT OR IGNORE INTO discoveries
           SELECT server, min(at, ?), attempt, iif(lane IN ('failed', 'unseen'), lane, 'listed'), outcome, run
           FROM old_discoveries""",
        (now,),
    )
    db.executemany(
        "INSERT INTO called_tools VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (server, *msgspec.json.decode(called, type=list[str])[1:], run, min(at, now))
            for server, called, run, at in db.execute("SELECT server, proof, run, at FROM old_proofs")
        ],
    )


def _finish(db: Connection) -> None:
    db.execute("INSERT INTO cues SELECT process, start, trace, CAST(cue AS TEXT) FROM old_cues")
    db.execute("INSERT INTO joins SELECT trace, leader FROM old_joins")
    for name in _CONVERTED + _CATALOG:
        db.execute(f"DROP TABLE old_{name}")
    db.execute("PRAGMA user_version = 2")


def _check_room(path: Path) -> None:
    needed, free = _ROOM_NEEDED * path.stat().st_size, shutil.disk_usage(path.parent).free
    if free < needed:
        raise StoreUnavailable(
            f"upgrading the database {path} takes {format_size(needed)} of free space, and its disk has "
            f"{format_size(free)}. It was left as it is. Free some space, or move it and pass --db"
        )


def migrate(db: Connection, path: Path) -> None:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(one_line(f"crux: upgrading {path} to database format 2. Stopping this does no harm."))
    pragma(db, f"busy_timeout = {_LOCK_WAIT_MS}")
    db.execute("PRAGMA cache_size = -24000")
    with transaction(db):
        if pragma(db, "user_version") == 1:
            _check_room(path)
            _set_old_tables_aside(db)
            schema.create(db, schema.RUN_TABLES)
            schema.create(db, schema.CATALOG_TABLES)
            _convert_catalog(db)
            old = _OldReports(db)
            for step in _with_progress(list(_steps(db)), console):
                _convert(db, old, step)
            _finish(db)
    pragma(db, f"busy_timeout = {LOCK_WAIT_SECONDS * 1000:.0f}")
    checkpoint(path)


def _with_progress(steps: list[list[StoredRun]], console: Console) -> Iterator[list[StoredRun]]:
    if console.is_terminal:
        yield from track(steps, "Runs", console=console, transient=True)
        return
    # A log gets a line for each tenth.
    for done, step in enumerate(steps, 1):
        yield step
        if done * 10 // len(steps) > (done - 1) * 10 // len(steps):
            console.print(f"crux: {done / len(steps):.0%} upgraded")
