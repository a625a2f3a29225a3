"""Times, counts and steps in the words that pages, terminals and summaries share."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from crux_local.catalog.comparison import Difference
from crux_local.catalog.diff import Change
from crux_local.views.evidence import SinceItWorked
from crux_local.views.run_steps import PhaseCell, StepView
from crux_local.views.run_verdict import VerdictView

# Values are never kept, so a rotated token or an edited variable cannot be seen.
NOTHING_CHANGED = "Nothing recorded has changed; values are not compared."
_STATE_WORDS = {"error": "failed", "never_observed": "never observed", "unknown": "not reported", "unset": "no status"}
_ACTIONS = {
    "allow": "allowed", "warn": "reported", "block": "blocked", "request_approval": "asked for approval",
    "rewrite": "rewrote the arguments", "handle": "supplied the result", "patch": "patched the result",
}  # fmt: skip
_APPROVALS = {"ok": "approved", "pending": "asked"}
_ANSWERS = {"ok": "approved", "denied": "denied", "invalid": "invalid"}


def state_word(state: str) -> str:
    return _STATE_WORDS.get(state, state)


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


def difference(each: Difference) -> str:
    return each.what if each.old is None else f"{each.what} {each.old} → {each.new}"


def since_it_worked(since: SinceItWorked, when: Callable[[datetime], str] = relative) -> str:
    changes = "; ".join(map(difference, since.differences))
    return f"Last worked {when(since.at)}. " + (f"Since then: {changes}." if changes else NOTHING_CHANGED)


def verdict_lines(verdict: VerdictView, when: Callable[[datetime], str] = relative) -> Iterator[str]:
    """All that follows the headline."""
    if verdict.fix:
        yield f"Fix: {verdict.fix}"
    if verdict.since_it_worked:
        yield since_it_worked(verdict.since_it_worked, when)
    if verdict.stale_tools:
        yield f"Now stale: {counted(verdict.stale_tools, 'tool')}."
    if verdict.step and (other := verdict.step.other_run) and verdict.step.phase == "approval":
        yield f"{'Answered' if verdict.step.answer else 'Asked for'} in run {other.id}."
    for tool in (each.change for each in verdict.changes + verdict.changed_during_run):
        what = "; ".join(f"{each.path} {change(each)}" for each in tool.diff.changes[:5]) if tool.diff else ""
        yield f"Change to {tool.name} ({tool.severity}): {what or tool.kind}."
    for warning in verdict.warnings:
        yield f"Warning: {warning.summary}. {warning.fix}"


def step_outcome(step: StepView) -> str:
    """What came of a step, in a few words."""
    details = step.details
    if step.status in ("unknown", "running"):
        return state_word(step.status)
    if step.phase == "policy":
        action = details.get("action", step.status)
        return " ".join(filter(None, (details.get("policy"), _ACTIONS.get(action, action))))
    if step.phase == "approval":
        if step.answer:
            return f"asked, then {_ANSWERS.get(step.answer, step.answer)}"
        return "asked" if details.get("asks") else _APPROVALS.get(step.status, step.status)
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
    return "closed" if step.phase == "cleanup" else duration(step.duration_ms)


def phase_outcome(cell: PhaseCell, cells: list[PhaseCell]) -> str | None:
    """None where nothing says that the phase should have happened."""
    if cell.step is None:
        connect = cells[0].step
        was_open = connect is not None and connect.status == "ok"
        return "not reported" if cell.phase == "cleanup" and was_open else None
    if cell.count > 1 and cell.failures:
        return f"{cell.failures:,} of {cell.count:,} failed"
    if cell.count > 1 and cell.phase == "call" and cell.step.status == "ok":
        return counted(cell.count, "call")
    return step_outcome(cell.step)
