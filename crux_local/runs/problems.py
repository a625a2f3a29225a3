"""Everything that went wrong in a run, and which of it ended the run.

An exception fails every span that it passes through. Those spans are one problem, found at the innermost of them.
"""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec import Struct

from crux_local.runs.diagnosis import TOOL_PROBLEMS, Cause, Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.spans import ErrorInfo
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node

# Our runtime raises this when a server cannot be made ready, even if no step failed.
_SOURCE_ERROR = "SourceError"
_CANCELLATIONS = ("CancelledError", "KeyboardInterrupt")
# Nothing can go on after a failure in one of these, so it is raised, and often wrapped in another class.
_RAISING_PHASES = ("connect", "discover", "approval")


class Problem(Struct):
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
    def is_stop(self) -> bool:
        return self.step is not None and self.step.status in ("blocked", "denied")


def _problem(node: Node, step: Step | None = None, diagnosis: Diagnosis | None = None) -> Problem:
    clue = node.span.clue or ErrorInfo()
    evidence = diagnosis.evidence if diagnosis else clue.evidence
    exception = str(evidence.get("exception", "")).rpartition(".")[2] or None
    http_status, rpc_code = evidence.get("http_status"), evidence.get("rpc_code")
    return Problem(
        node=node,
        step=step,
        end=(step.end or step.start) if step else (node.span.end or node.start),
        diagnosis=diagnosis,
        cause=diagnosis.cause if diagnosis else clue.cause,
        exception=exception,
        http_status=http_status if isinstance(http_status, int) else None,
        rpc_code=rpc_code if isinstance(rpc_code, int) else None,
        is_cancellation=exception in _CANCELLATIONS or clue.evidence.get("stage") == "cancelled",
        is_model_call=node.span.model is not None,
    )


def _of_steps(run: Run) -> Iterator[Problem]:
    last_success = {
        (step.phase, step.server, step.tool): step.start
        for step in run.steps
        if step.status == "ok" and step.fact.status != "pending"
    }
    blocked_by_policy = {id(step.node) for step in run.steps if step.phase == "policy" and step.status == "blocked"}
    for step in run.steps:
        if step.failed:
            problem = _problem(step.node, step, step.diagnosis)
            # With neither a server nor a tool, the success could be another server's.
            if step.server or step.tool:
                problem.recovered = last_success.get((step.phase, step.server, step.tool), -1) >= problem.end
            yield problem
        elif step.status in ("blocked", "denied") and not (step.phase == "call" and id(step.node) in blocked_by_policy):
            yield _problem(step.node, step, step.diagnosis)


def _unusable_tool(run: Run) -> Problem | None:
    for step in run.steps:
        for warning in step.fact.warnings:
            if warning.cause in TOOL_PROBLEMS:
                return _problem(step.node, step, warning)
    return None


class _CallTimes:
    """When the run began each of its tool calls and model calls."""

    def __init__(self, run: Run) -> None:
        models = [node for node in run.nodes if node.span.model]
        calls = [step for step in run.steps if step.phase == "call"]
        self._starts = sorted([node.start for node in models] + [step.start for step in calls])
        self.last_model_success = max((node.start for node in models if node.span.status != "error"), default=-1)

    def began_between(self, after: int, until: int) -> bool:
        following = bisect_left(self._starts, after + 1)
        return following < len(self._starts) and self._starts[following] <= until


def _is_same_error(outer: Problem, inner: Problem) -> bool:
    """Whether a span failed because of the problem under it, given that it did nothing more in between."""
    if inner.step and inner.step.phase == "call" and inner.step.fact.diagnosis:
        return False  # only our runtime sends a diagnosis, and it returns a failed call to the app as a result
    if outer.exception is None:
        return not inner.is_stop
    if inner.step and inner.step.phase in _RAISING_PHASES and not inner.is_stop:
        return not inner.recovered
    if outer.exception.lower() == "mcperror" and inner.rpc_code is not None:
        return True  # the official SDKs raise this for an error reply, and leave the code out of its message
    return (
        outer.exception == inner.exception
        or (outer.http_status is not None and outer.http_status == inner.http_status)
        or (outer.rpc_code is not None and outer.rpc_code == inner.rpc_code)
    )


def _likelier_raised(one: Problem | None, other: Problem) -> Problem:
    """The later of two, but an exception cancels the work beside it and is followed by cleanup."""

    def rank(problem: Problem) -> tuple[bool, int]:
        is_aftermath = problem.is_cancellation or (problem.step is not None and problem.step.phase == "cleanup")
        return not is_aftermath, problem.end

    return other if one is None or rank(other) > rank(one) else one


def _within_problem_steps(run: Run, of_steps: list[Problem]) -> set[int]:
    """The `id` of every node under a step that went wrong. What failed there is already in its diagnosis."""
    within = {id(problem.node) for problem in of_steps if problem.step and problem.step.fact.at is None}
    for node in run.nodes:
        if id(node.parent) in within:
            within.add(id(node))
    return within


def _of_other_spans(run: Run, of_steps: list[Problem], work: _CallTimes) -> Iterator[Problem]:
    """It also marks, among these and `of_steps`, whatever was passed up to a root."""
    failed = set(map(id, run.other_failures)) - _within_problem_steps(run, of_steps)
    # For each node, the problem in or under it that is likeliest to have been raised out of it.
    raised: dict[int, Problem] = {}
    for problem in of_steps:
        raised[id(problem.node)] = _likelier_raised(raised.get(id(problem.node)), problem)
    for node in reversed(run.nodes):  # children before their parents
        problem_here = raised.get(id(node))
        if id(node) in failed:
            outer, inner = _problem(node), problem_here
            if inner and not work.began_between(inner.end, outer.end) and _is_same_error(outer, inner):
                problem_here = inner
                inner.exception = inner.exception or outer.exception
                inner.http_status = inner.http_status or outer.http_status
                inner.is_model_call = inner.is_model_call or outer.is_model_call
            else:
                problem_here = (_unusable_tool(run) if outer.exception == _SOURCE_ERROR else None) or outer
                yield problem_here
            if node.span.is_root:
                problem_here.ended_run, problem_here.ended_with = True, outer.exception
        if problem_here and node.parent:
            raised[id(node.parent)] = _likelier_raised(raised.get(id(node.parent)), problem_here)


def find_problems(run: Run) -> list[Problem]:
    """The one that matters most comes first: what ended the run, if anything did. The rest are in order of time."""
    work = _CallTimes(run)
    problems = list(_of_steps(run))
    if run.other_failures:
        problems += list(_of_other_spans(run, problems, work))
    for problem in problems:
        if problem.ended_run:
            problem.recovered = False
        elif problem.is_model_call and problem.step is None:
            problem.recovered = work.last_model_success >= problem.end

    def importance(problem: Problem) -> int:
        if problem.ended_run:
            return 0
        # Some senders end their root as OK whatever happened.
        if (problem.is_model_call or problem.is_cancellation) and not work.began_between(problem.end, run.end):
            return 1
        if problem.recovered:
            return 5
        if problem.is_stop:
            return 4
        return 2 if problem.step else 3

    problems.sort(key=lambda problem: problem.end)
    if problems:
        first = min(range(len(problems)), key=lambda n: importance(problems[n]))
        problems.insert(0, problems.pop(first))
    return problems
