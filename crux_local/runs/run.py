"""Assembles a run from its reports. The same reports give the same run, whatever their order."""

from collections import Counter
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from crux_local.runs import step_status
from crux_local.runs.connections import resolve_connections
from crux_local.runs.layers import merge_layers
from crux_local.runs.spans import Fact, Span, SpanStatus, server_name
from crux_local.runs.steps import Step, build_step
from crux_local.runs.tree import Node, build_tree

RunStatus = Literal["error", "blocked", "suspended", "running", "incomplete", "ok"]
# A run that has not ended, and has reported nothing for this long, is no longer taken to be running: its app may have
# died. Crux for TypeScript gives up on an open span after the same time.
SILENCE_MINUTES = 10
SILENCE_NS = SILENCE_MINUTES * 60 * 10**9

_DECISION_PHASES = frozenset({"policy", "approval", "cleanup"})
_by_start = attrgetter("start")


class Run(Struct):
    name: str
    service: str | None
    prompt: str | None
    status: RunStatus
    start: int
    end: int
    # The spans are in the order of the tree, and the steps in order of start.
    nodes: list[Node]
    steps: list[Step]
    # The failed spans that are neither a step nor a protocol probe.
    other_failures: list[Node]
    # Listings that a span reports as the tools which a model was given, with no discovery of their own.
    model_listings: list[tuple[Node, Fact]]
    # The latest root. A run that was resumed has several.
    root: Node | None = None
    # Whether it would be running, but for having reported nothing in `SILENCE_NS`.
    went_silent: bool = False
    # Whether it is still under way, which a status such as `error` does not say.
    is_open: bool = False


def assemble(reports: list[Span], *, is_silent: bool = False) -> Run:
    """`is_silent` says that the latest report is older than `SILENCE_NS`. Only a reader can know that."""
    nodes = build_tree(reports)

    # Every stored span passes through here, so one loop gathers all that is needed.
    steps: list[Step] = []
    model_listings = []
    roots = []
    not_ok = []
    start = end = 0
    prompt = None
    for node in nodes:
        span = node.span
        if node.start and (node.start < start or not start):
            start = node.start
        node_end = span.end or node.start
        if node_end > end:
            end = node_end
        prompt = prompt or span.prompt
        if span.is_root:
            roots.append(node)
        if span.status != "ok" and span.status != "unset":
            not_ok.append(node)
        for fact in span.facts or ():
            if fact.phase:
                steps.append(build_step(node, fact, fact.phase))
            elif fact.listing:
                model_listings.append((node, fact))

    steps, is_paused = _settle_steps(nodes, steps, not_ok, [fact for _, fact in model_listings])

    # Requests that were joined to an app's own trace are roots too, and say nothing of how the run ended.
    app_roots = [root for root in roots if not _is_request(root.span)]
    root = max(app_roots or roots, key=_by_start, default=None)
    root_status = root.span.status if root else _status_of_absent_root(steps, not_ok)
    if is_paused and root_status in ("ok", "unset"):
        root_status = "suspended"
    went_silent = is_silent and root_status == "running"
    if went_silent:
        root_status = "expired"

    other_failures: list[Node] = []
    status: RunStatus = "ok"
    if not_ok or root is None or any(step.status != "ok" for step in steps):
        other_failures = step_status.diagnose_steps(steps, [node for node in not_ok if node.span.status == "error"])
        counted = _without_unused_connects(steps) if app_roots and len(roots) > 1 else steps
        status = _run_status(counted, root_status, not_ok, other_failures)
    first_root = app_roots[0].span if app_roots else None
    name = _name_after_root(first_root, prompt) if first_root else _name_without_root(nodes, roots, steps, prompt)
    return Run(
        name=name,
        service=(roots or nodes)[0].span.service,
        prompt=prompt,
        status=status,
        start=start,
        end=end,
        nodes=nodes,
        steps=steps,
        other_failures=other_failures,
        model_listings=model_listings,
        root=root,
        went_silent=went_silent,
        is_open=root_status == "running",
    )


