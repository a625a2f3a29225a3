"""Everything that went wrong in a run, and which of it ended the run.

An exception fails every span that it passes through. Those spans are one problem, found at the innermost of them.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

from crux_local.runs.causes import exception_class
from crux_local.runs.diagnosis import TOOL_PROBLEMS, Cause, Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.spans import ErrorInfo
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node
from crux_local.runs.vocabulary import LISTING_BOUNDARY

# Our runtime raises this when a server cannot be made ready, even if no step failed.
_SOURCE_ERROR = "SourceError"
_CANCELLATIONS = ("CancelledError", "KeyboardInterrupt")
# Nothing can go on after a failure in one of these phases, so it is raised, and often wrapped in another class.
_RAISING_PHASES = ("connect", "discover", "approval")


class Problem(Struct, eq=False):
    """A step that failed or was stopped, or a failed span that is no step."""

    node: Node
    step: Step | None
    end: int
    diagnosis: Diagnosis | None = None
    cause: Cause = "unknown"
    # The class of its exception, without the module.
    exception: str | None = None
    http_status: int | None = None
    rpc_code: int | None = None
    is_cancellation: bool = False
    is_model_call: bool = False
    # Whether a later attempt at the same thing succeeded.
    recovered: bool = False
    ended_run: bool = False
    # The class of the exception as it left the root, if it ended the run.
    ended_with: str | None = None

    @property
    def was_stopped(self) -> bool:
        """Whether it is a step that a policy or a person stopped, and so no failure."""
        return self.step is not None and self.step.was_stopped


def is_about_listing(step: Step | None) -> bool:
    """Whether it is the policy step of a tool that was withheld when it was listed, with no call to it."""
    return step is not None and step.details.get("boundary") == LISTING_BOUNDARY


def find_problems(run: Run) -> list[Problem]:
    """The problem that matters most comes first: what ended the run, if anything did. The rest are in order of time."""
    calls = _CallTimes(run)
    problems = list(_find_step_problems(run))
    if run.other_failures:
        problems += _find_span_problems(run, problems, calls)
    if not problems:
        return []
    # A tool that was withheld when it was listed is also among the warnings, and matters only once it is called.
    problems = [problem for problem in problems if not is_about_listing(problem.step)] or problems[:1]
    for problem in problems:
        if problem.ended_run:
            problem.recovered = False
        elif problem.is_model_call and problem.step is None:
            problem.recovered = calls.last_model_success >= problem.end

    def rank(problem: Problem) -> int:
        """The problem with the lowest rank gets the headline."""
        if problem.ended_run:
            return 0
        # Some senders end their root as OK whatever happened, so a failure that nothing followed may have ended it.
        if (problem.is_model_call or problem.is_cancellation) and not calls.any_began_between(problem.end, run.end):
            return 1
        if problem.recovered:
            return 5
        if problem.was_stopped:
            return 4
        return 2 if problem.step else 3

    problems.sort(key=lambda problem: problem.end)
    first = min(problems, key=rank)
    problems.remove(first)
    return [first, *problems]


class _CallTimes:
    """When the run began each of its tool calls and model calls. Most runs' problems can be ranked without this."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def _starts(self) -> list[int]:
        model_starts = [node.start for node in self._run.nodes if node.span.model]
        return sorted(model_starts + [step.start for step in self._run.steps if step.phase == "call"])

    @cached_property
    def last_model_success(self) -> int:
        successes = (node for node in self._run.nodes if node.span.model and node.span.status != "error")
        return max((node.start for node in successes), default=-1)

    def any_began_between(self, after: int, until: int) -> bool:
        following = bisect_left(self._starts, after + 1)
        return following < len(self._starts) and self._starts[following] <= until


def _build_problem(node: Node, step: Step | None = None, diagnosis: Diagnosis | None = None) -> Problem:
    error = node.span.error or ErrorInfo()
    evidence = diagnosis.evidence if diagnosis else error.evidence
    exception = exception_class(evidence)
    http_status = evidence.get("http_status")
    rpc_code = evidence.get("rpc_code")
    return Problem(
        node=node,
        step=step,
        end=(step.end or step.start) if step else node.end,
        diagnosis=diagnosis,
        cause=diagnosis.cause if diagnosis else error.cause,
        exception=exception,
        http_status=http_status if isinstance(http_status, int) else None,
        rpc_code=rpc_code if isinstance(rpc_code, int) else None,
        is_cancellation=exception in _CANCELLATIONS or error.evidence.get("stage") == "cancelled",
        is_model_call=node.span.model is not None,
    )


