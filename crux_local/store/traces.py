"""Traces: the runs that hold their spans, and which traces were joined into one run.

A span *has a run id* if it, or a span above it, carries a Crux run id. The other spans of a trace are all in one run.
"""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec import Struct

from crux_local.runs.joining import TRACES_IN_A_RUN, TraceSummary
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, encode, insert_rows, json_list

# Enough traces on either side of the new ones to hold a whole run.
NEIGHBOURS = TRACES_IN_A_RUN + 20

# Parts of queries on `traces`.
_RUN_OF_TRACE = "(SELECT run FROM reports WHERE trace = traces.n AND NOT has_run_id LIMIT 1)"
_HAS_RUN_IDS = "EXISTS (SELECT 1 FROM reports WHERE trace = traces.n AND has_run_id)"

_decode_summary = msgspec.json.Decoder(TraceSummary).decode


class StoredTrace(Struct, gc=False):
    n: int
    # The run that holds its spans without a run id, if it has any.
    run: int | None = None
    # Whether some of its spans have a run id.
    has_run_ids: bool = False
    # Whether it was added by the present write.
    is_new: bool = False


def find(db: Connection, ids: Iterable[str]) -> dict[str, StoredTrace]:
    query = f"SELECT id, n, {_RUN_OF_TRACE}, {_HAS_RUN_IDS} FROM traces WHERE id {IN_LIST}"
    rows = db.execute(query, (json_list(ids),))
    return {trace_id: StoredTrace(n, run, bool(has_run_ids)) for trace_id, n, run, has_run_ids in rows}


def find_or_add(db: Connection, ids: Collection[str]) -> dict[str, StoredTrace]:
    found = find(db, ids)
    new_ids = [trace_id for trace_id in ids if trace_id not in found]
    (highest,) = db.execute("SELECT coalesce(max(n), 0) FROM traces").fetchone()
    rows = list(enumerate(new_ids, highest + 1))
    insert_rows(db, "INSERT INTO traces", "(?, ?, NULL)", rows)
    return found | {trace_id: StoredTrace(n, is_new=True) for n, trace_id in rows}


def runs_of_spans(db: Connection, trace: int, span_ids: Iterable[str]) -> dict[str, int]:
    """The run of each of these spans that is stored and has a run id."""
    # The index has only the end of each span id.
    query = """SELECT span_id, run FROM json_each(?2) CROSS JOIN reports
               WHERE trace = ?1 AND has_run_id AND substr(span_id, -4) = substr(value, -4) AND span_id = value"""
    return dict(db.execute(query, (trace, json_list(span_ids))))


def adopt_children(db: Connection, trace: int, parent_ids: Iterable[str], run: int) -> list[str]:
    """Moves those children of these spans that have no run id into the run. Returns the children's ids."""
    query = f"""UPDATE reports SET run = ?, has_run_id = TRUE
                WHERE trace = ? AND NOT has_run_id AND parent_id {IN_LIST} RETURNING span_id"""
    return [span_id for (span_id,) in db.execute(query, (run, trace, json_list(parent_ids)))]


def move_to_run(db: Connection, trace: int, run: int) -> None:
    """Moves the trace's spans without a run id into the run."""
    db.execute("UPDATE reports SET run = ? WHERE trace = ? AND NOT has_run_id", (run, trace))


def delete_if_empty(db: Connection, numbers: Iterable[int]) -> None:
    query = f"DELETE FROM traces WHERE n {IN_LIST} AND {_RUN_OF_TRACE} IS NULL AND NOT {_HAS_RUN_IDS} RETURNING n"
    deleted = json_list(n for (n,) in db.execute(query, (json_list(numbers),)))
    db.execute(f"DELETE FROM trace_summaries WHERE trace {IN_LIST}", (deleted,))


def find_summaries(db: Connection, process: str, traces: Iterable[str]) -> list[TraceSummary]:
    # The plus keeps SQLite from reading all of the process's traces.
    numbers = f"SELECT n FROM traces WHERE id {IN_LIST}"
    query = f"SELECT summary FROM trace_summaries WHERE trace IN ({numbers}) AND +process = ?"
    return [_decode_summary(summary) for (summary,) in db.execute(query, (json_list(traces), process))]


def save_summaries(db: Connection, process: str, summaries: list[TraceSummary], numbers: Mapping[str, int]) -> None:
    """`numbers` has the number of each trace."""
    rows = [(process, each.start, each.trace_id, numbers[each.trace_id], encode(each).decode()) for each in summaries]
    insert_rows(db, "INSERT OR REPLACE INTO trace_summaries", "(?, ?, ?, ?, ?)", rows)


def summaries_around(db: Connection, process: str, first: int, last: int) -> list[tuple[TraceSummary, str | None]]:
    """The process's traces that start between two times, and their neighbours: in order, each with its leader."""
    select = "SELECT summary, leader FROM trace_summaries CROSS JOIN traces ON n = trace WHERE process = ?"
    before = db.execute(
        f"{select} AND start < ? ORDER BY start DESC, trace_id DESC LIMIT ?", (process, first, NEIGHBOURS)
    )
    during = db.execute(f"{select} AND start BETWEEN ? AND ? ORDER BY start, trace_id", (process, first, last))
    after = db.execute(f"{select} AND start > ? ORDER BY start, trace_id LIMIT ?", (process, last, NEIGHBOURS))
    rows = [*reversed(before.fetchall()), *during, *after]
    return [(_decode_summary(summary), leader) for summary, leader in rows]


def sizes_before(db: Connection, process: str, traces: list[tuple[TraceSummary, str | None]]) -> dict[str, int]:
    """For each leader that came before these traces: how many traces of its run came before them, itself included."""
    trace_ids = {summary.trace_id for summary, _ in traces}
    earlier_leaders = {leader for _, leader in traces if leader and leader not in trace_ids}
    if not earlier_leaders:
        return {}
    first, _ = traces[0]
    query = f"""SELECT leader, 1 + total((start, trace_id) < (?, ?))
                FROM traces CROSS JOIN trace_summaries ON trace = n
                WHERE leader {IN_LIST} AND process = ? GROUP BY leader"""
    rows = db.execute(query, (first.start, first.trace_id, json_list(earlier_leaders), process))
    return {leader: int(size) for leader, size in rows}


def set_leaders(db: Connection, leaders: dict[str, str]) -> None:
    """A trace that is its own leader is stored with none."""
    query = "UPDATE traces SET leader = nullif(value, key) FROM json_each(?) WHERE traces.id = key"
    db.execute(query, (encode(leaders).decode(),))


def leaders(db: Connection, traces: Iterable[str]) -> dict[str, str]:
    query = f"SELECT id, leader FROM traces WHERE id {IN_LIST} AND +leader IS NOT NULL"
    return dict(db.execute(query, (json_list(traces),)))


def followers(db: Connection, leaders: Iterable[str]) -> list[str]:
    return [trace for (trace,) in db.execute(f"SELECT id FROM traces WHERE leader {IN_LIST}", (json_list(leaders),))]
