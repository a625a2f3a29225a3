"""Makes one step of a request that a framework, a client SDK and a server each traced."""

import re
from collections import defaultdict
from functools import lru_cache
from operator import attrgetter

from crux_local.runs.steps import Step
from crux_local.runs.tree import Node

# Some tracers keep time to the millisecond.
CLOCK_SLACK = 10**6
# An agent rarely makes more calls at once, and looking further back would make long runs quadratic.
PARALLEL_CALLS = 64


def absorb(outer: Step, inner: Step) -> None:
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
        # Each of the two would have shown the failure that the other misses.
        del details["unreported"]
    if outer.is_framework_call and inner.tool_kind == "mcp":
        details["tool_kind"] = "mcp"
    outer.details = details
    if outer.request_id is None:
        outer.request_id = inner.request_id
    if not outer.listing:
        outer.listing, outer.names = inner.listing, inner.names


@lru_cache(maxsize=1024)
def is_name_for(offered: str, remote: str) -> bool:
    """A framework may put a prefix before a tool's name, and replace the characters that a model would refuse."""
    offered, remote = (re.sub(r"[^A-Za-z0-9]", "_", name) for name in (offered, remote))
    return offered == remote or offered.endswith("_" + remote)


def _same_request(outer: Step, inner: Step) -> bool:
    if outer.phase != inner.phase or not inner.inferred:
        return False
    if outer.fact.layer == "server" and inner.fact.layer != "server":
        return False  # a server that is itself a client of another
    if not (outer.inferred and outer.tool and inner.tool) or outer.tool == inner.tool:
        return True
    if inner.fact.layer == "framework" or outer.tool_kind == "local":
        return False
    return is_name_for(outer.tool, inner.tool)


def _mark(step: Step, tool_kind: str) -> None:
    step.details = step.details | {"tool_kind": tool_kind}


def _merge_nested(nodes: list[Node], steps: list[Step]) -> list[Step]:
    own = {id(step.node): step for step in steps if step.fact.at is None}
    nearest: dict[int, Step | None] = {}
    inners: dict[int, list[Step]] = defaultdict(list)
    gone: set[int] = set()
    for node in nodes:
        outer, step = nearest.get(id(node.parent)), own.get(id(node))
        nearest[id(node)] = step or outer
        if step is None or outer is None:
            continue
        if not _same_request(outer, step):
            if step.phase == "call" and step.inferred and outer.tool_kind == "unknown":
                _mark(outer, "local")  # it calls another tool
        elif outer.inferred:
            inners[id(outer)].append(step)
        else:
            # A runtime's span is one step, however many requests the SDK under it sent.
            absorb(outer, step)
            gone.add(id(step))
            nearest[id(node)] = outer

    for outer in reversed(steps):
        within = inners.get(id(outer))
        if not within:
            continue
        if sum(step.fact.layer != "server" for step in within) > 1 or any(id(step) in gone for step in within):
            # Siblings are separate requests, so the span around them is none.
            gone.add(id(outer))
            _pass_failure_down(outer, within[-1])
        else:
            for inner in within:
                absorb(outer, inner)
                gone.add(id(inner))
    return [step for step in steps if id(step) not in gone]


def _pass_failure_down(outer: Step, last: Step) -> None:
    """A span around several requests fails with the last of them, whose own span may not show it."""
    if outer.failed and (last.status == "unknown" or "unreported" in last.details):
        last.status = "error"
        last.inner += (outer.node,)


def _merge_detached(steps: list[Step]) -> list[Step]:
    """Pairs a framework's call with the request that was sent during it, where neither span is under the other.

    LangChain's tracers never make their span the current one, so a request's span does not get it as a parent.
    """
    gone: set[int] = set()
    waiting: list[Step] = []

    def opening(step: Step) -> int:
        return step.start - CLOCK_SLACK if step.is_framework_call else step.start

    for step in sorted((step for step in steps if step.phase == "call"), key=opening):
        if step.is_framework_call:
            if step.tool_kind != "local" and not step.has_request:
                waiting = [*waiting[-PARALLEL_CALLS:], step]
            continue
        if step.fact.layer == "server":
            continue
        around = [
            call
            for call in waiting
            if (step.end or step.start) <= (call.end or 0) + CLOCK_SLACK
            and is_name_for(call.tool or "", step.tool or "")
        ]
        if not around:
            continue
        call = min(around, key=attrgetter("end"))
        waiting = [each for each in waiting if each is not call]
        if step.inferred:
            absorb(call, step)
            gone.add(id(step))
        else:
            gone.add(id(call))  # a runtime's span says all that the framework's does
    return [step for step in steps if id(step) not in gone]


def merge_layers(nodes: list[Node], steps: list[Step]) -> list[Step]:
    """`steps` are in the order of `nodes`: outer before inner."""
    calls = [step for step in steps if step.is_framework_call]
    if not calls:
        return _merge_nested(nodes, steps)

    lists = [fact for node in nodes for fact in node.span.facts or () if fact.names]
    listed = {name for fact in lists for name in fact.names}
    # A list that is no step has every MCP tool under the name that the model calls it by.
    has_every_name = any(fact.phase is None for fact in lists)
    for call in calls:
        if call.tool_kind == "unknown" and has_every_name and call.tool not in listed:
            _mark(call, "local")
    steps = _merge_detached(_merge_nested(nodes, steps))

    listed.update(call.tool for call in calls if call.tool and call.tool_kind == "mcp")
    requests_are_traced = any(call.has_request for call in calls)
    for call in steps:
        if not call.is_framework_call or call.has_request:
            continue
        if call.tool_kind == "unknown" and call.tool in listed:
            _mark(call, "mcp")
        if requests_are_traced and call.status == "ok":
            if call.tool_kind == "unknown":
                _mark(call, "local")
            elif call.tool_kind == "mcp" and "unreported" in call.details:
                call.status = "unknown"  # it has no result, and no request was sent
    return steps
