"""`crux runs`."""

from contextlib import closing
from pathlib import Path

import click
from rich.text import Text

from crux_local import paths
from crux_local.advised_commands import CommandCompleter
from crux_local.cli import options
from crux_local.cli.call_output import print_comparison, print_values
from crux_local.cli.terminal import out, plain, print_json, state, table
from crux_local.store.run_queries import RunFilter
from crux_local.views import words
from crux_local.views.project import Project
from crux_local.views.reader import Reader
from crux_local.views.run_detail import RunDetail, run_detail
from crux_local.views.run_list import RunList, list_runs
from crux_local.views.run_markdown import run_markdown

_SHOWN_SPANS = 100
_DEEPEST_INDENT = 12


@click.command("runs")
@click.argument("id", required=False)
@click.option("--status", default="", help="error, blocked, suspended, waiting, running, incomplete or ok.")
@click.option("--server", default="", help="Runs with a step on this server.")
@click.option("--tool", default="", help="That step is of this tool.")
@click.option("--phase", default="", help="That step has this phase; or, as in connect:failed, went wrong in it.")
@click.option(
    "--outcome", default="", help="That step has this status, such as error or denied; or is wrong in any way."
)
@options.search
@options.since
@options.until
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@click.option("--cursor", default="", help="Go on from an earlier list.")
@click.option("--markdown", is_flag=True, help="With ID: a summary for a bug report.")
@options.config
@options.db
@options.as_json
def command(
    id: str | None,
    limit: int,
    cursor: str,
    markdown: bool,
    config: Path | None,
    db: Path | None,
    as_json: bool,
    **given: str,
) -> None:
    """List runs, newest first; or show the run with this run id or trace id."""
    # A config that cannot be read only leaves a run without its advice on running a call again.
    project = Project(paths.project_root(config), config and config.absolute())
    if id is not None:
        project.read_again()
    with closing(Reader(paths.database_path(db, config), lambda: project.authorship)) as reader, reader.snapshot():
        wanted = RunFilter(**given)
        if id is None:
            view: RunList | RunDetail = list_runs(reader, wanted, cursor, limit)
        else:
            window = None if as_json else _SHOWN_SPANS
            view = run_detail(reader, id, window=window, as_excerpt=True, capturing=project.privacy.capture)
    if as_json:
        print_json(view)
    elif isinstance(view, RunDetail):
        click.echo(run_markdown(view), nl=False) if markdown else _print_run(view)
    elif view.runs:
        _print_list(view)
    elif wanted != RunFilter():
        out.print("No run matches.")
    else:
        commands = CommandCompleter(reader.path, project.config_path, project.root)
        advice = commands.complete_in("Try `crux discover`, or `crux local`.")
        out.print(plain(f"No runs in {reader.path}. {advice}"), soft_wrap=True)


def _print_list(found: RunList) -> None:
    for run in found.runs:
        status = state(run.approval or run.status)
        status.pad_right(12 - len(status))
        facts = f"{words.relative(run.started_at):>10}  {words.duration(run.duration_ms):>7}"
        out.print(Text("  ").join([plain(run.id, "dim"), status, Text(facts), plain(run.name, "bold")]), soft_wrap=True)
        if run.step:
            out.print(Text("  └ ") + state(run.step.status, words.matched_step(run.step)), soft_wrap=True)
        elif run.headline:
            out.print(Text("  └ ") + plain(run.headline), soft_wrap=True)
    if found.next:
        out.print(plain(f"For older runs, add --cursor {found.next}", "dim"))


def _print_run(run: RunDetail) -> None:
    facts = (words.duration(run.duration_ms), words.relative(run.started_at), run.id)
    out.print(Text(" · ").join([plain(run.name, "bold"), state(run.verdict.state), *map(plain, facts)]), soft_wrap=True)
    out.print(Text("\n") + plain(f"{run.verdict.headline}.", "bold"), soft_wrap=True)
    if run.verdict.captured_reason:
        out.print(plain(f"Reason given: {run.verdict.captured_reason}"), soft_wrap=True)
    print_values(run.values)
    for line in words.verdict_lines(run.verdict):
        out.print(plain(line), soft_wrap=True)
    if run.comparison:
        print_comparison(run.comparison)

    for row in run.phases:
        cells = [plain(row.label, "bold")]
        for cell in row.phases:
            if outcome := words.phase_outcome(cell, row.phases, run.verdict.is_open):
                cells.append(Text(f"{cell.phase} ") + state(cell.step.state if cell.step else "unknown", outcome))
        out.print(Text("\n" * (row is run.phases[0])) + Text("   ").join(cells), soft_wrap=True)
        for note in row.notes:
            out.print(plain(note, "dim"), soft_wrap=True)

    spans = table("AT", "TOOK", "SPAN")
    top = min(span.depth for span in run.spans)
    for span in run.spans:
        name = " ".join(filter(None, (span.name, span.subject)))
        label = plain(name) if span.status in ("ok", "unset") else state(span.status, name)
        indent = Text("  " * min(span.depth - top, _DEEPEST_INDENT))
        spans.add_row(words.duration(span.offset_ms), words.duration(span.duration_ms), indent + label)
    out.line()
    out.print(spans)
    if len(run.spans) < run.span_count:
        out.print(plain(f"{len(run.spans)} of {run.span_count:,} spans; --json has them all.", "dim"))
