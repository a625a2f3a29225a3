"""`crux catalog`."""

from contextlib import closing
from pathlib import Path

import click
from rich.text import Text

from crux_local import home
from crux_local.cli import options
from crux_local.cli.terminal import out, plain, print_json, state, table
from crux_local.views import words
from crux_local.views.catalog import Catalog, ServerDetail, catalog, server_detail
from crux_local.views.project import Project
from crux_local.views.reader import Reader


@click.command("catalog")
@click.argument("server", required=False)
@options.config
@options.db
@options.as_json
def command(server: str | None, config: Path | None, db: Path | None, as_json: bool) -> None:
    """List the servers that runs, the config and the source name; or show one server's tools."""
    project = Project.load(config)
    project.index_source()
    with closing(Reader(home.database_path(db, config), lambda: project.authorship)) as reader, reader.snapshot():
        view = catalog(reader) if server is None else server_detail(reader, server)
    if as_json:
        print_json(view)
    elif isinstance(view, ServerDetail):
        _print_server(view)
    elif view.servers:
        _print_catalog(view)
    else:
        out.print(plain(f"No servers in {reader.path}. Try `crux discover`."), soft_wrap=True)


def _print_catalog(view: Catalog) -> None:
    rows = table("SERVER", "STATUS", "TOOLS", "LAST ATTEMPT", "LAST SUCCESS")
    for server in view.servers:
        times = (words.relative(at) if at else "never" for at in (server.last_attempt_at, server.last_success_at))
        tools = ", ".join(f"{count} {kind}" for kind, count in sorted(server.tool_counts.items())) or "–"
        rows.add_row(plain(server.id + " (self-reported)" * server.self_reported), state(server.status), tools, *times)
    out.print(rows)
    for server in view.servers:
        if server.diagnosis:
            out.print(state(server.status, f"{server.id}:") + " " + plain(server.diagnosis.summary), soft_wrap=True)
    for note in view.index_notes:
        out.print(plain(note, "dim"), soft_wrap=True)


def _print_server(server: ServerDetail) -> None:
    heading = [plain(server.id + " (self-reported)" * server.self_reported, "bold"), state(server.status)]
    if server.last_success_at:
        heading.append(plain(f"last success {words.relative(server.last_success_at)}"))
    out.print(Text(" · ").join(heading), soft_wrap=True)
    lines = []
    if server.diagnosis:
        lines += [words.sentence(server.diagnosis.summary), f"Fix: {server.diagnosis.fix}"]
    if server.since_it_worked:
        lines.append(words.since_it_worked(server.since_it_worked))
    if server.used_by:
        lines.append(f"Used by {', '.join(user.id for user in server.used_by)}.")
    if server.unreviewed:
        lines.append(f"Changes to review: {', '.join(f'{n} {kind}' for kind, n in server.unreviewed.items())}.")
    for line in lines:
        out.print(plain(line), soft_wrap=True)

    rows = table("TOOL", "ON THE SERVER", "AVAILABILITY", "INPUT")
    missing: dict[str, list[str]] = {}
    for tool in server.tools:
        fingerprint = words.short_fingerprint(tool.input_fingerprint) if tool.input_fingerprint else "–"
        shown = state(tool.availability, tool.availability + ", hidden" * bool(tool.hidden_by))
        rows.add_row(plain(tool.name), plain(tool.remote_name), shown, plain(fingerprint))
        if tool.why_missing:
            missing.setdefault(tool.why_missing, []).append(tool.name)
    out.line()
    out.print(rows if server.tools else "No tools have been seen.")
    for why, names in missing.items():
        who = ", ".join(names) if len(names) < 5 else words.counted(len(names), "tool")
        out.print(plain(f"{who}:", "bold") + " " + plain(why), soft_wrap=True)
