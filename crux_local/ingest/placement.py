"""Decides which run each span belongs to, and moves stored spans when a late one changes the answer.

A span is *owned* if it or a span above it has a Crux run id. The rest are *loose*: they belong to the run of their
trace, or of the trace that theirs was joined to.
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


class Placement:
    """One batch's answer: its reports by run, and the runs that gained or lost stored spans."""

    def __init__(self, db: Connection, reports: list[Report]) -> None:
        self._db = db
        self.runs: dict[str, StoredRun] = {}
        self.arrivals: dict[str, list[Report]] = defaultdict(list)
        self.rearranged: set[str] = set()
        # By trace.
        self._owned: dict[str, list[Report]] = defaultdict(list)
        self._loose: dict[str, list[Report]] = defaultdict(list)
        for (run_id, trace), group in groupby(reports, attrgetter("run_id", "span.trace_id")):
            alike = list(group)
            if run_id:
                self.arrivals[run_id] += alike
                self._owned[trace] += alike
            else:
                self._loose[trace] += alike

        self._traces = traces.find_or_add(db, self._owned | self._loose)
        self.trace_numbers = {trace: stored.n for trace, stored in self._traces.items()}
        for trace, stored in self._traces.items():
            has_loose = trace in self._loose or stored.loose_run is not None
            if has_loose and (trace in self._owned or stored.has_owned):
                self._adopt_in(trace)
        if self._loose:
            self._rehome(self._rejoin())
            for trace, home in self._homes(self._loose).items():
                self.arrivals[home] += self._loose[trace]
        # The `id` of each arriving report that is loose.
        self.loose = {id(report) for alike in self._loose.values() for report in alike}
        self._know(self.arrivals)

    def _know(self, ids: Iterable[str]) -> None:
        unknown = [run_id for run_id in ids if run_id not in self.runs]
        if unknown:
            taken = max((run.n for run in self.runs.values()), default=0)
            self.runs |= {run.id: run for run in runs.find_or_number(self._db, unknown, taken)}

    def _number_of(self, run_id: str) -> int:
        self._know([run_id])
        return self.runs[run_id].n

    def _id_of(self, n: int) -> str:
        run = runs.by_number(self._db, n)
        return self.runs.setdefault(run.id, run).id

    def _adopt_in(self, trace: str) -> None:
        """Gives loose spans to the run of an owned span above them, whichever of the two came first."""
        stored = self._traces[trace]
        children: dict[str, list[Report]] = defaultdict(list)
        for report in self._loose.pop(trace, ()):
            children[report.span.parent_id or ""].append(report)

        # The ids of owned spans whose loose children have yet to follow them, by run.
        parents: dict[str, list[str]] = defaultdict(list)
        for report in self._owned.get(trace, ()):
            parents[report.run_id or ""].append(report.span.span_id)
        for span_id, run in traces.runs_of_owned(self._db, stored.n, children).items():
            parents[self._id_of(run)].append(span_id)

        for run_id, span_ids in sorted(parents.items()):
            while span_ids:
                arriving = [report for span_id in span_ids for report in children.pop(span_id, ())]
                self.arrivals[run_id] += arriving
                moved = []
                if stored.loose_run is not None:
                    moved = traces.adopt_children(self._db, stored.n, span_ids, self._number_of(run_id))
                    self.rearranged.update([self._id_of(stored.loose_run), run_id] if moved else [])
                span_ids = [*moved, *(report.span.span_id for report in arriving)]

        if children:
            self._loose[trace] = [report for alike in children.values() for report in alike]

    def _rejoin(self) -> set[str]:
        """Joins one-request traces anew around those that arrived. Returns the traces whose leader changed."""
        cues: dict[str, dict[str, TraceSummary]] = defaultdict(dict)
        for trace, reports in self._loose.items():
            for report in reports:
                facts = report.span.facts
                cue = summarize_span(report.span, facts[0], report.detail.origin.scope) if facts else None
                if cue is None or not report.process:
                    continue
                if trace in cues[report.process]:
                    cues[report.process][trace].merge(cue)
                else:
                    cues[report.process][trace] = cue
        changed: set[str] = set()
        for process, by_trace in cues.items():
            for earlier in traces.stored_cues(self._db, process, by_trace):
                by_trace[earlier.trace_id].merge(earlier)
            traces.save_cues(self._db, process, list(by_trace.values()))
            starts = [cue.start for cue in by_trace.values()]
            # The requests that an agent's tools sent lie anywhere up to its end.
            last = max(cue.end if cue.tool_spans else cue.start for cue in by_trace.values())
            changed |= self._rejoin_between(process, min(starts), last)
        return changed

    def _rejoin_between(self, process: str, first: int, last: int) -> set[str]:
        """A late trace can move later cuts between runs, so this goes on until nothing changes."""
        changed: set[str] = set()
        while True:
            cues = traces.cues_around(self._db, process, first, last)
            sizes = traces.sizes_before(self._db, process, cues)
            earlier_leaders = traces.stored_cues(self._db, process, sizes) if sizes else []
            leaders = choose_leaders(cues, since=first, earlier_sizes=sizes, earlier_leaders=earlier_leaders)
            traces.set_leaders(self._db, leaders)
            changed |= leaders.keys()
            later = [cue for cue, _ in cues if cue.start > last]
            if len(later) < traces.NEIGHBOURS or leaders.keys().isdisjoint(cue.trace_id for cue in later):
                return changed
            first = last = later[-1].start

    def _homes(self, trace_ids: Iterable[str]) -> dict[str, str]:
        """The id of the run that holds each trace's loose spans."""
        homes = {trace: trace for trace in trace_ids}
        # A server's notification follows its handshake, which follows the client's probe: two links at most.
        for _ in range(2):
            leaders = traces.leaders(self._db, set(homes.values()))
            if not leaders:
                break
            homes = {trace: leaders.get(home, home) for trace, home in homes.items()}
        return homes

    def _rehome(self, changed: set[str]) -> None:
        if not changed:
            return
        stored = traces.find(self._db, changed.union(traces.followers(self._db, changed)))
        sources = {run: self._id_of(run) for run in {trace.loose_run for trace in stored.values()} if run is not None}
        for trace, home in self._homes(stored).items():
            run = stored[trace].loose_run
            if run is not None and sources[run] != home:
                traces.move_loose(self._db, stored[trace].n, self._number_of(home))
                self.rearranged |= {sources[run], home}
