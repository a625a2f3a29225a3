"""The top of Run Detail: what happened, the fix, and what changed before it."""

from datetime import datetime
from itertools import islice

from msgspec import Struct

from crux_local.catalog.discoveries import INDEX_UPDATE_PREFIX, ConnectionDifference
from crux_local.runs.approvals import describe_requests, overall_state
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.problems import Problem
from crux_local.runs.steps import Step
from crux_local.runs.verdict import describe_problem, describe_unanswered
from crux_local.store import approvals, discoveries, run_queries
from crux_local.units import to_datetime
from crux_local.views.drift import ToolChange, changes_between
from crux_local.views.reader import Reader
from crux_local.views.run_approvals import ApprovalView
from crux_local.views.run_index import RunIndex
from crux_local.views.run_steps import RunSteps, StepView
from crux_local.views.server_state import (
    SinceItWorked,
    compare_with_last_success,
    describe_discovery,
    read_server_state,
)

_SHOWN_CHANGES = 5
_SHOWN_PROBLEMS = 5


class RelatedChange(Struct):
    server: str
    at: datetime
    change: ToolChange


class OtherProblem(Struct):
    text: str
    # How many times it happened. The span is that of the first.
    count: int
    span: str
    status: str
    # Whether a later attempt succeeded, each time.
    recovered: bool


class StepInFlight(Struct):
    text: str
    span: str
    since: datetime


class VerdictView(Struct):
    headline: str
    # The run's status or, for a suspended run, how its requests for approval now stand.
    state: str
    fix: str | None
    recovered: bool
    step: StepView | None
    # The key of the span to look at.
    span: str | None
    # What a hook or a person gave as the reason. It is captured text.
    captured_reason: str | None = None
    # Whether the headline is about a step or span whose failure went on to end the run.
    ended_run: bool = False
    # The class of the exception that did so, where the headline does not have it.
    ended_with: str | None = None
    # Whether the run is still under way, which a status such as `error` does not say.
    is_open: bool = False
    # The oldest steps in flight. In a long session the headline is often about an earlier failure.
    waiting: list[StepInFlight] = []
    other_problems: list[OtherProblem] = []
    other_problems_left_out: int = 0
    approvals: list[ApprovalView] = []
    approvals_left_out: int = 0
    # For a failed call: when its tool last worked, if it ever has.
    tool_last_worked: datetime | None = None
    since_it_worked: SinceItWorked | None = None
    # How many of the server's tools are stale, while it is still failing.
    stale_tools: int = 0
    # For a failed call, changes since then. For an invalid approval, changes since it was asked for.
    changes: list[RelatedChange] = []
    differences: list[ConnectionDifference] = []
    changed_during_run: list[RelatedChange] = []
    warnings: list[Diagnosis] = []


def _changes(
    reader: Reader, server: str, tools: set[str], after: int, until: int, but: frozenset[str] = frozenset()
) -> list[RelatedChange]:
    """`but` has the run's own attempts, whose index updates can be dated just after their spans."""
    found = (
        RelatedChange(reader.public_id(server), to_datetime(change.at), tool)
        for change, tool in changes_between(reader, server, tools, after, until)
        if change.observation.attempt.removeprefix(INDEX_UPDATE_PREFIX) not in but
    )
    return list(islice(found, _SHOWN_CHANGES))


def _list_fingerprint(reader: Reader, run: int, server: str) -> str | None:
    rows = [row for each, row in discoveries.of_run(reader.db, run) if each == server]
    return reader.outcome(rows[-1].outcome).fingerprint if rows else None


