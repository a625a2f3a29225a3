"""A run's verdict: the headline of what ended it, and the fix. Both are worded from the fields of steps and spans.

A headline is stored and exported, so it never holds captured text.
"""

import textwrap
from http import HTTPStatus

from msgspec import Struct

from crux_local.runs import advice
from crux_local.runs.diagnosis import COULD_NOT
from crux_local.runs.problems import Problem, find_problems
from crux_local.runs.run import SILENCE_MINUTES, Run
from crux_local.runs.spans import server_name
from crux_local.runs.step_status import is_pause
from crux_local.runs.steps import LOST_CONNECTION, TOOL_ERROR, Step
from crux_local.runs.tree import Node
from crux_local.runs.vocabulary import CONNECTION_LOST_STAGE, GATEWAY_SERVICE, TAP_SERVICE

WENT_SILENT = f"The run never reported its end, and has been silent for over {SILENCE_MINUTES} minutes"

_LONGEST_REASON = 240
_HTTP_PHRASES = {status.value: status.phrase for status in HTTPStatus}
# These are for a span that is no step, such as a model call. The advice for steps is about MCP servers.
_HTTP_FIXES_FOR_OTHER_SPANS = {
    401: "Check the API key or token that this request was sent with.",
    403: "Check that the credential is allowed to make this request.",
    429: advice.HTTP_STATUSES[429].fix,
}
_FIXES_FOR_UNKNOWN_OUTCOMES = {
    "connect": "This sender marks neither a good handshake nor an unreachable server, and no request has followed yet. "
    "`crux discover` shows whether the server can be reached.",
    "call": f"{advice.READ_THE_LOG} It may have died during the call, or never have received it.",
}
_FIX_FOR_LAST_CALL_WITHOUT_RESULT = (
    "The agent stopped after it, so it may be waiting for a person. "
    "With `ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN=1`, Google ADK's spans say whether it is."
)
_UNREPORTED_FAILURES = {
    LOST_CONNECTION: "a call that is cancelled or loses its server",
    TOOL_ERROR: "an error that a tool returns as its result",
}


class Verdict(Struct):
    headline: str
    fix: str | None = None
    step: Step | None = None
    node: Node | None = None
    # Everything that went wrong. If there is anything, the headline is about the first.
    problems: list[Problem] = []


def build_verdict(run: Run) -> Verdict:
    if run.status == "ok":
        return Verdict(_describe_success(run))
    problems = find_problems(run)
    if problems:
        return _verdict_for_problems(run, problems)
    if run.status == "suspended":
        return _verdict_for_suspended_run(run)
    if run.status == "running":
        return _verdict_for_running_run(run)
    if run.status == "blocked":
        return Verdict("The run was blocked")
    return _verdict_for_incomplete_run(run)


def _describe_success(run: Run) -> str:
    if not run.steps:
        return "Nothing failed. No MCP activity was reported"
    calls = [step for step in run.steps if step.phase == "call"]
    servers = {step.server for step in calls if step.server}
    unconfirmed = next((step for step in calls if step.is_unconfirmed), None)
    headline = "No failure was reported" if unconfirmed else "Nothing failed"
    if calls:
        headline += f" in {len(calls):,} call{'' if len(calls) == 1 else 's'}"
    if len(servers) > 1:
        headline += f" to {len(servers)} servers"
    if unconfirmed:
        missed = _UNREPORTED_FAILURES.get(unconfirmed.details["unreported"], "every failure")
        headline += f". These spans would not show {missed}"
    return headline


# Runs in which something went wrong.


def _verdict_for_problems(run: Run, problems: list[Problem]) -> Verdict:
    first = problems[0]
    headline = describe_problem(first)
    if first.recovered:
        headline += ". A later attempt succeeded, so the run recovered"
    elif first.step and first.step.status == "denied":
        answers = [step for step in run.steps if step.phase == "approval" and step.fact.status in ("ok", "denied")]
        if len(answers) > 1:
            headline = _describe_denials(answers)
    if run.service in (TAP_SERVICE, GATEWAY_SERVICE):
        headline += _describe_rest_of_session(run)
    return Verdict(headline, _find_fix(first), step=first.step, node=first.node, problems=problems)


def _describe_rest_of_session(run: Run) -> str:
    """An editor's session goes on after a failure, so its headline also says how much of it went well."""
    calls = [step for step in run.steps if step.phase == "call"]
    succeeded = sum(step.status == "ok" for step in calls)
    if not 0 < succeeded < len(calls):
        return ""
    return f". {succeeded:,} of the session's {len(calls):,} calls succeeded"


def _describe_denials(answers: list[Step]) -> str:
    denied = [step for step in answers if step.status == "denied"]
    tools = ", ".join(dict.fromkeys(step.tool or "a call" for step in denied))
    tools = textwrap.shorten(tools, _LONGEST_REASON, placeholder=" …")
    verb = "was" if len(denied) == 1 else "were"
    return f"{len(denied):,} of {len(answers):,} requests for approval {verb} denied: {tools}"


def _find_fix(problem: Problem) -> str | None:
    if problem.diagnosis:
        return problem.diagnosis.fix
    if problem.cause == "name_collision":
        return advice.BY_CAUSE["name_collision"].fix
    return _HTTP_FIXES_FOR_OTHER_SPANS.get(problem.http_status or 0)


