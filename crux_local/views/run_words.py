"""What pages, terminals and exports say about a run: its verdict, its approvals and what came of each step."""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import groupby

from crux_local.runs.approvals import describe_outcomes
from crux_local.views import words
from crux_local.views.run_approvals import ApprovalEvent, ApprovalView
from crux_local.views.run_list import StepMatch
from crux_local.views.run_steps import PhaseCell, StepView
from crux_local.views.run_verdict import OtherProblem, VerdictView
from crux_local.views.words import counted, state_word

_CHANGES_IN_A_LINE = 5
# What a policy or a hook did.
_ACTIONS = {
    "allow": "allowed",
    "warn": "reported",
    "block": "blocked",
    "request_approval": "asked for approval",
    "rewrite": "rewrote the arguments",
    "handle": "supplied the result",
    "patch": "patched the result",
}
# How a child process ended, if it did not simply exit when its input was closed.
_ENDED_BY = {"exited": "had already exited", "sigterm": "ended by SIGTERM", "sigkill": "killed by SIGKILL"}


def verdict_lines(verdict: VerdictView, format_time: Callable[[datetime], str] = words.relative_time) -> Iterator[str]:
    """All that follows the headline, except for captured text."""
    ending = describe_ending(verdict)
    if ending:
        yield ending
    if verdict.fix:
        yield f"Fix: {verdict.fix}"
    if verdict.since_it_worked:
        yield words.since_it_worked(verdict.since_it_worked, format_time)
    if verdict.stale_tools:
        yield f"Now stale: {counted(verdict.stale_tools, 'tool')}."
    for difference in verdict.differences:
        yield f"Between the two runs: {words.describe_difference(difference)}."
    for waiting in verdict.waiting:
        yield f"In flight: {waiting.text}. It was asked {format_time(waiting.since)}."
    if verdict.waiting_left_out:
        yield f"And {counted(verdict.waiting_left_out, 'other step')} in flight."
    for problem in verdict.other_problems:
        yield f"Also: {describe_other_problem(problem)}"
    if verdict.other_problems_left_out:
        yield f"And {counted(verdict.other_problems_left_out, 'other problem')}."
    yield from map(describe_approval, verdict.approvals)
    if verdict.approvals_left_out:
        yield f"And {counted(verdict.approvals_left_out, 'earlier approval')}."
    for related in verdict.changes + verdict.changed_during_run:
        tool = related.change
        changes = tool.diff.changes if tool.diff else ()
        texts = [f"{change.path} {words.describe_change(change)}" for change in changes]
        what = "; ".join(words.first_few(texts, _CHANGES_IN_A_LINE))
        yield f"Change to {tool.name} ({tool.severity}): {what or tool.kind}."
    if verdict.has_more_changes:
        yield "There are more changes, which the Drift page has."
    fix_above = verdict.fix
    for warning in verdict.warnings:
        yield f"Warning: {warning.summary}." + ("" if warning.fix == fix_above else f" {warning.fix}")
        fix_above = warning.fix
    if verdict.warnings_left_out:
        yield f"And {counted(verdict.warnings_left_out, 'other warning')}."


def describe_ending(verdict: VerdictView) -> str | None:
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


def describe_other_problem(problem: OtherProblem) -> str:
    times = f" ({problem.count:,} times)" if problem.count > 1 else ""
    recovery = " A later attempt succeeded." if problem.recovered else ""
    return f"{problem.text}{times}.{recovery}"


def changes_heading(verdict: VerdictView) -> str:
    if verdict.step and verdict.step.phase == "approval":
        return "Changed since it was asked for"
    if verdict.tool_last_worked:
        return "Changed since this tool last worked"
    return "Changed before this call. No earlier call of this tool is known to have worked"


def describe_approval(approval: ApprovalView) -> str:
    subject = approval.tool or "a call"
    if approval.call_id:
        subject += f" ({approval.call_id})"
    clauses = []
    for run_id, events in groupby(approval.events, key=lambda event: event.run.id):
        clauses.append(f"{' and '.join(map(describe_approval_event, events))} in run {run_id}")
    if approval.attempts_left_out:
        clauses.append(counted(approval.attempts_left_out, "other attempt"))
    return f"Approval for {subject}: {approval.outcome}. {words.sentence('; '.join(clauses))}"


def describe_approval_event(event: ApprovalEvent) -> str:
    what = f"call {state_word(event.status)}" if event.what == "called" and event.status != "ok" else event.what
    return f"{what} ({event.why})" if event.why else what


def describe_matched_step(step: StepMatch) -> str:
    """As in "call refund on orders: failed (timeout)"."""
    subject = " on ".join(filter(None, (step.tool, step.server)))
    if step.status == "ok":
        outcome = f"ok in {words.duration(step.duration_ms)}" if step.duration_ms else "ok"
    else:
        outcome = "asked" if step.status == "pending" else state_word(step.status)
    if step.cause:
        outcome += f" ({words.cause_word(step.cause)})"
    if step.others:
        outcome += f", and {step.others:,} more"
    return f"{step.phase} {subject}: {outcome}" if subject else f"{step.phase}: {outcome}"


def phase_outcome(cell: PhaseCell, row_cells: list[PhaseCell], is_open: bool) -> str | None:
    """The text of a cell in the table of phases. None where nothing says that the phase should have happened."""
    if cell.step is None:
        connect = row_cells[0].step
        was_connected = connect is not None and connect.status == "ok"
        # No cleanup is due while the run is still open.
        return "not reported" if cell.phase == "cleanup" and was_connected and not is_open else None
    if len(cell.outcomes) > 1:
        return describe_outcomes(cell.outcomes)
    if cell.count > 1 and cell.failures:
        return f"{cell.failures:,} of {cell.count:,} failed"
    if cell.count > 1 and cell.phase == "call" and cell.step.status == "ok":
        return counted(cell.count, "call")
    return step_outcome(cell.step)


def step_outcome(step: StepView) -> str:
    """What came of a step, in a few words. For a step that went well and has nothing else to tell, its duration."""
    return _notable_outcome(step) or words.duration(step.duration_ms)


def step_state_and_outcome(step: StepView) -> str:
    """What came of a step, for a table that has a column for durations."""
    state = state_word(step.state)
    if step.status == "error" and step.diagnosis:
        return f"{state}: {step.diagnosis.summary}"
    outcome = _notable_outcome(step)
    if outcome is None:
        return state
    return outcome if state in outcome or step.phase in ("policy", "approval") else f"{state}: {outcome}"


def _notable_outcome(step: StepView) -> str | None:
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
        if "http_status" in step.diagnosis.evidence:
            return f"HTTP {step.diagnosis.evidence['http_status']}"
        return "failed" if step.diagnosis.cause == "unknown" else words.cause_word(step.diagnosis.cause)
    if step.status != "ok":
        return state_word(step.status)
    if step.phase == "cleanup":
        return _ENDED_BY.get(details.get("ended_by", ""), "closed")
    discovered = details.get("discovered", details.get("exposed"))
    if discovered is None:
        return None
    exposed = details.get("exposed", discovered)
    return counted(discovered, "tool") if exposed == discovered else f"{exposed:,} of {counted(discovered, 'tool')}"
