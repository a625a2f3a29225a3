"""Finds runs: one by its id, or those that the Runs page lists.

The filters on a server, a tool, a phase and an outcome must all hold of one and the same step.
"""

import time
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec import Struct

from crux_local.runs.run import SILENCE_NS, RunStatus
from crux_local.runs.vocabulary import GATEWAY_SERVICE, TAP_SERVICE
from crux_local.store import approvals, search
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, all_of, has_more_rows_than, json_list
from crux_local.store.steps import (
    HAS_GONE_WRONG,
    IS_STEP_OF_RUN,
    KIND_COLUMNS,
    KindFilter,
    Position,
    StepKind,
    TimeRange,
    select_kinds,
)

# Up to this many are fetched and sorted. More are so common that walking back in time soon meets enough of them.
_FEW_STEPS = 15_000
_FEW_RUNS = 15_000
_FEW_FOUND_RUNS = 2000

# A run that has reported nothing for long is listed as incomplete, though it is stored as running.
_STATUS_CONDITIONS = {
    "running": "runs.status = 'running' AND ended >= :silent_before",
    "incomplete": "(runs.status = 'incomplete' OR runs.status = 'running' AND ended < :silent_before)",
    "waiting": f"runs.status = 'suspended' AND {approvals.IS_WAITING}",
}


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
    """The filters of the Runs page, as a person typed them."""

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


class MatchedRun(NamedTuple):
    started: int
    n: int
    status: RunStatus


class MatchedStep(Struct):
    kind: StepKind
    span_id: str
    duration: int | None
    # How many of the run's steps match, this one included.
    count: int


class _QueryPlan(Struct, frozen=True):
    """How to read the runs that match: from which tables, and under which conditions."""

    tables: str
    conditions: list[str]
    # The columns of those tables that have a run's start and its number.
    started: str = "runs.started"
    n: str = "runs.n"


_SELECT = f"SELECT {', '.join(RunRow.__struct_fields__)} FROM runs"
_RUNS_BY_START = "runs INDEXED BY runs_by_start"
_decode_matched_runs = msgspec.json.Decoder(list[MatchedRun]).decode


