"""Tells whether an agent framework's run still waits for a person, or went on within the same trace."""

import math
from bisect import bisect_left

from crux_local.runs.steps import Step
from crux_local.runs.tree import Node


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
