"""`crux login`."""

import asyncio
import sys
import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.text import Text

from crux_local import paths
from crux_local.advised_commands import CommandCompleter
from crux_local.cli import options
from crux_local.cli.discovering import named_server
from crux_local.cli.discovery_history import DiscoveryWithHistory, read_last_known_names
from crux_local.cli.discovery_output import print_diagnoses
from crux_local.cli.signals import cancel_on_stop_signal
from crux_local.cli.terminal import plain, say, say_on_stderr, state
from crux_local.ingest.recorder import recording
from crux_local.privacy.settings import Capture
from crux_local.project.discovery import DiscoveryResult
from crux_local.project.settings import load_privacy
from crux_local.project.sign_in import sign_in_and_discover
from crux_local.views.words import counted

if TYPE_CHECKING:
    from crux_local.runtime.oauth.callback import CallbackServer

_STAGE_WIDTH = 15


@click.command("login")
@click.argument("name", metavar="SERVER")
@click.option("--no-open", is_flag=True, help="Print the authorization URL, and wait, without opening a browser.")
@options.url
@options.sse
@options.config
@options.db
@options.capture
def command(
    name: str, no_open: bool, url: str | None, sse: bool, config: Path | None, db: Path | None, capture: Capture
) -> None:
    """Sign in to a server with OAuth, list its tools, and record each step.

    Every command then sends the token to that URL and renews it, until `crux logout`.
    """
    server, configured = named_server(name, config, url=url, sse=sse)
    database = paths.database_path(db, config)
    privacy = load_privacy(config, capture)
    last_known = read_last_known_names(database, configured)

    async def sign_in() -> DiscoveryResult:
        # These load the MCP SDK, which a mistake in the config should not have to wait for.
        from crux_local.runtime.oauth.callback import CallbackServer
        from crux_local.runtime.oauth.sign_in import SignInDisplay

        cancel_on_stop_signal()
        callback = CallbackServer()
        display = SignInDisplay(
            open_url=lambda address: _show_authorization_url(address, callback, open_browser=not no_open),
            stage_done=lambda stage, detail: _print_stage("ok", stage, detail),
        )
        title = f"Signing in to {name} failed"
        try:
            result = await sign_in_and_discover(
                server, provider, display=display, callback=callback, capture=privacy.capture, last_known=last_known
            )
            if result.diagnosis is None:
                title = f"Signed in to {name}"
            return result
        finally:
            await callback.close(title, "You can close this tab. Your terminal has the details.")

    try:
        with recording(database, privacy) as provider:
            result = asyncio.run(sign_in())
    except asyncio.CancelledError:
        say_on_stderr("Interrupted.")
        sys.exit(130)
    _print_result(result, CommandCompleter(database) if db else None)
    sys.exit(1 if result.diagnosis else 0)


def _print_stage(status: str, stage: str, detail: str) -> None:
    say_on_stderr(state(status, stage) + Text(" " * (_STAGE_WIDTH - len(stage))) + plain(detail, "dim"))


def _show_authorization_url(url: str, callback: "CallbackServer", *, open_browser: bool) -> None:
    say_on_stderr()
    say_on_stderr("Opening your browser. If it does not open, go to:" if open_browser else "Open this in a browser:")
    click.echo(url)
    if open_browser:
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
    elif sys.stdin.isatty() and sys.platform != "win32":
        advice = "If the browser is on another machine, it ends on a page that does not load. Paste its address here."
        say_on_stderr(advice)
        asyncio.get_running_loop().add_reader(sys.stdin, _read_pasted_address, callback)
    say_on_stderr()


def _read_pasted_address(callback: "CallbackServer") -> None:
    line = sys.stdin.readline()
    if not line or callback.offer(line.strip()):
        asyncio.get_running_loop().remove_reader(sys.stdin)
    elif line.strip():
        say_on_stderr("That is not the answer to this sign-in. Paste the whole address.")


def _print_result(result: DiscoveryResult, commands: CommandCompleter | None) -> None:
    diagnosis = result.diagnosis
    if diagnosis is None:
        _print_stage("ok", "first request", f"it lists {counted(len(result.listing.tools), 'tool')}")
        say(f"Signed in to {result.id}.")
    else:
        _print_stage("failed", str(diagnosis.evidence.get("step", "first request")), "")
        print_diagnoses(DiscoveryWithHistory(**vars(result)))
        show_run = f"crux runs {result.run_id}"
        show_run = commands.complete(show_run) if commands else show_run
        say(Text("  Every request: ", "dim") + plain(show_run))
