"""`crux catalog`."""

from contextlib import closing
from functools import partial
from pathlib import Path

import click
from rich.padding import Padding
from rich.text import Text

from crux_local import paths
from crux_local.advised_commands import CommandCompleter, shell_quoted
from crux_local.catalog.parameters import Parameter
from crux_local.cli import options
from crux_local.cli.terminal import err, out, plain, print_json, state, table
from crux_local.ingest.storing import catch_up
from crux_local.privacy.escaping import reveal_hidden_messages, visible
from crux_local.store import retention
from crux_local.store.writer import Writer
from crux_local.views import words
from crux_local.views.catalog import Catalog, ServerSummary, catalog, check_can_forget
from crux_local.views.project import Project
from crux_local.views.reader import Reader
from crux_local.views.server import ServerDetail, server_detail
from crux_local.views.tool import ToolDetail, tool_detail

# One tool in the terminal, for `crux catalog SERVER TOOL`.

_DEEPEST_INDENT = 10


def print_tool(tool: ToolDetail) -> None:
    heading = [plain(f"{tool.server} / {tool.name}", "bold"), state(tool.availability)]
    if tool.used_by:
        heading.append(plain(f"used by {', '.join(tool.used_by)}"))
    out.print(Text(" · ").join(heading), soft_wrap=True)
    if tool.why_missing:
        out.print(plain(tool.why_missing), soft_wrap=True)
    for refusal in tool.refusals:
        problem = f"{refusal.refused_by} will refuse it: {refusal.path} {refusal.problem}. {refusal.fix}."
        out.print(state("risky", "not_portable:") + " " + plain(problem), soft_wrap=True)
    if tool.description:
        out.print(Padding(Text(visible(reveal_hidden_messages(tool.description))), (1, 0, 0, 2), expand=False))
    if tool.parameters:
        _print_rows("PARAMETER", tool.parameters)
    else:
        out.print("\nIt declares no parameters." if tool.has_schema else "\nNo schema was reported.")
    if tool.output_fields:
        _print_rows("RESULT FIELD", tool.output_fields)


def _print_rows(heading: str, rows: list[Parameter]) -> None:
    shown = table(heading, "TYPE", "DESCRIPTION")
    for row in rows:
        name = plain(row.name, "bold" if row.kind == "property" else "dim")
        if row.required:
            name += Text(" (required)")
        notes = [
            plain(reveal_hidden_messages(row.description or "")),
            plain(reveal_hidden_messages("; ".join(row.rules)), "dim"),
        ]
        indented = Padding(name, (0, 0, 0, 2 * min(row.depth, _DEEPEST_INDENT)), expand=False)
        shown.add_row(indented, plain(row.type, "cyan"), Text("\n").join(note for note in notes if note))
    out.line()
    out.print(shown)


_SHOWN_WARNINGS = 3
_DECLARED = {"no_longer": "no longer declared", "disabled": "disabled"}


@click.command("catalog")
@click.argument("server", required=False)
@click.argument("tool", required=False)
@click.option("--forget", is_flag=True, help="Delete the history of a SERVER that is no longer declared. Runs stay.")
@options.config
@options.db
@options.as_json
def command(
    server: str | None, tool: str | None, forget: bool, config: Path | None, db: Path | None, as_json: bool
) -> None:
    """List the servers that runs, the config and the source name; or show one server's tools, or one tool."""
    if forget and (server is None or tool is not None):
        raise click.UsageError("--forget needs the SERVER to forget, and takes no TOOL.")
    project = Project.load(config)
    project.index_source()
    database = paths.database_path(db, config)
    if forget and server is not None:
        _forget(server, project, database, as_json)
        return
    with closing(Reader(database, lambda: project.authorship)) as reader, reader.snapshot():
        view = _view(reader, server, tool)
    commands = CommandCompleter(database, project.config_path, project.root)
    if as_json:
        print_json(view)
    elif isinstance(view, ToolDetail):
        print_tool(view)
    elif isinstance(view, ServerDetail):
        _print_server(view, commands)
    elif view.servers:
        _print_catalog(view, commands)
    else:
        others = [f"`crux discover --config {shell_quoted([str(path)])}`" for path in project.other_configs()]
        advice = " or ".join(others) or "`crux discover --id time -- uvx mcp-server-time`"
        out.print(plain(commands.complete_in(f"No servers in {database}. Try {advice}.")), soft_wrap=True)
    if project.lock_problem:
        err.print(plain(f"crux: {project.lock_problem}"), soft_wrap=True)


def _view(reader: Reader, server: str | None, tool: str | None) -> Catalog | ServerDetail | ToolDetail:
    if server is None:
        return catalog(reader)
    return server_detail(reader, server) if tool is None else tool_detail(reader, server, tool)


