"""The `crux` command. Each subcommand has a module of its name, which is imported only when it runs."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from crux_local import __version__
from crux_local.errors import CruxError
from crux_local.privacy.escaping import visible

# The summaries are here, so that `crux --help` imports no command.
COMMANDS = {
    "local": "Receive spans and show runs and the Catalog in a browser.",
    "attach": "Put taps into your editors' MCP configs, to record their calls.",
    "detach": "Take the taps out again.",
    "discover": "Connect to servers, list their tools and explain any failure.",
    "login": "Sign in to a server with OAuth.",
    "logout": "Delete a server's OAuth tokens.",
    "runs": "List runs, or show one.",
    "calls": "List tool calls across runs, or sum them up.",
    "call": "Call one tool, or repeat a recorded call.",
    "catalog": "List servers, or show one server's tools.",
    "diff": "Compare two saved tool lists or lock files.",
    "lock": "Write the servers' tool definitions to crux.lock.",
    "check": "Compare live servers with crux.lock.",
    "tap": "Stand in for one server in an editor's config, and record what passes.",
    "gateway": "Serve the configured servers as one MCP server.",
    "status": "Show the connections of running gateways.",
    "import": "Read OTLP files into the database.",
    "export": "Write runs as OTLP JSON.",
    "prune": "Delete old runs and shrink the database.",
    "mcp": "Give a coding agent read-only access over MCP.",
}

# Each command is the `command` of the module with its name, but for these.
_DEFINED_AT = {"attach": ("attach", "attach"), "detach": ("attach", "detach"), "import": ("import_", "command")}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute = _DEFINED_AT.get(cmd_name, (cmd_name, "command"))
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CruxError as error:
            click.echo(f"crux: {visible(str(error))}", err=True)
            ctx.exit(2)


@click.group("crux", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See what MCP servers do to your AI application.

    Exit status: 0 fine, 1 a finding (failure, drift), 2 misuse or unreadable input.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Not every terminal's encoding has ✓.
            stream.reconfigure(errors="backslashreplace")
