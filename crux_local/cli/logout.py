"""`crux logout`."""

from pathlib import Path

import click

from crux_local.cli import options
from crux_local.cli.discovering import named_server
from crux_local.cli.terminal import say
from crux_local.project.sign_in import sign_out


@click.command("logout")
@click.argument("name", metavar="SERVER")
@options.url
@options.sse
@options.config
@options.unused_db
def command(name: str, url: str | None, sse: bool, config: Path | None) -> None:
    """Delete a server's OAuth tokens from this machine. Commands that are running stop sending them."""
    server, _ = named_server(name, config, url=url, sse=sse)
    if sign_out(server):
        say(f"Signed out of {name}. To withdraw your consent as well, remove Crux Local in the provider's settings.")
    else:
        say(f"You were not signed in to {name}.")
