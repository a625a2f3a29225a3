"""`crux prune`"""

from contextlib import closing
from pathlib import Path

import click
from msgspec.structs import asdict

from crux_local.cli import options
from crux_local.cli.terminal import err, out, plain, print_json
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
    if not (bytes_before := size_on_disk(path)):
        raise CruxError(f"there is no database at {path}")
    with closing(Writer(path, catch_up)) as writer:
        pruned = prune(writer, older_than=age, max_bytes=max_bytes, captured=captured)
    # Without the files that this process itself had open.
    pruned.bytes_before, pruned.bytes_after = bytes_before, size_on_disk(path)
    if as_json:
        print_json(asdict(pruned) | {"database": str(path)})
    else:
        sizes = f"{format_size(pruned.bytes_before)} → {format_size(pruned.bytes_after)}"
        done = []
        if older_than or max_size:
            done.append(f"Deleted {counted(pruned.runs, 'run')} with {counted(pruned.spans, 'span')}.")
        if captured:
            done.append(f"Removed the captured values of {counted(pruned.uncaptured_runs, 'run')}.")
        out.print(plain(f"{' '.join(done)} Database: {sizes}, at {path}"), soft_wrap=True)
    if pruned.is_wal_in_use:
        advice = "Close it, and run this again"
        err.print(
            f"crux: another program is using the database, so its WAL may still hold them. {advice}", soft_wrap=True
        )
        raise SystemExit(1)
    if max_bytes is not None and pruned.bytes_after > max_bytes:
        why = "the Catalog is never pruned, and another process can hold or add data"
        err.print(f"crux: the database is still larger than {format_size(max_bytes)}: {why}", soft_wrap=True)
        raise SystemExit(1)