def _explain_step(reader: Reader, n: int, steps: RunSteps, step: Step, server: str, view: VerdictView) -> None:
    if step.phase in ("connect", "discover"):
        rows = [row for each, row in discoveries.of_run(reader.db, n) if each == server and row.at >= step.start]
        connection = describe_discovery(reader, server, rows[0]).connection if rows else step.details
        view.since_it_worked = compare_with_last_success(reader, server, step.start, connection)
        if (state := read_server_state(reader, server)).is_failing:
            view.stale_tools = state.stale_count
    elif step.phase == "call" and step.tool:
        remote = steps.remote_of(step) or step.tool
        worked = run_queries.calls(reader.db, server, remote, 1, until=step.start, only="ok")
        view.changes = _changes(reader, server, {remote}, worked[0].at if worked else 0, step.start)
        view.tool_last_worked = to_datetime(worked[0].at) if worked else None
    elif step.phase == "approval" and step.tool:
        history = steps.approvals.history(step)
        if history is None or history.request is None:
            return
        view.changes = _changes(reader, server, {step.tool}, history.request.at, step.start)
        old, new = (_list_fingerprint(reader, run, server) for run in (history.request.run, n))
        if not view.changes and old and new and old != new:
            view.differences = [ConnectionDifference("tool list fingerprint", old, new)]


def _changed_during(reader: Reader, index: RunIndex, steps: RunSteps) -> list[RelatedChange]:
    since: dict[str, int] = {}
    called: dict[str, set[str]] = {}
    for step in (alike[0] for alike in index.alike.values()):
        server = steps.server_of(step)
        if server and step.phase in ("call", "discover"):
            since.setdefault(server, step.start if step.phase == "call" else step.end or step.start)
            called.setdefault(server, set()).update([step.tool] if step.tool else [])
    discoveries = (step for alike in index.alike.values() if alike[0].phase == "discover" for step in alike)
    own = frozenset(step.fact.ref for step in discoveries if step.fact.ref)
    return [
        change
        for server, start in since.items()
        if reader.knows(server)
        for change in _changes(reader, server, called[server], start, index.run.end, own)
    ][:_SHOWN_CHANGES]


def _other_problems(problems: list[Problem]) -> list[OtherProblem]:
    """All but the first, which the headline is about. Those that read alike are given once."""
    first = problems[0]
    found: dict[str, OtherProblem] = {}
    for problem in problems[1:]:
        if first.step and problem.step and first.step.status == problem.step.status == "denied":
            continue  # the headline counts them
        text, status = (
            describe_problem(problem),
            problem.step.status if problem.was_stopped and problem.step else "error",
        )
        alike = found.setdefault(text, OtherProblem(text, 0, problem.node.span.key, status, recovered=True))
        alike.count += 1
        alike.recovered = alike.recovered and problem.recovered
    return list(found.values())


def _add_problems(view: VerdictView, index: RunIndex) -> None:
    problems = index.verdict.problems
    first = problems[0]
    view.recovered = first.recovered
    view.captured_reason = first.step.fact.captured_reason if first.step else None
    if first.ended_run and not first.node.span.is_root:
        is_in_headline = first.step is None and first.exception == first.ended_with
        view.ended_run, view.ended_with = True, None if is_in_headline else first.ended_with
    others = _other_problems(problems)
    view.other_problems = others[:_SHOWN_PROBLEMS]
    view.other_problems_left_out = sum(problem.count for problem in others[_SHOWN_PROBLEMS:])


def verdict_view(reader: Reader, index: RunIndex, n: int, steps: RunSteps) -> VerdictView:
    found = index.verdict
    step = found.step
    view = VerdictView(
        headline=found.headline,
        state=index.run.status,
        fix=found.fix,
        recovered=False,
        is_open=index.run.is_open,
        step=steps.view(step) if step else None,
        span=found.node.span.key if found.node else None,
    )
    if found.problems:
        _add_problems(view, index)
    requests = approvals.requests_of_runs(reader.db, [n]).get(n) if index.run.status == "suspended" else None
    if requests:
        view.state = overall_state([request.outcome for request in requests])
        view.headline = view.headline if found.problems else describe_requests(requests)
    view.approvals, view.approvals_left_out = steps.approvals.views()
    if step and step.failed and (server := steps.server_of(step)) and reader.knows(server):
        _explain_step(reader, n, steps, step, server, view)
    view.changed_during_run = _changed_during(reader, index, steps)
    view.warnings = index.distinct_warnings[: 2 * _SHOWN_CHANGES]
    view.waiting = [
        StepInFlight(text=describe_unanswered(each), span=each.node.span.key, since=to_datetime(each.start))
        for each in index.in_flight[:_SHOWN_PROBLEMS]
    ]
    return view
