"""Finds runs. A filter on a server, a tool, a phase or an outcome is asked of steps, and holds of one and the same."""

import time
from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from operator import itemgetter

import msgspec
from msgspec import Struct

from crux_local.runs.run import SILENCE_NS, RunStatus
from crux_local.runs.spans import REPORTED, server_name
from crux_local.store import approvals, search
from crux_local.store.database import Connection
from crux_local.store.sql import END_OF_TIME, IN_LIST, Sql, all_of, are_few, json_list
from crux_local.store.steps import (
    IS_INFERRED,
    KIND_COLUMNS,
    WENT_WRONG,
    Position,
    StepKind,
    TimeRange,
    kind_conditions,
    kinds_where,
)

# Up to this many are fetched and sorted. More are so common that walking back in time soon meets enough of them.
_FEW_STEPS = 15_000
_FEW_RUNS = 15_000
# A search looks among this many runs before it looks among all.
_SEARCHED_FIRST = 10_000


class RunRow(Struct, gc=False):
    n: int
    id: str
    name: str
    status: RunStatus
    started: int
    ended: int
    span_count: int
    headline: str | None
    revision: int


class RunFilter(Struct, frozen=True):
    """As a person typed it."""

    # A run's status, or `waiting` for a suspended run that nobody has answered.
    status: str = ""
    server: str = ""
    tool: str = ""
    # As in `connect`; or `connect:failed`, which is that phase with the outcome `wrong`.
    phase: str = ""
    q: str = ""
    outcome: str = ""
    since: str = ""
    until: str = ""

    def step_conditions(self) -> list[Sql]:
        phase, _, failed = self.phase.partition(":")
        conditions = kind_conditions(server=self.server, tool=self.tool, phase=phase, outcome=self.outcome)
        return conditions + kind_conditions(outcome=WENT_WRONG if failed else "")


class MatchedStep(Struct):
    kind: StepKind
    span_id: str
    duration: int | None
    # How many of the run's steps match, this one included.
    count: int


class CallRow(Struct, gc=False):
    run: int
    at: int
    duration: int | None
    status: str
    span_id: str
    is_inferred: int


_SELECT = f"SELECT {', '.join(f'runs.{column}' for column in RunRow.__struct_fields__)} FROM runs"
_STEPS_OF_RUN = "run_steps.run_started = runs.started AND run_steps.run = runs.n"


def totals(db: Connection) -> tuple[int, int]:
    runs, spans = db.execute("SELECT runs, spans FROM totals").fetchone()
    return runs, spans


def identity(db: Connection) -> tuple[str, int]:
    """The database's random id, and how many commits it has had."""
    database_id, commits = db.execute("SELECT database_id, commits FROM totals").fetchone()
    return database_id, commits


def _in_traces(condition: str) -> str:
    """The runs of the reports in some traces. It takes two selects, since each of the two indexes is partial."""
    select = f"SELECT run FROM reports WHERE trace IN (SELECT n FROM traces WHERE id {condition})"
    return f"{select} AND is_loose UNION ALL {select} AND NOT is_loose"


def find(db: Connection, run_id: str) -> RunRow | None:
    """By its id, or by that of any trace in it."""
    row = db.execute(f"{_SELECT} WHERE id = ?", (run_id,)).fetchone()
    if row is None:
        loose = "SELECT run FROM reports WHERE trace = (SELECT n FROM traces WHERE id = ?1) AND is_loose LIMIT 1"
        query = f"{_SELECT} WHERE n IN ({_in_traces('= ?1')}) ORDER BY n IS NOT ({loose}), started, id LIMIT 1"
        row = db.execute(query, (run_id.lower(),)).fetchone()
    return RunRow(*row) if row else None


def by_numbers(db: Connection, numbers: list[int]) -> dict[int, RunRow]:
    return {row[0]: RunRow(*row) for row in db.execute(f"{_SELECT} WHERE n {IN_LIST}", (json_list(numbers),))}


def sharing_traces(db: Connection, run: int, trace_ids: list[str], limit: int) -> list[RunRow]:
    holders = _in_traces("IN (SELECT value FROM json_each(?1))")
    query = f"{_SELECT} WHERE n IN (SELECT DISTINCT run FROM ({holders}) WHERE run != ?2 LIMIT ?3) ORDER BY started"
    return [RunRow(*row) for row in db.execute(query, (json_list(trace_ids), run, limit))]


