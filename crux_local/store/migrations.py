"""The schema, as the steps that build it. A released step never changes; add another."""

import sqlite3

from sqlite_utils import Database, Migrations

migrations = Migrations("crux_local")

_CALL = """
    run INTEGER NOT NULL,
    n INTEGER NOT NULL,
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    at INTEGER NOT NULL,
    duration INTEGER,
    status TEXT NOT NULL,
    PRIMARY KEY (run, n)
"""
_TABLES = f"""
-- What the run list shows. Derived from the run's spans, and rewritten when they change.
CREATE TABLE runs (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    started INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    span_count INTEGER NOT NULL,
    report_count INTEGER NOT NULL,
    -- Everything that a filter can match, as marked lines.
    tags TEXT NOT NULL,
    headline TEXT,
    -- Set while a large run's summary is behind its spans.
    unsettled INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 0
) STRICT;
-- Covering, so that a filter which matches nothing never leaves the index.
CREATE INDEX runs_by_start ON runs (started, n, status, tags);
CREATE INDEX runs_unsettled ON runs (n) WHERE unsettled;

-- Reports of spans, already redacted. `heads` and `details` are MessagePack arrays of equal length.
CREATE TABLE spans (
    run INTEGER NOT NULL,
    origin INTEGER NOT NULL,
    keys TEXT NOT NULL,
    heads BLOB NOT NULL,
    details BLOB NOT NULL
) STRICT;
CREATE INDEX spans_by_run ON spans (run, origin);

-- JSON that many rows repeat: origins, attribute keys and discovery outcomes.
CREATE TABLE shared (
    n INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    is_origin INTEGER NOT NULL,
    json BLOB NOT NULL
) STRICT;

-- `loose` marks the run that holds the trace's spans that have no run id above them.
CREATE TABLE traces (
    trace TEXT NOT NULL,
    loose INTEGER NOT NULL,
    run INTEGER NOT NULL,
    PRIMARY KEY (trace, loose, run)
) STRICT, WITHOUT ROWID;

-- The signs by which one-request traces are joined, and the result.
CREATE TABLE cues (
    process TEXT NOT NULL,
    start INTEGER NOT NULL,
    trace TEXT NOT NULL,
    cue BLOB NOT NULL,
    PRIMARY KEY (process, start, trace)
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX cues_by_trace ON cues (trace, process);
CREATE TABLE joins (trace TEXT PRIMARY KEY, leader TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE INDEX joins_by_leader ON joins (leader);

CREATE TABLE indexed_calls ({_CALL}) STRICT, WITHOUT ROWID;
CREATE INDEX calls_by_tool ON indexed_calls (server, tool, at, status, duration);
-- Calls wait here for a moment. Indexing each batch's would rewrite a page for every tool in it.
CREATE TABLE recent_calls ({_CALL}) STRICT, WITHOUT ROWID;
CREATE VIEW calls AS SELECT * FROM indexed_calls UNION ALL SELECT * FROM recent_calls;

CREATE TABLE approvals (
    run INTEGER NOT NULL,
    n INTEGER NOT NULL,
    approval TEXT NOT NULL,
    tool TEXT,
    at INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    PRIMARY KEY (run, n)
) STRICT, WITHOUT ROWID;
CREATE INDEX approvals_by_id ON approvals (approval, at);

-- The Catalog. It outlives runs: pruning sets `run` to 0.
CREATE TABLE servers (server TEXT PRIMARY KEY, revision INTEGER NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE discoveries (
    server TEXT NOT NULL,
    at INTEGER NOT NULL,
    attempt TEXT NOT NULL,
    signature TEXT NOT NULL,
    lane TEXT NOT NULL,
    outcome INTEGER NOT NULL,
    run INTEGER NOT NULL,
    PRIMARY KEY (server, at, attempt)
) STRICT, WITHOUT ROWID;
CREATE INDEX discoveries_by_signature ON discoveries (server, signature, at);
CREATE INDEX discoveries_by_run ON discoveries (run) WHERE run != 0;
-- `run` is set only where later spans could take the proof back.
CREATE TABLE proofs (
    server TEXT NOT NULL,
    proof TEXT NOT NULL,
    run INTEGER NOT NULL,
    at INTEGER NOT NULL,
    PRIMARY KEY (server, proof, run)
) STRICT, WITHOUT ROWID;
CREATE INDEX proofs_by_run ON proofs (run) WHERE run != 0;
CREATE TABLE listings (id TEXT PRIMARY KEY, json BLOB NOT NULL) STRICT;
CREATE TABLE definitions (id TEXT PRIMARY KEY, json BLOB NOT NULL) STRICT;
CREATE TABLE reviews (change TEXT PRIMARY KEY, at INTEGER NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE totals (runs INTEGER NOT NULL, spans INTEGER NOT NULL) STRICT;
INSERT INTO totals VALUES (0, 0);
"""


@migrations()
def create_tables(db: Database) -> None:
    # One at a time, as `executescript` would commit and let go of the write lock.
    for statement in _TABLES.split(";\n"):
        db.execute(statement)


def migrate(connection: sqlite3.Connection) -> None:
    migrations.apply(Database(connection, recursive_triggers=False, execute_plugins=False))
