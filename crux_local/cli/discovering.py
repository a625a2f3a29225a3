"""Discovery as `discover`, `lock` and `check` run it: with progress, recorded, and compared with the last success."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import click
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from crux_local.cli.signals import on_stop_signal
from crux_local.cli.terminal import err, plain
from crux_local.ingest.recorder import recording
from crux_local.privacy.settings import PrivacySettings
from crux_local.project.config import Server, load_config
from crux_local.project.config.references import crux_syntax
from crux_local.project.config.server import TransportTemplate
from crux_local.project.discovery import DiscoveryResult, Stage, discover
from crux_local.runtime.transports import Http, Stdio
from crux_local.views.portability import portability_warnings
from crux_local.views.reader import Reader
from crux_local.views.server_state import (
    SinceItWorked,
    compare_with_last_success,
    describe_discovery,
    last_known_names,
    read_server_state,
)


@dataclass(frozen=True)
class DiscoveryWithHistory(DiscoveryResult):
    # These are set only for a server that failed, and that has worked before.
    since_it_worked: SinceItWorked | None = None
    stale_tools: int = 0


def unconfigured_server(id: str, transport: Http | Stdio) -> Server:
    """A server that is given on the command line."""
    if not id.strip() or not id.isprintable():
        raise click.UsageError("A server needs a printable name.")
    return Server(TransportTemplate(transport, crux_syntax(Path.cwd()), Path.cwd()).source(id))


def named_server(name: str, config: Path | None, *, url: str | None, sse: bool) -> tuple[Server, Sequence[Server]]:
    """The server, and all that are configured beside it."""
    if url is not None:
        return unconfigured_server(name, Http("sse" if sse else "streamable-http", url)), ()
    if sse:
        raise click.UsageError("--sse needs --url.")
    loaded = load_config(config)
    return loaded.select([name])[0], loaded.servers


def discover_and_record(
    servers: Sequence[Server], configured: Sequence[Server], database: Path, privacy: PrivacySettings
) -> list[DiscoveryWithHistory]:
    """`configured` has every server that these could collide with."""
    with closing(Reader(database)) as reader, reader.snapshot():
        last_known = last_known_names(reader, configured)
    results = _discover_with_progress(servers, database, privacy, last_known)
    # The first reader cannot be used again, since there may have been no database when it was opened.
    with closing(Reader(database)) as reader, reader.snapshot():
        return [_with_history(reader, _with_portability(result)) for result in results]


def _with_portability(result: DiscoveryResult) -> DiscoveryResult:
    return replace(result, warnings=(*result.warnings, *portability_warnings(result.listing.tools)))


def _with_history(reader: Reader, result: DiscoveryResult) -> DiscoveryWithHistory:
    if result.diagnosis is None:
        return DiscoveryWithHistory(**vars(result))
    state = read_server_state(reader, result.id)
    if state.latest is None:
        return DiscoveryWithHistory(**vars(result))
    connection = describe_discovery(reader, result.id, state.latest).connection
    since = compare_with_last_success(reader, result.id, state.latest.at, connection)
    return DiscoveryWithHistory(**vars(result), since_it_worked=since, stale_tools=state.stale_count)


def _discover_with_progress(
    servers: Sequence[Server], database: Path, privacy: PrivacySettings, last_known: Mapping[str, set[str]]
) -> list[DiscoveryResult]:
    """A stop signal closes every child before it ends this process."""
    stages: dict[str, Stage] = dict.fromkeys((server.id for server in servers), "connecting")
    spinner = Spinner("dots")

    def progress_table() -> Table:
        grid = Table.grid(padding=(0, 1))
        for id, stage in stages.items():
            mark = {"listed": Text("✓", "green"), "failed": Text("✕", "red")}.get(stage, spinner)
            grid.add_row(mark, plain(id), plain(stage, "dim"))
        return grid

    async def run() -> list[DiscoveryResult]:
        task = asyncio.current_task()
        assert task is not None
        on_stop_signal(task.cancel)
        return await discover(
            servers, provider, capture=privacy.capture, on_progress=stages.__setitem__, last_known=last_known
        )

    live = Live(get_renderable=progress_table, console=err, transient=True) if err.is_terminal else nullcontext()
    try:
        with recording(database, privacy) as provider, live:
            return asyncio.run(run())
    except asyncio.CancelledError:
        err.print("Interrupted. Every server was closed.")
        sys.exit(130)