def _status_condition(status: str) -> Sql:
    # A run that has reported nothing for long is listed as incomplete, though it is stored as running.
    silent_before = time.time_ns() - SILENCE_NS
    match status:
        case "running":
            return "runs.status = 'running' AND ended >= ?", [silent_before]
        case "incomplete":
            return "(runs.status = 'incomplete' OR runs.status = 'running' AND ended < ?)", [silent_before]
        case "waiting":
            return f"runs.status = 'suspended' AND {approvals.IS_WAITING}", []
    return "runs.status = ?", [status]


class RunQuery:
    """The runs that match a filter and started in a time range."""

    def __init__(self, db: Connection, wanted: RunFilter, during: TimeRange) -> None:
        self._db, self._during = db, during
        self._of_status = [_status_condition(wanted.status)] if wanted.status else []
        self._terms = search.terms(wanted.q)
        self._of_step = wanted.step_conditions()
        # Whether the index of runs alone can answer, and so can count all of them quickly.
        self.is_simple = not self._of_step and not wanted.q

    def page(self, position: Position | None, limit: int) -> list[tuple[int, int, RunStatus]]:
        """The start, number and status of each, going away from the position, or else from the newest."""
        if self._terms and position is None:
            # Gathering every run that has a common word takes long, and the latest runs then hold enough of them.
            query = """SELECT min(started), min(n), count(*) FROM (
                           SELECT started, n FROM runs WHERE started >= ? AND started < ? ORDER BY started DESC LIMIT ?
                       )"""
            latest = self._db.execute(query, (self._during.since, self._during.until, _SEARCHED_FIRST))
            oldest, lowest_run, count = latest.fetchone()
            if count == _SEARCHED_FIRST:
                found = self._page(position, limit, since=oldest + 1, lowest_run=lowest_run)
                if len(found) == limit:
                    return found
        return self._page(position, limit, since=self._during.since, lowest_run=0)

    def _page(
        self, position: Position | None, limit: int, *, since: int, lowest_run: int
    ) -> list[tuple[int, int, RunStatus]]:
        # The plus keeps SQLite on the index that is in order of time.
        of_search = [search.condition(self._db, self._terms, "+runs.n", lowest_run)] if self._terms else []
        source, started, n, conditions = self._plan([*self._of_status, *of_search], since)
        conditions.append((f"{started} >= ? AND {started} < ?", [since, self._during.until]))
        direction = "ASC" if position and position.newer else "DESC"
        if position:
            conditions.insert(0, (f"({started}, {n}) {'>' if position.newer else '<'} (?, ?)", [*position.key]))
        where, values = all_of(conditions)
        # One JSON value comes back far quicker than thousands of rows.
        query = f"""SELECT json_group_array(json_array(started, n, (SELECT status FROM runs WHERE n = found.n))) FROM (
                        SELECT DISTINCT {started} AS started, {n} AS n FROM {source} WHERE {where}
                        ORDER BY 1 {direction}, 2 {direction} LIMIT ?
                    ) AS found"""
        (found,) = self._db.execute(query, [*values, limit]).fetchone()
        return sorted(msgspec.json.decode(found, type=list[tuple[int, int, RunStatus]]), reverse=direction == "DESC")

    def _plan(self, of_run: list[Sql], since: int) -> tuple[str, str, str, list[Sql]]:
        """The tables to read, their columns for a run's start and number, and the conditions."""
        runs = "runs INDEXED BY runs_by_start"
        if not self._of_step:
            return runs, "runs.started", "runs.n", [*of_run]
        kinds, values = kinds_where(self._of_step)
        with_runs = " CROSS JOIN runs ON runs.n = run" if of_run else ""
        if are_few(self._db, (f"SELECT 1 FROM run_steps WHERE kind IN ({kinds})", values), _FEW_STEPS):
            steps = f"run_steps INDEXED BY steps_by_kind{with_runs}"
            return steps, "run_started", "run", [(f"kind IN ({kinds})", values), *of_run]
        where, run_values = all_of([*of_run, ("started >= ?", [since])])
        if of_run and are_few(self._db, (f"SELECT 1 FROM {runs} WHERE {where}", run_values), _FEW_RUNS):
            has_step = f"EXISTS (SELECT 1 FROM run_steps WHERE {_STEPS_OF_RUN} AND +kind IN ({kinds}))"
            return runs, "runs.started", "runs.n", [*of_run, (has_step, values)]
        return f"run_steps{with_runs}", "run_started", "run", [(f"+kind IN ({kinds})", values), *of_run]

    def counts(self, edges: list[int]) -> list[tuple[int, int]]:
        """How many runs started between each edge and the next, and how many of them failed. Needs `is_simple`."""
        where, values = all_of(self._of_status)
        query = f"""SELECT count(*), count(*) FILTER (WHERE status = 'error') FROM runs INDEXED BY runs_by_start
                    WHERE started >= ? AND started < ? AND {where}"""
        since, until = self._during.since, self._during.until
        ranges = [(min(max(start, since), until), max(min(end, until), since)) for start, end in pairwise(edges)]
        return [self._db.execute(query, [start, end, *values]).fetchone() for start, end in ranges]

    def matched_steps(self, runs: list[int]) -> dict[int, MatchedStep]:
        """For each run the first step that matches, or the first of those that went wrong."""
        if not self._of_step:
            return {}
        where, values = all_of(self._of_step)
        # With a single `min`, SQLite takes the other columns from the row that has it.
        query = f"""SELECT run, count(*), min((kinds.status = 'ok') * {2**32} + run_steps.n), span_id, duration,
                        {KIND_COLUMNS}
                    FROM runs CROSS JOIN run_steps ON {_STEPS_OF_RUN} CROSS JOIN step_kinds AS kinds ON kinds.id = kind
                    WHERE runs.n {IN_LIST} AND {where} GROUP BY runs.n"""
        return {
            run: MatchedStep(StepKind(*kind), span_id, duration, count)
            for run, count, _, span_id, duration, *kind in self._db.execute(query, [json_list(runs), *values])
        }


