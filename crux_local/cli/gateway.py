"""`crux gateway`."""

import asyncio
import gc
import json
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

import anyio
import click

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.signals import on_stop_signal
from crux_local.gateway.gateway import Gateway, log_to_stderr
from crux_local.gateway.session_manager import SessionManager
from crux_local.gateway.stdio import ClientPipes, serve_stdio
from crux_local.guards.access import TOKEN_VARIABLE, Access
from crux_local.guards.sockets import DEFAULT_HOST, format_url, listen, listening_port
from crux_local.ingest.recorder import recorder
from crux_local.privacy.settings import Capture
from crux_local.project.config import load_config
from crux_local.project.settings import load_privacy
from crux_local.store.database import limit_memory

Serve = Callable[[SessionManager], Awaitable[None]]

# A gateway runs all day beside an editor, and would fill a large page cache for little gain.
_SQLITE_BYTES = 2_000_000


@click.command("gateway")
@click.option("--plan", is_flag=True, help="List no server's tools, and refuse every call to them.")
@click.option(
    "--context-budget",
    type=click.IntRange(1),
    metavar="TOKENS",
    help="Defer the tools when their schemas pass 15% of this. Default: 128000.",
)
@click.option("--port", type=click.IntRange(0, 65535), help="Serve Streamable HTTP at /mcp, in place of stdio.")
@click.option("--host", help=f"With --port: the address to listen on. Default: {DEFAULT_HOST}.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="With --port: a host name to answer to.")
@options.config
@options.db
@options.capture
def command(
    plan: bool,
    context_budget: int | None,
    port: int | None,
    host: str | None,
    names: tuple[str, ...],
    config: Path | None,
    db: Path | None,
    capture: Capture,
) -> None:
    """Serve the configured servers as one MCP server, and record every connection and call.

    \b
    Have your client start it, with absolute paths:
      crux gateway --config /path/to/crux.toml
    """
    if port is None and (host or names):
        raise click.UsageError("--host and --allow-host need --port.")
    at_terminal = sys.stdin.isatty()
    pipes = ClientPipes.claim() if port is None else None  # This comes before the hooks file can print.
    log_to_stderr()
    limit_memory(_SQLITE_BYTES)
    database = paths.database_path(db, config)
    gateway = Gateway(load_config(config), database, plan=plan, context_budget=context_budget)
    privacy = load_privacy(config, capture)
    with recorder(database, privacy, "crux-gateway", lazy=True) as recording:
        serve: Serve
        if pipes is None:
            serve = _open_port(host or DEFAULT_HOST, port or 0, names)
        else:
            serve = partial(serve_stdio, pipes=pipes)
            if at_terminal:
                click.echo("Waiting for an MCP client on stdin; the Setup page has its entry. Ctrl-C stops.", err=True)
        # A large result is thousands of new objects, and each collection that they caused would scan all our modules.
        gc.freeze()
        asyncio.run(_serve_until_stopped(gateway.open(recording, privacy.capture), serve))


async def _serve_until_stopped(gateway: AbstractAsyncContextManager[SessionManager], serve: Serve) -> None:
    """A signal ends the serving, so that the children are closed in the ordinary way."""
    serving = anyio.CancelScope()
    on_stop_signal(serving.cancel)
    async with gateway as manager:
        with serving:
            await serve(manager)


def _open_port(host: str, port: int, names: tuple[str, ...]) -> Serve:
    """Opens the port, prints the entry for a client's config, and returns the function that serves there."""
    # The web server is slow to import, and a gateway on stdio does not need it.
    from crux_local.gateway.http import PATH, serve_http

    access = Access.for_host(host, always_token=True, hosts=names)
    sockets = listen(host, port)
    has_own_token = bool(os.environ.get(TOKEN_VARIABLE))
    # A token that the user has set is not printed. The client can read the same variable.
    token = f"${{{TOKEN_VARIABLE}}}" if has_own_token else access.token
    entry = {
        "type": "http",
        "url": format_url(host, listening_port(sockets)) + PATH,
        "headers": {"Authorization": f"Bearer {token}"},
    }
    click.echo(json.dumps({"mcpServers": {"crux": entry}}, indent=2))
    if not has_own_token:
        click.echo(f"The token is new at each start. Set {TOKEN_VARIABLE} to keep one.", err=True)
    return partial(serve_http, sockets=sockets, access=access)
