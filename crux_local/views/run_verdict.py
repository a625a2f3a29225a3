"""The top of Run Detail: what happened, the fix, and what changed before it."""

from collections import defaultdict
from collections.abc import Container
from datetime import datetime
from itertools import islice

from msgspec import Struct

from crux_local.catalog.discoveries import INDEX_UPDATE_PREFIX, ConnectionDifference
from crux_local.runs.approvals import describe_requests, overall_state
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.problems import Problem
from crux_local.runs.steps import Step
from crux_local.runs.verdict import describe_problem, describe_unanswered
from crux_local.store import approvals, call_queries, discoveries, run_queries
from crux_local.store.discoveries import DiscoveryRow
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
_SHOWN_WARNINGS = 10


class RelatedChange(Struct):
    """A change to a tool that the run used."""

    server: str
    at: datetime
    change: ToolChange


class OtherProblem(Struct):
    """A problem that the headline is not about, with all the others that read the same."""

    text: str
    count: int
    # The key of the span in which it first happened.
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
    # The run's status or, for a suspended run, how its requests for approval now stand. An editor's session that had a
    # failure, and also calls that succeeded, is `partly_failed`.
    state: str
    fix: str | None
    recovered: bool
    step: StepView | None
    # The key of the span to look at.
    span: str | None
    # What a hook or a person gave as the reason. It is captured text.
    captured_reason: str | None = None
    # How many times the problem in the headline happened.
    occurrences: int = 1
    # Whether the headline is about a step or span whose failure went on to end the run.
    ended_run: bool = False
    # The class of the exception that did so, where the headline does not have it.
    ended_with: str | None = None
    # Whether the run is still under way, which a status such as `error` does not say.
    is_open: bool = False
    # The oldest steps in flight. In a long session the headline is often about an earlier failure.
    waiting: list[StepInFlight] = []
    waiting_left_out: int = 0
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
    # For an invalid approval where no tool is known to have changed: how the two runs' listings differ.
    differences: list[ConnectionDifference] = []
    changed_during_run: list[RelatedChange] = []
    # Whether either list of changes was cut. The rest are not counted, since each would need its diff.
    has_more_changes: bool = False
    warnings: list[Diagnosis] = []
    warnings_left_out: int = 0


def verdict_view(reader: Reader, index: RunIndex, run_number: int, steps: RunSteps) -> VerdictView:
    verdict = index.verdict
    step = verdict.step
    shown_approvals = steps.approvals.latest_views()
    view = VerdictView(
        headline=verdict.headline,
        state=index.run.status,
        fix=verdict.fix,
        recovered=False,
        is_open=index.run.is_open,
        step=steps.view(step) if step else None,
        span=verdict.node.span.key if verdict.node else None,
        waiting=[
            StepInFlight(text=describe_unanswered(each), span=each.node.span.key, since=to_datetime(each.start))
            for each in index.in_flight[:_SHOWN_PROBLEMS]
        ],
        waiting_left_out=len(index.in_flight[_SHOWN_PROBLEMS:]),
        approvals=shown_approvals,
        approvals_left_out=len(steps.approvals.latest_steps) - len(shown_approvals),
        changed_during_run=_find_changes_during_run(reader, index, steps),
    )
    if verdict.problems:
        _add_problems(view, verdict.problems)
    _add_warnings(view, index.distinct_warnings)
    if index.run.status == "error" and run_queries.sessions_that_worked(reader.db, [run_number]):
        view.state = "partly_failed"
    if index.run.status == "suspended":
        requests = approvals.requests_of_runs(reader.db, [run_number]).get(run_number)
        if requests:
            view.state = overall_state([request.outcome for request in requests])
            if not verdict.problems:
                view.headline = describe_requests(requests)
    if step and step.failed:
        _add_what_changed(view, reader, steps, step, run_number)
    for changes in (view.changes, view.changed_during_run):
        view.has_more_changes |= len(changes) > _SHOWN_CHANGES
        del changes[_SHOWN_CHANGES:]
    return view


def _add_problems(view: VerdictView, problems: list[Problem]) -> None:
    first, *rest = problems
    view.recovered = first.recovered
    view.captured_reason = first.step.fact.captured_reason if first.step else None
    if first.ended_run and not first.node.span.is_root:
        view.ended_run = True
        is_in_headline = first.step is None and first.exception == first.ended_with
        view.ended_with = None if is_in_headline else first.ended_with

    if first.step and first.step.status == "denied":
        # The headline already counts the denials.
        rest = [problem for problem in rest if not (problem.step and problem.step.status == "denied")]
    by_text = _group_problems(rest)
    repeats = by_text.pop(describe_problem(first), None)
    if repeats:
        view.occurrences += repeats.count
    others = list(by_text.values())
    view.other_problems = others[:_SHOWN_PROBLEMS]
    view.other_problems_left_out = sum(problem.count for problem in others[_SHOWN_PROBLEMS:])


