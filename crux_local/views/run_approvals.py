"""Each request for approval that a run made or answered, followed through the other runs that had a part in it."""

from collections import defaultdict
from datetime import datetime
from functools import cached_property
from itertools import chain
from operator import attrgetter

from msgspec import Struct

from crux_local.runs.approvals import ApprovalOutcome
from crux_local.runs.diagnosis import Phase
from crux_local.runs.steps import Step
from crux_local.runs.tree import merge_details
from crux_local.store import approvals, reports, run_queries
from crux_local.store.approvals import ApprovalHistory, ApprovalRow
from crux_local.units import to_datetime
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_index import RunIndex

ANSWERS: dict[str, ApprovalOutcome] = {"ok": "approved", "denied": "denied", "invalid": "invalid"}
_SHOWN_APPROVALS = 10
_SHOWN_ATTEMPTS = 5
# How many later calls of the same tool are read to find the one that was approved.
_CALLS_SEARCHED = 100


class ApprovalEvent(Struct):
    # `asked`, `approved`, `denied`, `invalid`, or `called`.
    what: str
    at: datetime
    run: RunLink
    # The key of its span in that run.
    span: str
    # That of its step.
    status: str
    # For an invalid answer or a failed call.
    why: str | None


class ApprovalView(Struct):
    tool: str | None
    # The model's id for the call, which tells apart several requests for one tool.
    call_id: str | None
    outcome: ApprovalOutcome
    events: list[ApprovalEvent]
    # Attempts to answer that are not among the events.
    attempts_left_out: int


class RunApprovals:
    def __init__(self, reader: Reader, index: RunIndex, n: int) -> None:
        self._reader, self._n = reader, n
        self._steps = [step for step in index.run.steps if step.phase == "approval" and step.fact.ref]
        self._histories: dict[int, ApprovalHistory] = {}

    def history(self, step: Step) -> ApprovalHistory | None:
        """None for a step that is no approval, or does not say which."""
        if step.phase != "approval" or not step.fact.ref:
            return None
        if id(step) not in self._histories:
            found = approvals.history(self._reader.db, step.fact.ref, step.tool, step.start)
            self._histories[id(step)] = found or self._without_request(step)
        return self._histories[id(step)]

    def _without_request(self, step: Step) -> ApprovalHistory:
        """The run that asked was pruned or never recorded, so all that is known is this step."""
        row = ApprovalRow(self._n, step.start, step.fact.status or "unknown")
        if row.status in ANSWERS:
            return ApprovalHistory(request=None, outcome=ANSWERS[row.status], answers=[row])
        return ApprovalHistory(request=row, outcome="waiting", answers=[])

    def outcome(self, step: Step) -> ApprovalOutcome | None:
        """For an answer, what it said. For a request, what has become of it since."""
        if step.phase != "approval":
            return None
        if step.fact.status != "pending":
            return ANSWERS.get(step.fact.status or "")
        history = self.history(step)
        return history.outcome if history else "waiting"

    def is_waiting(self, tool: str | None, approval: str | None) -> bool:
        """Whether this request waits or, with no `approval`, any for this tool. One that was not reported does."""
        outcomes = self._outcomes.get((tool, approval))
        return not outcomes or "waiting" in outcomes

    @cached_property
    def _outcomes(self) -> dict[tuple[str | None, str | None], set[ApprovalOutcome | None]]:
        outcomes = defaultdict(set)
        for step in self.latest_steps():
            outcomes[step.tool, step.fact.ref].add(self.outcome(step))
            outcomes[step.tool, None].add(self.outcome(step))
        return outcomes

    def latest_steps(self) -> list[Step]:
        """One for each request: the last that this run has to say about it."""
        latest: dict[object, Step] = {}
        requests_so_far: dict[tuple[str | None, str | None], int] = {}
        for step in self._steps:
            identity = (step.fact.ref, step.tool)
            if step.fact.status == "pending":
                requests_so_far[identity] = requests_so_far.get(identity, 0) + 1
            latest[identity, requests_so_far.get(identity)] = step
        return list(latest.values())

    def views(self) -> tuple[list[ApprovalView], int]:
        """The latest few, and how many came before them."""
        steps = self.latest_steps()
        return [self._view(step) for step in steps[-_SHOWN_APPROVALS:]], max(len(steps) - _SHOWN_APPROVALS, 0)

    def _view(self, step: Step) -> ApprovalView:
        history = self.history(step)
        assert history is not None
        answers = history.answers[-_SHOWN_ATTEMPTS:]
        if history.answer is not None and history.answer not in answers:
            answers = [history.answer, *answers]
        rows = [history.request, *answers] if history.request else answers
        call_id = self._call_id(self._n, step)
        events = [event for row in rows for event in self._events(row, step, call_id)]
        return ApprovalView(step.tool, call_id, history.outcome, events, len(history.answers) - len(answers))

    def _events(self, row: ApprovalRow, approval: Step, call_id: str | None) -> list[ApprovalEvent]:
        """The request or answer, and after an approval the call that it allowed."""
        run_row = run_queries.by_numbers(self._reader.db, [row.run])[row.run]
        index = self._reader.run_index(run_row)
        wanted = (approval.fact.ref, row.at, row.status)
        found = [
            (ANSWERS.get(row.status, "asked"), step)
            for step in _steps_of(index, "approval", approval.tool)
            if (step.fact.ref, step.start, step.fact.status) == wanted
        ][:1]
        if row.status == "ok":
            later = [step for step in _steps_of(index, "call", approval.tool) if step.start >= row.at]
            for call in later[:_CALLS_SEARCHED]:
                # Where a sender gives no id, it is the tool's next call.
                if call_id is None or self._call_id(row.run, call) in (call_id, None):
                    found.append(("called", call))
                    break
        return [
            ApprovalEvent(
                what=what,
                at=to_datetime(step.start),
                run=RunLink.of(run_row),
                span=step.node.span.key,
                status=step.status,
                why=step.diagnosis.summary if step.diagnosis else None,
            )
            for what, step in found
        ]

    def _call_id(self, run: int, step: Step) -> str | None:
        detail = merge_details(list(reports.reports_of_run(self._reader.db, run, step.node.keys)))
        call_id = detail.attributes.get("crux.tool.call_id")
        return call_id if isinstance(call_id, str) else None


def _steps_of(index: RunIndex, phase: Phase, tool: str | None) -> list[Step]:
    groups = (alike for alike in index.alike.values() if alike[0].phase == phase and alike[0].tool == tool)
    return sorted(chain.from_iterable(groups), key=attrgetter("start"))
