"""The tables of the present format. `runs`, `spans` and `steps` are public, as docs/database.md describes them."""

import sqlite3

# Stored as `PRAGMA user_version`. Any change to a released format raises it, and comes with a migration.
FORMAT_VERSION = 2

RUN_TABLES = """
CREATE TABLE runs (
    -- Other tables name a run by this number, which is never used again.
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    started INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    headline TEXT,
    span_count INTEGER NOT NULL,
    report_count INTEGER NOT NULL,
    -- Set for the moment in which the row and the steps of a large run are behind its reports.
    is_behind INTEGER NOT NULL DEFAULT 0,
    -- Rises with every change, so that a reader can tell whether what it worked out about the run still holds.
    revision INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX runs_by_start ON runs (started, n, status);
CREATE INDEX runs_behind ON runs (n) WHERE is_behind;

CREATE TABLE traces (
    n INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    -- The id of the trace whose run this one was joined to.
    leader TEXT
) STRICT;
CREATE INDEX traces_by_leader ON traces (leader) WHERE leader IS NOT NULL;

CREATE TABLE origins (
    n INTEGER PRIMARY KEY,
    service TEXT,
    -- The resource and the instrumentation scope, which many spans share.
    json TEXT NOT NULL UNIQUE
) STRICT;

CREATE TABLE reports (
    -- What a sender reported of a span, already redacted. OTLP reports a span once. Crux's devtools report its
    -- start, its events and its end apart, and an app can send the same span in several formats.
    n INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    trace INTEGER NOT NULL,
    origin INTEGER NOT NULL,
    -- Set if the span, or a span above it, has a Crux run id. Any other span is in the run of its trace.
    has_run_id INTEGER NOT NULL,
    -- The reports of one span have the same key, and different parts.
    key TEXT NOT NULL,
    part TEXT NOT NULL,
    span_id TEXT NOT NULL,
    parent_id TEXT,
    name TEXT NOT NULL,
    started INTEGER,
    ended INTEGER,
    status TEXT NOT NULL,
    -- These three are JSON. `meaning` is what the span says about MCP, and `detail` has its events and links.
    meaning TEXT NOT NULL,
    attributes TEXT NOT NULL,
    detail TEXT NOT NULL
) STRICT;
CREATE INDEX reports_by_run ON reports (run, key, origin);
-- Within one trace, the end of an id is enough to go by. With `run`, finding a trace's runs reads no row.
CREATE INDEX reports_by_span ON reports (trace, substr(span_id, -4), run) WHERE has_run_id;
-- The roots of the runs that repeat a call. Asking for the name spares every other report the reading of its JSON.
CREATE INDEX reports_by_repeated_span ON reports (json_extract(attributes, '$."crux.call.repeatsSpanId"'))
    WHERE parent_id IS NULL AND name GLOB 'call * again';
CREATE INDEX reports_by_parent ON reports (trace, parent_id, run) WHERE NOT has_run_id;

CREATE TABLE merged_spans (
    -- Each span that has several reports, merged into one row. If the span has several keys, the rows of all but
    -- the first have nothing else in them.
    run INTEGER NOT NULL,
    key TEXT NOT NULL,
    report_count INTEGER NOT NULL,
    trace_id TEXT,
    span_id TEXT,
    parent_id TEXT,
    name TEXT,
    started INTEGER,
    ended INTEGER,
    status TEXT,
    attributes TEXT,
    PRIMARY KEY (run, key)
) STRICT;

CREATE VIEW spans (run_id, trace_id, span_id, parent_id, name, started, ended, attributes, status) AS
    SELECT runs.id, traces.id, span_id, parent_id, reports.name, reports.started, reports.ended, attributes,
        reports.status
    FROM reports JOIN runs ON runs.n = run JOIN traces ON traces.n = trace
    WHERE NOT EXISTS (SELECT 1 FROM merged_spans WHERE run = reports.run AND key = reports.key)
    UNION ALL
    SELECT runs.id, trace_id, span_id, parent_id, merged.name, merged.started, merged.ended, attributes, merged.status
    FROM merged_spans AS merged JOIN runs ON runs.n = run
    WHERE span_id IS NOT NULL;

CREATE TABLE step_kinds (
    -- What many steps have in common. A filter is first asked of this small table. `id` is a digest of the rest.
    id INTEGER PRIMARY KEY,
    phase TEXT NOT NULL,
    status TEXT NOT NULL,
    server TEXT,
    -- Set if the name is only what the server calls itself.
    is_self_reported INTEGER NOT NULL,
    -- As the model was offered it, and as its server lists it.
    tool TEXT,
    remote_name TEXT,
    cause TEXT,
    -- Unset for a framework's call with no sign of MCP.
    is_mcp INTEGER NOT NULL,
    -- Where the spans name no server, `store.inference` sets `server` and `remote_name` from the next three columns.
    -- The name by which the tool was called. It is empty for a connect or a discovery.
    called_as TEXT,
    -- For a step of a Crux runtime, the servers to choose from, in JSON.
    servers_of_run TEXT,
    -- For a connect or a discovery, the first tools that its connection listed or called, in JSON.
    tools_of_connection TEXT,
    is_inference_done INTEGER NOT NULL
) STRICT;
CREATE INDEX step_kinds_to_infer ON step_kinds (is_inference_done) WHERE called_as IS NOT NULL;
CREATE INDEX step_kinds_by_tool ON step_kinds (server, remote_name);

CREATE TABLE run_steps (
    -- In the order of the run list, so that a filter which matches many steps can stop at the newest.
    run_started INTEGER NOT NULL,
    run INTEGER NOT NULL,
    n INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    is_call INTEGER NOT NULL,
    started INTEGER NOT NULL,
    duration INTEGER,
    span_id TEXT NOT NULL,
    PRIMARY KEY (run_started, run, n)
) STRICT, WITHOUT ROWID;
CREATE INDEX steps_by_kind ON run_steps (kind, started, duration);
CREATE INDEX calls_by_start ON run_steps (started, kind, is_call) WHERE is_call;

CREATE VIEW steps (run_id, span_id, phase, status, server, tool, cause, started, ended, remote_name, is_inferred) AS
    SELECT runs.id, span_id, phase, kinds.status, server, tool, cause, run_steps.started, run_steps.started + duration,
        remote_name, called_as IS NOT NULL AND server IS NOT NULL
    FROM run_steps JOIN runs ON runs.n = run AND runs.started = run_started JOIN step_kinds AS kinds ON kinds.id = kind;

CREATE TABLE unoffered_calls (
    -- A call to a tool that was not offered names no server. It is listed for each server whose prefix fits.
    -- A gateway's call is listed once, with no server and under the name that was called.
    run INTEGER NOT NULL,
    n INTEGER NOT NULL,
    server TEXT NOT NULL,
    remote_name TEXT NOT NULL,
    started INTEGER NOT NULL,
    PRIMARY KEY (run, n, server)
) STRICT, WITHOUT ROWID;
CREATE INDEX unoffered_calls_by_tool ON unoffered_calls (server, remote_name, started);

CREATE TABLE approvals (
    -- Each request for approval, and each attempt to answer one. `store.approvals` joins them.
    run INTEGER NOT NULL,
    n INTEGER NOT NULL,
    approval TEXT NOT NULL,
    tool TEXT,
    at INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    -- In Unix seconds.
    expires INTEGER,
    PRIMARY KEY (run, n)
) STRICT, WITHOUT ROWID;
CREATE INDEX approvals_by_id ON approvals (approval, at);

CREATE VIRTUAL TABLE search USING fts5 (
    words, tokenize = "ascii tokenchars '_-=#'", content = '', detail = none
);
CREATE TABLE search_texts (
    -- To take a row out of `search`, FTS5 must be told its words again. They are compressed with zlib.
    run INTEGER PRIMARY KEY,
    words BLOB NOT NULL
) STRICT;
CREATE TABLE search_queue (run INTEGER PRIMARY KEY) STRICT;
CREATE TABLE search_words (
    -- Each word in `search` that is not an id or a number, so that a part of it can be found.
    word TEXT PRIMARY KEY
) STRICT, WITHOUT ROWID;

CREATE TABLE trace_summaries (
    -- What each process did in a trace. By these, traces of one request each are joined into runs.
    process TEXT NOT NULL,
    start INTEGER NOT NULL,
    -- The id orders traces that start together. The number is quicker to index, since numbers arrive in order.
    trace_id TEXT NOT NULL,
    trace INTEGER NOT NULL,
    summary TEXT NOT NULL,
    PRIMARY KEY (process, start, trace_id)
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX summaries_by_trace ON trace_summaries (trace, process);

CREATE TABLE totals (
    runs INTEGER NOT NULL,
    spans INTEGER NOT NULL,
    -- By these two a reader notices that the file was replaced by another, or by an older copy.
    database_id TEXT NOT NULL,
    commits INTEGER NOT NULL
) STRICT;
INSERT INTO totals VALUES (0, 0, hex(randomblob(8)), 0);
"""

