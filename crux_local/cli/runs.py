"""`crux runs`."""

from contextlib import closing
from pathlib import Path

import click
from rich.text import Text

from crux_local import paths
from crux_local.advised_commands import CommandCompleter
from crux_local.cli import options
from crux_local.cli.call_output import print_comparison, print_values
from crux_local.cli.terminal import joined, out, plain, print_json, say, state, table
from crux_local.store.run_queries import RunFilter
from crux_local.views import run_words, words
from crux_local.views.project import Project, advise_first_discovery, make_completer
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
    **filters: str,
) -> None:
    """List runs, newest first; or show the run with this run id or trace id."""
    # A config that cannot be read is no error here. A run then only lacks the advice on running its call again.
    project = Project.locate(config)
    reader = Reader(paths.database_path(db, config), lambda: project.declared)
    if id is None:
        _list_runs(reader, project, RunFilter(**filters), cursor=cursor, limit=limit, as_json=as_json)
    else:
        _show_run(reader, project, id, as_markdown=markdown, as_json=as_json)


def _list_runs(
    reader: Reader, project: Project, run_filter: RunFilter, *, cursor: str, limit: int, as_json: bool
) -> None:
    with closing(reader), reader.snapshot():
        page = list_runs(reader, run_filter, cursor, limit)
    if as_json:
        print_json(page)
    elif page.runs:
        _print_list(page)
    elif run_filter != RunFilter():
        say("No run matches.")
    else:
        project.read_again()
        advice = f"Try {advise_first_discovery(project)}, or `crux local`."
        say(f"No runs in {reader.path}. {make_completer(project, reader.path).complete_in(advice)}")


def _show_run(reader: Reader, project: Project, id: str, *, as_markdown: bool, as_json: bool) -> None:
    project.read_again()
    with closing(reader), reader.snapshot():
        window = None if as_json else _SHOWN_SPANS
        run = run_detail(reader, id, window=window, as_excerpt=True, capturing=project.privacy.capture)
    if as_json:
        print_json(run)
    elif as_markdown:
        click.echo(run_markdown(run), nl=False)
    else:
        servers = tuple(step.server for step in run.steps if step.server)
        _print_verdict(run, make_completer(project, reader.path, servers))
        _print_phases(run)
        _print_spans(run)


def _print_list(page: RunList) -> None:
    for run in page.runs:
        status = state(run.state)
        status.pad_right(15 - len(status))
        facts = f"{words.relative_time(run.started_at):>10}  {words.duration(run.duration_ms):>7}"
        say(joined("  ", [plain(run.id, "dim"), status, Text(facts), plain(run.name, "bold")]))
        if run.step:
            say(Text("  └ ") + state(run.step.status, run_words.describe_matched_step(run.step)))
        elif run.headline:
            say(Text("  └ ") + plain(run.headline))
    if page.next:
        say(f"For older runs, add --cursor {page.next}", "dim")


def _print_verdict(run: RunDetail, commands: CommandCompleter) -> None:
    facts = (words.duration(run.duration_ms), words.relative_time(run.started_at), run.id)
    say(joined(" · ", [plain(run.name, "bold"), state(run.verdict.state), *facts]))
    say()
    say(f"{run.verdict.headline}.", "bold")
    if run.verdict.captured_reason:
        say(f"Reason given: {run.verdict.captured_reason}")
    print_values(run.values)
    for line in run_words.verdict_lines(run.verdict):
        say(commands.complete_in(line))
    if run.comparison:
        print_comparison(run.comparison)


def _print_phases(run: RunDetail) -> None:
    if run.phases:
        say()
    for row in run.phases:
        cells = [plain(row.label, "bold")]
        for cell in row.phases:
            outcome = run_words.phase_outcome(cell, row.phases, run.verdict.is_open)
            if outcome:
                cells.append(Text(f"{cell.phase} ") + state(cell.step.state if cell.step else "unknown", outcome))
        say(joined("   ", cells))
        for note in row.notes:
            say(note, "dim")


def _print_spans(run: RunDetail) -> None:
    spans = table("AT", "TOOK", "SPAN")
    top = min(span.depth for span in run.spans)
    for span in run.spans:
        name = " ".join(filter(None, (span.name, span.subject)))
        label = plain(name) if span.status in ("ok", "unset") else state(span.status, name)
        indent = Text("  " * min(span.depth - top, _DEEPEST_INDENT))
        spans.add_row(words.duration(span.offset_ms), words.duration(span.duration_ms), indent + label)
    say()
    out.print(spans)
    if len(run.spans) < run.span_count:
        say(f"{len(run.spans)} of {run.span_count:,} spans; --json has them all.", "dim")