def servers_of(db: Connection, runs: list[int]) -> dict[int, list[str]]:
    """The names of each run's servers, in the order in which it met them."""
    query = f"""SELECT run, server FROM (
                    SELECT run, kind, min(run_steps.n) AS first FROM runs CROSS JOIN run_steps ON {_STEPS_OF_RUN}
                    WHERE runs.n {IN_LIST} GROUP BY runs.n, kind
                ) JOIN step_kinds ON step_kinds.id = kind
                WHERE server IS NOT NULL GROUP BY run, server ORDER BY min(first)"""
    servers = defaultdict(list)
    for run, server in db.execute(query, (json_list(runs),)):
        servers[run].append(server)
    return servers


def calls(
    db: Connection,
    server: str,
    tool: str,
    limit: int,
    since: int = 0,
    until: int = END_OF_TIME,
    only: str | None = None,
    gateway_names: Collection[str] = (),
) -> list[CallRow]:
    """A tool's latest calls, newest first, with those that failed since it was not offered.

    `only` is a status, and `gateway_names` has what gateways call the tool.
    """
    query = f"""SELECT id, status, {IS_INFERRED} FROM step_kinds WHERE server = ? AND remote_name = ?
                AND is_self_reported = ? AND phase = 'call' AND status = coalesce(?, status)"""
    kinds = db.execute(query, (server_name(server), tool, server.startswith(REPORTED), only)).fetchall()
    latest = "started BETWEEN ? AND ? ORDER BY started DESC LIMIT ?"
    found: list[tuple[int, int, int | None, str, str, int]] = []
    for kind, status, is_inferred in kinds:
        query = f"SELECT run, started, duration, ?, span_id, ? FROM run_steps WHERE kind = ? AND {latest}"
        found += db.execute(query, (status, is_inferred, kind, since, until, limit))
    if only in (None, "error"):
        query = f"""SELECT run, started, NULL, 'error', (
                        SELECT span_id FROM runs JOIN run_steps ON {_STEPS_OF_RUN}
                        WHERE runs.n = unoffered_calls.run AND run_steps.n = unoffered_calls.n
                    ), 1 FROM unoffered_calls
                    WHERE server = ? AND remote_name = ? AND {latest}"""
        names = [(server, tool), *(("", name) for name in gateway_names)]
        unoffered = [row for name in names for row in db.execute(query, (*name, since, until, limit))]
        if unoffered:
            # If the Catalog once had the tool, such a call is among the inferred ones too.
            run_and_span = itemgetter(0, 4)
            found = list({run_and_span(row): row for row in found + unoffered}.values())
    found.sort(key=lambda row: row[1], reverse=True)
    return [CallRow(*row) for row in found[:limit]]
