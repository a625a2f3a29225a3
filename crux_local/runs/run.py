"""Assembles a run from its reports. The same reports give the same run, whatever their order."""

from collections import Counter, defaultdict
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from crux_local.runs.causes import explain
from crux_local.runs.connections import resolve_connections
from crux_local.runs.layers import merge_layers
from crux_local.runs.spans import Clue, Fact, Span, server_name
from crux_local.runs.steps import Step, step_of
from crux_local.runs.tree import Node, build_tree

RunStatus = Literal["error", "blocked", "suspended", "running", "incomplete", "ok"]
_GOVERNANCE = {"policy", "approval", "cleanup"}
_start, _status_of = attrgetter("start"), attrgetter("status")


class Run(Struct):
    name: str
    service: str | None
    prompt: str | None
    status: RunStatus
    start: int
    end: int
    nodes: list[Node]
    steps: list[Step]
    # Failed spans that are no step and are not a protocol probe.
    other_failures: list[Node]
    # Tool lists as a model was offered them.
    offers: list[tuple[Node, Fact]]


def assemble(reports: list[Span]) -> Run:
    nodes = build_tree(reports)
    steps: list[Step] = []
    offers, roots, troubled = [], [], []
    end, prompt = 0, None
    inferred = governed = False
    for node in nodes:
        span = node.span
        if (last := span.end or node.start) > end:
            end = last
        prompt = prompt or span.prompt
        if span.is_root:
            roots.append(node)
        if span.status != "ok" and span.status != "unset":
            troubled.append(node)
        for fact in span.facts or ():
            if fact.phase:
                steps.append(step_of(node, fact, fact.phase))
                inferred = inferred or fact.layer != "runtime"
                governed = governed or fact.phase in _GOVERNANCE
            elif fact.listing:
                offers.append((node, fact))

    if inferred:
        steps = merge_layers(nodes, steps)
    steps.sort(key=_start)
    if inferred:
        steps = resolve_connections(steps, [fact for _, fact in offers])
    if governed:
        steps = _settle_governance(steps)

    other_failures: list[Node] = []
    status: RunStatus = "ok" if roots else "incomplete"
    if troubled or set(map(_status_of, steps)) - {"ok"}:
        other_failures = _diagnose(nodes, steps, troubled)
        status = _status(steps, roots, troubled, other_failures)
    start = min(filter(None, map(_start, nodes)), default=0)
    top = roots[0] if roots else nodes[0]
    return Run(
        _name(nodes, roots, steps, prompt),
        top.span.service,
        prompt,
        status,
        start,
        end,
        nodes,
        steps,
        other_failures,
        offers,
    )


def _settle_governance(steps: list[Step]) -> list[Step]:
    """Tie policy decisions and approvals to their calls, and drop what two wires both reported."""
    calls = {id(step.node): step for step in steps if step.phase == "call"}
    by_tool = {step.tool: step for step in steps if step.tool and step.server}
    answered = {step.fact.ref for step in steps if step.phase == "approval" and step.status != "pending"}
    waiting = any(s.phase == "approval" and s.status == "pending" and s.fact.ref not in answered for s in steps)
    kept, cleaned = [], set()
    for step in steps:
        if step.phase == "cleanup" and step.fact.at is not None:
            if (step.server, step.fact.ref) in cleaned:
                continue
            cleaned.add((step.server, step.fact.ref))
        elif step.phase == "policy":
            step.tool = step.tool or next((fact.tool for fact in step.node.span.facts or () if fact.tool), None)
            if step.status == "blocked" and (call := calls.get(id(step.node))):
                call.status = "blocked"
            elif step.status == "pending" and not waiting:
                step.status = "ok"
        elif step.status == "pending" and step.fact.ref in answered:
            if step.phase == "call":
                continue  # the call that follows the answer is the real one
            step.status = "ok"
        if step.server is None and step.phase != "call" and (known := by_tool.get(step.tool or "")):
            step.server, step.remote = known.server, known.remote
        kept.append(step)
    return kept


def _diagnose(nodes: list[Node], steps: list[Step], troubled: list[Node]) -> list[Node]:
    """Give each failed step the best clue in or under its spans. Returns the failures left over."""
    own = {id(node): step for step in steps if step.fact.at is None for node in (step.node, *step.inner)}
    within: dict[int, Step | None] = {}
    for node in nodes:
        within[id(node)] = own.get(id(node)) or within.get(id(node.parent))
    clues: dict[int, list[Clue]] = defaultdict(list)
    others = []
    for node in troubled:
        if node.span.status != "error":
            continue
        step = within[id(node)]
        if step and node.span.clue:
            # A step's own span comes first: under it may be a refused probe, or the tool's own upstream.
            clues[id(step)].insert(0 if node is step.node else len(clues[id(step)]), node.span.clue)
        is_probe = (step and step.phase == "connect") or any(f.layer == "chatter" for f in node.span.facts or ())
        if id(node) not in own and not is_probe:
            others.append(node)
    for step in steps:
        if step.failed and step.diagnosis is None:
            found = clues.get(id(step)) or [Clue()]
            best = next((clue for clue in found if clue.cause != "unknown"), found[0])
            evidence = {name: value for clue in [*reversed(found), best] for name, value in clue.evidence.items()}
            if stage := step.details.get("stage"):
                evidence["stage"] = stage
            clue = Clue(step.details.get("cause", best.cause) if best.cause == "unknown" else best.cause, evidence)
            step.diagnosis = explain(step.phase, clue, tool_answered=bool(step.details.get("tool_answered")))
    return others


def _status(steps: list[Step], roots: list[Node], troubled: list[Node], other_failures: list[Node]) -> RunStatus:
    last_root = max(roots, key=attrgetter("start")).span.status if roots else None
    if last_root not in (None, "running"):
        for step in steps:
            if step.status == "running":
                step.status = "unknown"  # the run is over, so no end is coming
    states = {step.status for step in steps}
    spans = {node.span.status for node in troubled}
    lone_probes_only = all(step.details.get("probe") and not step.inner for step in steps if step.failed)
    if other_failures or (states & {"error", "invalid"} and not lone_probes_only):
        return "error"
    if states & {"blocked", "denied"} or "blocked" in spans:
        return "blocked"
    if "pending" in states or last_root == "suspended":
        return "suspended"
    if last_root == "running" or (last_root is None and "running" in spans):
        return "running"
    return "incomplete" if last_root in (None, "expired") or states & {"unknown", "error"} else "ok"


def _is_request(span: Span) -> bool:
    return bool(span.facts) and any(fact.layer in ("client", "chatter") for fact in span.facts or ())


def _name(nodes: list[Node], roots: list[Node], steps: list[Step], prompt: str | None) -> str:
    span = next((root.span for root in roots if not _is_request(root.span)), None)
    if span is None and roots and steps:
        # Requests that were joined have no span around them.
        busiest = Counter(server_name(step.server) for step in steps if step.server).most_common(1)
        return " → ".join([roots[0].span.service or "MCP client", *dict(busiest)])
    span = span or nodes[0].span
    if prompt and span.name.endswith(" tool sources"):
        return prompt  # in place of Crux's stand-in for a name
    return span.name or "unnamed run"
