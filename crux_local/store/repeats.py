"""Finds a span by its id alone, and the runs that repeat a call. The search index serves as the index of both."""

from crux_local.runs import vocabulary
from crux_local.store import search
from crux_local.store.database import Connection

_MOST_RUNS = 20


def runs_with_span(db: Connection, span: str) -> list[int]:
    """By the span's id or key. Ids are unique only within a trace, so there can be several."""
    select = "SELECT DISTINCT run FROM reports WHERE ? IN (span_id, key)"
    in_found_runs, values = search.condition(db, [span], "run")
    found = db.execute(f"{select} AND {in_found_runs} LIMIT {_MOST_RUNS}", [span, *values]).fetchall()
    # A run with more words than the index takes is found only by reading every row.
    return [run for (run,) in found or db.execute(f"{select} LIMIT {_MOST_RUNS}", (span,))]


def repeats_of(db: Connection, run: int, span_id: str) -> list[tuple[int, str | None]]:
    """The latest runs that repeat a span of this id, each with the id that it gives for that span's run."""
    in_found_runs, values = search.condition(db, [f'{vocabulary.REPEATS_SPAN}="{span_id}"'], "runs.n")
    query = f"""
        SELECT runs.n, json_extract(attributes, '$."{vocabulary.REPEATS_RUN}"')
        FROM runs CROSS JOIN reports ON run = runs.n
        WHERE {in_found_runs} AND runs.n != ? AND json_extract(attributes, '$."{vocabulary.REPEATS_SPAN}"') = ?
        ORDER BY runs.started DESC LIMIT {_MOST_RUNS}
    """
    return db.execute(query, [*values, run, span_id]).fetchall()
