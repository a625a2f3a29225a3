"""The one thing to know about a run, put into words from the fields of its steps and spans.

A headline is stored and exported, so it never holds captured text.
"""

import textwrap
from http import HTTPStatus

from msgspec import Struct

from crux_local.runs import approvals
from crux_local.runs.causes import diagnose
from crux_local.runs.problems import Problem, find_problems
from crux_local.runs.run import SILENCE_MINUTES, Run
from crux_local.runs.spans import ErrorInfo, server_name
from crux_local.runs.step_status import is_pause
from crux_local.runs.steps import LOST_CONNECTION, TOOL_ERROR, Step
from crux_local.runs.tree import Node
from crux_local.runs.vocabulary import CONNECTION_LOST_STAGE

_HTTP_PHRASES = {status.value: status.phrase for status in HTTPStatus}
WENT_SILENT = f"The run never reported its end, and has been silent for over {SILENCE_MINUTES} minutes"
_LONGEST_REASON = 240
_COULD_NOT = {
    "connect": "could not connect",
    "discover": "could not list its tools",
    "cleanup": "did not close cleanly",
}
# The advice for other causes is about an MCP server, which a span that is no step has nothing to do with.
_HTTP_FIXES = {
    401: "Check the API key or token that this request was sent with.",
    403: "Check that the credential is allowed to make this request.",
    429: "Wait and try again, or check the rate limit and quota of the account.",
}
_IF_UNKNOWN = {
    "connect": "This sender marks neither a good handshake nor an unreachable server, and no request has followed yet. "
    "`crux discover` shows whether the server can be reached.",
    "call": "Read the server's own log for this moment. It may have died during the call, or never have received it.",
}
_IF_LAST_WITHOUT_RESULT = (
    "The agent stopped after it, so it may be waiting for a person. "
    "With `ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN=1`, Google ADK's spans say whether it is."
)
_MISSED_BY_SENDER = {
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


def _who(step: Step) -> str:
    return server_name(step.server) if step.server else "An unnamed server"


def _stop(step: Step) -> str:
    if step.diagnosis and step.diagnosis.cause == "drift":
        return step.diagnosis.summary
    what = (
        "was denied approval" if step.status == "denied" else f"was blocked by {step.details.get('policy', 'a policy')}"
    )
    reason = step.diagnosis.summary if step.diagnosis else step.details.get("reason", "")
    reason = textwrap.shorten(reason, _LONGEST_REASON, placeholder="…").rstrip(".")
    return f"{step.tool or _who(step)} {what}" + (f": {reason}" if reason else "")


def _failed_step(problem: Problem, step: Step) -> str:
    summary = problem.diagnosis.summary if problem.diagnosis else "no cause was reported"
    if not step.failed:
        return f"{_who(step)} offered a tool that cannot be used: {summary}"
    if step.phase == "approval":
        return f"The approval for {step.tool or 'a call'} was invalid: {summary}"
    if step.phase == "policy":
        return f"A check on {step.tool or 'a call'} failed: {summary}"
    if step.details.get("stage") == CONNECTION_LOST_STAGE:
        return f"{_who(step)} was connected, but {summary}"
    if step.phase in _COULD_NOT:
        return f"{_who(step)} {_COULD_NOT[step.phase]}: {summary}"
    return f"{step.tool or 'A call'} failed: {summary}"


def _failed_span(problem: Problem) -> str:
    span = problem.node.span
    subject = span.name or "A span"
    if problem.is_cancellation:
        return f"{'The run' if span.is_root else subject} was cancelled"
    if span.is_root:
        text = f"The run ended with {problem.exception or 'an error'}"
    else:
        text = f"{subject} failed with {problem.exception}" if problem.exception else f"{subject} failed"
    if problem.http_status:
        status = f"HTTP {problem.http_status} {_HTTP_PHRASES.get(problem.http_status, '')}"
        return f"{text} ({status.strip()})"
    if problem.cause != "unknown":
        return f"{text}: {diagnose('connect', ErrorInfo(problem.cause)).summary}"
    return f"{text} (JSON-RPC {problem.rpc_code})" if problem.rpc_code else text


def describe_problem(problem: Problem) -> str:
    """A sentence without its full stop."""
    if problem.step is None:
        return _failed_span(problem)
    return _stop(problem.step) if problem.is_stop else _failed_step(problem, problem.step)


def _fix(problem: Problem) -> str | None:
    if problem.diagnosis:
        return problem.diagnosis.fix
    if problem.cause == "name_collision":
        return diagnose("connect", ErrorInfo(problem.cause)).fix
    return _HTTP_FIXES.get(problem.http_status or 0)


def _of_problems(run: Run, problems: list[Problem]) -> Verdict:
    first = problems[0]
    headline = describe_problem(first)
    if first.recovered:
        headline += ". A later attempt succeeded, so the run recovered"
    elif first.step and first.step.status == "denied":
        answers = [step for step in run.steps if step.phase == "approval" and step.fact.status in ("ok", "denied")]
        if len(answers) > 1:
            denied = sum(step.status == "denied" for step in answers)
            headline = f"{denied:,} of {len(answers):,} requests for approval {'was' if denied == 1 else 'were'} denied"
            tools = dict.fromkeys(step.tool or "a call" for step in answers if step.status == "denied")
            headline += f": {textwrap.shorten(', '.join(tools), _LONGEST_REASON, placeholder=' …')}"
    return Verdict(headline, _fix(first), first.step, first.node, problems)


def _paused(run: Run) -> Verdict | None:
    """A framework resumes in a new trace, which does not say what it is the answer to."""
    call = next((step for step in run.steps if step.is_framework_call and step.status == "pending"), None)
    if call:
        return Verdict(f"The run paused for a person at {call.tool}", step=call, node=call.node)
    node = max(filter(is_pause, run.nodes), key=lambda node: node.depth, default=None)
    if node is None:
        return None
    return Verdict("The run paused for a person" + (f" at {node.span.name}" if node.parent else ""), node=node)


def _suspended(run: Run) -> Verdict:
    """A run does not know how it was answered later. `runs.approvals.describe_requests` has the words for that."""
    requests = [step for step in run.steps if step.phase == "approval" and step.status == "pending"]
    if not requests:
        return _paused(run) or Verdict(approvals.describe_requests([]))
    who = (requests[0].tool or "A call") if len(requests) == 1 else f"{len(requests):,} calls"
    return Verdict(f"{who} asked for approval", step=requests[0], node=requests[0].node)


def steps_in_flight(run: Run) -> list[Step]:
    """Oldest first, since the step that has waited longest is the one that may be hung."""
    return [step for step in run.steps if step.status == "running" and step.phase in ("connect", "discover", "call")]


def describe_unanswered(step: Step) -> str:
    return f"{step.tool or _who(step)} has not answered yet"


def _running(run: Run) -> Verdict:
    waiting = steps_in_flight(run)
    if not waiting:
        return Verdict("The run has not ended yet")
    return Verdict(describe_unanswered(waiting[0]), step=waiting[0], node=waiting[0].node)


def _incomplete(run: Run) -> Verdict:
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
    advice = _IF_UNKNOWN.get(step.phase) if step.tool_kind == "mcp" else _IF_LAST_WITHOUT_RESULT
    return Verdict(f"The outcome of a {what} was not reported", advice, step, step.node)


def _all_went_well(run: Run) -> Verdict:
    if not run.steps:
        return Verdict("Nothing failed. No MCP activity was reported")
    calls = [step for step in run.steps if step.phase == "call"]
    servers = {step.server for step in calls if step.server}
    unconfirmed = next((step for step in calls if step.is_unconfirmed), None)
    headline = "No failure was reported" if unconfirmed else "Nothing failed"
    if calls:
        headline += f" in {len(calls):,} call{'' if len(calls) == 1 else 's'}"
    if len(servers) > 1:
        headline += f" to {len(servers)} servers"
    if unconfirmed:
        missed = _MISSED_BY_SENDER.get(unconfirmed.details["unreported"], "every failure")
        headline += f". These spans would not show {missed}"
    return Verdict(headline)


def build_verdict(run: Run) -> Verdict:
    if run.status == "ok":
        return _all_went_well(run)
    problems = find_problems(run)
    if problems:
        return _of_problems(run, problems)
    if run.status == "suspended":
        return _suspended(run)
    if run.status == "running":
        return _running(run)
    if run.status == "blocked":
        return Verdict("The run was blocked")
    return _incomplete(run)
