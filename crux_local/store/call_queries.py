"""Finds calls across runs: those that the Calls page lists and sums up, a tool's latest, and the repeats of one."""

from collections import Counter
from collections.abc import Collection

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from crux_local.runs import vocabulary
from crux_local.runs.spans import REPORTED, server_name
from crux_local.store import reports, search
from crux_local.store.database import Connection
from crux_local.store.search_words import RunWords, folded
from crux_local.store.sql import END_OF_TIME, IN_LIST, all_of, has_more_rows_than, json_list
from crux_local.store.steps import (
    IS_INFERRED,
    IS_NOT_MCP,
    IS_STEP_OF_RUN,
    KIND_COLUMNS,
    NOT_MCP,
    KindFilter,
    Position,
    StepKind,
    TimeRange,
    select_kinds,
)

# Up to this many are fetched and sorted. More are so common that walking back in time soon meets enough of them.
_FEW_CALLS = 15_000
_FEW_FOUND_RUNS = 2000
# A search reads the spans of the runs that it found, if they have no more than this many.
_MOST_SPANS_READ = 2000
# Span ids are unique only within a trace, so several runs can have the same one.
_MOST_RUNS_OF_A_SPAN = 20

# What the Calls page shows of a call's kind, as text for a search to look in.
_KIND_TEXT = f"""lower(printf('%s %s %s %s %s %s %s %s', server, tool, remote_name, cause, kinds.status,
                              iif(kinds.status = 'error', 'failed', ''), iif({IS_INFERRED}, 'inferred', ''),
                              iif({IS_NOT_MCP}, '{NOT_MCP}', '')))"""
# A call is found by one of these words only if it has the word itself. A failed run can have calls that went well.
_OUTCOME_TERMS = ("failed", "blocked", "denied")

_decode_numbers = msgspec.json.Decoder(list[int]).decode


class CallFilter(Struct, frozen=True):
    """The filters of the Calls page, as a person typed them."""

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
    """What the matching calls of one kind add up to."""

    kind_id: int
    kind: StepKind
    count: int
    # How many started in each bar of the chart, by the bar's number.
    count_by_bar: Counter[int]


class ToolCallRow(Struct, gc=False):
    run: int
    at: int
    duration: int | None
    status: str
    span_id: str
    is_inferred: int


