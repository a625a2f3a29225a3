"""`crux discover`: connects to servers, lists their tools, and prints what worked and what to mend."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.discovering import discover_and_record, unconfigured_server
from crux_local.privacy.settings import Capture
from crux_local.project.config import Server, load_config
from crux_local.project.settings import load_privacy
from crux_local.runtime.transports import Http, Stdio

if TYPE_CHECKING:
    from crux_local.cli.discovery_history import DiscoveryWithHistory


@click.command("discover", options_metavar="[OPTIONS]")
@click.argument("words", metavar="[SERVER]... | --id ID -- COMMAND...", nargs=-1)
@click.option("--id", "server_id", metavar="ID", help="Discover one server that is in no config, under this id.")
@click.option("--url", help="With --id: its Streamable HTTP URL.")
@click.option(
    "--timeout", type=click.FloatRange(0, 1e9, min_open=True), metavar="SECONDS", help="In place of timeout_secs."
)
@options.config
@options.db
@options.capture
@options.as_json
def command(
    words: tuple[str, ...],
    server_id: str | None,
    url: str | None,
    timeout: float | None,
    config: Path | None,
    db: Path | None,
    capture: Capture,
    as_json: bool,
) -> None:
    """Connect to servers, list their tools, close them and record what happened.

    \b
      crux discover                       every server in crux.toml
      crux discover --config .mcp.json    another client's servers
      crux discover --id docs --url https://example.com/mcp
      crux discover --id time -- uvx mcp-server-time
    """
    if server_id is None and url is not None:
        raise click.UsageError("--url needs --id, the name to record the server under.")
    if server_id is None:
        project = load_config(config)
        servers = project.select(words)
        configured = project.servers
        skipped = () if words else project.skipped
    else:
        servers = (_server_from_options(server_id, url, words),)
        configured = ()
        skipped = ()
    if timeout:
        servers = tuple(replace(each, source=replace(each.source, timeout_secs=timeout)) for each in servers)
    database = paths.database_path(db, config)
    privacy = load_privacy(config, capture)
    results = discover_and_record(servers, configured, database, privacy, preload=["crux_local.cli.discovery_output"])

    # What only the output needs is imported after the servers have been started.
    from crux_local.cli.discovery_output import print_discoveries
    from crux_local.cli.terminal import print_json

    if as_json:
        print_json(
            {"servers": [_as_data(result) for result in results], "skipped": [each.as_data() for each in skipped]}
        )
    else:
        print_discoveries(results, skipped)
    sys.exit(0 if all(result.status == "ok" for result in results) else 1)


def _server_from_options(id: str, url: str | None, words: tuple[str, ...]) -> Server:
    if bool(url) == bool(words):
        raise click.UsageError("With --id, give either --url URL or -- COMMAND.")
    transport = Http("streamable-http", url) if url else Stdio(words[0], words[1:])
    return unconfigured_server(id, transport)


def _as_data(result: "DiscoveryWithHistory") -> dict[str, Any]:
    tools = [
        {
            "name": tool.exposed_name,
            "remote_name": tool.definition.name,
            "exposed": tool.exposed,
            "hidden_by": tool.hidden_by,
        }
        for tool in result.listing.tools
    ]
    shown = ("id", "status", "run_id", "diagnosis", "warnings", "since_it_worked", "detail", "stderr", "stdout_sample")
    return {key: getattr(result, key) for key in shown} | {"tools": tools}
