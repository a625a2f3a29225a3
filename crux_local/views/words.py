"""Times, counts and steps in the words that pages, terminals and summaries share."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import groupby

from crux_local.catalog.diff.results import Change
from crux_local.catalog.discoveries import ConnectionDifference
from crux_local.runs.approvals import describe_outcomes
from crux_local.views.run_approvals import ApprovalEvent, ApprovalView
from crux_local.views.run_list import StepMatch
from crux_local.views.run_steps import PhaseCell, StepView
from crux_local.views.run_verdict import OtherProblem, VerdictView
from crux_local.views.server_state import SinceItWorked

# Values are never kept, so a rotated token or an edited variable cannot be seen.
NOTHING_CHANGED = "Nothing recorded has changed; values are not compared."
_STATE_WORDS = {"error": "failed", "never_observed": "never observed", "unknown": "not reported", "unset": "no status"}
_ACTIONS = {
    "allow": "allowed", "warn": "reported", "block": "blocked", "request_approval": "asked for approval",
    "rewrite": "rewrote the arguments", "handle": "supplied the result", "patch": "patched the result",
}  # fmt: skip
# For a child process that did not simply end when its input was closed.
_ENDED_BY = {"exited": "had already exited", "sigterm": "ended by SIGTERM", "sigkill": "killed by SIGKILL"}


def state_word(state: str) -> str:
    return _STATE_WORDS.get(state, state)


def cause_word(cause: str | None) -> str:
    return "no cause reported" if cause in (None, "unknown") else str(cause).replace("_", " ")


def percent(share: float) -> str:
    """Only none at all is 0%, and only all is 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "–"
    if milliseconds < 999.5:
        return f"{milliseconds:.{2 if milliseconds < 1 else 1 if milliseconds < 10 else 0}f} ms"
    seconds = milliseconds / 1000
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes, rest = divmod(round(seconds), 60)
    parts = {"min": minutes, "s": rest} if minutes < 60 else {"h": minutes // 60, "min": minutes % 60}
    return " ".join(f"{amount} {unit}" for unit, amount in parts.items() if amount)


def relative(moment: datetime) -> str:
    ahead = (moment - datetime.now(UTC)).total_seconds()
    if -10 < ahead < 1:
        return "just now"
    seconds = abs(ahead)
    if seconds >= 2 * 86_400:
        amount = counted(int(seconds / 86_400), "day")
    else:
        size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
        amount = f"{int(seconds / size)} {unit}"
    return f"in {amount}" if ahead > 0 else f"{amount} ago"


def exact(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "milliseconds")


def sentence(clause: str) -> str:
    # Code such as `env.TOKEN` keeps its case.
    first = clause.partition(" ")[0]
    return (clause[:1].upper() + clause[1:] if first.isalpha() and first.islower() else clause).rstrip(".") + "."


def short_fingerprint(fingerprint: str) -> str:
    return fingerprint.removeprefix("sha256:")[:10]


def change(each: Change) -> str:
    """What follows its path."""
    return each.message.removeprefix(f"{each.path.rpartition('.')[2]} ")


def difference(each: ConnectionDifference) -> str:
    return each.what if each.old is None else f"{each.what} {each.old} → {each.new}"


def since_it_worked(since: SinceItWorked, when: Callable[[datetime], str] = relative) -> str:
    changes = "; ".join(map(difference, since.differences))
    return f"Last worked {when(since.at)}. " + (f"Since then: {changes}." if changes else NOTHING_CHANGED)


def ending(verdict: VerdictView) -> str | None:
    """How often the problem in the headline happened, and what it meant for the run as a whole."""
    sentences = []
    if verdict.occurrences > 1:
        sentences.append(f"It happened {verdict.occurrences:,} times.")
    if verdict.is_open and verdict.state != "running":
        sentences.append("The run has not ended yet.")
    elif verdict.ended_run and verdict.ended_with:
        sentences.append(f"This ended the run, with {verdict.ended_with}.")
    elif verdict.ended_run:
        sentences.append("This ended the run.")
    return " ".join(sentences) or None


def other_problem(problem: OtherProblem) -> str:
    times = f" ({problem.count:,} times)" if problem.count > 1 else ""
    return f"{problem.text}{times}." + (" A later attempt succeeded." if problem.recovered else "")


def approval_event(event: ApprovalEvent) -> str:
    what = f"call {state_word(event.status)}" if event.what == "called" and event.status != "ok" else event.what
    return f"{what} ({event.why})" if event.why else what


def changes_heading(verdict: VerdictView) -> str:
    if verdict.step and verdict.step.phase == "approval":
        return "Changed since it was asked for"
    if verdict.tool_last_worked:
        return "Changed since this tool last worked"
    return "Changed before this call. No earlier call of this tool is known to have worked"


def approval_line(approval: ApprovalView) -> str:
    subject = (approval.tool or "a call") + (f" ({approval.call_id})" if approval.call_id else "")
    by_run = groupby(approval.events, key=lambda event: event.run.id)
    events = [f"{' and '.join(map(approval_event, alike))} in run {run_id}" for run_id, alike in by_run]
    if approval.attempts_left_out:
        events.append(counted(approval.attempts_left_out, "other attempt"))
    return f"Approval for {subject}: {approval.outcome}. {sentence('; '.join(events))}"


def verdict_lines(verdict: VerdictView, when: Callable[[datetime], str] = relative) -> Iterator[str]:
    """All that follows the headline, but for captured text."""
    outcome = ending(verdict)
    if outcome:
        yield outcome
    if verdict.fix:
        yield f"Fix: {verdict.fix}"
    if verdict.since_it_worked:
        yield since_it_worked(verdict.since_it_worked, when)
    if verdict.stale_tools:
        yield f"Now stale: {counted(verdict.stale_tools, 'tool')}."
    for waiting in verdict.waiting:
        yield f"In flight: {waiting.text}. It was asked {when(waiting.since)}."
    for problem in verdict.other_problems:
        yield f"Also: {other_problem(problem)}"
    if verdict.other_problems_left_out:
        yield f"And {counted(verdict.other_problems_left_out, 'other problem')}."
    yield from map(approval_line, verdict.approvals)
    if verdict.approvals_left_out:
        yield f"And {counted(verdict.approvals_left_out, 'earlier approval')}."
    for tool in (each.change for each in verdict.changes + verdict.changed_during_run):
        what = "; ".join(f"{each.path} {change(each)}" for each in tool.diff.changes[:5]) if tool.diff else ""
        yield f"Change to {tool.name} ({tool.severity}): {what or tool.kind}."
    for warning in verdict.warnings:
        yield f"Warning: {warning.summary}. {warning.fix}"


def matched_step(step: StepMatch) -> str:
    """As in "call refund on orders: failed (timeout)"."""
    subject = " on ".join(filter(None, (step.tool, step.server)))
    if step.status == "ok":
        outcome = f"ok in {duration(step.duration_ms)}" if step.duration_ms else "ok"
    else:
        outcome = "asked" if step.status == "pending" else state_word(step.status)
    cause = f" ({cause_word(step.cause)})" if step.cause else ""
    others = f", and {step.others:,} more" if step.others else ""
    return " ".join(filter(None, (step.phase, subject))) + f": {outcome}{cause}{others}"


def step_outcome(step: StepView) -> str:
    """What came of a step, in a few words."""
    details = step.details
    if step.status in ("unknown", "running"):
        return state_word(step.status)
    if step.phase == "policy":
        action = details.get("action", step.status)
        return " ".join(filter(None, (details.get("policy"), _ACTIONS.get(action, action))))
    if step.phase == "approval":
        return f"asked, then {step.state}" if details.get("asks") and step.state != "waiting" else step.state
    if step.status == "pending":
        return "put off for approval"
    if step.status == "error" and step.diagnosis:
        evidence, cause = step.diagnosis.evidence, step.diagnosis.cause
        if "http_status" in evidence:
            return f"HTTP {evidence['http_status']}"
        return "failed" if cause == "unknown" else cause.replace("_", " ")
    if step.status != "ok":
        return state_word(step.status)
    exposed, discovered = details.get("exposed"), details.get("discovered")
    if exposed is not None and discovered not in (None, exposed):
        return f"{exposed:,} of {counted(discovered, 'tool')}"
    if (count := discovered if exposed is None else exposed) is not None:
        return counted(count, "tool")
    if step.phase == "cleanup":
        return _ENDED_BY.get(details.get("ended_by", ""), "closed")
    return duration(step.duration_ms)


def phase_outcome(cell: PhaseCell, cells: list[PhaseCell], is_open: bool) -> str | None:
    """None where nothing says that the phase should have happened, as for cleanup while the run `is_open`."""
    if cell.step is None:
        connect = cells[0].step
        was_open = connect is not None and connect.status == "ok"
        return "not reported" if cell.phase == "cleanup" and was_open and not is_open else None
    if len(cell.outcomes) > 1:
        return describe_outcomes(cell.outcomes)
    if cell.count > 1 and cell.failures:
        return f"{cell.failures:,} of {cell.count:,} failed"
    if cell.count > 1 and cell.phase == "call" and cell.step.status == "ok":
        return counted(cell.count, "call")
    return step_outcome(cell.step)
