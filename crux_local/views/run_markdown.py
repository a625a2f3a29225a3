"""A run as a few lines of Markdown, for a bug report."""

from collections.abc import Iterator

from crux_local.privacy.escaping import escape_markdown
from crux_local.views import call_words, words
from crux_local.views.run_detail import RunDetail
from crux_local.views.run_steps import PHASES

# A bug report has room for about this many spans' steps.
MARKDOWN_SPANS = 100


def _steps(run: RunDetail) -> Iterator[str]:
    if not run.steps:
        return
    yield "| at | step | server | tool | outcome | took |"
    yield "|--:|---|---|---|---|--:|"
    for step in sorted(run.steps, key=lambda step: step.started_at):
        at = words.duration((step.started_at - run.started_at).total_seconds() * 1000)
        cells = (
            at,
            step.phase,
            step.server_label,
            step.tool,
            call_words.step_result(step),
            words.duration(step.duration_ms),
        )
        yield "| " + " | ".join(escape_markdown(cell or "–") for cell in cells) + " |"
    yield ""
    if len(run.steps) < run.step_count:
        yield f"{len(run.steps):,} of {run.step_count:,} steps: those around the outcome, and the first failures.\n"


def _lines(run: RunDetail) -> Iterator[str]:
    verdict = run.verdict
    yield f"### {escape_markdown(run.name)}: {words.state_word(verdict.state)}\n"
    yield f"**{escape_markdown(verdict.headline)}.**\n"
    for line in words.verdict_lines(verdict, "{:%Y-%m-%d %H:%M} UTC".format):
        yield f"{escape_markdown(line)}\n"
    if run.phases:
        yield "| server | " + " | ".join(PHASES) + " |"
        yield "|---" * (len(PHASES) + 1) + "|"
        for row in run.phases:
            outcomes = (
                (cell.step, words.phase_outcome(cell, row.phases, verdict.is_open) or "–") for cell in row.phases
            )
            cells = [
                f"{words.state_word(s.state)}: {text}" if s and words.state_word(s.state) not in text else text
                for s, text in outcomes
            ]
            yield "| " + " | ".join(map(escape_markdown, [row.label, *cells])) + " |"
        yield ""
    yield from _steps(run)
    facts = (f"{run.started_at:%Y-%m-%d %H:%M:%S} UTC", words.duration(run.duration_ms))
    yield f"Run {escape_markdown(run.id)}, {', '.join(facts)}, {words.counted(run.span_count, 'span')}.\n"


def run_markdown(run: RunDetail) -> str:
    return "\n".join(_lines(run))
