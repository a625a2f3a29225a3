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

_REPORTS_AT_ONCE = 2000
# The new rows are about half as large again as the old ones, and pass through the WAL.
_FREE_SPACE_FACTOR = 2
# Another process may be migrating the same file.
_LOCK_WAIT_MS = 600_000
# The tables of format 1: those of runs, those of the Catalog, and those that can be worked out again.
_OLD_RUN_TABLES = ("runs", "spans", "traces", "cues", "joins")
_OLD_CATALOG_TABLES = ("servers", "discoveries", "proofs", "listings", "definitions", "reviews", "shared")
_OLD_DERIVED_TABLES = ("indexed_calls", "recent_calls", "approvals", "totals", "_sqlite_migrations")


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
    """Reads the reports of format 1."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._origin = lru_cache(1024)(lambda n: self._shared(n, Origin))
        self._keys = lru_cache(4096)(lambda n: self._shared(n, list[str]))

    def _shared(self, n: int, kind: Any) -> Any:
        (json,) = self._db.execute("SELECT json FROM old_shared WHERE n = ?", (n,)).fetchone()
        return msgspec.json.decode(json, type=kind)

    def of_run(self, run: int) -> list[Report]:
        """Format 1 could hold a report twice, and went by the first."""
        by_identity: dict[tuple[str, str], Report] = {}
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
                by_identity.setdefault((span.key, span.part), Report(span, detail))
        return list(by_identity.values())


def _convert_runs(db: Connection, old: _OldReports, batch: list[int]) -> None:
    rows = db.execute(f"SELECT n, id FROM old_runs WHERE n {IN_LIST} ORDER BY n", (json_list(batch),))
    stored_runs = [StoredRun(n, run_id) for n, run_id in rows]
    by_run = {run: old.of_run(run) for run in batch}
    trace_ids = {report.span.trace_id: None for each in by_run.values() for report in each}
    trace_numbers = {trace: stored.n for trace, stored in traces.find_or_add(db, trace_ids).items()}
    # Format 1 marked a trace's part of a run as "loose" where its spans had no Crux run id.
    query = f"SELECT trace, run FROM old_traces WHERE loose AND trace {IN_LIST}"
    loose = set(db.execute(query, (json_list(trace_ids),)))
    without_run_id = {
        id(report) for run, each in by_run.items() for report in each if (report.span.trace_id, run) in loose
    }

    # The new rows take the pages that this frees.
    db.execute(f"DELETE FROM old_spans WHERE run {IN_LIST}", (json_list(by_run),))
    reports.insert(db, by_run, trace_numbers, without_run_id)
    assembled = [
        AssembledRun(run, len(by_run[run.n]), assemble([report.span for report in by_run[run.n]]))
        for run in stored_runs
        if by_run[run.n]
    ]
    runs.save(db, assembled)
    search_index.index_queued_runs(db)


def _set_old_tables_aside(db: Connection) -> None:
    tables = Database(db, recursive_triggers=False, execute_plugins=False)
    tables.view("calls").drop()
    for name in _OLD_DERIVED_TABLES:
        tables.table(name).drop()
    for name in ("runs_by_start", "cues_by_trace", "joins_by_leader", "discoveries_by_run"):
        db.execute(f"DROP INDEX {name}")
    for name in _OLD_RUN_TABLES + _OLD_CATALOG_TABLES:
        tables.rename_table(name, f"old_{name}")


def _convert_definitions(db: Connection) -> None:
    """Masks credentials, which format 1 kept. Listings get the masked definition's digest, as new ones will."""
    for definition_id, json in db.execute("SELECT id, json FROM old_definitions"):
        stored = msgspec.json.decode(json, type=Definition)
        masked = stored.without_credentials()
        db.execute("INSERT INTO definitions VALUES (?, ?)", (definition_id, encode(masked).decode()))
        if masked != stored:
            old, new = (f'"{definition_id}","{entry_digest(each)}"' for each in (stored, masked))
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
    db.execute(
        """INSERT INTO trace_summaries
           SELECT process, start, trace, n, CAST(cue AS TEXT) FROM old_cues JOIN traces ON id = trace"""
    )
    db.execute("UPDATE traces SET leader = old_joins.leader FROM old_joins WHERE old_joins.trace = traces.id")
    for name in _OLD_RUN_TABLES + _OLD_CATALOG_TABLES:
        db.execute(f"DROP TABLE old_{name}")
    db.execute("PRAGMA user_version = 2")


def _check_free_space(path: Path) -> None:
    needed = _FREE_SPACE_FACTOR * path.stat().st_size
    free = shutil.disk_usage(path.parent).free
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
            _check_free_space(path)
            _set_old_tables_aside(db)
            schema.create(db, schema.RUN_TABLES)
            schema.create(db, schema.CATALOG_TABLES)
            _convert_catalog(db)
            old = _OldReports(db)
            report_counts = db.execute("SELECT n, report_count FROM old_runs ORDER BY n")
            batches = list(reports.batch_runs(report_counts, _REPORTS_AT_ONCE))
            for batch in _with_progress(batches, console):
                _convert_runs(db, old, batch)
            _finish(db)
    pragma(db, f"busy_timeout = {LOCK_WAIT_SECONDS * 1000:.0f}")
    checkpoint(path)


def _with_progress(batches: list[list[int]], console: Console) -> Iterator[list[int]]:
    if console.is_terminal:
        yield from track(batches, "Runs", console=console, transient=True)
        return
    # A log gets a line for each tenth.
    for done, batch in enumerate(batches, 1):
        yield batch
        if done * 10 // len(batches) > (done - 1) * 10 // len(batches):
            console.print(f"crux: {done / len(batches):.0%} upgraded")
