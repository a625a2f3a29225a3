"""Decides which run each span belongs to, and moves stored spans when a late span changes the answer.

A span *has a run id* if it, or a span above it, carries a Crux run id. Any other span goes by its trace: it belongs to
the run of the trace's leader, which is the trace itself unless `runs.joining` has joined it to another.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from crux_local.runs.joining import TraceSummary, choose_leaders, summarize_span
from crux_local.runs.spans import Report
from crux_local.store import runs, traces
from crux_local.store.database import Connection
from crux_local.store.runs import StoredRun

# A server's notification follows its handshake, which follows the client's probe. No chain of leaders is longer.
_LONGEST_CHAIN = 2


class Placement:
    """Where the reports of one batch go. Making it also moves any stored spans that the batch shows to be misplaced."""

    def __init__(self, db: Connection, reports: list[Report]) -> None:
        self._db = db
        # The batch's reports, by the id of their run.
        self.arrivals: dict[str, list[Report]] = defaultdict(list)
        # The ids of the runs that gained or lost stored spans.
        self.rearranged: set[str] = set()
        # Every run in those two, by its id.
        self.runs: dict[str, StoredRun] = {}
        # The batch's reports that carry a run id, and those that have none, by trace.
        self._with_run_id: dict[str, list[Report]] = defaultdict(list)
        self._without_run_id: dict[str, list[Report]] = defaultdict(list)
        # Each leader that this batch has changed, by the trace that follows it.
        self._changed_leaders: dict[str, str] = {}

        self._group_by_trace(reports)
        self._traces = traces.find_or_add(db, self._with_run_id | self._without_run_id)
        self.trace_numbers = {trace: stored.n for trace, stored in self._traces.items()}
        # Most traces of one request each are new, and nothing need be looked up about those.
        self._new_traces = {trace for trace, stored in self._traces.items() if stored.is_new}
        for trace, stored in self._traces.items():
            some_lack_run_id = trace in self._without_run_id or stored.run is not None
            some_have_run_id = trace in self._with_run_id or stored.has_run_ids
            if some_lack_run_id and some_have_run_id:
                self._pass_run_ids_down(trace)
        if self._without_run_id:
            self._join_traces()
            self._move_stored_spans()
            for trace, run_id in self._find_run_ids(self._without_run_id).items():
                self.arrivals[run_id] += self._without_run_id[trace]
        self._load_runs(self.arrivals)

        # The Python `id` of each arriving report that has no run id.
        self.ids_without_run_id = {id(report) for group in self._without_run_id.values() for report in group}

    def _group_by_trace(self, reports: list[Report]) -> None:
        for (run_id, trace), group in groupby(reports, attrgetter("run_id", "span.trace_id")):
            if run_id:
                of_run = list(group)
                self.arrivals[run_id] += of_run
                self._with_run_id[trace] += of_run
            else:
                self._without_run_id[trace] += group

    def _pass_run_ids_down(self, trace: str) -> None:
        """Gives each span without a run id to the run of a span above it that has one, whichever came first."""
        stored = self._traces[trace]
        children_by_parent: dict[str, list[Report]] = defaultdict(list)
        for report in self._without_run_id.pop(trace, ()):
            children_by_parent[report.span.parent_id or ""].append(report)

        span_ids_by_run: dict[str, list[str]] = defaultdict(list)
        for report in self._with_run_id.get(trace, ()):
            span_ids_by_run[report.run_id or ""].append(report.span.span_id)
        for span_id, run in traces.runs_of_spans(self._db, stored.n, children_by_parent).items():
            span_ids_by_run[self._run_id(run)].append(span_id)

        for run_id, parent_ids in sorted(span_ids_by_run.items()):
            # Each round adopts one generation of children, both those that arrive and those that are stored.
            while parent_ids:
                arriving = [report for parent_id in parent_ids for report in children_by_parent.pop(parent_id, ())]
                self.arrivals[run_id] += arriving
                moved_ids = []
                if stored.run is not None:
                    moved_ids = traces.adopt_children(self._db, stored.n, parent_ids, self._run_number(run_id))
                    if moved_ids:
                        self.rearranged |= {self._run_id(stored.run), run_id}
                parent_ids = [*moved_ids, *(report.span.span_id for report in arriving)]

        if children_by_parent:
            self._without_run_id[trace] = [report for children in children_by_parent.values() for report in children]

    def _join_traces(self) -> None:
        """Chooses leaders anew around the traces that arrived."""
        for process, by_trace in self._summarize_traces().items():
            for earlier in traces.find_summaries(self._db, process, by_trace.keys() - self._new_traces):
                by_trace[earlier.trace_id].merge(earlier)
            summaries = list(by_trace.values())
            traces.save_summaries(self._db, process, summaries, self.trace_numbers)
            first = min(summary.start for summary in summaries)
            # The requests that an agent's tools sent lie anywhere up to the agent's end.
            last = max(summary.end if summary.tool_spans else summary.start for summary in summaries)
            self._join_traces_between(process, first, last)

    def _summarize_traces(self) -> dict[str, dict[str, TraceSummary]]:
        """What the arriving spans without a run id say about MCP requests, by process and then by trace."""
        summaries: dict[str, dict[str, TraceSummary]] = defaultdict(dict)
        for trace, reports in self._without_run_id.items():
            for report in reports:
                if not report.process or not report.span.facts:
                    continue
                summary = summarize_span(report.span, report.span.facts[0], report.detail.origin.scope)
                if summary is None:
                    continue
                by_trace = summaries[report.process]
                if trace in by_trace:
                    by_trace[trace].merge(summary)
                else:
                    by_trace[trace] = summary
        return summaries

    def _join_traces_between(self, process: str, first: int, last: int) -> None:
        """A late trace can move the cuts between later runs, so this goes on past `last` until nothing changes."""
        while True:
            nearby = traces.summaries_around(self._db, process, first, last)
            sizes = traces.sizes_before(self._db, process, nearby)
            earlier_leaders = traces.find_summaries(self._db, process, sizes) if sizes else []
            leaders = choose_leaders(nearby, since=first, earlier_sizes=sizes, earlier_leaders=earlier_leaders)
            traces.set_leaders(self._db, leaders)
            self._changed_leaders |= leaders
            later = [summary for summary, _ in nearby if summary.start > last]
            if len(later) < traces.NEIGHBOURS or leaders.keys().isdisjoint(summary.trace_id for summary in later):
                return
            first = last = later[-1].start

    def _move_stored_spans(self) -> None:
        """Moves the traces whose leader changed, and their followers, to the new leader's run."""
        affected = self._changed_leaders.keys() - self._new_traces
        if not affected:
            return
        affected.update(traces.followers(self._db, affected))
        stored_traces = traces.find(self._db, affected)
        sources = {stored.run for stored in stored_traces.values()}
        source_ids = {run: self._run_id(run) for run in sources if run is not None}
        for trace, run_id in self._find_run_ids(stored_traces).items():
            stored = stored_traces[trace]
            if stored.run is not None and source_ids[stored.run] != run_id:
                traces.move_to_run(self._db, stored.n, self._run_number(run_id))
                self.rearranged |= {source_ids[stored.run], run_id}

    def _find_run_ids(self, trace_ids: Iterable[str]) -> dict[str, str]:
        """The id of each trace's run, which is the id of the last in its chain of leaders."""
        run_ids = {trace: trace for trace in trace_ids}
        for _ in range(_LONGEST_CHAIN):
            leaders = traces.leaders(self._db, set(run_ids.values()) - self._new_traces) | self._changed_leaders
            if not leaders:
                break
            run_ids = {trace: leaders.get(run_id, run_id) for trace, run_id in run_ids.items()}
        return run_ids

    def _load_runs(self, run_ids: Iterable[str]) -> None:
        """Adds these runs to `runs`. A run that is not yet stored is given the next free number."""
        unknown = [run_id for run_id in run_ids if run_id not in self.runs]
        if unknown:
            highest = max((run.n for run in self.runs.values()), default=0)
            self.runs |= {run.id: run for run in runs.find_or_number(self._db, unknown, highest)}

    def _run_number(self, run_id: str) -> int:
        self._load_runs([run_id])
        return self.runs[run_id].n

    def _run_id(self, number: int) -> str:
        run = runs.by_number(self._db, number)
        return self.runs.setdefault(run.id, run).id