def describe_problem(problem: Problem) -> str:
    """A sentence without its full stop."""
    if problem.step is None:
        return _describe_failed_span(problem)
    if problem.was_stopped:
        return _describe_stopped_step(problem.step)
    return _describe_failed_step(problem, problem.step)


def _server_label(step: Step) -> str:
    return server_name(step.server) if step.server else "An unnamed server"


def _describe_stopped_step(step: Step) -> str:
    if step.diagnosis and step.diagnosis.cause == "drift":
        return step.diagnosis.summary
    subject = step.tool or _server_label(step)
    if step.status == "denied":
        text = f"{subject} was denied approval"
    else:
        text = f"{subject} was blocked by {step.details.get('policy', 'a policy')}"
    reason = step.diagnosis.summary if step.diagnosis else step.details.get("reason", "")
    reason = textwrap.shorten(reason, _LONGEST_REASON, placeholder="…").rstrip(".")
    return f"{text}: {reason}" if reason else text


def _describe_failed_step(problem: Problem, step: Step) -> str:
    summary = problem.diagnosis.summary if problem.diagnosis else "no cause was reported"
    if not step.failed:
        return f"{_server_label(step)} offered a tool that cannot be used: {summary}"
    if step.phase == "approval":
        return f"The approval for {step.tool or 'a call'} was invalid: {summary}"
    if step.phase == "policy":
        return f"A check on {step.tool or 'a call'} failed: {summary}"
    if step.details.get("stage") == CONNECTION_LOST_STAGE:
        return f"{_server_label(step)} was connected, but {summary}"
    if step.phase in COULD_NOT:
        return f"{_server_label(step)} {COULD_NOT[step.phase]}: {summary}"
    return f"{step.tool or 'A call'} failed: {summary}"


def _describe_failed_span(problem: Problem) -> str:
    span = problem.node.span
    subject = span.name or "A span"
    if problem.is_cancellation:
        return f"{'The run' if span.is_root else subject} was cancelled"
    if span.is_root:
        text = f"The run ended with {problem.exception or 'an error'}"
    elif problem.exception:
        text = f"{subject} failed with {problem.exception}"
    else:
        text = f"{subject} failed"
    if problem.http_status:
        status = f"HTTP {problem.http_status} {_HTTP_PHRASES.get(problem.http_status, '')}"
        return f"{text} ({status.strip()})"
    if problem.cause in advice.BY_CAUSE:
        return f"{text}: {advice.BY_CAUSE[problem.cause].summary}"
    return f"{text} (JSON-RPC {problem.rpc_code})" if problem.rpc_code else text


# Runs that have not ended.


def _verdict_for_suspended_run(run: Run) -> Verdict:
    """The run does not know how it was answered later. A reader that does uses `approvals.describe_requests`."""
    requests = [step for step in run.steps if step.phase == "approval" and step.status == "pending"]
    if requests:
        first = requests[0]
        subject = (first.tool or "A call") if len(requests) == 1 else f"{len(requests):,} calls"
        return Verdict(f"{subject} asked for approval", step=first, node=first.node)

    # A framework resumes in a new trace, which does not say what it is the answer to.
    call = next((step for step in run.steps if step.is_framework_call and step.status == "pending"), None)
    if call:
        return Verdict(f"The run paused for a person at {call.tool}", step=call, node=call.node)
    pause = max(filter(is_pause, run.nodes), key=lambda node: node.depth, default=None)
    if pause:
        where = f" at {pause.span.name}" if pause.parent else ""
        return Verdict(f"The run paused for a person{where}", node=pause)
    return Verdict("The run was suspended")


def _verdict_for_running_run(run: Run) -> Verdict:
    in_flight = steps_in_flight(run)
    if not in_flight:
        return Verdict("The run has not ended yet")
    return Verdict(describe_unanswered(in_flight[0]), step=in_flight[0], node=in_flight[0].node)


def steps_in_flight(run: Run) -> list[Step]:
    """Oldest first, since the step that has waited longest is the one that may be hung."""
    return [step for step in run.steps if step.status == "running" and step.phase in ("connect", "discover", "call")]


def describe_unanswered(step: Step) -> str:
    return f"{step.tool or _server_label(step)} has not answered yet"


def _verdict_for_incomplete_run(run: Run) -> Verdict:
    if run.went_silent:
        fix = "See whether the app was killed, or exited before flushing its spans. It may also be only waiting."
        return Verdict(WENT_SILENT, fix)
    step = next((step for step in run.steps if step.status == "unknown"), None)
    if step is None and run.root is None:
        fix = "It is sent when the run ends. If the app has ended, it may have exited before flushing its spans."
        return Verdict("The root span has not arrived", fix)
    if step is None:
        return Verdict("The sender gave up waiting for the run to end")
    what = f"call to {step.tool}" if step.phase == "call" and step.tool else step.phase
    headline = f"The outcome of a {what} was not reported"
    if step.tool_kind != "mcp":
        return Verdict(headline, _FIX_FOR_LAST_CALL_WITHOUT_RESULT, step=step, node=step.node)
    return Verdict(headline, _FIXES_FOR_UNKNOWN_OUTCOMES.get(step.phase), step=step, node=step.node)
