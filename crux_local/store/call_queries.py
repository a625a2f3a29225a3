"""Finds calls across runs, and sums them up."""

from collections import defaultdict

import msgspec
from msgspec import Struct

from crux_local.runs import vocabulary
from crux_local.store import search
from crux_local.store.database import Connection
from crux_local.store.reports import reports_of_run
from crux_local.store.search import IS_NOT_MCP, NOT_MCP
from crux_local.store.search_words import RunWords, folded
from crux_local.store.sql import Sql, all_of, are_few, json_list
from crux_local.store.steps import (
    IS_INFERRED,
    KIND_COLUMNS,
    Position,
    StepKind,
    TimeRange,
    kind_conditions,
    kinds_where,
)

# Finds a span by its id alone, and the runs that repeat a call.

_MOST_RUNS_OF_A_SPAN = 20


def runs_with_span(db: Connection, span: str) -> list[int]:
    """By the span's id or key. Ids are unique only within a trace, so there can be several."""
    select = "SELECT DISTINCT run FROM reports WHERE ? IN (span_id, key)"
    in_found_runs, values = search.condition(db, [span], "run")
    found = db.execute(f"{select} AND {in_found_runs} LIMIT {_MOST_RUNS_OF_A_SPAN}", [span, *values]).fetchall()
    not_indexed_yet = "run IN (SELECT run FROM search_queue)"
    found += db.execute(f"{select} AND {not_indexed_yet} LIMIT {_MOST_RUNS_OF_A_SPAN}", (span,))
    # A run with more words than the index takes is found only by reading every row.
    return [run for (run,) in found or db.execute(f"{select} LIMIT {_MOST_RUNS_OF_A_SPAN}", (span,))]


def repeats_of(db: Connection, span_id: str) -> list[tuple[int, str | None]]:
    """The latest runs that repeat a span of this id, each with the id that it gives for that span's run."""
    query = f"""
        SELECT run, json_extract(attributes, '$."{vocabulary.REPEATS_RUN}"') FROM reports
        WHERE json_extract(attributes, '$."{vocabulary.REPEATS_SPAN}"') = ?
            AND parent_id IS NULL AND name GLOB 'call * again'
        ORDER BY started DESC LIMIT {_MOST_RUNS_OF_A_SPAN}
    """
    return db.execute(query, (span_id,)).fetchall()


# Up to this many are fetched and sorted. More are so common that walking back in time soon meets enough of them.
_FEW_CALLS = 15_000
_FEW_RUNS = 10_000
# A search reads the calls of its runs one by one, if those runs have no more spans than this.
_SPANS_READ = 2000
# What the Calls page shows of a call's kind.
_KIND_TEXT = f"""lower(printf('%s %s %s %s %s %s %s %s', server, tool, remote_name, cause, kinds.status,
                              iif(kinds.status = 'error', 'failed', ''), iif({IS_INFERRED}, 'inferred', ''),
                              iif({IS_NOT_MCP}, '{NOT_MCP}', '')))"""
# A run that has one of these does not lend it to its calls, which may have gone well.
_OUTCOMES = ("failed", "blocked", "denied")
_FIRST_BAR = ord("0")
_decode_numbers = msgspec.json.Decoder(list[int]).decode


class CallFilter(Struct, frozen=True):
    """As a person typed it."""

    server: str = ""
    tool: str = ""
    status: str = ""
    cause: str = ""
    q: str = ""
    since: str = ""
    until: str = ""


class StoredCall(Struct, gc=False):
    started: int
    run: int
    # Its place among the run's steps.
    n: int
    span_id: str
    duration: int | None
    kind: StepKind


class KindTotals(Struct, gc=False):
    kind: StepKind
    first: int
    last: int
    # Of the calls that have ended.
    durations: list[int]
    # A character for each call: `bar_mark` of the chart's bar in which it started.
    bars: str


def bar_mark(bar: int) -> str:
    return chr(_FIRST_BAR + bar)


def _calls_that_hold(db: Connection, run: int, terms: list[str]) -> list[tuple[int, int, int]]:
    """Takes a run that has every term. One that none of its calls has is about the run, and so holds of them all."""
    query = f"""SELECT run_started, run_steps.n, span_id, {_KIND_TEXT} FROM runs
                CROSS JOIN run_steps ON run_started = runs.started AND run = runs.n
                CROSS JOIN step_kinds AS kinds ON kinds.id = kind WHERE runs.n = ? AND phase = 'call'"""
    calls = db.execute(query, (run,)).fetchall()
    reports = list(reports_of_run(db, run)) if calls else []
    keys = {span.span_id: span.key for span, _ in reports}
    wanted = {keys.get(span_id) for _, _, span_id, _ in calls}
    words: dict[str | None, RunWords] = defaultdict(RunWords)
    for span, detail in reports:
        if span.key in wanted:
            words[span.key].add_report(span, detail)
    shown = {(started, run, n): f"{words[keys.get(span_id)].text()} {kind}" for started, n, span_id, kind in calls}
    left = set(shown)
    for term in terms:
        holders = {call for call, text in shown.items() if search.holds(text, term)}
        if holders or folded(term) in _OUTCOMES:
            left &= holders
    return sorted(left)


