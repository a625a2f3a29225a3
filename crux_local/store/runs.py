"""Writes what is derived from a run's reports: its row, steps and approvals, and its place in the search queue."""

from msgspec import Struct

from crux_local.runs.run import Run
from crux_local.runs.spans import Span
from crux_local.runs.verdict import build_verdict
from crux_local.store import approvals, reports, search_index, steps
from crux_local.store.database import Connection
from crux_local.store.inference import infer_servers
from crux_local.store.sql import IN_LIST, json_list


class StoredRun(Struct, gc=False):
    """A run's row as it was before the present write. A new run has a number, and no reports."""

    n: int
    id: str
    status: str = "incomplete"
    span_count: int = 0
    report_count: int = 0


class AssembledRun(Struct, gc=False):
    """A run as all of its reports make it now, beside its old row."""

    stored: StoredRun
    report_count: int
    run: Run


_SELECT = "SELECT n, id, status, span_count, report_count FROM runs"
_SAVE_ROW = """
    INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, nullif(?7, ''), ?8, ?9, FALSE, 0) ON CONFLICT (n) DO UPDATE
    SET name = ?3, status = ?4, started = ?5, ended = ?6, headline = nullif(?7, ''), span_count = ?8,
        report_count = ?9, is_behind = FALSE, revision = revision + 1
"""


def find_or_number(db: Connection, ids: list[str], taken: int) -> list[StoredRun]:
    """Returns the runs with these ids. A new run gets a number above `taken`, and never one that was used before."""
    found = [StoredRun(*row) for row in db.execute(f"{_SELECT} WHERE id {IN_LIST}", (json_list(ids),))]
    known_ids = {run.id for run in found}
    new_ids = [run_id for run_id in ids if run_id not in known_ids]
    (last_used,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'runs'").fetchone()
    first_number = max(last_used, taken) + 1
    return found + [StoredRun(n, run_id) for n, run_id in enumerate(new_ids, first_number)]


def by_number(db: Connection, n: int) -> StoredRun:
    return StoredRun(*db.execute(f"{_SELECT} WHERE n = ?", (n,)).fetchone())


def behind(db: Connection) -> list[StoredRun]:
    """The runs whose rows have only been estimated since their last reports came."""
    return [StoredRun(*row) for row in db.execute(f"{_SELECT} WHERE is_behind")]


def save(db: Connection, runs: list[AssembledRun]) -> None:
    known = [each.stored.n for each in runs if each.stored.report_count]
    if known:
        steps.delete_steps(db, known)
        approvals.delete_approvals(db, known)

    db.executemany(_SAVE_ROW, map(_row, runs))
    for each in filter(_has_merged_spans, runs):
        reports.save_merged_spans(db, each.stored.n, each.run.nodes)
    by_number = {each.stored.n: each.run for each in runs}
    steps.save_steps(db, by_number)
    approvals.save_approvals(db, by_number)
    infer_servers(db)
    search_index.add_to_queue(db, list(by_number))

    new_spans = sum(len(each.run.nodes) - each.stored.span_count for each in runs)
    _add_to_totals(db, runs=len(runs) - len(known), spans=new_spans)


def estimate(db: Connection, stored: StoredRun, arrived: list[Span]) -> None:
    """Brings a large run's row roughly up to date without reading its reports, and marks it as behind."""
    new_spans = sum(span.start is not None for span in arrived)
    has_failed = any(span.status == "error" for span in arrived)
    ended = max((span.end or 0 for span in arrived), default=0)
    db.execute(
        """UPDATE runs SET span_count = span_count + ?, report_count = report_count + ?, ended = max(ended, ?),
           status = iif(?, 'error', status), is_behind = TRUE, revision = revision + 1 WHERE n = ?""",
        (new_spans, len(arrived), ended, has_failed, stored.n),
    )
    _add_to_totals(db, runs=0, spans=new_spans)


def delete(db: Connection, numbers: list[int]) -> None:
    """Deletes the runs and all that was derived from them. Their reports must already be moved or deleted."""
    steps.delete_steps(db, numbers)
    approvals.delete_approvals(db, numbers)
    reports.delete_merged_spans(db, numbers)
    search_index.remove_runs(db, numbers)
    deleted = db.execute(f"DELETE FROM runs WHERE n {IN_LIST} RETURNING span_count", (json_list(numbers),))
    span_counts = [count for (count,) in deleted]
    _add_to_totals(db, runs=-len(span_counts), spans=-sum(span_counts))


def _row(assembled: AssembledRun) -> tuple[object, ...]:
    stored, run = assembled.stored, assembled.run
    headline = "" if run.status == "ok" else build_verdict(run).headline
    span_count = len(run.nodes)
    return stored.n, stored.id, run.name, run.status, run.start, run.end, headline, span_count, assembled.report_count


def _has_merged_spans(assembled: AssembledRun) -> bool:
    """Whether some span of the run has several reports now, or had before."""
    stored = assembled.stored
    return assembled.report_count > len(assembled.run.nodes) or stored.report_count > stored.span_count


def _add_to_totals(db: Connection, *, runs: int, spans: int) -> None:
    db.execute("UPDATE totals SET runs = runs + ?, spans = spans + ?", (runs, spans))
