"""Discovery as `discover`, `lock` and `check` run it: with progress, recorded, and compared with the last success.

Importing takes most of these commands' time, so this module imports at first only what it takes to start the servers.
"""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from opentelemetry.trace import TracerProvider

from crux_local.cli.signals import cancel_on_stop_signal
from crux_local.cli.slow_start import Preloader, showing_progress_if_slow
from crux_local.ingest.recorder import recording
from crux_local.privacy.settings import PrivacySettings
from crux_local.project.config import Server, load_config
from crux_local.project.config.references import crux_syntax
from crux_local.project.config.server import TransportTemplate
from crux_local.project.discovery import DiscoveryResult, ReadLastKnown, Stage, discover
from crux_local.runtime.transports import Http, Stdio

if TYPE_CHECKING:
    from crux_local.cli.discovery_history import DiscoveryWithHistory

_NEEDED_AFTERWARDS = ("crux_local.cli.discovery_history", "crux_local.ingest.pipeline", "crux_local.views.portability")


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
    servers: Sequence[Server],
    configured: Sequence[Server],
    database: Path,
    privacy: PrivacySettings,
    *,
    preload: Sequence[str] = (),
) -> "list[DiscoveryWithHistory]":
    """`configured` has every server that these could collide with.

    `preload` names the modules that the caller will import afterwards.
    """

    def read_last_known() -> dict[str, set[str]]:
        from crux_local.cli.discovery_history import read_last_known_names

        return read_last_known_names(database, configured)

    try:
        with recording(database, privacy) as provider:
            provider.add_span_processor(Preloader([*_NEEDED_AFTERWARDS, *preload]))
            results = asyncio.run(_discover_with_progress(servers, provider, privacy, read_last_known))
    except asyncio.CancelledError:
        click.echo("Interrupted. Every server was closed.", err=True)
        sys.exit(130)

    from crux_local.cli.discovery_history import add_history

    return add_history(database, results)


async def _discover_with_progress(
    servers: Sequence[Server],
    provider: TracerProvider,
    privacy: PrivacySettings,
    read_last_known: ReadLastKnown,
) -> list[DiscoveryResult]:
    """A stop signal closes every child before it ends this process."""
    cancel_on_stop_signal()

    stages: dict[str, Stage] = dict.fromkeys((server.id for server in servers), "connecting")
    with showing_progress_if_slow(stages):
        return await discover(
            servers, provider, capture=privacy.capture, on_progress=stages.__setitem__, read_last_known=read_last_known
        )
