"""The one thing to know about a run."""

from bisect import bisect_right
from collections import defaultdict

from msgspec import Struct

from crux_local.runs.causes import explain
from crux_local.runs.diagnosis import CONNECTION_LOST
from crux_local.runs.run import Run
from crux_local.runs.spans import Clue, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node

_COULD_NOT = {
    "connect": "could not connect",
    "discover": "could not list its tools",
    "cleanup": "did not close cleanly",
}


class Verdict(Struct):
    headline: str
    fix: str | None = None
    step: Step | None = None
    node: Node | None = None
    # The later attempt at the same thing that succeeded.
    recovery: Step | None = None


def _who(step: Step) -> str:
    return server_name(step.server) if step.server else "An unnamed server"


def _failure(step: Step) -> str:
    summary = step.diagnosis.summary if step.diagnosis else "no cause was reported"
    if step.phase == "approval":
        return f"The approval for {step.tool or 'a call'} was invalid: {summary}"
    if summary.startswith(CONNECTION_LOST):
        return f"{_who(step)} lost its connection{summary.removeprefix(CONNECTION_LOST)}"
    if step.phase in _COULD_NOT:
        return f"{_who(step)} {_COULD_NOT[step.phase]}: {summary}"
    return f"{step.tool or 'A call'} failed: {summary}"


def _recovery(failed: Step, successes: list[Step]) -> Step | None:
    """The first of the later successes, which are given newest first, to start after the failure was known."""
    if failed.server is None and failed.tool is None:
        return None  # the success could be another server's
    after = bisect_right(successes, -(failed.end or failed.start), key=lambda step: -step.start)
    return successes[after - 1] if after else None


def _failed_step(run: Run) -> Verdict | None:
    succeeded: dict[tuple[str, str | None, str | None], list[Step]] = defaultdict(list)
    failures = []
    for step in reversed(run.steps):
        attempt = (step.phase, step.server, step.tool)
        if step.status == "ok":
            succeeded[attempt].append(step)
        elif step.failed:
            failures.append((step, _recovery(step, succeeded[attempt])))
    if not failures:
        return None
    # The first failure that was never made good; failing that, the first.
    step, recovery = next((pair for pair in reversed(failures) if pair[1] is None), failures[-1])
    ending = ". A later attempt succeeded, so the run recovered" if recovery else ""
    return Verdict(_failure(step) + ending, step.diagnosis.fix if step.diagnosis else None, step, step.node, recovery)


def _failed_span(node: Node) -> Verdict:
    clue = node.span.clue or Clue()
    diagnosis = explain("connect", clue)
    why = f": {diagnosis.summary}" if clue.cause != "unknown" or "stage" in clue.evidence else ""
    if not why and "exception" in clue.evidence:
        why = f" with {clue.evidence['exception']}"
    return Verdict(
        f"{node.span.name or 'A span'} failed{why}",
        diagnosis.fix if clue.cause == "name_collision" else None,
        None,
        node,
    )


def _stopped(run: Run) -> Verdict | None:
    stops = [step for step in run.steps if step.status in ("blocked", "denied")]
    if not stops:
        return None
    step = next((each for each in stops if each.phase != "call"), stops[0])
    policy, reason = step.details.get("policy"), step.details.get("reason")
    what = "was denied approval" if step.status == "denied" else f"was blocked by {policy or 'a policy'}"
    why, _, advice = (reason or "").rstrip(".").partition(". ")
    headline = f"{step.tool or _who(step)} {what}" + (f": {why}" if why else "")
    if step.tool and why.startswith(f"{step.tool} "):
        headline = why  # a whole sentence about the tool already
    return Verdict(headline, f"{advice}." if advice else None, step, step.node)


def _unfinished(run: Run) -> Verdict:
    if run.status == "suspended":
        step = next((s for s in run.steps if s.phase == "approval" and s.status == "pending"), None)
        return Verdict(
            f"{step.tool or 'A call'} asked for approval" if step else "The run was suspended",
            None,
            step,
            step.node if step else None,
        )
    if run.status == "running":
        return Verdict("The run has not ended yet")
    if run.status == "blocked":
        return Verdict("The run was blocked")
    if step := next((s for s in run.steps if s.status == "unknown"), None):
        what = f"call to {step.tool}" if step.phase == "call" and step.tool else step.phase
        why = (
            "Nothing followed it, which usually means that the server was not reached."
            if step.phase == "connect"
            else None
        )
        return Verdict(f"The outcome of a {what} was not reported", why, step, step.node)
    return Verdict(
        "The root span has not arrived", "If the app has ended, it may have exited before flushing its spans."
    )


def verdict(run: Run) -> Verdict:
    if run.status == "ok":
        servers = {step.server for step in run.steps if step.server and step.phase == "call"}
        calls = sum(step.phase == "call" for step in run.steps)
        if not run.steps:
            return Verdict("Nothing failed. No MCP activity was reported")
        return Verdict(
            "Nothing failed"
            + (f" in {calls} call{'s' * (calls != 1)}" if calls else "")
            + (f" to {len(servers)} servers" if calls and len(servers) > 1 else "")
        )
    failed = _failed_step(run)
    if failed and not (failed.recovery and run.other_failures):
        return failed
    if stopped := _stopped(run):
        return stopped
    if run.other_failures:
        # Outer spans fail because inner ones did.
        return _failed_span(max(run.other_failures, key=lambda node: (node.depth, -node.start)))
    return _unfinished(run)
