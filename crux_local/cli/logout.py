"""`crux logout`."""

from pathlib import Path

import click

from crux_local.cli import options
from crux_local.cli.discovering import named_server
from crux_local.cli.terminal import out, plain
from crux_local.project.sign_in import sign_out


@click.command("logout")
@click.argument("name", metavar="SERVER")
@options.url
@options.sse
@options.config
# Signing out records nothing, but a script may give every command the same options.
@click.option("--db", type=options.FILE, hidden=True, expose_value=False)
def command(name: str, url: str | None, sse: bool, config: Path | None) -> None:
    """Delete a server's OAuth tokens from this machine. Commands that are running stop sending them."""
    server, _ = named_server(name, config, url=url, sse=sse)
    if sign_out(server):
        said = f"Signed out of {name}. To withdraw your consent as well, remove Crux Local in the provider's settings."
    else:
        said = f"You were not signed in to {name}."
    out.print(plain(said), soft_wrap=True)
