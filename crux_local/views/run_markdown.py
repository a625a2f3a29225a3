"""A run as a few lines of Markdown, for a bug report."""

from collections.abc import Iterator

from crux_local.privacy.escaping import escape_markdown
from crux_local.views import run_words, words
from crux_local.views.run_detail import RunDetail
from crux_local.views.run_steps import PHASES, PhaseCell, ServerRow

# A bug report has room for about this many spans' steps.
MARKDOWN_SPANS = 100


def run_markdown(run: RunDetail) -> str:
    verdict = run.verdict
    blocks = [
        f"### {escape_markdown(run.name)}: {words.state_word(verdict.state)}",
        f"**{escape_markdown(verdict.headline)}.**",
        *map(escape_markdown, run_words.verdict_lines(verdict, "{:%Y-%m-%d %H:%M} UTC".format)),
    ]
    if run.phases:
        blocks.append("\n".join(_table_of_phases(run)))
    if run.steps:
        blocks.append("\n".join(_table_of_steps(run)))
    if 0 < len(run.steps) < run.step_count:
        shown = f"{len(run.steps):,} of {run.step_count:,} steps"
        blocks.append(f"{shown}: those around the outcome, and the first failures.")
    facts = (
        escape_markdown(run.id),
        f"{run.started_at:%Y-%m-%d %H:%M:%S} UTC",
        words.duration(run.duration_ms),
        words.counted(run.span_count, "span"),
    )
    blocks.append(f"Run {', '.join(facts)}.")
    return "\n\n".join(blocks) + "\n"


def _table_of_phases(run: RunDetail) -> Iterator[str]:
    yield _table_row("server", *PHASES)
    yield "|---" * (len(PHASES) + 1) + "|"
    for row in run.phases:
        yield _table_row(row.label, *(_describe_cell(cell, row, is_open=run.verdict.is_open) for cell in row.phases))


def _describe_cell(cell: PhaseCell, row: ServerRow, *, is_open: bool) -> str:
    outcome = run_words.phase_outcome(cell, row.phases, is_open) or "–"
    if cell.step is None:
        return outcome
    # A page shows the state as a mark, so here it has to be said.
    state = words.state_word(cell.step.state)
    return outcome if state in outcome else f"{state}: {outcome}"


def _table_of_steps(run: RunDetail) -> Iterator[str]:
    yield "| at | step | server | tool | outcome | took |"
    yield "|--:|---|---|---|---|--:|"
    for step in sorted(run.steps, key=lambda step: step.started_at):
        at = words.duration((step.started_at - run.started_at).total_seconds() * 1000)
        outcome = run_words.step_state_and_outcome(step)
        yield _table_row(at, step.phase, step.server_label, step.tool, outcome, words.duration(step.duration_ms))


def _table_row(*cells: str | None) -> str:
    return "| " + " | ".join(escape_markdown(cell or "–") for cell in cells) + " |"