def _add_warnings(view: VerdictView, warnings: list[Diagnosis]) -> None:
    """Leaves out a warning that the headline or another problem has already given."""
    said = [view.headline, *(problem.text for problem in view.other_problems)]
    unsaid = [warning for warning in warnings if not any(text.startswith(warning.summary) for text in said)]
    view.warnings = unsaid[:_SHOWN_WARNINGS]
    view.warnings_left_out = len(unsaid) - len(view.warnings)


def _group_problems(problems: list[Problem]) -> dict[str, OtherProblem]:
    by_text: dict[str, OtherProblem] = {}
    for problem in problems:
        text = describe_problem(problem)
        if text not in by_text:
            status = problem.step.status if problem.step and problem.was_stopped else "error"
            by_text[text] = OtherProblem(text=text, count=0, span=problem.node.span.key, status=status, recovered=True)
        by_text[text].count += 1
        by_text[text].recovered &= problem.recovered
    return by_text


def _add_what_changed(view: VerdictView, reader: Reader, steps: RunSteps, failed: Step, run_number: int) -> None:
    """Adds what the Catalog knows to have changed between the last time that the step worked and its failure."""
    server = steps.find_server(failed)
    if not server or not reader.knows(server):
        return
    if failed.phase in ("connect", "discover"):
        rows = [row for row in _read_discoveries(reader, run_number, server) if row.at >= failed.start]
        connection = describe_discovery(reader, server, rows[0]).connection if rows else failed.details
        view.since_it_worked = compare_with_last_success(reader, server, failed.start, connection)
        state = read_server_state(reader, server)
        view.stale_tools = state.stale_count if state.is_failing else 0
    elif failed.phase == "call" and failed.tool:
        remote = steps.find_remote_name(failed) or failed.tool
        worked = call_queries.calls_of_tool(reader.db, server, remote, 1, until=failed.start, only="ok")
        view.changes = _find_changes(reader, server, {remote}, after=worked[0].at if worked else 0, until=failed.start)
        view.tool_last_worked = to_datetime(worked[0].at) if worked else None
    elif failed.phase == "approval" and failed.tool:
        history = steps.approvals.history(failed)
        if history is None or history.request is None:
            return
        view.changes = _find_changes(reader, server, {failed.tool}, after=history.request.at, until=failed.start)
        old = _read_listing_fingerprint(reader, history.request.run, server)
        new = _read_listing_fingerprint(reader, run_number, server)
        if not view.changes and old and new and old != new:
            view.differences = [ConnectionDifference("tool list fingerprint", old, new)]


def _read_discoveries(reader: Reader, run_number: int, server: str) -> list[DiscoveryRow]:
    return [row for each, row in discoveries.in_run(reader.db, run_number) if each == server]


def _read_listing_fingerprint(reader: Reader, run_number: int, server: str) -> str | None:
    rows = _read_discoveries(reader, run_number, server)
    return reader.outcome(rows[-1].outcome).fingerprint if rows else None


def _find_changes_during_run(reader: Reader, index: RunIndex, steps: RunSteps) -> list[RelatedChange]:
    """Changes to the tools that the run called, from when it first listed or called each server's tools."""
    first_used: dict[str, int] = {}
    called_tools: dict[str, set[str]] = defaultdict(set)
    for group in index.step_groups:
        step = group[0]
        server = steps.find_server(step)
        if not server or step.phase not in ("call", "discover"):
            continue
        first_used.setdefault(server, step.start if step.phase == "call" else step.end or step.start)
        if step.tool:
            called_tools[server].add(step.tool)
    # Crux's index update for one of the run's own discoveries can be dated just after that discovery's span.
    own = {step.fact.ref for group in index.groups_in("discover") for step in group if step.fact.ref}
    changes = []
    for server, since in first_used.items():
        if reader.knows(server):
            tools = called_tools[server]
            changes += _find_changes(reader, server, tools, after=since, until=index.run.end, ignored_connects=own)
    return changes


def _find_changes(
    reader: Reader, server: str, tools: set[str], *, after: int, until: int, ignored_connects: Container[str] = ()
) -> list[RelatedChange]:
    """The latest changes, with one more than is shown, which tells that there are more."""
    found = (
        RelatedChange(reader.public_id(server), to_datetime(change.at), tool)
        for change, tool in changes_between(reader, server, tools, after, until)
        if change.discovery.attempt.removeprefix(INDEX_UPDATE_PREFIX) not in ignored_connects
    )
    return list(islice(found, _SHOWN_CHANGES + 1))
