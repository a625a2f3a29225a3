"""`crux discover`."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from crux_local import home
from crux_local.cli import options
from crux_local.cli.terminal import err, out, plain, print_json, state, table
from crux_local.ingest.recorder import recording
from crux_local.privacy.capture import Capture
from crux_local.privacy.inert import visible
from crux_local.project.config import Server, load_config
from crux_local.project.config.references import crux_syntax
from crux_local.project.config.server import Template
from crux_local.project.discovery import Discovered, Stage, discover
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.transports import Http, Stdio

_SHOWN_WARNINGS = 10


@click.command("discover", options_metavar="[OPTIONS]")
@click.argument("words", metavar="[SERVER]... | --id ID -- COMMAND...", nargs=-1)
@click.option("--id", "one_off", metavar="ID", help="Discover one server that is in no config, under this id.")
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
    one_off: str | None,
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
    if one_off is None and url is not None:
        raise click.UsageError("--url needs --id, the name to record the server under.")
    servers = load_config(config).select(words) if one_off is None else [_one_off(one_off, url, words)]
    if timeout:
        servers = [replace(each, source=replace(each.source, timeout_secs=timeout)) for each in servers]
    results = discover_with_progress(servers, home.database_path(db, config), capture)
    if as_json:
        print_json({"servers": [_as_data(result) for result in results]})
    else:
        out.print(_summary(results))
        for result in results:
            explain(result)
    sys.exit(0 if all(result.status == "ok" for result in results) else 1)


def _one_off(id: str, url: str | None, words: tuple[str, ...]) -> Server:
    if not id.strip() or not id.isprintable():
        raise click.UsageError("--id needs a printable name.")
    if bool(url) == bool(words):
        raise click.UsageError("With --id, give either --url URL or -- COMMAND.")
    transport = Http("streamable-http", url) if url else Stdio(words[0], words[1:])
    return Server(Template(transport, crux_syntax(Path.cwd()), Path.cwd()).source(id))


def discover_with_progress(servers: Sequence[Server], database: Path, capture: Capture) -> list[Discovered]:
    """Discover and record, showing progress on a terminal. A signal closes every child before it ends us."""
    stages: dict[str, Stage] = dict.fromkeys((server.id for server in servers), "connecting")
    spinner = Spinner("dots")

    def progress() -> Table:
        grid = Table.grid(padding=(0, 1))
        for id, stage in stages.items():
            mark = {"listed": Text("✓", "green"), "failed": Text("✕", "red")}.get(stage, spinner)
            grid.add_row(mark, plain(id), plain(stage, "dim"))
        return grid

    async def run() -> list[Discovered]:
        task = asyncio.current_task()
        if task and sys.platform != "win32":
            for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(each) != signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(each, task.cancel)
        return await discover(servers, provider, capture=capture, on_progress=stages.__setitem__)

    live = Live(get_renderable=progress, console=err, transient=True) if err.is_terminal else nullcontext()
    try:
        with recording(database, capture) as provider, live:
            return asyncio.run(run())
    except asyncio.CancelledError:
        err.print("Interrupted. Every server was closed.")
        sys.exit(130)


def _as_data(result: Discovered) -> dict[str, Any]:
    tools = [
        {
            "name": tool.exposed_name,
            "remote_name": tool.definition.name,
            "exposed": tool.exposed,
            "hidden_by": tool.hidden_by,
        }
        for tool in result.listing.tools
    ]
    shown = ("id", "status", "run_id", "diagnosis", "warnings", "detail", "stderr", "stdout_sample")
    return {key: getattr(result, key) for key in shown} | {"tools": tools}


def _summary(results: Sequence[Discovered]) -> Table:
    summary = table("SERVER", "STATUS", "TOOLS", "TIME", "RUN")
    for result in results:
        tools = result.listing.tools
        exposed = sum(tool.exposed for tool in tools)
        count = "–" if result.diagnosis else str(exposed) if exposed == len(tools) else f"{exposed} of {len(tools)}"
        took = f"{result.duration_ms / 1000:.2f} s"
        summary.add_row(plain(result.id), state(result.status), count, took, plain(result.run_id, "dim"))
    return summary


def explain(result: Discovered) -> None:
    """Print why a server failed, and what to look at in one that worked."""
    if diagnosis := result.diagnosis:
        doing = "connect" if diagnosis.phase == "connect" else "list its tools"
        _finding(f"✕ {result.id} could not {doing}: ", diagnosis, "red")
        _quote("Error", result.detail)
        _quote("Its stderr", result.stderr)
    for warning in result.warnings[:_SHOWN_WARNINGS]:
        _finding(f"! {result.id}: ", warning, "yellow")
        if warning.cause == "stdout_noise":
            _quote("It printed", result.stdout_sample)
    if (more := len(result.warnings) - _SHOWN_WARNINGS) > 0:
        out.print(plain(f"… and {more} more for {result.id}; --json lists them all.", "dim"))


def _finding(lead: str, diagnosis: Diagnosis, colour: str) -> None:
    out.print()
    line = Text(" ").join([plain(lead, colour), plain(diagnosis.summary), plain(f"[{diagnosis.cause}]", "dim")])
    out.print(line, soft_wrap=True)
    out.print(Text("  Fix: ") + plain(diagnosis.fix), soft_wrap=True)


def _quote(label: str, text: str) -> None:
    if text.strip():
        out.print(Text(f"  {label}:", "dim"))
        for line in visible(text[:5000]).splitlines()[:12]:
            out.print(Text(f"  │ {line}", "dim"), soft_wrap=True)
