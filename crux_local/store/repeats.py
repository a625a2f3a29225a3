"""Finds a span by its id alone, and the runs that repeat a call."""

from crux_local.runs import vocabulary
from crux_local.store import search
from crux_local.store.database import Connection

_MOST_RUNS = 20


def runs_with_span(db: Connection, span: str) -> list[int]:
    """By the span's id or key. Ids are unique only within a trace, so there can be several."""
    select = "SELECT DISTINCT run FROM reports WHERE ? IN (span_id, key)"
    in_found_runs, values = search.condition(db, [span], "run")
    found = db.execute(f"{select} AND {in_found_runs} LIMIT {_MOST_RUNS}", [span, *values]).fetchall()
    not_indexed_yet = "run IN (SELECT run FROM search_queue)"
    found += db.execute(f"{select} AND {not_indexed_yet} LIMIT {_MOST_RUNS}", (span,))
    # A run with more words than the index takes is found only by reading every row.
    return [run for (run,) in found or db.execute(f"{select} LIMIT {_MOST_RUNS}", (span,))]


def repeats_of(db: Connection, span_id: str) -> list[tuple[int, str | None]]:
    """The latest runs that repeat a span of this id, each with the id that it gives for that span's run."""
    query = f"""
        SELECT run, json_extract(attributes, '$."{vocabulary.REPEATS_RUN}"') FROM reports
        WHERE json_extract(attributes, '$."{vocabulary.REPEATS_SPAN}"') = ?
            AND parent_id IS NULL AND name GLOB 'call * again'
        ORDER BY started DESC LIMIT {_MOST_RUNS}
    """
    return db.execute(query, (span_id,)).fetchall()
