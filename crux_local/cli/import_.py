"""`crux import`"""

from contextlib import closing
from pathlib import Path
from typing import BinaryIO, cast

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from crux_local.cli import options
from crux_local.cli.terminal import err, out, plain, print_json
from crux_local.ingest.files import ImportSummary, import_file
from crux_local.ingest.pipeline import Pipeline
from crux_local.paths import database_path
from crux_local.privacy.escaping import one_line
from crux_local.privacy.settings import Capture
from crux_local.project.settings import load_privacy
from crux_local.store import search_index
from crux_local.views.words import counted


def _import(pipeline: Pipeline, name: str) -> ImportSummary:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn())
    try:
        with (
            Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress,
            click.open_file(name, "rb") as file,
        ):
            size = 0 if name == "-" else Path(name).stat().st_size
            watched = progress.wrap_file(cast(BinaryIO, file), size, description=one_line(name))
            return import_file(pipeline, name, watched)
    except OSError as error:
        return ImportSummary(name, problem_count=1, problems=[f"cannot be read: {error.strerror}"])


def _report(imported: ImportSummary, as_json: bool) -> None:
    for problem in imported.problems:
        err.print(plain(f"crux: {imported.file}: {problem}"), soft_wrap=True)
    if unnamed := imported.problem_count - len(imported.problems):
        err.print(plain(f"crux: {imported.file}: and {counted(unnamed, 'more problem')}"), soft_wrap=True)
    if not as_json:
        counts = {"span": imported.spans, "record": imported.records, "index update": imported.index_updates}
        summary = ", ".join(counted(count, noun) for noun, count in counts.items() if count) or "nothing"
        if imported.not_stored:
            summary += f"; skipped {counted(imported.not_stored, 'request')} without spans"
        out.print(plain(f"{imported.file}: imported {summary}"), soft_wrap=True)


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.db
@options.capture
@options.as_json
def command(files: tuple[str, ...], db: Path | None, capture: Capture, as_json: bool) -> None:
    """Read OTLP files into the database.

    A file, or - for standard input, can hold OTLP protobuf, OTLP JSON, the Collector's JSON Lines, or what the
    Crux runtime posts: span arrays, record batches and index updates. It can be gzipped. Importing a file again
    changes nothing. A bad line is named, the rest is kept, and the exit status is 2.
    """
    results = []
    with closing(Pipeline(database_path(db), load_privacy(None, capture))) as pipeline:
        for name in files:
            results.append(_import(pipeline, name))
            _report(results[-1], as_json)
    # Otherwise the first search would wait for all of this.
    search_index.catch_up(pipeline.writer.path)
    if as_json:
        print_json({"spans": sum(each.spans for each in results), "files": results})
    if any(each.problem_count for each in results):
        raise SystemExit(2)
