"""`crux tap`. A server's start waits for this module, so it imports little."""

import os

import click

from crux_local.privacy.capture import parse_capture
from crux_local.tap.copies import Copies


@click.command("tap", context_settings={"allow_interspersed_args": False})
@click.option("--id", required=True, help="The name to record the server under.")
@click.option("--url", help="A Streamable HTTP server, in place of a command.")
@click.option("--bearer-from", metavar="VARIABLE", help="With --url: the variable that holds a bearer token.")
@click.option("--db", metavar="FILE", help="The database. Default: .crux/local.db at the project root.")
@click.option(
    "--capture", default="", metavar="errors,payloads", help="Also keep error text, or arguments and results."
)
@click.option("--state", metavar="FOLDER", help="As CRUX_STATE_DIR, which the server would inherit.")
# `crux attach` keeps an unusual spelling of the entry's type here, for `crux detach` to put back.
@click.option("--was-type", hidden=True, expose_value=False)
@click.argument("server_command", nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED)
def command(
    id: str,
    url: str | None,
    bearer_from: str | None,
    db: str | None,
    capture: str,
    state: str | None,
    server_command: tuple[str, ...],
) -> None:
    """Stand in for one server in an editor's config, and record what passes. Nothing that passes is changed.

    \b
    `crux attach` writes this into the config for you:
      crux tap --id files -- npx -y @modelcontextprotocol/server-filesystem .
      crux tap --id crm --url https://crm.example.com/mcp

    With --url, a variable such as CRUX_HEADER_Authorization is sent as that header.
    """
    if bool(url) == bool(server_command):
        raise click.UsageError("Give either a command after --, or --url.")
    if bearer_from and not url:
        raise click.UsageError("--bearer-from needs --url.")
    if not id.strip() or not id.isprintable():
        raise click.UsageError("--id needs a printable name.")
    parse_capture(capture)
    headers = _headers(bearer_from) if url else {}
    settings = {"id": id, "db": db, "capture": capture, "state": state}
    copies = Copies({**settings, "command": list(server_command), "url": url, "headers": headers})
    if url is None:
        from crux_local.tap import stdio

        stdio.relay(list(server_command), copies)

    from crux_local.commands import quoted
    from crux_local.runtime.transports import Http
    from crux_local.tap import remote

    if state:
        os.environ["CRUX_STATE_DIR"] = state
    # The advice is stored, so it has only the part of the URL that is safe to keep.
    endpoint = Http("streamable-http", url).facts()["endpoint"]
    login = quoted(["crux", "login", id, "--url", endpoint if endpoint == url else "URL"])
    remote.relay(Http("streamable-http", url, headers, login_command=login), copies)


def _headers(bearer_from: str | None) -> dict[str, str]:
    from crux_local.project.config.taps import HEADER_VARIABLE

    headers = {
        name.removeprefix(HEADER_VARIABLE): value
        for name, value in os.environ.items()
        if name.startswith(HEADER_VARIABLE)
    }
    if bearer_from:
        if not os.environ.get(bearer_from):
            raise click.UsageError(f"--bearer-from names the variable {bearer_from}, which is not set.")
        headers["Authorization"] = f"Bearer {os.environ[bearer_from]}"
    return headers