class RunQuery:
    """The runs that match a filter and started in a time range."""

    def __init__(self, db: Connection, wanted: RunFilter, during: TimeRange) -> None:
        self._db = db
        self._during = during

        phase, _, failed = wanted.phase.partition(":")
        steps = KindFilter(server=wanted.server, tool=wanted.tool, phase=phase, outcome=wanted.outcome)
        self._step_conditions = steps.conditions()
        if failed:
            self._step_conditions.append(HAS_GONE_WRONG)

        self._status_conditions = []
        if wanted.status:
            self._status_conditions.append(_STATUS_CONDITIONS.get(wanted.status, "runs.status = :status"))
        self._parameters = steps.parameters() | {
            "status": wanted.status,
            "silent_before": time.time_ns() - SILENCE_NS,
            "since": during.since,
            "until": during.until,
        }

        terms = search.split_terms(wanted.q)
        self._found = search.find_runs(db, terms) if terms else None
        # Whether the index of runs alone can answer, and so can count all of them quickly.
        self.is_simple = not self._step_conditions and not terms

    def page(self, position: Position | None, limit: int) -> list[MatchedRun]:
        """Returns the runs in order, going away from the position, or else from the newest."""
        plan = self._plan()
        parameters = self._parameters | {"limit": limit}
        conditions = [*plan.conditions, f"{plan.started} >= :since", f"{plan.started} < :until"]
        is_ascending = position is not None and position.newer
        if position:
            parameters["after_started"], parameters["after_n"] = position.key
            comparison = ">" if is_ascending else "<"
            # SQLite starts its walk of the index at the first bound that it is given.
            conditions.insert(0, f"({plan.started}, {plan.n}) {comparison} (:after_started, :after_n)")

        direction = "ASC" if is_ascending else "DESC"
        # One JSON value comes back far quicker than thousands of rows.
        query = f"""SELECT json_group_array(json_array(started, n, (SELECT status FROM runs WHERE n = page.n))) FROM (
                        SELECT DISTINCT {plan.started} AS started, {plan.n} AS n
                        FROM {plan.tables} WHERE {all_of(conditions)}
                        ORDER BY 1 {direction}, 2 {direction} LIMIT :limit
                    ) AS page"""
        (runs,) = self._db.execute(query, parameters).fetchone()
        return sorted(_decode_matched_runs(runs), reverse=not is_ascending)

    def counts(self, edges: list[int]) -> list[tuple[int, int]]:
        """How many runs started between each edge and the next, and how many of them failed. Needs `is_simple`."""
        query = f"""SELECT count(*), count(*) FILTER (WHERE status = 'error') FROM {_RUNS_BY_START}
                    WHERE started >= :since AND started < :until AND {all_of(self._status_conditions)}"""
        edges_in_range = [min(max(edge, self._during.since), self._during.until) for edge in edges]
        return [
            self._db.execute(query, self._parameters | {"since": since, "until": until}).fetchone()
            for since, until in pairwise(edges_in_range)
        ]

    def matched_steps(self, runs: list[int]) -> dict[int, MatchedStep]:
        """For each run the first matching step that did not go well, or else the first matching step."""
        if not self._step_conditions:
            return {}
        # With a single `min`, SQLite takes the other columns from the row that has it.
        query = f"""SELECT run, count(*), min((kinds.status = 'ok') * {2**32} + run_steps.n), span_id, duration,
                        {KIND_COLUMNS}
                    FROM runs CROSS JOIN run_steps ON {IS_STEP_OF_RUN} CROSS JOIN step_kinds AS kinds ON kinds.id = kind
                    WHERE runs.n IN (SELECT value FROM json_each(:runs)) AND {all_of(self._step_conditions)}
                    GROUP BY runs.n"""
        rows = self._db.execute(query, self._parameters | {"runs": json_list(runs)})
        return {
            run: MatchedStep(kind=StepKind(*kind), span_id=span_id, duration=duration, count=count)
            for run, count, _, span_id, duration, *kind in rows
        }

    def _plan(self) -> _QueryPlan:
        """Starts from whichever are few: the runs that a search found, the steps that match, or the runs that do."""
        kinds = select_kinds(self._step_conditions)
        step_conditions = []
        if self._step_conditions:
            # A plus before a column keeps SQLite from choosing that column's index.
            step_conditions = [f"EXISTS (SELECT 1 FROM run_steps WHERE {IS_STEP_OF_RUN} AND +kind IN ({kinds}))"]

        if self._found is not None and len(self._found) <= _FEW_FOUND_RUNS:
            self._parameters["found"] = json_list(self._found)
            tables = "json_each(:found) CROSS JOIN runs ON runs.n = value"
            return _QueryPlan(tables, [*self._status_conditions, *step_conditions])

        run_conditions = self._run_conditions("runs.n")
        if not self._step_conditions:
            return _QueryPlan(_RUNS_BY_START, run_conditions)

        matching_steps = f"SELECT 1 FROM run_steps WHERE kind IN ({kinds})"
        if not has_more_rows_than(self._db, _FEW_STEPS, matching_steps, self._parameters):
            return self._plan_from_steps("run_steps INDEXED BY steps_by_kind", f"kind IN ({kinds})")

        matching_runs = f"SELECT 1 FROM {_RUNS_BY_START} WHERE started >= :since AND {all_of(run_conditions)}"
        if run_conditions and not has_more_rows_than(self._db, _FEW_RUNS, matching_runs, self._parameters):
            return _QueryPlan(_RUNS_BY_START, [*run_conditions, *step_conditions])
        return self._plan_from_steps("run_steps", f"+kind IN ({kinds})")

    def _plan_from_steps(self, steps: str, has_kind: str) -> _QueryPlan:
        tables = f"{steps} CROSS JOIN runs ON runs.n = run" if self._status_conditions else steps
        return _QueryPlan(tables, [has_kind, *self._run_conditions("run")], started="run_started", n="run")

    def _run_conditions(self, number_column: str) -> list[str]:
        if self._found is None:
            return self._status_conditions
        if "found_bitmap" not in self._parameters:
            self._parameters["found_bitmap"] = search.to_bitmap(self._found)
        return [search.is_found(number_column), *self._status_conditions]