class CallQuery:
    """The calls that match a filter and started in a time range."""

    def __init__(self, db: Connection, wanted: CallFilter, during: TimeRange) -> None:
        self._db = db
        self._of_kind = kind_conditions(server=wanted.server, tool=wanted.tool, phase="call")
        self._of_outcome = kind_conditions(outcome=wanted.status, cause=wanted.cause)
        self._of_call: list[Sql] = [("started >= ? AND started < ?", [during.since, during.until])]
        self._unindexed_range: Sql = ("+started >= ? AND +started < ?", [during.since, during.until])
        # The steps that a search leaves, where they are so few that it is quickest to start from them.
        self._found_by_search: Sql | None = None
        if wanted.q:
            self._search(search.terms(wanted.q))

    def _search(self, terms: list[str]) -> None:
        has_terms, values = search.condition(self._db, terms, "n")
        runs = self._db.execute(f"SELECT n, span_count FROM runs WHERE {has_terms} LIMIT ?", [*values, _FEW_RUNS + 1])
        span_counts = dict(runs)
        if sum(span_counts.values()) <= _SPANS_READ:
            calls = [call for run in span_counts for call in _calls_that_hold(self._db, run, terms)]
            keys = ", ".join(f"json_extract(value, '$[{place}]')" for place in range(3))
            steps = f"json_each(?) CROSS JOIN run_steps ON (run_started, run, n) = ({keys})"
            self._found_by_search = (steps, [json_list(calls)])
            return
        # With too many to read, a term holds of the calls whose tool, server or outcome has it; or else of whole runs.
        of_runs = []
        for term in terms:
            in_kind: Sql = (f"instr({_KIND_TEXT}, ?)", [folded(term)])
            if folded(term) not in _OUTCOMES and are_few(self._db, kinds_where([*self._of_kind, in_kind]), 0):
                of_runs.append(term)
            else:
                self._of_kind.append(in_kind)
        if of_runs and len(span_counts) <= _FEW_RUNS:
            start_of_run = "SELECT runs.started FROM runs WHERE runs.n = value"
            steps = f"json_each(?) CROSS JOIN run_steps ON run_started = ({start_of_run}) AND run = value"
            self._found_by_search = (steps, [json_list(span_counts)])
        elif of_runs:
            self._of_call.append(search.condition(self._db, of_runs, "+run"))

    def _rows(self, of_kind: list[Sql], *, in_order_of_time: bool) -> Sql:
        """What follows FROM."""
        kinds, kind_values = kinds_where(of_kind)
        if self._found_by_search:
            steps, found = self._found_by_search
            where, values = all_of([(f"+kind IN ({kinds})", kind_values), self._unindexed_range])
            return f"{steps} WHERE {where}", [*found, *values]
        where, values = all_of([(f"kind IN ({kinds})", kind_values), self._of_call[0]])
        by_kind = "run_steps INDEXED BY steps_by_kind WHERE"
        if in_order_of_time and not are_few(self._db, (f"SELECT 1 FROM {by_kind} {where}", values), _FEW_CALLS):
            where, values = all_of([(f"+kind IN ({kinds})", kind_values), *self._of_call])
            return f"run_steps INDEXED BY steps_by_start WHERE {where}", values
        where, values = all_of([(f"kind IN ({kinds})", kind_values), *self._of_call])
        return f"{by_kind} {where}", values

    def page(self, position: Position | None, limit: int) -> list[StoredCall]:
        """Going away from the position, or else from the newest."""
        rows, values = self._rows([*self._of_kind, *self._of_outcome], in_order_of_time=True)
        direction = "ASC" if position and position.newer else "DESC"
        if position:
            rows += f" AND (started, run, n) {'>' if position.newer else '<'} (?, ?, ?)"
            values = [*values, *position.key]
        order = f"ORDER BY started {direction}, run {direction}, n {direction}"
        query = f"""WITH page AS MATERIALIZED (SELECT run_started, run, n FROM {rows} {order} LIMIT ?)
                    SELECT started, run, n, span_id, duration, {KIND_COLUMNS}
                    FROM page CROSS JOIN run_steps USING (run_started, run, n)
                    CROSS JOIN step_kinds AS kinds ON kinds.id = kind {order}"""
        return [
            StoredCall(started, run, n, span_id, duration, StepKind(*kind))
            for started, run, n, span_id, duration, *kind in self._db.execute(query, [*values, limit])
        ]

    def extent(self) -> tuple[int, int] | None:
        """When the first call and the last one started, whatever their outcome."""
        rows, values = self._rows(self._of_kind, in_order_of_time=True)
        # A call whose span has no times starts at 0, and is not drawn.
        select = f"SELECT started FROM {rows} AND started > 0 ORDER BY started"
        first, last = (self._db.execute(f"{select} {way} LIMIT 1", values).fetchone() for way in ("ASC", "DESC"))
        return (first[0], last[0]) if first else None

    def totals(self, chart_start: int, bar_width: int) -> list[KindTotals]:
        """For each kind of call, whatever its outcome."""
        rows, values = self._rows(self._of_kind, in_order_of_time=False)
        # One value for each kind comes back far quicker than a row for each call.
        query = f"""SELECT first, last, durations, bars, {KIND_COLUMNS} FROM (
                        SELECT kind, min(started) AS first, max(started) AS last,
                            json_group_array(duration) FILTER (WHERE duration IS NOT NULL) AS durations,
                            group_concat(char({_FIRST_BAR} + iif(started, (started - ?) / ?, -1)), '') AS bars
                        FROM {rows} GROUP BY kind
                    ) CROSS JOIN step_kinds AS kinds ON kinds.id = kind"""
        return [
            KindTotals(StepKind(*kind), first, last, _decode_numbers(durations), bars)
            for first, last, durations, bars, *kind in self._db.execute(query, [chart_start, bar_width, *values])
        ]
