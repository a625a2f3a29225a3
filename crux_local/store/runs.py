"""Writes what is derived from a run's reports: its row, its steps and its approvals."""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from crux_local.catalog.discoveries import GATEWAY_SERVICE
from crux_local.runs.run import Run
from crux_local.runs.spans import REPORTED, Span, server_name
from crux_local.runs.steps import Step, named_servers
from crux_local.runs.verdict import build_verdict
from crux_local.store import reports, search_index
from crux_local.store.database import Connection
from crux_local.store.inference import first_tools, infer_servers
from crux_local.store.sql import IN_LIST, encode, json_list


class StoredRun(Struct, gc=False):
    """A run's row before this write. A run that is new has no reports."""

    n: int
    id: str
    status: str = "incomplete"
    span_count: int = 0
    report_count: int = 0


class AssembledRun(Struct, gc=False):
    stored: StoredRun
    report_count: int
    run: Run


_SELECT = "SELECT n, id, status, span_count, report_count FROM runs WHERE"
_SAVE_RUN = """
    INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, nullif(?7, ''), ?8, ?9, 0, 0) ON CONFLICT (n) DO UPDATE
    SET name = ?3, status = ?4, started = ?5, ended = ?6, headline = nullif(?7, ''), span_count = ?8,
        report_count = ?9, is_behind = 0, revision = revision + 1
"""
_KIND_ROW = "(?, ?, ?, nullif(?, ''), ?, nullif(?, ''), nullif(?, ''), nullif(?, ''), ?, ?, ?, ?, 0)"
# A row of `step_kinds`.
_Kind = tuple[int | str | None, ...]


