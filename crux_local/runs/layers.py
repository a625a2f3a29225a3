"""Makes one step of a request that a framework, a client SDK and a server each traced."""

from collections import defaultdict

from crux_local.runs.steps import Step
from crux_local.runs.tree import Node


def absorb(outer: Step, inner: Step) -> None:
    outer.inner += (inner.node, *inner.inner)
    if not outer.inferred:
        return
    # Frameworks end a failed tool's span as OK, and clients leave a good handshake's status unset.
    if inner.failed or outer.status == "unknown":
        outer.status = inner.status
    outer.server = outer.server or inner.server
    outer.tool = outer.tool or inner.tool
    outer.remote = outer.remote or inner.remote or inner.tool
    outer.details = inner.details | outer.details
    if outer.request_id is None:
        outer.request_id = inner.request_id
    if not outer.listing:
        outer.listing, outer.names = inner.listing, inner.names


def _same_request(outer: Step, inner: Step) -> bool:
    if outer.phase != inner.phase or not inner.inferred:
        return False
    if outer.fact.layer == "server" and inner.fact.layer != "server":
        return False  # a server that is itself a client of another
    if outer.inferred and outer.tool and inner.tool:
        return outer.tool.endswith(inner.tool)  # a framework may add a prefix
    return True


def merge_layers(nodes: list[Node], steps: list[Step]) -> list[Step]:
    """`steps` are in the order of `nodes`: outer before inner."""
    own = {id(step.node): step for step in steps if step.fact.at is None}
    nearest: dict[int, Step | None] = {}
    inners: dict[int, list[Step]] = defaultdict(list)
    gone: set[int] = set()
    for node in nodes:
        outer, step = nearest.get(id(node.parent)), own.get(id(node))
        nearest[id(node)] = step or outer
        if step and outer and _same_request(outer, step):
            if outer.inferred:
                inners[id(outer)].append(step)
            else:
                # A runtime's span is one step, however many requests the SDK under it sent.
                absorb(outer, step)
                gone.add(id(step))
                nearest[id(node)] = outer

    listed = {name for node in nodes for fact in node.span.facts or () for name in fact.names}
    for outer in reversed(steps):
        within = inners.get(id(outer), [])
        if sum(step.fact.layer != "server" for step in within) > 1 or any(id(step) in gone for step in within):
            # Siblings are separate requests, so the span around them is none.
            gone.add(id(outer))
        elif within:
            for inner in within:
                absorb(outer, inner)
                gone.add(id(inner))
        elif outer.fact.layer == "framework" and outer.phase == "call" and outer.tool not in listed:
            gone.add(id(outer))  # a local function, as far as anything shows
    return [step for step in steps if id(step) not in gone]