def _settle_steps(
    nodes: list[Node], steps: list[Step], not_ok: list[Node], model_listings: list[Fact]
) -> tuple[list[Step], bool]:
    """Returns one step for each thing that happened, in order of start, and whether a framework waits for a person."""
    has_decisions = not _DECISION_PHASES.isdisjoint([step.phase for step in steps])
    if any(step.inferred for step in steps):
        steps = merge_layers(nodes, steps)
        steps.sort(key=_by_start)
        steps = resolve_connections(steps, model_listings)
        steps = step_status.settle_calls_without_results(nodes, steps)
    else:
        steps.sort(key=_by_start)
    is_paused = False
    if not_ok:
        pauses = list(filter(step_status.is_pause, not_ok))
        if pauses:
            steps, is_paused = step_status.drop_resumed_pauses(nodes, steps, pauses)
        step_status.fail_lost_calls(steps, not_ok)
    if has_decisions:
        steps = step_status.settle_decisions(steps)
    return steps, is_paused


def _is_request(span: Span) -> bool:
    """Whether an MCP SDK's client made the span."""
    return span.facts is not None and any(fact.layer in ("client", "chatter") for fact in span.facts)


def _status_of_absent_root(steps: list[Step], not_ok: list[Node]) -> SpanStatus | None:
    """OpenTelemetry sends a span when it ends, so a root comes last. None where nothing shows that a root will come."""
    # A Crux runtime, ours included, puts every step under a root. Another sender's may be in an untraced process.
    if any(not step.inferred for step in steps) or any(node.span.status == "running" for node in not_ok):
        return "running"
    return None


def _without_unused_connects(steps: list[Step]) -> list[Step]:
    """An agent need not use every server that its app connected to, so such a handshake leaves no run incomplete."""
    return [step for step in steps if step.phase != "connect" or step.status != "unknown" or step.node.parent]


def _run_status(
    steps: list[Step], root_status: SpanStatus | None, not_ok: list[Node], other_failures: list[Node]
) -> RunStatus:
    if root_status not in (None, "running"):
        # The run is over, so no end is coming for a step that is still running.
        for step in steps:
            if step.status == "running":
                step.status = "unknown"
    unusual = [step for step in steps if step.status != "ok"]
    statuses = {step.status for step in unusual}
    if other_failures or any(step.failed and not _is_lone_probe(step) for step in unusual):
        return "error"
    if "blocked" in statuses or "denied" in statuses or any(node.span.status == "blocked" for node in not_ok):
        return "blocked"
    if "pending" in statuses or root_status == "suspended":
        return "suspended"
    if root_status == "running":
        return "running"
    if root_status in (None, "expired") or "unknown" in statuses or "error" in statuses:
        return "incomplete"
    return "ok"


def _is_lone_probe(step: Step) -> bool:
    """A server of the older protocol era refuses the probe, and the handshake that follows may not have arrived."""
    return bool(step.details.get("probe")) and not step.inner


def _name_after_root(root: Span, prompt: str | None) -> str:
    # Crux gives a root this name when the app gave it none.
    if prompt and root.name.endswith(" tool sources"):
        return prompt
    return root.name or "unnamed run"


def _name_without_root(nodes: list[Node], requests: list[Node], steps: list[Step], prompt: str | None) -> str:
    """`requests` are the roots of the one-request traces that were joined into this run."""
    if requests and steps:
        client = requests[0].span.service or "MCP client"
        servers = [server_name(step.server) for step in steps if step.server]
        if not servers:
            return client
        [(busiest, _)] = Counter(servers).most_common(1)
        return f"{client} → {busiest}"
    # Until the root arrives, the steps may say what it will be called.
    announced = next((step.details["run_name"] for step in steps if "run_name" in step.details), None)
    return announced or prompt or nodes[0].span.name or "unnamed run"