class CallQuery:
    """The calls that match a filter and started in a time range. Only `page` goes by the filter's status and cause."""

    def __init__(self, db: Connection, wanted: CallFilter, during: TimeRange) -> None:
        self._db = db
        calls = KindFilter(server=wanted.server, tool=wanted.tool, phase="call")
        with_outcome = replace(calls, outcome=wanted.status, cause=wanted.cause)
        self._kind_conditions = calls.conditions()
        self._page_conditions = with_outcome.conditions()
        self._parameters = with_outcome.parameters() | {"since": during.since, "until": during.until}

        # A search sets one of these: tables that give the few steps that it leaves, or else a condition on all steps.
        self._found_steps: str | None = None
        self._search_conditions: list[str] = []
        if wanted.q:
            self._search(search.split_terms(wanted.q))

    def page(self, position: Position | None, limit: int) -> list[StoredCall]:
        """Returns the calls in order, going away from the position, or else from the newest."""
        calls = self._from_where([*self._kind_conditions, *self._page_conditions], in_order_of_time=True)
        parameters = self._parameters | {"limit": limit}
        is_ascending = position is not None and position.newer
        if position:
            parameters["after_started"], parameters["after_run"], parameters["after_n"] = position.key
            comparison = ">" if is_ascending else "<"
            calls += f" AND (started, run, n) {comparison} (:after_started, :after_run, :after_n)"

        direction = "ASC" if is_ascending else "DESC"
        order = f"ORDER BY started {direction}, run {direction}, n {direction}"
        query = f"""WITH page AS MATERIALIZED (SELECT run_started, run, n {calls} {order} LIMIT :limit)
                    SELECT started, run, n, span_id, duration, {KIND_COLUMNS}
                    FROM page CROSS JOIN run_steps USING (run_started, run, n)
                    CROSS JOIN step_kinds AS kinds ON kinds.id = kind {order}"""
        return [
            StoredCall(started=started, run=run, n=n, span_id=span_id, duration=duration, kind=StepKind(*kind))
            for started, run, n, span_id, duration, *kind in self._db.execute(query, parameters)
        ]

    def extent(self) -> tuple[int, int] | None:
        """When the first call and the last one started."""
        # A call whose span has no times starts at 0, and is not drawn.
        select = f"SELECT started {self._from_where(self._kind_conditions, in_order_of_time=True)} AND started > 0"
        first = self._db.execute(f"{select} ORDER BY started LIMIT 1", self._parameters).fetchone()
        last = self._db.execute(f"{select} ORDER BY started DESC LIMIT 1", self._parameters).fetchone()
        return (first[0], last[0]) if first else None

    def totals(self, chart_start: int, bar_width: int) -> list[KindTotals]:
        # One JSON value for each kind comes back far quicker than a row for each call.
        query = f"""SELECT kind, bars, {KIND_COLUMNS} FROM (
                        SELECT kind, json_group_array(iif(started, (started - :chart_start) / :bar_width, -1)) AS bars
                        {self._from_where(self._kind_conditions, in_order_of_time=False)} GROUP BY kind
                    ) CROSS JOIN step_kinds AS kinds ON kinds.id = kind"""
        parameters = self._parameters | {"chart_start": chart_start, "bar_width": bar_width}
        totals = []
        for kind_id, bars_json, *kind in self._db.execute(query, parameters):
            bars = _decode_numbers(bars_json)
            totals.append(KindTotals(kind_id, StepKind(*kind), count=len(bars), count_by_bar=Counter(bars)))
        return totals

    def failure_times(self) -> dict[int, tuple[int, int]]:
        """When the first and the last call of each kind of failure started, by the kind's id."""
        failures = self._from_where([*self._kind_conditions, "status = 'error'"], in_order_of_time=False)
        rows = self._db.execute(f"SELECT kind, min(started), max(started) {failures} GROUP BY kind", self._parameters)
        return {kind_id: (first, last) for kind_id, first, last in rows}

    def durations(self, kind_ids: list[int]) -> dict[int, list[int]]:
        """The durations of the calls of these kinds that have ended, by the kind's id."""
        calls = self._from_where(["id IN (SELECT value FROM json_each(:kinds))"], in_order_of_time=False)
        query = f"SELECT kind, json_group_array(duration) {calls} AND duration IS NOT NULL GROUP BY kind"
        rows = self._db.execute(query, self._parameters | {"kinds": json_list(kind_ids)})
        return {kind_id: _decode_numbers(durations) for kind_id, durations in rows}

    def _from_where(self, conditions: list[str], *, in_order_of_time: bool) -> str:
        """The FROM and WHERE of a query for the matching calls whose kinds meet the conditions."""
        kinds = select_kinds(conditions)
        # A plus before a column keeps SQLite from choosing that column's index.
        if self._found_steps:
            return f"FROM {self._found_steps} WHERE +kind IN ({kinds}) AND +started >= :since AND +started < :until"

        in_range = "started >= :since AND started < :until"
        is_found = all_of(self._search_conditions)
        by_kind = f"FROM run_steps INDEXED BY steps_by_kind WHERE kind IN ({kinds}) AND {in_range}"
        if in_order_of_time and has_more_rows_than(self._db, _FEW_CALLS, f"SELECT 1 {by_kind}", self._parameters):
            by_start = "FROM run_steps INDEXED BY calls_by_start WHERE is_call"
            return f"{by_start} AND +kind IN ({kinds}) AND {in_range} AND {is_found}"
        return f"{by_kind} AND {is_found}"

    def _search(self, terms: list[str]) -> None:
        runs = search.find_runs(self._db, terms)
        if len(runs) <= _MOST_SPANS_READ and _count_spans(self._db, runs) <= _MOST_SPANS_READ:
            keys = [key for run in runs for key in _calls_with_terms(self._db, run, terms)]
            self._parameters["found"] = json_list(keys)
            self._found_steps = """json_each(:found) CROSS JOIN run_steps ON (run_started, run, n) = (
                json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'))"""
            return

        # With too many spans to read, a term finds the calls whose tool, server or outcome has it, or else whole runs.
        has_terms_of_runs = False
        for number, term in enumerate(terms):
            self._parameters[f"term_{number}"] = folded(term)
            kind_has_term = f"instr({_KIND_TEXT}, :term_{number})"
            kinds_with_term = select_kinds([*self._kind_conditions, kind_has_term])
            if folded(term) in _OUTCOME_TERMS or has_more_rows_than(self._db, 0, kinds_with_term, self._parameters):
                self._kind_conditions.append(kind_has_term)
            else:
                has_terms_of_runs = True

        if has_terms_of_runs and len(runs) <= _FEW_FOUND_RUNS:
            self._parameters["found"] = json_list(runs)
            self._found_steps = """json_each(:found) CROSS JOIN run_steps
                ON run_started = (SELECT runs.started FROM runs WHERE runs.n = value) AND run = value"""
        elif has_terms_of_runs:
            self._parameters["found_bitmap"] = search.to_bitmap(runs)
            self._search_conditions.append(search.is_found("run"))


def _count_spans(db: Connection, runs: Collection[int]) -> int:
    return int(db.execute(f"SELECT total(span_count) FROM runs WHERE n {IN_LIST}", (json_list(runs),)).fetchone()[0])


