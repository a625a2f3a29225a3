"""Finds runs, and the calls and approvals in them."""

import re

from msgspec import Struct

from crux_local.runs.run import RunStatus
from crux_local.runs.spans import server_name
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list
from crux_local.store.summaries import tag

_SHORTEST_ID_PREFIX = 6


class RunRow(Struct, gc=False):
    n: int
    id: str
    name: str
    status: RunStatus
    started: int
    ended: int
    span_count: int
    tags: str
    headline: str | None
    revision: int


class RunFilter(Struct, frozen=True):
    status: str = ""
    server: str = ""
    tool: str = ""
    # A phase that the run has; or, as in `connect:failed`, one that did not go well.
    phase: str = ""
    q: str = ""


class CallRow(Struct, gc=False):
    run: int
    at: int
    duration: int | None
    status: str


_SELECT = f"SELECT {', '.join(RunRow.__struct_fields__)} FROM runs"


def totals(db: Connection) -> tuple[int, int]:
    runs, spans = db.execute("SELECT runs, spans FROM totals").fetchone()
    return runs, spans


def find(db: Connection, run_id: str) -> RunRow | None:
    """By its id, or by that of any trace in it."""
    row = db.execute(f"{_SELECT} WHERE id = ?", (run_id,)).fetchone()
    row = (
        row
        or db.execute(
            f"{_SELECT} JOIN traces ON n = run WHERE trace = ? ORDER BY loose DESC, started, id LIMIT 1",
            (run_id.lower(),),
        ).fetchone()
    )
    return RunRow(*row) if row else None


def by_numbers(db: Connection, numbers: list[int]) -> dict[int, RunRow]:
    return {row[0]: RunRow(*row) for row in db.execute(f"{_SELECT} WHERE n {IN_LIST}", (as_list(numbers),))}


def sharing_traces(db: Connection, run: int, trace_ids: list[str], limit: int) -> list[RunRow]:
    query = f"{_SELECT} WHERE n IN (SELECT run FROM traces WHERE trace {IN_LIST} AND run != ? LIMIT ?) ORDER BY started"
    return [RunRow(*row) for row in db.execute(query, (as_list(trace_ids), run, limit))]


def _named_by(db: Connection, prefix: str) -> list[int]:
    if len(prefix) < _SHORTEST_ID_PREFIX:
        return []
    query = """SELECT n FROM (SELECT n FROM runs WHERE id BETWEEN ?1 AND ?1 || char(1114111) LIMIT 1000) UNION
               SELECT run FROM (SELECT run FROM traces WHERE trace BETWEEN lower(?1) AND lower(?1) || '~' LIMIT 1000)"""
    return [n for (n,) in db.execute(query, (prefix,))]


def matching(
    db: Connection, wanted: RunFilter, before: tuple[int, int] | None, limit: int
) -> list[tuple[int, int, RunStatus]]:
    """The start, number and status of each, newest first."""
    phase, _, failed = wanted.phase.partition(":")
    conditions: list[tuple[str, tuple[object, ...]]] = [("(started, n) < (?, ?)", before)] if before else []
    if wanted.status:
        conditions.append(("status = ?", (wanted.status,)))
    tags = {"server": server_name(wanted.server), "tool": wanted.tool, "failed" if failed else "phase": phase}
    for kind, value in tags.items():
        if value:
            # SQLite skips to each place where the first character matches, and a kind's mark is rare.
            marked = re.sub(r"[*?\[]", r"[\g<0>]", tag(kind, value).lstrip("\n"))
            conditions.append(("tags GLOB ?", (f"*{marked}*",)))
    for word in wanted.q.split():
        pattern = "%" + re.sub(r"[%_\\]", r"\\\g<0>", word) + "%"
        if named := _named_by(db, word):
            conditions.append((rf"(n {IN_LIST} OR tags LIKE ? ESCAPE '\')", (as_list(named), pattern)))
        else:
            conditions.append((r"tags LIKE ? ESCAPE '\'", (pattern,)))
    where = " AND ".join(condition for condition, _ in conditions) or "1"
    query = (
        f"SELECT started, n, status FROM runs INDEXED BY runs_by_start WHERE {where} ORDER BY 1 DESC, 2 DESC LIMIT ?"
    )
    return db.execute(query, [*(value for _, values in conditions for value in values), limit]).fetchall()


def calls(
    db: Connection, server: str, tool: str, limit: int, since: int = 0, until: int = 2**63 - 1, only: str | None = None
) -> list[CallRow]:
    """Newest first. `only` is a status."""
    query = """SELECT run, at, duration, status FROM calls WHERE server = ? AND tool = ? AND at BETWEEN ? AND ?
               AND status = coalesce(?, status) ORDER BY at DESC LIMIT ?"""
    return [CallRow(*row) for row in db.execute(query, (server, tool, since, until, only, limit))]


def approval_partner(
    db: Connection, approval: str, tool: str | None, at: int, asks: bool
) -> tuple[int, int, str] | None:
    """The run, time and outcome of the answer to a request, or of the request behind an answer.

    An approval id is only as unique as a provider's call id, so the nearest in time is taken.
    """
    select = "SELECT run, at, outcome FROM approvals WHERE approval = ? AND tool IS ?"
    if not asks:
        query = f"{select} AND at <= ? AND outcome = 'pending' ORDER BY at DESC LIMIT 1"
        return db.execute(query, (approval, tool, at)).fetchone() or None
    query = f"{select} AND (at > ?3 OR at = ?3 AND outcome != 'pending') ORDER BY at, outcome = 'pending' LIMIT 1"
    following = db.execute(query, (approval, tool, at)).fetchone()
    return following if following and following[2] != "pending" else None
