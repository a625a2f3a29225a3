"""Corrects the status of steps from the rest of their run, and diagnoses those that failed.

A span's own status can mislead. A call that waits for a person may look as if it returned nothing, a request stays
`pending` after it was answered, and a call whose server died may not be marked at all.
"""

import math
from bisect import bisect_left
from collections import defaultdict

from crux_local.runs.causes import CONNECTION_CLOSED, diagnose
from crux_local.runs.spans import ErrorInfo
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node

# A client asks for the event stream within this time of its handshake.
_STREAM_DELAY_NS = 2 * 10**9


# Policies and approvals in a Crux runtime.


def settle_decisions(steps: list[Step]) -> list[Step]:
    """Ties policy decisions and approvals to their calls. Returns the steps without those that are repeats."""
    call_at = {step.node: step for step in steps if step.phase == "call"}
    step_by_tool = {step.tool: step for step in steps if step.tool and step.server}
    approvals = [step for step in steps if step.phase == "approval"]
    answered_at = {step.fact.ref: step.start for step in approvals if step.status != "pending"}

    def is_answered(request: Step) -> bool:
        # An id can be used again, so an answer counts only for the requests before it.
        return request.start <= answered_at.get(request.fact.ref, -1)

    waiting_tools = {step.tool for step in approvals if step.status == "pending" and not is_answered(step)}
    kept = []
    cleanups_seen = set()
    for step in steps:
        if step.phase == "cleanup" and step.fact.at is not None:
            # Two formats can each report the same cleanup, as events of different spans.
            if (step.server, step.fact.ref) in cleanups_seen:
                continue
            cleanups_seen.add((step.server, step.fact.ref))
        elif step.phase == "policy":
            _settle_policy(step, call_at.get(step.node), waiting_tools)
        elif step.status == "pending" and is_answered(step):
            if step.phase == "call":
                # The call that follows the answer is the real one.
                continue
            step.status = "ok"
        if step.server is None and step.phase != "call" and step.tool in step_by_tool:
            known = step_by_tool[step.tool]
            step.server = known.server
            step.remote = known.remote
        kept.append(step)
    return kept


def _settle_policy(policy: Step, call: Step | None, waiting_tools: set[str | None]) -> None:
    """`call` is the call on whose span the decision is an event."""
    if not policy.tool:
        policy.tool = next((fact.tool for fact in policy.node.span.facts or () if fact.tool), None)
    if policy.status == "blocked" and call:
        call.status = "blocked"
    elif policy.status == "pending":
        still_waits = policy.tool in waiting_tools if policy.tool else bool(waiting_tools)
        if not still_waits:
            policy.status = "ok"


# Agent frameworks that pause for a person.


def is_pause(node: Node) -> bool:
    span = node.span
    return span.status == "suspended" and any(fact.layer in ("framework", "agent") for fact in span.facts or ())


def drop_resumed_pauses(nodes: list[Node], steps: list[Step], pauses: list[Node]) -> tuple[list[Step], bool]:
    """Returns the steps without the calls that were made again after an answer, and whether the run still waits."""
    # Every framework resumes by running the paused node, tool or agent again from its start.
    latest_start: dict[tuple[str, str | None], int] = defaultdict(int)
    for node in nodes:
        work = _name_and_tool(node)
        latest_start[work] = max(node.start, latest_start[work])
    resumed = {node for node in pauses if latest_start[_name_and_tool(node)] >= max(node.start + 1, node.end)}
    return [step for step in steps if step.node not in resumed], len(resumed) < len(pauses)


def _name_and_tool(node: Node) -> tuple[str, str | None]:
    facts = node.span.facts
    return node.span.name, facts[0].tool if facts else None


def settle_calls_without_results(nodes: list[Node], steps: list[Step]) -> list[Step]:
    """Some frameworks end the span of a call that waits as they would that of a call that returned nothing.

    What follows tells them apart. The model is not asked again while a call waits, and once a person has answered,
    the call is made again first. Returns the steps without the calls that were made again.
    """
    without_result = {step for step in steps if step.is_framework_call and _has_no_result(step)}
    if not without_result:
        return steps
    model_starts = sorted(node.start for node in nodes if node.span.model)
    next_call_at: dict[str | None, int] = {}
    kept = []
    for step in reversed(steps):
        called_again_at = next_call_at.get(step.tool, 0)
        if step.phase == "call":
            next_call_at[step.tool] = step.start
        if step in without_result:
            following = bisect_left(model_starts, step.node.end)
            next_model_at = model_starts[following] if following < len(model_starts) else math.inf
            if step.status == "pending" and step.node.end <= called_again_at < next_model_at:
                continue
            if next_model_at < math.inf:
                step.status = "ok"
        kept.append(step)
    return kept[::-1]


