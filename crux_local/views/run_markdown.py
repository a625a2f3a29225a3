"""A run as a few lines of Markdown, for a bug report."""

from collections.abc import Iterator

from crux_local.privacy.inert import markdown
from crux_local.views import words
from crux_local.views.run_detail import RunDetail
from crux_local.views.run_steps import PHASES


def _lines(run: RunDetail) -> Iterator[str]:
    verdict = run.verdict
    yield f"### {markdown(run.name)}: {words.state_word(run.status)}\n"
    yield f"**{markdown(verdict.headline)}.**\n"
    if verdict.fix:
        yield f"Fix: {markdown(verdict.fix)}\n"
    if since := verdict.since_it_worked:
        changed = "; ".join(map(words.difference, since.differences)) or "nothing that was reported has changed"
        yield f"Last worked {since.at:%Y-%m-%d %H:%M} UTC. Since then: {markdown(changed)}.\n"
    for each in verdict.changes + verdict.changed_during_run:
        tool = each.change
        what = "; ".join(f"{c.path} {c.message}" for c in tool.diff.changes[:5]) if tool.diff else tool.kind
        yield f"Change to {markdown(tool.name)} ({tool.severity}): {markdown(what)}.\n"
    if run.phases:
        yield "| server | " + " | ".join(PHASES) + " |"
        yield "|---" * (len(PHASES) + 1) + "|"
        for row in run.phases:
            outcomes = ((cell.step, words.phase_outcome(cell, row.phases) or "–") for cell in row.phases)
            cells = [
                f"{words.state_word(s.status)}: {text}" if s and text != s.status else text for s, text in outcomes
            ]
            yield "| " + " | ".join(map(markdown, [row.server or "not named", *cells])) + " |"
        yield ""
    facts = (f"{run.started_at:%Y-%m-%d %H:%M:%S} UTC", words.duration(run.duration_ms))
    yield f"Run {markdown(run.id)}, {', '.join(facts)}, {words.counted(run.span_count, 'span')}.\n"


def run_markdown(run: RunDetail) -> str:
    return "\n".join(_lines(run))
