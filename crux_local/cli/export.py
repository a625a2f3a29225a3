"""`crux export`."""

import gzip
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import click

from crux_local.cli import options
from crux_local.cli.terminal import say_on_stderr
from crux_local.errors import CruxError
from crux_local.paths import database_path
from crux_local.store.database import files_of
from crux_local.store.run_queries import RunFilter
from crux_local.views.otlp_export import chosen_runs, otlp_lines
from crux_local.views.reader import Reader
from crux_local.views.words import counted


@click.command("export")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--status", default="", help="Only runs with this status.")
@click.option("--server", default="", help="Only runs that used this server.")
@click.option("--tool", default="", help="Only runs that used this tool, on that server if one is given.")
@options.since
@options.until
@click.option(
    "-o", "--output", type=options.FILE, help="The file to write, gzipped if it ends in .gz. Default: stdout."
)
@options.db
@options.as_json
def command(ids: tuple[str, ...], output: Path | None, db: Path | None, as_json: bool, **filters: str) -> None:
    """Write runs as OTLP JSON.

    Choose runs by run or trace ID, or by filter; by default all are written. The history of their servers goes
    with them, so `crux import` gives the same runs and Catalog. Past 32 MiB the output is JSON Lines.
    """
    run_filter = RunFilter(**filters)
    has_filter = run_filter != RunFilter()
    path = database_path(db)
    if ids and has_filter:
        raise click.UsageError("choose runs by ID or by filter, not both")
    if output and output.resolve() in files_of(path.resolve()):
        raise click.UsageError("--output names the database itself")
    with closing(Reader(path)) as reader, reader.snapshot():
        rows = chosen_runs(reader, ids, run_filter)
        lines = otlp_lines(reader, rows, whole_catalog=not ids and not has_filter)
        if output:
            _save(lines, output)
        else:
            for line in lines:
                click.echo(line, nl=False)
    if output or not rows:
        say_on_stderr(f"Exported {counted(len(rows), 'run')} from {path}")


def _save(lines: Iterable[str], output: Path) -> None:
    try:
        with gzip.open(output, "wt", compresslevel=6) if output.suffix == ".gz" else output.open("w") as file:
            file.writelines(lines)
    except OSError as error:
        raise CruxError(f"cannot write {output}: {error.strerror}") from None