def _find_step_problems(run: Run) -> Iterator[Problem]:
    not_ok = [step for step in run.steps if step.status != "ok"]
    if not not_ok:
        return
    last_success = {
        (step.phase, step.server, step.tool): step.start
        for step in run.steps
        if step.status == "ok" and step.fact.status != "pending"
    }
    blocked_by_policy = {step.node for step in not_ok if step.phase == "policy" and step.status == "blocked"}
    for step in not_ok:
        if step.failed:
            problem = _build_problem(step.node, step, step.diagnosis)
            # With neither a server nor a tool, the success could be another server's.
            if step.server or step.tool:
                problem.recovered = last_success.get((step.phase, step.server, step.tool), -1) >= problem.end
            yield problem
        elif step.was_stopped and not (step.phase == "call" and step.node in blocked_by_policy):
            yield _build_problem(step.node, step, step.diagnosis)


def _find_span_problems(run: Run, step_problems: list[Problem], calls: _CallTimes) -> list[Problem]:
    """The failed spans that did not merely pass on a failure under them.

    It also marks whichever problem was passed up to a root, among these and `step_problems`, as having ended the run.
    """
    failed = set(run.other_failures) - _nodes_under_failed_steps(run, step_problems)
    # For each node, the problem in or under it that is likeliest to have been raised out of it.
    raised: dict[Node, Problem] = {}
    for each in step_problems:
        raised[each.node] = _likelier_raised(raised.get(each.node), each)
    found = []
    # In reverse, children come before their parents.
    for node in reversed(run.nodes):
        problem = raised.get(node)
        if node in failed:
            own = _build_problem(node)
            if problem and not calls.any_began_between(problem.end, own.end) and _is_same_error(own, problem):
                problem.exception = problem.exception or own.exception
                problem.http_status = problem.http_status or own.http_status
                problem.is_model_call = problem.is_model_call or own.is_model_call
            else:
                unusable_tool = _find_unusable_tool(run) if own.exception == _SOURCE_ERROR else None
                problem = unusable_tool or own
                found.append(problem)
            if node.span.is_root:
                problem.ended_run = True
                problem.ended_with = own.exception
        if problem and node.parent:
            raised[node.parent] = _likelier_raised(raised.get(node.parent), problem)
    return found


def _nodes_under_failed_steps(run: Run, step_problems: list[Problem]) -> set[Node]:
    """What failed at or under a step that went wrong is already in that step's diagnosis."""
    under = {problem.node for problem in step_problems if problem.step and problem.step.fact.at is None}
    for node in run.nodes:
        if node.parent in under:
            under.add(node)
    return under


def _find_unusable_tool(run: Run) -> Problem | None:
    for step in run.steps:
        for warning in step.fact.warnings:
            if warning.cause in TOOL_PROBLEMS:
                return _build_problem(step.node, step, warning)
    return None


def _is_same_error(outer: Problem, inner: Problem) -> bool:
    """Whether a span failed because of the problem under it, given that it did nothing more in between."""
    if inner.step and inner.step.phase == "call" and inner.step.fact.diagnosis:
        # Only our runtime sends a diagnosis, and it returns a failed call to the app as a result.
        return False
    if outer.exception is None:
        return not inner.was_stopped
    if inner.step and inner.step.phase in _RAISING_PHASES and not inner.was_stopped:
        return not inner.recovered
    if outer.exception.lower() == "mcperror" and inner.rpc_code is not None:
        # The official SDKs raise this for an error reply, and leave the code out of its message.
        return True
    return (
        outer.exception == inner.exception
        or (outer.http_status is not None and outer.http_status == inner.http_status)
        or (outer.rpc_code is not None and outer.rpc_code == inner.rpc_code)
    )


def _likelier_raised(one: Problem | None, other: Problem) -> Problem:
    """The later of the two, unless it is a cancellation or a cleanup, which an earlier exception brings about."""

    def rank(problem: Problem) -> tuple[bool, int]:
        is_consequence = problem.is_cancellation or (problem.step is not None and problem.step.phase == "cleanup")
        return not is_consequence, problem.end

    return other if one is None or rank(other) > rank(one) else one
