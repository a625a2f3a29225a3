"""Tells whether an agent framework's run still waits for a person, or went on within the same trace."""

import math
from bisect import bisect_left

from crux_local.runs.causes import CONNECTION_CLOSED, diagnose
from crux_local.runs.steps import LOST_CONNECTION, Step
from crux_local.runs.tree import Node

# Where a span's own status misleads, and other spans of the run set it right.

# A client asks for the event stream straight after its handshake.
_STREAM_DELAY = 2 * 10**9


def _may_be_lost(step: Step) -> bool:
    if step.is_framework_call and step.failed:
        # The framework saw an error that the server did not send.
        return "tool_answered" not in step.details and all(node.span.status == "unset" for node in step.inner)
    return step.is_unconfirmed and step.details["unreported"] == LOST_CONNECTION


def fail_lost_calls(steps: list[Step], troubled: list[Node]) -> None:
    """The official SDK leaves a call's span unmarked when its server dies, but raises an error that others record."""
    closed = {
        id(node): node.span.clue
        for node in troubled
        if node.span.clue and node.span.clue.evidence.get("stage") == CONNECTION_CLOSED
    }
    if not closed:
        return
    passed: set[int] = set()
    # Of the requests under such a span, the last to end is the one that raised.
    requests = [step for step in steps if step.has_request]
    for step in sorted(requests, key=lambda step: step.end or step.start, reverse=True):
        node: Node | None = step.node
        while node and id(node) not in passed:
            passed.add(id(node))
            if id(node) in closed and _may_be_lost(step):
                step.status, step.diagnosis = "error", diagnose("call", closed[id(node)])
            node = node.parent


def without_declined_streams(failures: list[Node], steps: list[Step]) -> list[Node]:
    """A server may answer the optional GET with 405, which HTTP instrumentation takes for an error."""
    declined = [
        node
        for node in failures
        if node.span.clue and node.span.clue.evidence.get("http_status") == 405 and "GET" in node.span.name.split()[:2]
    ]
    if not declined:
        return failures
    handshakes = sorted(step.end or step.start for step in steps if step.phase == "connect")

    def is_near_a_handshake(node: Node) -> bool:
        first = bisect_left(handshakes, node.start - _STREAM_DELAY)
        return first < len(handshakes) and handshakes[first] <= node.start + _STREAM_DELAY

    optional = {id(node) for node in declined if is_near_a_handshake(node)}
    return [node for node in failures if id(node) not in optional]


def _work_of(node: Node) -> tuple[str, str | None]:
    facts = node.span.facts
    return node.span.name, facts[0].tool if facts else None


def is_pause(node: Node) -> bool:
    span = node.span
    return span.status == "suspended" and any(fact.layer in ("framework", "agent") for fact in span.facts or ())


def _end(node: Node) -> int:
    return node.span.end or node.start


def _has_no_result(step: Step) -> bool:
    """Some frameworks end the span of a call that waits as they would that of one that returned nothing."""
    if not step.is_framework_call or step.node.span.status == "suspended":
        return False
    return step.status == "pending" or (step.status == "unknown" and step.tool_kind != "mcp")


def _settle_calls_without_results(nodes: list[Node], steps: list[Step]) -> list[Step]:
    """The model is not asked again while a call waits. Once it is answered, the call is made again first."""
    model_starts = sorted(node.start for node in nodes if node.span.model)
    next_call_at: dict[str | None, int] = {}
    kept = []
    for step in reversed(steps):
        again_at = next_call_at.get(step.tool, 0)
        if step.phase == "call":
            next_call_at[step.tool] = step.start
        if _has_no_result(step):
            following = bisect_left(model_starts, _end(step.node))
            next_model_at = model_starts[following] if following < len(model_starts) else math.inf
            if step.status == "pending" and _end(step.node) <= again_at < next_model_at:
                continue
            if next_model_at < math.inf:
                step.status = "ok"
        kept.append(step)
    return kept[::-1]


def settle_pauses(nodes: list[Node], steps: list[Step]) -> tuple[list[Step], bool]:
    """Returns the steps without the calls that were made again after an answer, and whether the run still waits."""
    if any(map(_has_no_result, steps)):
        steps = _settle_calls_without_results(nodes, steps)
    pauses = list(filter(is_pause, nodes))
    if not pauses:
        return steps, False
    # Every framework resumes by running the paused node, tool or agent again from its start.
    latest_start: dict[tuple[str, str | None], int] = {}
    for node in nodes:
        latest_start[_work_of(node)] = max(node.start, latest_start.get(_work_of(node), 0))
    resumed = {id(node) for node in pauses if latest_start[_work_of(node)] >= max(node.start + 1, _end(node))}
    return [step for step in steps if id(step.node) not in resumed], len(resumed) < len(pauses)
