"""Decides which run each span belongs to, and moves stored spans when a late span changes the answer.

A span is *owned* if it or a span above it has a Crux run id. The rest are *loose*. They belong to the run of their
trace's *leader*, which is the trace itself unless `runs.joining` has joined it to another.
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
        self._owned_by_trace: dict[str, list[Report]] = defaultdict(list)
        self._loose_by_trace: dict[str, list[Report]] = defaultdict(list)

        self._group_by_trace(reports)
        self._traces = traces.find_or_add(db, self._owned_by_trace | self._loose_by_trace)
        for trace, stored in self._traces.items():
            has_loose = trace in self._loose_by_trace or stored.loose_run is not None
            if has_loose and (trace in self._owned_by_trace or stored.has_owned):
                self._adopt_loose_spans(trace)
        if self._loose_by_trace:
            self._move_stored_spans(self._join_traces())
            for trace, run_id in self._find_run_ids(self._loose_by_trace).items():
                self.arrivals[run_id] += self._loose_by_trace[trace]
        self._load_runs(self.arrivals)

        self.trace_numbers = {trace: stored.n for trace, stored in self._traces.items()}
        # The Python `id` of each arriving report that is loose.
        self.loose = {id(report) for loose in self._loose_by_trace.values() for report in loose}

    def _group_by_trace(self, reports: list[Report]) -> None:
        for (run_id, trace), group in groupby(reports, attrgetter("run_id", "span.trace_id")):
            if run_id:
                owned = list(group)
                self.arrivals[run_id] += owned
                self._owned_by_trace[trace] += owned
            else:
                self._loose_by_trace[trace] += group

    def _adopt_loose_spans(self, trace: str) -> None:
        """Gives each loose span to the run of an owned span above it, whichever of the two came first."""
        stored = self._traces[trace]
        loose_by_parent: dict[str, list[Report]] = defaultdict(list)
        for report in self._loose_by_trace.pop(trace, ()):
            loose_by_parent[report.span.parent_id or ""].append(report)

        owned_ids_by_run: dict[str, list[str]] = defaultdict(list)
        for report in self._owned_by_trace.get(trace, ()):
            owned_ids_by_run[report.run_id or ""].append(report.span.span_id)
        for span_id, run in traces.runs_of_owned(self._db, stored.n, loose_by_parent).items():
            owned_ids_by_run[self._run_id(run)].append(span_id)

        for run_id, parent_ids in sorted(owned_ids_by_run.items()):
            # Each round adopts one generation of children, both those that arrive and those that are stored.
            while parent_ids:
                arriving = [report for parent_id in parent_ids for report in loose_by_parent.pop(parent_id, ())]
                self.arrivals[run_id] += arriving
                moved_ids = []
                if stored.loose_run is not None:
                    moved_ids = traces.adopt_children(self._db, stored.n, parent_ids, self._run_number(run_id))
                    if moved_ids:
                        self.rearranged |= {self._run_id(stored.loose_run), run_id}
                parent_ids = [*moved_ids, *(report.span.span_id for report in arriving)]

        if loose_by_parent:
            self._loose_by_trace[trace] = [report for children in loose_by_parent.values() for report in children]

    def _join_traces(self) -> set[str]:
        """Chooses leaders anew around the traces that arrived. Returns the traces whose leader changed."""
        changed: set[str] = set()
        for process, by_trace in self._summarize_traces().items():
            for earlier in traces.stored_cues(self._db, process, by_trace):
                by_trace[earlier.trace_id].merge(earlier)
            summaries = list(by_trace.values())
            traces.save_cues(self._db, process, summaries)
            first = min(summary.start for summary in summaries)
            # The requests that an agent's tools sent lie anywhere up to the agent's end.
            last = max(summary.end if summary.tool_spans else summary.start for summary in summaries)
            changed |= self._join_traces_between(process, first, last)
        return changed

    def _summarize_traces(self) -> dict[str, dict[str, TraceSummary]]:
        """What the arriving loose spans say about MCP requests, by process and then by trace."""
        summaries: dict[str, dict[str, TraceSummary]] = defaultdict(dict)
        for trace, reports in self._loose_by_trace.items():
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

    def _join_traces_between(self, process: str, first: int, last: int) -> set[str]:
        """A late trace can move the cuts between later runs, so this goes on past `last` until nothing changes."""
        changed: set[str] = set()
        while True:
            nearby = traces.cues_around(self._db, process, first, last)
            sizes = traces.sizes_before(self._db, process, nearby)
            earlier_leaders = traces.stored_cues(self._db, process, sizes) if sizes else []
            leaders = choose_leaders(nearby, since=first, earlier_sizes=sizes, earlier_leaders=earlier_leaders)
            traces.set_leaders(self._db, leaders)
            changed |= leaders.keys()
            later = [summary for summary, _ in nearby if summary.start > last]
            if len(later) < traces.NEIGHBOURS or leaders.keys().isdisjoint(summary.trace_id for summary in later):
                return changed
            first = last = later[-1].start

    def _move_stored_spans(self, changed: set[str]) -> None:
        """Moves the loose spans of the traces whose leader changed, and of their followers, to the leader's run."""
        if not changed:
            return
        affected = changed.union(traces.followers(self._db, changed))
        # Most of these traces are new in this batch, and have no stored span to move.
        affected -= {trace for trace, stored in self._traces.items() if stored.loose_run is None}
        if not affected:
            return
        stored_traces = traces.find(self._db, affected)
        sources = {stored.loose_run for stored in stored_traces.values()}
        source_ids = {run: self._run_id(run) for run in sources if run is not None}
        for trace, run_id in self._find_run_ids(stored_traces).items():
            stored = stored_traces[trace]
            if stored.loose_run is not None and source_ids[stored.loose_run] != run_id:
                traces.move_loose(self._db, stored.n, self._run_number(run_id))
                self.rearranged |= {source_ids[stored.loose_run], run_id}

    def _find_run_ids(self, trace_ids: Iterable[str]) -> dict[str, str]:
        """The id of the run for each trace's loose spans, which is the id of the trace's last leader."""
        run_ids = {trace: trace for trace in trace_ids}
        for _ in range(_LONGEST_CHAIN):
            leaders = traces.leaders(self._db, set(run_ids.values()))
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
