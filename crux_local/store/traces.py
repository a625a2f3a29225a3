"""Traces: the runs that hold their spans, and which of them were joined.

A span is *loose* if neither it nor a span above it has a Crux run id. The loose spans of a trace are all in one run.
"""

from collections.abc import Collection, Iterable

import msgspec
from msgspec import Struct

from crux_local.runs.joining import TRACES_IN_A_RUN, TraceSummary
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, encode, json_list

_decode_cue = msgspec.json.Decoder(TraceSummary).decode
# Enough traces on either side of the new ones to hold a whole run.
NEIGHBOURS = TRACES_IN_A_RUN + 20

_LOOSE_RUN = "SELECT run FROM reports WHERE trace = traces.n AND is_loose LIMIT 1"
_OWNED = "SELECT 1 FROM reports WHERE trace = traces.n AND NOT is_loose"


class StoredTrace(Struct, gc=False):
    n: int
    # The run that holds its loose spans, if it has any.
    loose_run: int | None = None
    # Whether it has spans that are not loose.
    has_owned: bool = False


def find(db: Connection, ids: Iterable[str]) -> dict[str, StoredTrace]:
    rows = db.execute(
        f"SELECT id, n, ({_LOOSE_RUN}), EXISTS ({_OWNED}) FROM traces WHERE id {IN_LIST}", (json_list(ids),)
    )
    return {trace_id: StoredTrace(n, loose_run, bool(has_owned)) for trace_id, n, loose_run, has_owned in rows}


def find_or_add(db: Connection, ids: Collection[str]) -> dict[str, StoredTrace]:
    found = find(db, ids)
    (highest,) = db.execute("SELECT coalesce(max(n), 0) FROM traces").fetchone()
    new = list(enumerate((trace_id for trace_id in ids if trace_id not in found), highest + 1))
    db.executemany("INSERT INTO traces VALUES (?, ?)", new)
    return found | {trace_id: StoredTrace(n) for n, trace_id in new}


def runs_of_owned(db: Connection, trace: int, span_ids: Iterable[str]) -> dict[str, int]:
    """The run of each of these spans that is stored and is not loose."""
    query = """SELECT span_id, run FROM json_each(?2) CROSS JOIN reports
               WHERE trace = ?1 AND NOT is_loose AND substr(span_id, -4) = substr(value, -4) AND span_id = value"""
    return dict(db.execute(query, (trace, json_list(span_ids))))


def adopt_children(db: Connection, trace: int, parent_ids: Iterable[str], run: int) -> list[str]:
    """Moves the loose children of these spans into the run. Returns their ids."""
    query = f"""UPDATE reports SET run = ?, is_loose = 0 WHERE trace = ? AND is_loose AND parent_id {IN_LIST}
                RETURNING span_id"""
    return [span_id for (span_id,) in db.execute(query, (run, trace, json_list(parent_ids)))]


def move_loose(db: Connection, trace: int, run: int) -> None:
    db.execute("UPDATE reports SET run = ? WHERE trace = ? AND is_loose", (run, trace))


def delete_if_empty(db: Connection, numbers: Iterable[int]) -> None:
    query = f"DELETE FROM traces WHERE n {IN_LIST} AND ({_LOOSE_RUN}) IS NULL AND NOT EXISTS ({_OWNED}) RETURNING id"
    gone = json_list(trace_id for (trace_id,) in db.execute(query, (json_list(numbers),)))
    for table in ("cues", "joins"):
        db.execute(f"DELETE FROM {table} WHERE trace {IN_LIST}", (gone,))


def stored_cues(db: Connection, process: str, traces: Iterable[str]) -> list[TraceSummary]:
    rows = db.execute(f"SELECT cue FROM cues WHERE trace {IN_LIST} AND +process = ?", (json_list(traces), process))
    return [_decode_cue(cue) for (cue,) in rows]


def save_cues(db: Connection, process: str, cues: list[TraceSummary]) -> None:
    rows = [(process, cue.start, cue.trace_id, encode(cue).decode()) for cue in cues]
    db.executemany("INSERT OR REPLACE INTO cues VALUES (?, ?, ?, ?)", rows)


def cues_around(db: Connection, process: str, first: int, last: int) -> list[tuple[TraceSummary, str | None]]:
    """In order of start, each with the leader that it has now."""
    select = "SELECT cue, leader FROM cues LEFT JOIN joins USING (trace) WHERE process = ? AND start"
    before = db.execute(f"{select} < ? ORDER BY start DESC, trace DESC LIMIT {NEIGHBOURS}", (process, first))
    during = db.execute(f"{select} BETWEEN ? AND ? ORDER BY start, trace", (process, first, last))
    after = db.execute(f"{select} > ? ORDER BY start, trace LIMIT {NEIGHBOURS}", (process, last))
    return [(_decode_cue(cue), leader) for cue, leader in (*reversed(before.fetchall()), *during, *after)]


def sizes_before(db: Connection, process: str, cues: list[tuple[TraceSummary, str | None]]) -> dict[str, int]:
    """For each leader of these traces, how many more of its run's came before them."""
    own = {cue.trace_id for cue, _ in cues}
    if not (earlier := {leader for _, leader in cues if leader and leader not in own}):
        return {}
    query = f"""SELECT leader, 1 + total((start, trace) < (?, ?)) FROM joins CROSS JOIN cues USING (trace)
                WHERE leader {IN_LIST} AND process = ? GROUP BY leader"""
    rows = db.execute(query, (cues[0][0].start, cues[0][0].trace_id, json_list(earlier), process))
    return {leader: int(size) for leader, size in rows}


def set_leaders(db: Connection, leaders: dict[str, str]) -> None:
    db.execute(f"DELETE FROM joins WHERE trace {IN_LIST}", (json_list(leaders),))
    db.executemany("INSERT INTO joins VALUES (?, ?)", [pair for pair in leaders.items() if pair[0] != pair[1]])


def leaders(db: Connection, traces: Iterable[str]) -> dict[str, str]:
    return dict(db.execute(f"SELECT trace, leader FROM joins WHERE trace {IN_LIST}", (json_list(traces),)))


def followers(db: Connection, traces: Iterable[str]) -> list[str]:
    return [trace for (trace,) in db.execute(f"SELECT trace FROM joins WHERE leader {IN_LIST}", (json_list(traces),))]