def find_or_number(db: Connection, ids: list[str], taken: int) -> list[StoredRun]:
    """The runs with these ids. New ones get numbers above `taken`, and never one that was used before."""
    found = {row[1]: StoredRun(*row) for row in db.execute(f"{_SELECT} id {IN_LIST}", (json_list(ids),))}
    new = [run_id for run_id in ids if run_id not in found]
    (used,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'runs'").fetchone()
    return [*found.values(), *(StoredRun(n, run_id) for n, run_id in enumerate(new, max(used, taken) + 1))]


def by_number(db: Connection, n: int) -> StoredRun:
    return StoredRun(*db.execute(f"{_SELECT} n = ?", (n,)).fetchone())


def behind(db: Connection) -> list[StoredRun]:
    return [StoredRun(*row) for row in db.execute(f"{_SELECT} is_behind")]


class _Unnamed(NamedTuple):
    """The columns of a kind that matter only where the spans name no server."""

    is_mcp: bool = True
    infer_by: str | None = None
    infer_among: str | None = None
    infer_with: str | None = None


_NAMED = _Unnamed()


@lru_cache(maxsize=8192)
def _kind(
    phase: str, status: str, server: str | None, tool: str | None, remote: str | None, cause: str, unnamed: _Unnamed
) -> _Kind:
    server, tool = server or "", tool or ""
    is_self_reported = int(server.startswith(REPORTED))
    columns = (phase, status, server_name(server), is_self_reported, tool, remote or tool, cause, *unnamed)
    return int.from_bytes(blake2b(encode(columns), digest_size=8).digest(), signed=True), *columns


def _unoffered_calls(run: Run) -> Iterator[tuple[int, str, str, int]]:
    """The place, server, remote name and start of each call that may have been meant for a server of the run."""
    prefixes: dict[str, str] = {}
    for step in run.steps:
        if step.server and step.phase == "connect":
            prefixes.setdefault(step.server, step.details.get("authored", {}).get("prefix", ""))
        elif step.server and step.tool and step.remote:
            prefixes[step.server] = step.tool.removesuffix(step.remote)
    for n, step in enumerate(run.steps):
        if step.phase == "call" and step.failed and step.tool and not step.server and not step.inferred:
            if step.node.span.service == GATEWAY_SERVICE:
                yield n, "", step.tool, step.start
                continue
            for server, prefix in prefixes.items():
                if step.tool.startswith(prefix):
                    yield n, server, step.tool.removeprefix(prefix), step.start


def _unnamed(steps: list[Step]) -> list[_Unnamed]:
    columns = [_NAMED] * len(steps)
    without_server = [(n, step) for n, step in enumerate(steps) if not step.server]
    if not without_server:
        return columns
    servers, tools = json_list(named_servers(steps)), first_tools(steps)
    for n, step in without_server:
        if step.inferred:
            of_connection = tools.get(step.connection) if step.infer_by == "" and step.phase != "call" else None
            infer_with = json_list(of_connection) if of_connection else None
            columns[n] = _Unnamed(is_mcp=step.tool_kind == "mcp", infer_by=step.infer_by, infer_with=infer_with)
        elif step.tool:
            columns[n] = _Unnamed(infer_by=step.infer_by, infer_among=servers)
    return columns


def _save_steps(db: Connection, runs: list[AssembledRun]) -> None:
    kinds: dict[object, _Kind] = {}
    steps, approvals = [], []
    unoffered: list[tuple[object, ...]] = []
    for each in runs:
        number, run = each.stored.n, each.run
        for n, (step, unnamed) in enumerate(zip(run.steps, _unnamed(run.steps), strict=True)):
            cause = step.diagnosis.cause if step.diagnosis else ""
            kind = _kind(step.phase, step.status, step.server, step.tool, step.remote, cause, unnamed)
            kinds[kind[0]] = kind
            duration = -1 if step.end is None else max(step.end - step.start, 0)
            steps.append((run.start, number, n, kind[0], step.start, duration, step.node.span.span_id))
            if step.phase == "approval" and step.fact.ref:
                outcome, expires = step.fact.status or "unknown", step.details.get("expires_at")
                approvals.append((number, n, step.fact.ref, step.tool, step.start, outcome, expires))
        if run.status == "error":
            unoffered += [(number, *call) for call in _unoffered_calls(run)]
    unknown = db.execute(
        "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT id FROM step_kinds)", (json_list(kinds),)
    )
    db.executemany(f"INSERT INTO step_kinds VALUES {_KIND_ROW}", [kinds[kind_id] for (kind_id,) in unknown])
    db.executemany("INSERT INTO run_steps VALUES (?, ?, ?, ?, ?, nullif(?, -1), ?)", steps)
    db.executemany("INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?, ?)", approvals)
    db.executemany("INSERT INTO unoffered_calls VALUES (?, ?, ?, ?, ?)", unoffered)


def save(db: Connection, runs: list[AssembledRun]) -> None:
    known = [each.stored.n for each in runs if each.stored.report_count]
    if known:
        _delete_steps(db, known)
    rows = []
    for each in runs:
        stored, run, report_count = each.stored, each.run, each.report_count
        headline = "" if run.status == "ok" else build_verdict(run).headline
        rows.append(
            (stored.n, stored.id, run.name, run.status, run.start, run.end, headline, len(run.nodes), report_count)
        )
        if report_count > len(run.nodes) or stored.report_count > stored.span_count:
            reports.save_merged(db, stored.n, run.nodes)
    db.executemany(_SAVE_RUN, rows)
    _save_steps(db, runs)
    infer_servers(db)
    _count(db, len(runs) - len(known), sum(len(each.run.nodes) - each.stored.span_count for each in runs))
    search_index.queue(db, [each.stored.n for each in runs])


def estimate(db: Connection, stored: StoredRun, arrived: list[Span]) -> None:
    """Brings a large run's row roughly up to date without reading its reports, and marks it as behind."""
    started = sum(span.start is not None for span in arrived)
    failed = any(span.status == "error" for span in arrived)
    ended = max((span.end or 0 for span in arrived), default=0)
    db.execute(
        """UPDATE runs SET span_count = span_count + ?, report_count = report_count + ?, ended = max(ended, ?),
           status = iif(?, 'error', status), is_behind = 1, revision = revision + 1 WHERE n = ?""",
        (started, len(arrived), ended, failed, stored.n),
    )
    _count(db, 0, started)


def delete(db: Connection, numbers: list[int]) -> None:
    """All but the reports."""
    _delete_steps(db, numbers)
    db.execute(f"DELETE FROM merged_spans WHERE run {IN_LIST}", (json_list(numbers),))
    counts = db.execute(f"DELETE FROM runs WHERE n {IN_LIST} RETURNING span_count", (json_list(numbers),)).fetchall()
    _count(db, -len(counts), -sum(count for (count,) in counts))
    search_index.delete(db, numbers)


def delete_unused_kinds(db: Connection) -> None:
    db.execute("DELETE FROM step_kinds WHERE NOT EXISTS (SELECT 1 FROM run_steps WHERE kind = step_kinds.id)")


def _delete_steps(db: Connection, numbers: list[int]) -> None:
    listed = (json_list(numbers),)
    db.execute(
        f"DELETE FROM run_steps WHERE (run_started, run) IN (SELECT started, n FROM runs WHERE n {IN_LIST})", listed
    )
    for table in ("unoffered_calls", "approvals"):
        db.execute(f"DELETE FROM {table} WHERE run {IN_LIST}", listed)


def _count(db: Connection, runs: int, span_count: int) -> None:
    db.execute("UPDATE totals SET runs = runs + ?, spans = spans + ?", (runs, span_count))