def _calls_with_terms(db: Connection, run: int, terms: list[str]) -> list[tuple[int, ...]]:
    """Returns the keys in `run_steps` of the calls that a search finds in a run, which has every term.

    A term that none of the run's calls has is about the run, and so holds of all its calls.
    """
    query = f"""SELECT span_id, {_KIND_TEXT}, run_started, run, run_steps.n
                FROM runs CROSS JOIN run_steps ON {IS_STEP_OF_RUN} CROSS JOIN step_kinds AS kinds ON kinds.id = kind
                WHERE runs.n = ? AND is_call"""
    calls = db.execute(query, (run,)).fetchall()
    if not calls:
        return []

    words_by_span = _words_of_spans(db, run, {span_id for span_id, *_ in calls})
    texts = {tuple(key): f"{words_by_span.get(span_id, '')} {kind_text}" for span_id, kind_text, *key in calls}
    found = set(texts)
    for term in terms:
        with_term = {key for key, text in texts.items() if search.has_term(text, term)}
        if with_term or folded(term) in _OUTCOME_TERMS:
            found &= with_term
    return sorted(found)


def _words_of_spans(db: Connection, run: int, span_ids: set[str]) -> dict[str, str]:
    """The words of each of these spans, from all of its reports. Those share a key, but not always a span id."""
    all_reports = list(reports.reports_of_run(db, run))
    keys = {span.span_id: span.key for span, _ in all_reports if span.span_id in span_ids}
    words = {key: RunWords() for key in keys.values()}
    for span, detail in all_reports:
        if span.key in words:
            words[span.key].add_report(span, detail)
    return {span_id: " ".join(words[key].words()) for span_id, key in keys.items()}


def calls_of_tool(
    db: Connection,
    server: str,
    remote_name: str,
    limit: int,
    *,
    since: int = 0,
    until: int = END_OF_TIME,
    only: str | None = None,
    gateway_names: Collection[str] = (),
) -> list[ToolCallRow]:
    """A tool's latest calls, newest first, with those that failed because it was not offered.

    `only` is a status, and `gateway_names` has what gateways call the tool.
    """
    latest = "started BETWEEN ? AND ? ORDER BY started DESC LIMIT ?"
    query = f"""SELECT id, status, {IS_INFERRED} FROM step_kinds WHERE server = ? AND remote_name = ?
                AND is_self_reported = ? AND phase = 'call' AND status = coalesce(?, status)"""
    kinds = db.execute(query, (server_name(server), remote_name, server.startswith(REPORTED), only)).fetchall()
    calls = []
    for kind, status, is_inferred in kinds:
        query = f"SELECT run, started, duration, ?, span_id, ? FROM run_steps WHERE kind = ? AND {latest}"
        calls += [ToolCallRow(*row) for row in db.execute(query, (status, is_inferred, kind, since, until, limit))]

    unoffered = []
    if only in (None, "error"):
        query = f"""SELECT run, started, NULL, 'error', (
                        SELECT span_id FROM runs JOIN run_steps ON {IS_STEP_OF_RUN}
                        WHERE runs.n = unoffered_calls.run AND run_steps.n = unoffered_calls.n
                    ), TRUE FROM unoffered_calls WHERE server = ? AND remote_name = ? AND {latest}"""
        servers_and_names = [(server, remote_name)] + [("", name) for name in gateway_names]
        for server_and_name in servers_and_names:
            unoffered += [ToolCallRow(*row) for row in db.execute(query, (*server_and_name, since, until, limit))]
    if unoffered:
        # If the Catalog once had the tool, such a call is among the inferred ones too.
        calls = list({(call.run, call.span_id): call for call in calls + unoffered}.values())
    calls.sort(key=lambda call: call.at, reverse=True)
    return calls[:limit]


def runs_with_span(db: Connection, span: str) -> list[int]:
    """Finds the runs that have a span with this id or key. No index has span ids alone, so a search narrows it down."""
    select = "SELECT DISTINCT run FROM reports WHERE ? IN (span_id, key)"
    not_indexed_yet = [run for (run,) in db.execute("SELECT run FROM search_queue")]
    likely_runs = json_list([*search.find_runs(db, [span]), *not_indexed_yet])
    rows = db.execute(f"{select} AND run {IN_LIST} LIMIT ?", (span, likely_runs, _MOST_RUNS_OF_A_SPAN)).fetchall()
    if not rows:
        # A run with more words than the index takes is found only by reading every report.
        rows = db.execute(f"{select} LIMIT ?", (span, _MOST_RUNS_OF_A_SPAN)).fetchall()
    return [run for (run,) in rows]


def find_repeating_runs(db: Connection, span_id: str) -> list[tuple[int, str | None]]:
    """The latest runs that repeat a span of this id, each with the id that it gives for that span's run."""
    query = f"""
        SELECT run, json_extract(attributes, '$."{vocabulary.REPEATS_RUN}"') FROM reports
        WHERE json_extract(attributes, '$."{vocabulary.REPEATS_SPAN}"') = ?
            AND parent_id IS NULL AND name GLOB 'call * again'
        ORDER BY started DESC LIMIT ?
    """
    return db.execute(query, (span_id, _MOST_RUNS_OF_A_SPAN)).fetchall()
