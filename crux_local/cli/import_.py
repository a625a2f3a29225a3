"""`crux import`."""

from contextlib import closing
from pathlib import Path
from typing import BinaryIO, cast

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from crux_local.cli import options
from crux_local.cli.terminal import err, print_error, print_json, say
from crux_local.ingest.files import ImportSummary, import_file
from crux_local.ingest.pipeline import Pipeline
from crux_local.paths import database_path
from crux_local.privacy.escaping import one_line
from crux_local.privacy.settings import Capture
from crux_local.project.settings import load_privacy
from crux_local.store import search_index
from crux_local.views.words import counted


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
            summary = _import_with_progress(pipeline, name)
            results.append(summary)
            _print_problems(summary)
            if not as_json:
                _print_counts(summary)
    # Otherwise the first search would have to index all of this.
    search_index.catch_up(pipeline.writer.path)
    if as_json:
        print_json({"spans": sum(summary.spans for summary in results), "files": results})
    if any(summary.problem_count for summary in results):
        raise SystemExit(2)


def _import_with_progress(pipeline: Pipeline, name: str) -> ImportSummary:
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


def _print_problems(summary: ImportSummary) -> None:
    for problem in summary.problems:
        print_error(f"{summary.file}: {problem}")
    left_out = summary.problem_count - len(summary.problems)
    if left_out:
        print_error(f"{summary.file}: and {counted(left_out, 'more problem')}")


def _print_counts(summary: ImportSummary) -> None:
    counts = {"span": summary.spans, "record": summary.records, "index update": summary.index_updates}
    imported = ", ".join(counted(count, noun) for noun, count in counts.items() if count) or "nothing"
    if summary.not_stored:
        imported += f"; skipped {counted(summary.not_stored, 'request')} without spans"
    say(f"{summary.file}: imported {imported}")
