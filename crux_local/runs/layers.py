"""Makes one step of a request that several layers each traced: a framework, a client SDK and a server."""

import re
from collections import defaultdict
from functools import lru_cache
from operator import attrgetter

from crux_local.runs.steps import Step, ToolKind
from crux_local.runs.tree import Node

# Some tracers keep time only to the millisecond.
CLOCK_SLACK_NS = 10**6
# An agent rarely makes more calls at once, and looking further back would make long runs quadratic.
PARALLEL_CALLS = 64


def merge_layers(nodes: list[Node], steps: list[Step]) -> list[Step]:
    """Returns one step for each request. `steps` are in the order of `nodes`, with outer spans before inner ones."""
    calls = [step for step in steps if step.is_framework_call]
    if not calls:
        return _merge_nested(nodes, steps)

    listings = [fact for node in nodes for fact in node.span.facts or () if fact.names]
    mcp_tools = {name for listing in listings for name in listing.names}
    # A listing that is no step has every MCP tool, under the name by which the model calls it.
    if any(listing.phase is None for listing in listings):
        for call in calls:
            if call.tool_kind == "unknown" and call.tool not in mcp_tools:
                _set_tool_kind(call, "local")
    steps = _merge_detached(_merge_nested(nodes, steps))

    mcp_tools.update(call.tool for call in calls if call.tool and call.tool_kind == "mcp")
    requests_are_traced = any(call.has_request for call in calls)
    for call in steps:
        if not call.is_framework_call or call.has_request:
            continue
        if call.tool_kind == "unknown" and call.tool in mcp_tools:
            _set_tool_kind(call, "mcp")
        if requests_are_traced and call.status == "ok":
            if call.tool_kind == "unknown":
                _set_tool_kind(call, "local")
            elif call.tool_kind == "mcp" and "unreported" in call.details:
                # The call has no result, and no request was sent for it.
                call.status = "unknown"
    return steps


def merge_into(outer: Step, inner: Step) -> None:
    """Adds to `outer` what `inner` knows about the same request."""
    outer.inner += (inner.node, *inner.inner)
    if not outer.inferred:
        return
    # Frameworks end a failed tool's span as OK, and clients leave a good handshake's status unset.
    only_seems_to_wait = outer.status == "pending" and outer.node.span.status != "suspended"
    if inner.failed or outer.status == "unknown" or only_seems_to_wait:
        outer.status = inner.status
    outer.server = outer.server or inner.server
    outer.tool = outer.tool or inner.tool
    outer.remote = outer.remote or inner.remote or inner.tool
    details = inner.details | outer.details
    if inner.details.get("unreported") != outer.details.get("unreported"):
        # Each of the two layers would have shown the failure that the other misses.
        del details["unreported"]
    if outer.is_framework_call and inner.tool_kind == "mcp":
        details["tool_kind"] = "mcp"
    outer.details = details
    if outer.request_id is None:
        outer.request_id = inner.request_id
    if not outer.listing:
        outer.listing = inner.listing
        outer.names = inner.names


@lru_cache(maxsize=1024)
def is_name_for(offered: str, remote: str) -> bool:
    """A framework may put a prefix before a tool's name, and replace the characters that a model would refuse."""
    offered = re.sub(r"[^A-Za-z0-9]", "_", offered)
    remote = re.sub(r"[^A-Za-z0-9]", "_", remote)
    return offered == remote or offered.endswith("_" + remote)


def _set_tool_kind(step: Step, tool_kind: ToolKind) -> None:
    # The details are copied because they may still be those of the stored fact.
    step.details = step.details | {"tool_kind": tool_kind}


def _merge_nested(nodes: list[Node], steps: list[Step]) -> list[Step]:
    """Merges each step into the step above it in the tree, if the two are the same request."""
    if not any(step.node.parent for step in steps):
        return steps
    step_at = {step.node: step for step in steps if step.fact.at is None}
    # For each node, the nearest step that is at it or above it.
    nearest: dict[Node | None, Step | None] = {}
    inner_steps: dict[Step, list[Step]] = defaultdict(list)
    dropped: set[Step] = set()
    for node in nodes:
        outer = nearest.get(node.parent)
        step = step_at.get(node)
        nearest[node] = step or outer
        if step is None or outer is None:
            continue
        if not _is_same_request(outer, step):
            if step.phase == "call" and step.inferred and outer.tool_kind == "unknown":
                # A tool that calls another tool is a local function.
                _set_tool_kind(outer, "local")
        elif outer.inferred:
            inner_steps[outer].append(step)
        else:
            # A runtime's span is one step, however many requests the SDK under it sent.
            merge_into(outer, step)
            dropped.add(step)
            nearest[node] = outer

    for outer in reversed(steps):
        within = inner_steps.get(outer)
        if not within:
            continue
        requests_sent = sum(step.fact.layer != "server" for step in within)
        if requests_sent > 1 or not dropped.isdisjoint(within):
            # Siblings are separate requests, so the span around them is not itself a step.
            dropped.add(outer)
            _pass_failure_down(outer, within[-1])
        else:
            for inner in within:
                merge_into(outer, inner)
            dropped.update(within)
    return [step for step in steps if step not in dropped]


def _is_same_request(outer: Step, inner: Step) -> bool:
    if outer.phase != inner.phase or not inner.inferred:
        return False
    if outer.fact.layer == "server" and inner.fact.layer != "server":
        # The server is itself a client of another server.
        return False
    if not (outer.inferred and outer.tool and inner.tool) or outer.tool == inner.tool:
        return True
    if inner.fact.layer == "framework" or outer.tool_kind == "local":
        return False
    return is_name_for(outer.tool, inner.tool)


def _pass_failure_down(outer: Step, last: Step) -> None:
    """A span around several requests fails with the last of them, whose own span may not show it."""
    if outer.failed and (last.status == "unknown" or "unreported" in last.details):
        last.status = "error"
        last.inner += (outer.node,)


def _merge_detached(steps: list[Step]) -> list[Step]:
    """Pairs a framework's call with the request that was sent during it, where neither span is under the other.

    LangChain's tracers never make their span the current one, so a request's span does not get it as a parent.
    """
    dropped: set[Step] = set()
    unpaired: list[Step] = []
    for step in sorted((step for step in steps if step.phase == "call"), key=_earliest_start):
        if step.is_framework_call:
            if step.tool_kind != "local" and not step.has_request:
                unpaired = [*unpaired[-PARALLEL_CALLS:], step]
            continue
        if step.fact.layer == "server":
            continue
        around = [call for call in unpaired if _could_have_sent(call, step)]
        if not around:
            continue
        call = min(around, key=attrgetter("end"))
        unpaired.remove(call)
        if step.inferred:
            merge_into(call, step)
            dropped.add(step)
        else:
            # A runtime's span says all that the framework's span does.
            dropped.add(call)
    return [step for step in steps if step not in dropped]


def _earliest_start(step: Step) -> int:
    """Sorts a framework's call before its request, even if the two clocks are a little apart."""
    return step.start - CLOCK_SLACK_NS if step.is_framework_call else step.start


def _could_have_sent(call: Step, request: Step) -> bool:
    ended_in_time = (request.end or request.start) <= (call.end or 0) + CLOCK_SLACK_NS
    return ended_in_time and is_name_for(call.tool or "", request.tool or "")
