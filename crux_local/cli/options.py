"""Options that mean the same on every command."""

from pathlib import Path

import click

from crux_local.privacy.settings import parse_capture

FILE = click.Path(dir_okay=False, path_type=Path)

db = click.option("--db", type=FILE, help="The database. Default: .crux/local.db at the project root.")
# A command that uses no database takes --db too, so that a script may give every command the same options.
unused_db = click.option("--db", type=FILE, hidden=True, expose_value=False)
config = click.option("--config", type=FILE, help="crux.toml, or the MCP config of Claude, Cursor, VS Code or Codex.")
url = click.option("--url", help="The URL of a server that is in no config.")
sse = click.option("--sse", is_flag=True, help="With --url: it uses the legacy HTTP+SSE transport.")
search = click.option("-q", "--search", "q", default="", help="Any words that its page shows, an id, or key=value.")
since = click.option("--since", default="", metavar="2h", help="Started since this age, or this ISO 8601 time.")
until = click.option("--until", default="", metavar="2h", help="Started before this age, or this ISO 8601 time.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on stdout.")
capture = click.option(
    "--capture",
    multiple=True,
    metavar="errors,payloads",
    callback=lambda _context, _option, given: parse_capture(",".join(given)),
    help="Also keep error text, or arguments and results. Recognisable secrets are still masked.",
)