def find(db: Connection, run_id: str) -> RunRow | None:
    """Finds a run by its id, or by the id of any trace in it."""
    row = db.execute(f"{_SELECT} WHERE id = ?", (run_id,)).fetchone()
    if row is None:
        # A trace can be in several runs. The one that holds its spans without a Crux run id comes first.
        run_of_trace = """SELECT run FROM reports
                          WHERE trace = (SELECT n FROM traces WHERE id = ?1) AND NOT has_run_id LIMIT 1"""
        query = f"""{_SELECT} WHERE n IN ({_select_runs_of_traces("= ?1")})
                    ORDER BY n IS NOT ({run_of_trace}), started, id LIMIT 1"""
        row = db.execute(query, (run_id.lower(),)).fetchone()
    return RunRow(*row) if row else None


def by_numbers(db: Connection, numbers: list[int]) -> dict[int, RunRow]:
    runs = [RunRow(*row) for row in db.execute(f"{_SELECT} WHERE n {IN_LIST}", (json_list(numbers),))]
    return {run.n: run for run in runs}


def sharing_traces(db: Connection, run: int, trace_ids: list[str], limit: int) -> list[RunRow]:
    """The other runs that have spans of these traces."""
    runs_of_traces = _select_runs_of_traces("IN (SELECT value FROM json_each(?1))")
    others = f"SELECT DISTINCT run FROM ({runs_of_traces}) WHERE run != ?2 LIMIT ?3"
    rows = db.execute(f"{_SELECT} WHERE n IN ({others}) ORDER BY started", (json_list(trace_ids), run, limit))
    return [RunRow(*row) for row in rows]


def server_names_by_run(db: Connection, runs: list[int]) -> dict[int, list[str]]:
    """The names of each run's servers, in the order in which it met them."""
    query = f"""SELECT run, server FROM (
                    SELECT run, kind, min(run_steps.n) AS first FROM runs CROSS JOIN run_steps ON {IS_STEP_OF_RUN}
                    WHERE runs.n {IN_LIST} GROUP BY runs.n, kind
                ) JOIN step_kinds ON step_kinds.id = kind
                WHERE server IS NOT NULL GROUP BY run, server ORDER BY min(first)"""
    servers = defaultdict(list)
    for run, server in db.execute(query, (json_list(runs),)):
        servers[run].append(server)
    return servers


def sessions_that_worked(db: Connection, runs: list[int]) -> set[int]:
    """The sessions of a tap or the gateway in which a call succeeded, and no connect or discovery failed."""
    query = f"""SELECT n FROM (
                    SELECT runs.n FROM runs CROSS JOIN run_steps ON {IS_STEP_OF_RUN}
                    CROSS JOIN step_kinds AS kinds ON kinds.id = kind WHERE runs.n {IN_LIST} GROUP BY runs.n
                    HAVING max(phase = 'call' AND kinds.status = 'ok')
                        AND NOT max(phase IN ('connect', 'discover') AND kinds.status = 'error')
                ) AS worked
                WHERE EXISTS (
                    SELECT 1 FROM reports CROSS JOIN origins ON origins.n = origin
                    WHERE run = worked.n AND service IN (?, ?)
                )"""
    return {run for (run,) in db.execute(query, (json_list(runs), TAP_SERVICE, GATEWAY_SERVICE))}


def totals(db: Connection) -> tuple[int, int]:
    """How many runs and how many spans are stored."""
    runs, spans = db.execute("SELECT runs, spans FROM totals").fetchone()
    return runs, spans


def identity(db: Connection) -> tuple[str, int]:
    """The database's random id, and how many commits it has had."""
    database_id, commits = db.execute("SELECT database_id, commits FROM totals").fetchone()
    return database_id, commits


def _select_runs_of_traces(id_condition: str) -> str:
    # Each of the two indexes by trace is partial, so it takes two selects.
    select = f"SELECT run FROM reports WHERE trace IN (SELECT n FROM traces WHERE id {id_condition})"
    return f"{select} AND has_run_id UNION ALL {select} AND NOT has_run_id"
