"""The command line of `crux tap`. It uses argparse, since click would double what the tap adds to a server's start."""

import argparse
import os
from typing import NoReturn

from crux_local.errors import CruxError
from crux_local.privacy.settings import parse_capture
from crux_local.tap.copies import Copies

_DESCRIPTION = """\
Stand in for one server in an editor's config, and record what passes.
Nothing that passes is changed. `crux attach` writes this into the config for you.

  crux tap --id files -- npx -y @modelcontextprotocol/server-filesystem .
  crux tap --id crm --url https://crm.example.com/mcp

With --url, a variable such as CRUX_HEADER_Authorization is sent as that header."""


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="crux tap",
        usage="crux tap --id ID [OPTIONS] (-- COMMAND... | --url URL)",
        description=_DESCRIPTION,
        # When it is given a width, argparse does not import shutil to ask the terminal for its width.
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=100),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--id", required=True, help="The name to record the server under.")
    add("--url", help="A Streamable HTTP server, in place of a command.")
    add("--bearer-from", metavar="VARIABLE", help="With --url: the variable that holds a bearer token.")
    add("--db", metavar="FILE", help="The database. Default: .crux/local.db at the project root.")
    capture_help = "Also keep error text, or arguments and results."
    add("--capture", action="append", default=[], metavar="errors,payloads", help=capture_help)
    add("--state", metavar="FOLDER", help="As CRUX_STATE_DIR, which the server would inherit.")
    # `crux attach` keeps an unusual spelling of the entry's type here, for `crux detach` to put back.
    add("--was-type", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def run(arguments: list[str]) -> NoReturn:
    parser = _build_parser()
    # What follows `--` is the server's, and the parser should not even look at it.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    given = parser.parse_args(arguments[:end])
    command = given.command + arguments[end:] if given.command else arguments[end + 1 :]
    try:
        _start_relay(given, command)
    except CruxError as error:
        parser.error(str(error))


def _start_relay(given: argparse.Namespace, command: list[str]) -> NoReturn:
    if bool(given.url) == bool(command):
        raise CruxError("give either a command after --, or --url")
    if given.bearer_from and not given.url:
        raise CruxError("--bearer-from needs --url")
    if not given.id.strip() or not given.id.isprintable():
        raise CruxError("--id needs a printable name")
    capture = ",".join(given.capture)
    parse_capture(capture)  # A mistake is reported now, and not by the recording.

    settings = {"id": given.id, "db": given.db, "capture": capture, "state": given.state}
    if given.url:
        _start_http_relay(given, settings)
    from crux_local.tap import stdio_relay

    stdio_relay.relay(command, Copies({**settings, "command": command, "url": None, "headers": {}}))


def _start_http_relay(given: argparse.Namespace, settings: dict[str, str | None]) -> NoReturn:
    # These are slow to import, and a tap on stdio needs none of them.
    from crux_local.advised_commands import shell_quoted
    from crux_local.runtime.transports import Http
    from crux_local.tap import http_relay

    if given.state:
        os.environ["CRUX_STATE_DIR"] = given.state
    headers = _headers_from_environment(given.bearer_from)
    # The advice is stored, so it names the URL only if all of that is safe to keep.
    is_plain = Http("streamable-http", given.url).facts()["endpoint"] == given.url
    login = shell_quoted(["crux", "login", given.id, "--url", given.url if is_plain else "URL"])
    transport = Http("streamable-http", given.url, headers, login_command=login)
    http_relay.relay(transport, Copies({**settings, "command": [], "url": given.url, "headers": headers}))


def _headers_from_environment(bearer_from: str | None) -> dict[str, str]:
    from crux_local.project.taps import HEADER_VARIABLE

    headers = {
        name.removeprefix(HEADER_VARIABLE): value
        for name, value in os.environ.items()
        if name.startswith(HEADER_VARIABLE)
    }
    if bearer_from:
        if not os.environ.get(bearer_from):
            raise CruxError(f"--bearer-from names the variable {bearer_from}, which is not set")
        headers["Authorization"] = f"Bearer {os.environ[bearer_from]}"
    return headers