# The Catalog outlives runs: pruning sets `run` to 0.
CATALOG_TABLES = """
CREATE TABLE servers (
    server TEXT PRIMARY KEY,
    -- Rises whenever its discoveries or called tools change.
    revision INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE discoveries (
    server TEXT NOT NULL,
    at INTEGER NOT NULL,
    attempt TEXT NOT NULL,
    -- `listed`, `failed`, or `unseen` for a success whose list was not reported.
    kind TEXT NOT NULL,
    outcome INTEGER NOT NULL,
    run INTEGER NOT NULL,
    PRIMARY KEY (server, at, attempt)
) STRICT, WITHOUT ROWID;
CREATE INDEX discoveries_by_run ON discoveries (run) WHERE run != 0;
CREATE INDEX discoveries_by_outcome ON discoveries (server, outcome, at);

CREATE TABLE outcomes (
    -- Most discoveries repeat an earlier outcome, so each is stored once, as are listings and definitions.
    n INTEGER PRIMARY KEY,
    json TEXT NOT NULL UNIQUE
) STRICT;
CREATE TABLE listings (id TEXT PRIMARY KEY, json TEXT NOT NULL) STRICT;
CREATE TABLE definitions (id TEXT PRIMARY KEY, json TEXT NOT NULL) STRICT;

CREATE TABLE called_tools (
    -- The latest call of each kind that reached a tool, which shows that the tool was there.
    server TEXT NOT NULL,
    remote_name TEXT NOT NULL,
    tool TEXT NOT NULL,
    list_fingerprint TEXT NOT NULL,
    input_fingerprint TEXT NOT NULL,
    output_fingerprint TEXT NOT NULL,
    -- Set only where later spans of the run could show that the call went elsewhere.
    run INTEGER NOT NULL,
    at INTEGER NOT NULL,
    PRIMARY KEY (server, remote_name, tool, list_fingerprint, input_fingerprint, output_fingerprint, run)
) STRICT, WITHOUT ROWID;
CREATE INDEX called_tools_by_run ON called_tools (run) WHERE run != 0;

CREATE TABLE tool_names (
    -- Each name by which a server's tool may be called. It is kept only while some step names no server.
    server TEXT NOT NULL,
    name TEXT NOT NULL,
    remote_name TEXT NOT NULL,
    is_removed INTEGER NOT NULL,
    PRIMARY KEY (server, name)
) STRICT, WITHOUT ROWID;
CREATE INDEX tool_names_by_name ON tool_names (name);
CREATE TABLE tool_name_sources (
    -- The revision of each server that `tool_names` reflects, and a digest of what it was made from.
    server TEXT PRIMARY KEY,
    revision INTEGER NOT NULL,
    digest BLOB NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE reviews (
    -- A server can make the same change more than once, so a change is named by its id and its time.
    change TEXT NOT NULL,
    at INTEGER NOT NULL,
    is_accepted INTEGER NOT NULL,
    PRIMARY KEY (change, at)
) STRICT, WITHOUT ROWID;
CREATE TABLE format_1_reviews (
    -- Format 1 gave changes other ids, and accepted every occurrence of one up to a time.
    change TEXT PRIMARY KEY,
    at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE diffs (
    -- These only save time, and can be deleted. A diff that other code made, by `code_digest`, is made again.
    server TEXT NOT NULL,
    key TEXT NOT NULL,
    code_digest TEXT NOT NULL,
    severity TEXT NOT NULL,
    priority INTEGER NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (server, key)
) STRICT;
"""


def create(db: sqlite3.Connection, tables: str) -> None:
    # One statement at a time, since `executescript` would commit and let go of the write lock.
    for statement in tables.split(";\n"):
        db.execute(statement)
