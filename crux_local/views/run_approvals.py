"""Each request for approval that a run made or answered, followed through the other runs that had a part in it."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from operator import attrgetter

from msgspec import Struct

from crux_local.runs.approvals import ApprovalOutcome
from crux_local.runs.diagnosis import Phase
from crux_local.runs.steps import Step
from crux_local.runs.vocabulary import CALL_ID
from crux_local.store import approvals, run_queries
from crux_local.store.approvals import ApprovalHistory, ApprovalRow
from crux_local.units import to_datetime
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_index import RunIndex, read_span_detail

# What an answer said, by the status of its step.
_OUTCOME_BY_STATUS: dict[str, ApprovalOutcome] = {"ok": "approved", "denied": "denied", "invalid": "invalid"}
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
    # The status of its step.
    status: str
    # Why an answer was invalid, or a call failed.
    why: str | None


class ApprovalView(Struct):
    tool: str | None
    # The model's id for the call, which tells apart several requests for one tool.
    call_id: str | None
    outcome: ApprovalOutcome
    events: list[ApprovalEvent]
    # How many attempts to answer are not among the events.
    attempts_left_out: int


class RunApprovals:
    """The requests for approval of one run, as they stand now."""

    def __init__(self, reader: Reader, index: RunIndex, run_number: int) -> None:
        self._reader = reader
        self._run_number = run_number
        self._steps = [step for step in index.run.steps if step.phase == "approval" and step.fact.ref]
        self._histories: dict[Step, ApprovalHistory] = {}

    def history(self, step: Step) -> ApprovalHistory | None:
        """None for a step that is no approval, or that does not say which request it belongs to."""
        if step.phase != "approval" or not step.fact.ref:
            return None
        if step not in self._histories:
            found = approvals.history(self._reader.db, step.fact.ref, step.tool, step.start)
            self._histories[step] = found or self._history_from_step(step)
        return self._histories[step]

    def _history_from_step(self, step: Step) -> ApprovalHistory:
        """The run that asked was pruned or never recorded, so all that is known is this step."""
        row = ApprovalRow(self._run_number, step.start, step.fact.status or "unknown")
        if row.status in _OUTCOME_BY_STATUS:
            return ApprovalHistory(request=None, outcome=_OUTCOME_BY_STATUS[row.status], answers=[row])
        return ApprovalHistory(request=row, outcome="waiting", answers=[])

    def outcome(self, step: Step) -> ApprovalOutcome | None:
        """For an answer, what it said. For a request, what has become of it since."""
        if step.phase != "approval":
            return None
        if step.fact.status != "pending":
            return _OUTCOME_BY_STATUS.get(step.fact.status or "")
        history = self.history(step)
        return history.outcome if history else "waiting"

    def is_waiting(self, tool: str | None, approval_id: str | None) -> bool:
        """Whether that request still waits or, without an id, any request for the tool.

        A request that was not reported counts as waiting.
        """
        outcomes = self._outcomes.get((tool, approval_id))
        return not outcomes or "waiting" in outcomes

    @cached_property
    def _outcomes(self) -> dict[tuple[str | None, str | None], set[ApprovalOutcome | None]]:
        outcomes = defaultdict(set)
        for step in self.latest_steps:
            outcomes[step.tool, step.fact.ref].add(self.outcome(step))
            outcomes[step.tool, None].add(self.outcome(step))
        return outcomes

    @cached_property
    def latest_steps(self) -> list[Step]:
        """For each request, the last step that this run has about it."""
        latest: dict[object, Step] = {}
        # An id can be used again, so each further request with it is counted as another.
        times_asked: dict[tuple[str | None, str | None], int] = defaultdict(int)
        for step in self._steps:
            identity = (step.fact.ref, step.tool)
            if step.fact.status == "pending":
                times_asked[identity] += 1
            latest[identity, times_asked[identity]] = step
        return list(latest.values())

    def latest_views(self) -> list[ApprovalView]:
        return [self._view(step) for step in self.latest_steps[-_SHOWN_APPROVALS:]]

    def _view(self, step: Step) -> ApprovalView:
        history = self.history(step)
        assert history is not None
        answers = history.answers[-_SHOWN_ATTEMPTS:]
        if history.answer is not None and history.answer not in answers:
            answers = [history.answer, *answers]
        rows = [history.request, *answers] if history.request else answers
        call_id = self._read_call_id(self._run_number, step)
        return ApprovalView(
            tool=step.tool,
            call_id=call_id,
            outcome=history.outcome,
            events=[event for row in rows for event in self._events(row, step, call_id)],
            attempts_left_out=len(history.answers) - len(answers),
        )

    def _events(self, row: ApprovalRow, approval: Step, call_id: str | None) -> Iterator[ApprovalEvent]:
        """The request or the answer in this row, and after an approval the call that it allowed."""
        run_row = run_queries.by_numbers(self._reader.db, [row.run])[row.run]
        index = self._reader.run_index(run_row)
        link = RunLink.from_row(run_row)
        for step in _steps_for_tool(index, "approval", approval.tool):
            if step.fact.ref == approval.fact.ref and step.start == row.at and step.fact.status == row.status:
                yield _build_event(_OUTCOME_BY_STATUS.get(row.status, "asked"), step, link)
                break
        if row.status != "ok":
            return
        later_calls = [step for step in _steps_for_tool(index, "call", approval.tool) if step.start >= row.at]
        for call in later_calls[:_CALLS_SEARCHED]:
            # Where a sender gives no id, the approved call is the tool's next one.
            if call_id is None or self._read_call_id(row.run, call) in (call_id, None):
                yield _build_event("called", call, link)
                break

    def _read_call_id(self, run_number: int, step: Step) -> str | None:
        detail = read_span_detail(self._reader.db, run_number, step.node)
        call_id = detail.attributes.get(CALL_ID) if detail else None
        return call_id if isinstance(call_id, str) else None


def _steps_for_tool(index: RunIndex, phase: Phase, tool: str | None) -> list[Step]:
    steps = [step for group in index.groups_in(phase) if group[0].tool == tool for step in group]
    return sorted(steps, key=attrgetter("start"))


def _build_event(what: str, step: Step, run: RunLink) -> ApprovalEvent:
    return ApprovalEvent(
        what=what,
        at=to_datetime(step.start),
        run=run,
        span=step.node.span.key,
        status=step.status,
        why=step.diagnosis.summary if step.diagnosis else None,
    )
