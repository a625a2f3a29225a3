"""`crux mcp`. Its tools are in `mcp_server`."""

from pathlib import Path

import click

from crux_local.cli import options
from crux_local.paths import database_path
from crux_local.views.project import Project


@click.command("mcp")
@options.config
@options.db
def command(config: Path | None, db: Path | None) -> None:
    """Serve runs, the Catalog and drift to a coding agent, read-only, as an MCP server over stdio."""
    project = Project.load(config)
    # The MCP SDK takes a second to import, which a mistake in the config should not have to wait for.
    from crux_local.cli.mcp_server import make_server

    make_server(database_path(db, config), project).run()