def _has_no_result(call: Step) -> bool:
    if call.node.span.status == "suspended":
        return False
    return call.status == "pending" or (call.status == "unknown" and call.tool_kind != "mcp")


# Failures.


def fail_lost_calls(steps: list[Step], not_ok: list[Node]) -> None:
    """The official SDK leaves a call's span unmarked when its server dies, but raises an error that others record."""
    closed = {
        node: node.span.error
        for node in not_ok
        if node.span.error and node.span.error.evidence.get("stage") == CONNECTION_CLOSED
    }
    if not closed:
        return
    climbed: set[Node] = set()
    # Of the requests under a span with that error, the last to end is the one that raised it.
    requests = [step for step in steps if step.has_request]
    for step in sorted(requests, key=lambda step: step.end or step.start, reverse=True):
        node: Node | None = step.node
        while node and node not in climbed:
            climbed.add(node)
            if node in closed and _may_be_lost(step):
                step.status = "error"
                step.diagnosis = diagnose("call", closed[node])
            node = node.parent


def _may_be_lost(step: Step) -> bool:
    if step.is_framework_call and step.failed:
        # The framework saw an error that the server did not send.
        return "tool_answered" not in step.details and all(node.span.status == "unset" for node in step.inner)
    return step.may_have_lost_connection


def diagnose_steps(steps: list[Step], failed_nodes: list[Node]) -> list[Node]:
    """Diagnoses each failed step from the errors in or under its spans. Returns the failed spans that are no step."""
    step_at = _index_by_node(steps) if failed_nodes else {}
    enclosing_steps: dict[Node, Step | None] = dict(step_at)
    errors: dict[Step, list[ErrorInfo]] = defaultdict(list)
    other_failures = []
    for node in failed_nodes:
        step = _find_enclosing_step(node, enclosing_steps)
        error = node.span.error
        if step and error and node is step.node:
            # A step's own span comes first. Under it may be a refused probe, or a request that the tool itself made.
            errors[step].insert(0, error)
        elif step and error:
            errors[step].append(error)
        is_probe = step is not None and step.phase == "connect"
        is_other_traffic = any(fact.layer == "chatter" for fact in node.span.facts or ())
        if node not in step_at and not is_probe and not is_other_traffic:
            other_failures.append(node)
    for step in steps:
        if step.status != "ok" and step.failed and step.diagnosis is None:
            _diagnose_step(step, errors.get(step) or [ErrorInfo()])
    return _without_declined_streams(other_failures, steps)


def _index_by_node(steps: list[Step]) -> dict[Node, Step]:
    """Each span that traced a step, in any layer. A step that is only an event has no span of its own."""
    step_at = {}
    for step in steps:
        if step.fact.at is None:
            step_at[step.node] = step
            for node in step.inner:
                step_at[node] = step
    return step_at


def _find_enclosing_step(node: Node, known: dict[Node, Step | None]) -> Step | None:
    """The nearest step at or above the node. Answers are added to `known`, so that a deep tree is climbed once."""
    path = []
    ancestor: Node | None = node
    while ancestor and ancestor not in known:
        path.append(ancestor)
        ancestor = ancestor.parent
    step = known[ancestor] if ancestor else None
    known.update(dict.fromkeys(path, step))
    return step


def _diagnose_step(step: Step, errors: list[ErrorInfo]) -> None:
    """The first error with a known cause decides. The others add the evidence that it lacks."""
    best = next((error for error in errors if error.cause != "unknown"), errors[0])
    evidence: dict[str, str | int] = {}
    for error in (*reversed(errors), best):
        evidence |= error.evidence
    if step.details.get("stage"):
        evidence["stage"] = step.details["stage"]
    cause = step.details.get("cause", "unknown") if best.cause == "unknown" else best.cause
    step.diagnosis = diagnose(
        step.phase,
        ErrorInfo(cause, evidence),
        tool_answered=bool(step.details.get("tool_answered")),
        is_mcp=step.tool_kind == "mcp",
    )


def _without_declined_streams(failures: list[Node], steps: list[Step]) -> list[Node]:
    """A server may answer the optional GET of its event stream with 405, which HTTP instrumentation calls an error."""
    declined = [node for node in failures if _is_declined_get(node)]
    if not declined:
        return failures
    handshakes = sorted(step.end or step.start for step in steps if step.phase == "connect")

    def is_near_a_handshake(node: Node) -> bool:
        first = bisect_left(handshakes, node.start - _STREAM_DELAY_NS)
        return first < len(handshakes) and handshakes[first] <= node.start + _STREAM_DELAY_NS

    streams = set(filter(is_near_a_handshake, declined))
    return [node for node in failures if node not in streams]


def _is_declined_get(node: Node) -> bool:
    error = node.span.error
    return error is not None and error.evidence.get("http_status") == 405 and "GET" in node.span.name.split()[:2]
