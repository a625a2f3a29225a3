"""`crux diff`."""

import sys
from pathlib import Path

import click

from crux_local.catalog.diff.results import fails_threshold
from crux_local.catalog.diff.tools import diff_lists
from crux_local.cli import diff_options, diff_output, options
from crux_local.cli.terminal import print_json, say
from crux_local.project.saved_listings import read_listings


@click.command("diff")
@click.argument("old", type=options.FILE)
@click.argument("new", type=options.FILE)
@click.option("--server", metavar="ID", help="The server to take from a lock file.")
@diff_options.output_options
@options.as_json
@options.unused_db
def command(
    old: Path, new: Path, server: str | None, fail_on: str, show_all: bool, as_markdown: bool, as_json: bool
) -> None:
    """Compare two saved tool lists or lock files, and prove what breaks.

    A tool list is an object with "tools", a JSON-RPC reply to tools/list, or a bare array.
    Exits 1 on the findings that would fail `crux check`.
    """
    diff_options.require_one_format(json=as_json, markdown=as_markdown)
    diff = diff_lists(*read_listings(old, new, server))
    output = diff_output.DiffOutput(diff)
    headline = f"{output.counts.capitalize()}."
    if as_json:
        print_json(diff)
    elif as_markdown:
        click.echo("\n".join([headline, *output.markdown_lines(show_all=show_all)]))
    else:
        say(headline)
        output.print_summary()
        output.print_items(show_all=show_all)
    sys.exit(1 if fails_threshold(diff, fail_on) else 0)
