"""`crux prune`."""

from contextlib import closing
from pathlib import Path

import click
from msgspec.structs import asdict

from crux_local.cli import options
from crux_local.cli.terminal import print_error, print_json, say
from crux_local.errors import CruxError
from crux_local.ingest.storing import catch_up
from crux_local.paths import database_path
from crux_local.store.database import size_on_disk
from crux_local.store.retention import prune
from crux_local.store.writer import Writer
from crux_local.units import format_size, parse_duration, parse_size
from crux_local.views.words import counted


@click.command("prune")
@click.option("--older-than", metavar="30d", help="Delete runs that ended longer ago than this: s, m, h, d or w.")
@click.option("--max-size", metavar="500MB", help="Delete the oldest runs until the database is no larger.")
@click.option("--captured", is_flag=True, help="Remove captured arguments, results and error text, and keep the runs.")
@options.db
@options.as_json
def command(older_than: str | None, max_size: str | None, captured: bool, db: Path | None, as_json: bool) -> None:
    """Delete old runs or captured values, and shrink the database.

    The Catalog keeps its history. This is safe while `crux local` is running.
    """
    if older_than is None and max_size is None and not captured:
        raise click.UsageError("say what to delete, with --older-than, --max-size or --captured")
    age = None if older_than is None else parse_duration(older_than)
    max_bytes = None if max_size is None else parse_size(max_size)
    path = database_path(db)
    bytes_before = size_on_disk(path)
    if not bytes_before:
        raise CruxError(f"there is no database at {path}")
    with closing(Writer(path, catch_up)) as writer:
        pruned = prune(writer, older_than=age, max_bytes=max_bytes, captured=captured)
    # The sizes are taken while the database is closed, so that they leave out this process's own WAL.
    pruned.bytes_before = bytes_before
    pruned.bytes_after = size_on_disk(path)
    if as_json:
        print_json(asdict(pruned) | {"database": str(path)})
    else:
        sizes = f"{format_size(pruned.bytes_before)} → {format_size(pruned.bytes_after)}"
        sentences = []
        if older_than or max_size:
            sentences.append(f"Deleted {counted(pruned.runs, 'run')} with {counted(pruned.spans, 'span')}.")
        if captured:
            sentences.append(f"Removed the captured values of {counted(pruned.uncaptured_runs, 'run')}.")
        say(f"{' '.join(sentences)} Database: {sizes}, at {path}")
    if pruned.is_wal_in_use:
        advice = "Close it, and run this again"
        print_error(f"another program is using the database, so its WAL may still hold them. {advice}")
        raise SystemExit(1)
    if max_bytes is not None and pruned.bytes_after > max_bytes:
        reason = "the Catalog is never pruned, and another process can hold or add data"
        print_error(f"the database is still larger than {format_size(max_bytes)}: {reason}")
        raise SystemExit(1)