def _forget(server: str, project: Project, database: Path, as_json: bool) -> None:
    with closing(Reader(database, lambda: project.authorship)) as reader, reader.snapshot():
        key = check_can_forget(reader, server)
    with closing(Writer(database, catch_up)) as writer:
        writer.submit(partial(retention.forget_server, server=key)).result()
    if as_json:
        print_json({"forgotten": server, "database": str(database)})
    else:
        out.print(plain(f"Forgot {server} in {database}. Its runs are still there."), soft_wrap=True)


def _label(server: ServerSummary) -> str:
    note = "self-reported" if server.self_reported else _DECLARED.get(server.declared)
    return f"{server.id} ({note})" if note else server.id


def _print_catalog(view: Catalog, commands: CommandCompleter) -> None:
    shows_lock = any(server.lock != "absent" for server in view.servers)
    rows = table("SERVER", "STATUS", "TOOLS", *["LOCK"] * shows_lock, "LAST ATTEMPT", "LAST SUCCESS")
    for server in view.servers:
        times = (words.relative(at) if at else "never" for at in (server.last_attempt_at, server.last_success_at))
        tools = ", ".join(f"{count} {kind}" for kind, count in server.shown_counts().items()) or "–"
        rows.add_row(plain(_label(server)), state(server.status), tools, *[server.lock or "–"] * shows_lock, *times)
    out.print(rows)
    for server in view.servers:
        if server.declared == "no_longer":
            forget = commands.complete(f"crux catalog {shell_quoted([server.id])} --forget")
            out.print(plain(f"{server.id} is no longer declared. To forget it: {forget}", "dim"), soft_wrap=True)
            continue
        if server.diagnosis:
            out.print(state(server.status, f"{server.id}:") + " " + plain(server.diagnosis.summary), soft_wrap=True)
        for warning in server.warnings[:_SHOWN_WARNINGS]:
            out.print(state("risky", f"{server.id}:") + " " + plain(warning.summary), soft_wrap=True)
        if len(server.warnings) > _SHOWN_WARNINGS:
            rest = words.counted(len(server.warnings) - _SHOWN_WARNINGS, "more warning")
            out.print(plain(f"{server.id}: and {rest}", "dim"))
    for note in view.index_notes:
        out.print(plain(note, "dim"), soft_wrap=True)


def _print_server(server: ServerDetail, commands: CommandCompleter) -> None:
    heading = [plain(_label(server), "bold"), state(server.status)]
    if server.last_success_at:
        heading.append(plain(f"last success {words.relative(server.last_success_at)}"))
    out.print(Text(" · ").join(heading), soft_wrap=True)
    lines = [each.not_started for each in server.declarations if each.not_started]
    if server.diagnosis:
        lines += [words.sentence(server.diagnosis.summary), f"Fix: {server.diagnosis.fix}"]
    if server.since_it_worked:
        lines.append(words.since_it_worked(server.since_it_worked))
    lines += [f"Warning: {words.sentence(warning.summary)} {warning.fix}" for warning in server.warnings]
    if server.lock == "differs":
        lines.append(f"It differs from crux.lock, so `crux check` fails on {', '.join(server.failing_check) or 'it'}.")
    if server.used_by:
        lines.append(f"Used by {', '.join(dict.fromkeys(user.id for user in server.used_by))}.")
    if server.unreviewed:
        lines.append(f"Changes to review: {', '.join(f'{n} {kind}' for kind, n in server.unreviewed.items())}.")
    for line in lines:
        out.print(plain(commands.complete_in(line)), soft_wrap=True)

    has_several = len(server.consumers) > 1
    rows = table("TOOL", "ON THE SERVER", "AVAILABILITY", "INPUT", *["OFFERED TO"] * has_several)
    missing: dict[str, list[str]] = {}
    for tool in server.tools:
        fingerprint = words.short_fingerprint(tool.input_fingerprint) if tool.input_fingerprint else "–"
        note = ", hidden" if tool.hidden_by else ", withheld" if tool.problem and not tool.exposed else ""
        shown = state(tool.availability, tool.availability + note)
        offered = (each.consumer.id for each in tool.offers if each.consumer and each.state == "offered")
        offered_to = ", ".join(dict.fromkeys(offered)) if tool.exposed else ""
        cells = [plain(tool.name), plain(tool.remote_name), shown, plain(fingerprint)]
        rows.add_row(*cells, *[plain(offered_to or "–")] * has_several)
        if tool.why_missing:
            missing.setdefault(tool.why_missing, []).append(tool.name)
    out.line()
    out.print(rows if server.tools else "No tools have been seen.")
    for why, names in missing.items():
        who = ", ".join(names) if len(names) < 5 else words.counted(len(names), "tool")
        out.print(plain(f"{who}:", "bold") + " " + plain(commands.complete_in(why)), soft_wrap=True)
