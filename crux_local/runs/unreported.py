"""Where a span's own status misleads, and other spans of the run set it right."""

from bisect import bisect_left

from crux_local.runs.causes import CONNECTION_CLOSED, explain
from crux_local.runs.steps import LOST_CONNECTION, Step
from crux_local.runs.tree import Node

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
                step.status, step.diagnosis = "error", explain("call", closed[id(node)])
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
