"""Assembles a run from its reports. The same reports give the same run, whatever their order."""

from collections import Counter, defaultdict
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from crux_local.runs.causes import diagnose
from crux_local.runs.connections import resolve_connections
from crux_local.runs.layers import merge_layers
from crux_local.runs.spans import ErrorInfo, Fact, Span, SpanStatus, server_name
from crux_local.runs.step_status import fail_lost_calls, settle_pauses, without_declined_streams
from crux_local.runs.steps import Step, build_step
from crux_local.runs.tree import Node, build_tree

RunStatus = Literal["error", "blocked", "suspended", "running", "incomplete", "ok"]
_GOVERNANCE = {"policy", "approval", "cleanup"}
# A run that has not ended, and has reported nothing for this long, is no longer taken to be running: its app may have
# died. Crux for TypeScript gives up on an open span after the same time.
SILENCE_MINUTES = 10
SILENCE_NS = SILENCE_MINUTES * 60 * 10**9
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
    # The latest root. A run that was resumed has several.
    root: Node | None = None
    # Whether it would be running, but for having reported nothing in `SILENCE_NS`.
    went_silent: bool = False
    # Whether it is still under way, which a status such as `error` does not say.
    is_open: bool = False


def assemble(reports: list[Span], *, is_silent: bool = False) -> Run:
    """`is_silent` says that the latest report is older than `SILENCE_NS`. Only a reader can know that."""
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
                steps.append(build_step(node, fact, fact.phase))
                inferred = inferred or fact.layer != "runtime"
                governed = governed or fact.phase in _GOVERNANCE
            elif fact.listing:
                offers.append((node, fact))

    if inferred:
        steps = merge_layers(nodes, steps)
    steps.sort(key=_start)
    if inferred:
        steps = resolve_connections(steps, [fact for _, fact in offers])
    is_paused = False
    if troubled or (inferred and not {"pending", "unknown"}.isdisjoint(map(_status_of, steps))):
        steps, is_paused = settle_pauses(nodes, steps)
        fail_lost_calls(steps, troubled)
    if governed:
        steps = _settle_governance(steps)

    # Requests that were joined to an app's own trace are roots too, and say nothing of how the run ended.
    root = max([each for each in roots if not _is_request(each.span)] or roots, key=_start, default=None)
    root_status = root.span.status if root else _status_of_absent_root(steps, troubled)
    if is_paused and root_status in ("ok", "unset"):
        root_status = "suspended"
    went_silent = is_silent and root_status == "running"
    other_failures: list[Node] = []
    status: RunStatus = "ok"
    if troubled or root is None or set(map(_status_of, steps)) - {"ok"}:
        other_failures = without_declined_streams(_diagnose(nodes, steps, troubled), steps)
        counted = _without_idle_setup(steps, roots)
        status = _status(counted, "expired" if went_silent else root_status, troubled, other_failures)
    start = min(filter(None, map(_start, nodes)), default=0)
    top = roots[0] if roots else nodes[0]
    return Run(
        name=_name(nodes, roots, steps, prompt),
        service=top.span.service,
        prompt=prompt,
        status=status,
        start=start,
        end=end,
        nodes=nodes,
        steps=steps,
        other_failures=other_failures,
        offers=offers,
        root=root,
        went_silent=went_silent,
        is_open=root_status == "running" and not is_silent,
    )


def _settle_governance(steps: list[Step]) -> list[Step]:
    """Tie policy decisions and approvals to their calls, and drop what two wires both reported."""
    calls = {id(step.node): step for step in steps if step.phase == "call"}
    by_tool = {step.tool: step for step in steps if step.tool and step.server}
    approvals = [step for step in steps if step.phase == "approval"]
    answered_at = {step.fact.ref: step.start for step in approvals if step.status != "pending"}

    def is_answered(request: Step) -> bool:
        # An id can be used again, so an answer counts only for the requests before it.
        return request.start <= answered_at.get(request.fact.ref, -1)

    waiting = {step.tool for step in approvals if step.status == "pending" and not is_answered(step)}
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
            elif step.status == "pending" and not (step.tool in waiting if step.tool else waiting):
                step.status = "ok"
        elif step.status == "pending" and is_answered(step):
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
    clues: dict[int, list[ErrorInfo]] = defaultdict(list)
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
            found = clues.get(id(step)) or [ErrorInfo()]
            best = next((clue for clue in found if clue.cause != "unknown"), found[0])
            evidence = {name: value for clue in [*reversed(found), best] for name, value in clue.evidence.items()}
            if stage := step.details.get("stage"):
                evidence["stage"] = stage
            clue = ErrorInfo(step.details.get("cause", best.cause) if best.cause == "unknown" else best.cause, evidence)
            tool_answered = bool(step.details.get("tool_answered"))
            step.diagnosis = diagnose(step.phase, clue, tool_answered=tool_answered, is_mcp=step.tool_kind == "mcp")
    return others


def _status_of_absent_root(steps: list[Step], troubled: list[Node]) -> SpanStatus | None:
    """OpenTelemetry sends a span when it ends, so a root comes last. None where nothing shows that one will come."""
    # A Crux runtime, ours included, puts every step under a root. Another sender's may be in an untraced process.
    if any(not step.inferred for step in steps) or any(node.span.status == "running" for node in troubled):
        return "running"
    return None


def _without_idle_setup(steps: list[Step], roots: list[Node]) -> list[Step]:
    """An agent need not use every server that its app connected to, so such a handshake leaves nothing open."""
    if len(roots) < 2 or all(_is_request(root.span) for root in roots):
        return steps
    return [step for step in steps if step.phase != "connect" or step.status != "unknown" or step.node.parent]


def _status(
    steps: list[Step], last_root: SpanStatus | None, troubled: list[Node], other_failures: list[Node]
) -> RunStatus:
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
    if last_root == "running":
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
    if span is None:
        # Until the root arrives, go by what the steps say of it.
        names = (step.details["run_name"] for step in steps if "run_name" in step.details)
        return next(names, None) or prompt or nodes[0].span.name or "unnamed run"
    if prompt and span.name.endswith(" tool sources"):
        return prompt  # in place of Crux's stand-in for a name
    return span.name or "unnamed run"
