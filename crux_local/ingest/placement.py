"""Decides which run each span belongs to, and moves stored spans when a late one changes the answer.

A span is *owned* if it or an ancestor has a Crux run id. The rest are *loose*: they belong to the run of
their trace, or of the trace that theirs was joined to.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from crux_local.runs.joining import Cue, cue_of, join
from crux_local.runs.spans import Report, Span
from crux_local.store import spans as stored_spans
from crux_local.store import summaries, traces
from crux_local.store.database import Connection
from crux_local.store.summaries import Stored


class Placement:
    """One batch's answer: its reports by run, and the runs that gained or lost stored spans."""

    def __init__(self, db: Connection, reports: list[Report]) -> None:
        self._db = db
        self.runs: dict[str, Stored] = {}
        self.arrivals: dict[str, list[Report]] = defaultdict(list)
        self.rearranged: set[str] = set()
        self._owned: dict[str, list[Report]] = defaultdict(list)
        self._loose: dict[str, list[Report]] = defaultdict(list)
        self._holders: set[tuple[str, bool, str]] = set()
        for (run_id, trace), [*alike] in groupby(reports, attrgetter("run_id", "span.trace_id")):
            if not run_id:
                self._loose[trace] += alike
                continue
            self.arrivals[run_id] += alike
            if trace:
                self._owned[trace] += alike
                self._holders.add((trace, False, run_id))

        self._adopt()
        if self._loose:
            self._rehome(self._rejoin())
            for trace, home in self._homes(self._loose).items():
                self.arrivals[home] += self._loose[trace]
                self._holders.add((trace, True, home))
        self._know(self.arrivals)
        traces.add(db, [(trace, int(loose), self.runs[run].n) for trace, loose, run in self._holders])

    def _know(self, ids: Iterable[str]) -> None:
        if unknown := [run_id for run_id in ids if run_id not in self.runs]:
            taken = max((run.n for run in self.runs.values()), default=0)
            self.runs |= {run.id: run for run in summaries.find_or_number(self._db, unknown, taken)}

    def _id_of(self, n: int) -> str:
        run = summaries.by_number(self._db, n)
        return self.runs.setdefault(run.id, run).id

    def _move(self, spans: list[Span], source: str, target: str) -> None:
        if spans and source != target:
            self._know([target])
            stored_spans.move(self._db, self.runs[source].n, self.runs[target].n, {span.key for span in spans})
            self.rearranged |= {source, target}

    def _stored(self, run_id: str, trace: str) -> list[Span]:
        return [span for span in stored_spans.heads(self._db, self.runs[run_id].n) if span.trace_id == trace]

    def _adopt(self) -> None:
        """Give loose spans to the run of an owned ancestor, whichever of the two came first."""
        owners: dict[str, list[int]] = defaultdict(list)
        for trace, run in traces.holders(self._db, self._loose, loose=False) if self._loose else ():
            owners[trace].append(run)
        mixed = {trace for trace in self._loose if trace in owners or trace in self._owned}
        homes = dict(traces.holders(self._db, mixed | self._owned.keys(), loose=True)) if mixed or self._owned else {}
        for trace in sorted(mixed | homes.keys()):
            self._adopt_in(trace, self._id_of(homes[trace]) if trace in homes else None, owners[trace])

    def _adopt_in(self, trace: str, home: str | None, stored_owners: list[int]) -> None:
        new = self._loose.pop(trace, [])
        old = self._stored(home, trace) if home else []
        children: dict[str | None, list[str]] = defaultdict(list)
        for span in (*old, *(report.span for report in new)):
            children[span.parent_id].append(span.span_id)
        owner_of = {report.span.span_id: report.run_id or "" for report in self._owned.get(trace, ())}
        loose_ids = {span_id for span_ids in children.values() for span_id in span_ids}
        # If the parent of a stored loose span were owned, that span would have been adopted already.
        settled = loose_ids | owner_of.keys() | {span.parent_id or "" for span in old} | {""}
        if parents := {report.span.parent_id or "" for report in new} - settled:
            for run, spans in stored_spans.heads_near(self._db, stored_owners, parents):
                found = [span.span_id for span in spans if span.span_id in parents and span.trace_id == trace]
                if found and (run_id := self._id_of(run)) != home:
                    owner_of |= dict.fromkeys(found, run_id)
        reach = [span_id for span_id in owner_of if span_id in children]
        while reach:
            parent = reach.pop()
            for child in children.pop(parent, ()):
                owner_of.setdefault(child, owner_of[parent])
                reach.append(child)

        for report in new:
            if owner := owner_of.get(report.span.span_id):
                self.arrivals[owner].append(report)
            else:
                self._loose[trace].append(report)
        adopted: dict[str, list[Span]] = defaultdict(list)
        for span in old:
            if owner := owner_of.get(span.span_id):
                adopted[owner].append(span)
        for owner, spans in adopted.items():
            self._move(spans, home or "", owner)
        if old and sum(map(len, adopted.values())) == len(old):
            traces.forget_loose(self._db, trace)

    def _rejoin(self) -> set[str]:
        """Join one-request traces anew around those that arrived. Returns the traces whose leader changed."""
        cues: dict[str, dict[str, Cue]] = defaultdict(dict)
        for trace, reports in self._loose.items():
            for report in reports:
                cue = cue_of(report.span, report.span.facts[0]) if report.span.facts else None
                if cue and report.process and (known := cues[report.process].setdefault(trace, cue)) is not cue:
                    known.merge(cue)
        changed: set[str] = set()
        for process, by_trace in cues.items():
            for earlier in traces.stored_cues(self._db, process, by_trace):
                by_trace[earlier.trace_id].merge(earlier)
            traces.save_cues(self._db, process, list(by_trace.values()))
            starts = [cue.start for cue in by_trace.values()]
            changed |= self._rejoin_between(process, min(starts), max(starts))
        return changed

    def _rejoin_between(self, process: str, first: int, last: int) -> set[str]:
        """A late trace can move every later cut between runs, so this goes on until nothing changes."""
        changed: set[str] = set()
        while True:
            cues = traces.cues_around(self._db, process, first, last)
            leaders = join(cues, first, traces.sizes_before(self._db, process, cues))
            traces.set_leaders(self._db, leaders)
            changed |= leaders.keys()
            later = [cue for cue, _ in cues if cue.start > last]
            if len(later) < traces.NEIGHBOURS or leaders.keys().isdisjoint(cue.trace_id for cue in later):
                return changed
            first = last = later[-1].start

    def _homes(self, trace_ids: Iterable[str]) -> dict[str, str]:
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
        held = traces.holders(self._db, changed.union(traces.followers(self._db, changed)), loose=True)
        homes = self._homes(trace for trace, _ in held)
        leaving: dict[int, dict[str, str]] = defaultdict(dict)
        for trace, run in held:
            leaving[run][trace] = homes[trace]
        for run, targets in leaving.items():
            source = self._id_of(run)
            by_target: dict[str, list[Span]] = defaultdict(list)
            for span in stored_spans.heads(self._db, run):
                by_target[targets.get(span.trace_id, source)].append(span)
            for target, spans in by_target.items():
                self._move(spans, source, target)
            for trace, target in targets.items():
                if target != source:
                    self._know([target])
                    traces.forget_loose(self._db, trace)
                    self._holders.add((trace, True, target))
