"""`crux catalog`, which prints all servers, one server, or one tool."""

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
from crux_local.cli.terminal import joined, marked, out, plain, print_error, print_json, say, state, table
from crux_local.privacy.escaping import reveal_hidden_messages, visible
from crux_local.states import WARNING
from crux_local.views import words
from crux_local.views.catalog import Catalog, ServerSummary, catalog, check_can_forget
from crux_local.views.project import Project, advise_first_discovery, make_completer
from crux_local.views.reader import Reader
from crux_local.views.server import ServerDetail, server_detail
from crux_local.views.tool import ToolDetail, tool_detail

_SHOWN_WARNINGS = 3
_MOST_NAMED_TOOLS = 4
_DEEPEST_INDENT = 10
_NOTE_BY_DECLARATION = {"no_longer": "no longer declared", "disabled": "disabled"}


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
    with closing(Reader(database, lambda: project.declared)) as reader, reader.snapshot():
        view = _read_view(reader, server, tool)
    commands = make_completer(project, database, (server,) if server else ())
    if as_json:
        print_json(view)
    elif isinstance(view, ToolDetail):
        _print_tool(view, commands)
    elif isinstance(view, ServerDetail):
        _print_server(view, commands)
    elif view.servers:
        _print_catalog(view, commands)
    else:
        say(commands.complete_in(f"No servers in {database}. Try {advise_first_discovery(project)}."))
    if project.lock_problem:
        print_error(project.lock_problem)


def _read_view(reader: Reader, server: str | None, tool: str | None) -> Catalog | ServerDetail | ToolDetail:
    if server is None:
        return catalog(reader)
    return server_detail(reader, server) if tool is None else tool_detail(reader, server, tool)


def _forget(server: str, project: Project, database: Path, as_json: bool) -> None:
    # Only this option writes, so the rest of the command is spared these imports.
    from crux_local.ingest.storing import catch_up
    from crux_local.store import retention
    from crux_local.store.writer import Writer

    with closing(Reader(database, lambda: project.declared)) as reader, reader.snapshot():
        key = check_can_forget(reader, server)
    with closing(Writer(database, catch_up)) as writer:
        writer.submit(partial(retention.forget_server, server=key)).result()
    if as_json:
        print_json({"forgotten": server, "database": str(database)})
    else:
        say(f"Forgot {server} in {database}. Its runs are still there.")


def _format_server_name(server: ServerSummary) -> str:
    note = "self-reported" if server.self_reported else _NOTE_BY_DECLARATION.get(server.declared)
    return f"{server.id} ({note})" if note else server.id


def _print_catalog(view: Catalog, commands: CommandCompleter) -> None:
    shows_lock = any(server.lock != "absent" for server in view.servers)
    lock_heading = ["LOCK"] if shows_lock else []
    rows = table("SERVER", "STATUS", "TOOLS", *lock_heading, "LAST ATTEMPT", "LAST SUCCESS")
    for server in view.servers:
        tools = ", ".join(f"{count} {kind}" for kind, count in server.shown_counts().items())
        cells = [plain(_format_server_name(server)), state(server.status), plain(tools or "–")]
        if shows_lock:
            cells.append(plain(server.lock or "–"))
        times = [words.relative_time(at) if at else "never" for at in (server.last_attempt_at, server.last_success_at)]
        rows.add_row(*cells, *times)
    out.print(rows)
    for server in view.servers:
        if server.declared == "no_longer":
            forget = commands.complete(f"crux catalog {shell_quoted([server.id])} --forget")
            say(f"{server.id} is no longer declared. To forget it: {forget}", "dim")
            continue
        if server.diagnosis:
            say(state(server.status, f"{server.id}:") + " " + plain(server.diagnosis.summary))
        for warning in server.warnings[:_SHOWN_WARNINGS]:
            say(marked(WARNING, f"{server.id}:") + " " + plain(warning.summary))
        if len(server.warnings) > _SHOWN_WARNINGS:
            rest = words.counted(len(server.warnings) - _SHOWN_WARNINGS, "more warning")
            say(f"{server.id}: and {rest}", "dim")
    for note in view.index_notes:
        say(note, "dim")


def _print_server(server: ServerDetail, commands: CommandCompleter) -> None:
    heading = [plain(_format_server_name(server), "bold"), state(server.status)]
    if server.last_success_at:
        heading.append(plain(f"last success {words.relative_time(server.last_success_at)}"))
    say(joined(" · ", heading))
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
        say(commands.complete_in(line))

    say()
    if server.tools:
        _print_tool_table(server)
    else:
        say("No tools have been seen.")
    _print_why_missing(server, commands)


def _print_tool_table(server: ServerDetail) -> None:
    has_several_consumers = len(server.consumers) > 1
    rows = table("TOOL", "ON THE SERVER", "AVAILABILITY", "INPUT", *(["OFFERED TO"] if has_several_consumers else []))
    for tool in server.tools:
        fingerprint = words.short_fingerprint(tool.input_fingerprint) if tool.input_fingerprint else "–"
        availability: str = tool.availability
        if tool.hidden_by:
            availability += ", hidden"
        elif tool.problem and not tool.exposed:
            availability += ", withheld"
        cells = [plain(tool.name), plain(tool.remote_name), state(tool.availability, availability), plain(fingerprint)]
        if has_several_consumers:
            consumers = [offer.consumer.id for offer in tool.offers if offer.consumer and offer.state == "offered"]
            cells.append(plain(", ".join(dict.fromkeys(consumers)) if tool.exposed and consumers else "–"))
        rows.add_row(*cells)
    out.print(rows)


def _print_why_missing(server: ServerDetail, commands: CommandCompleter) -> None:
    names_by_reason: dict[str, list[str]] = {}
    for tool in server.tools:
        if tool.why_missing:
            names_by_reason.setdefault(tool.why_missing, []).append(tool.name)
    for reason, names in names_by_reason.items():
        subject = ", ".join(names) if len(names) <= _MOST_NAMED_TOOLS else words.counted(len(names), "tool")
        say(joined(" ", [plain(f"{subject}:", "bold"), commands.complete_in(reason)]))


def _print_tool(tool: ToolDetail, commands: CommandCompleter) -> None:
    heading = [plain(f"{tool.server} / {tool.name}", "bold"), state(tool.availability)]
    if tool.used_by:
        heading.append(plain(f"used by {', '.join(tool.used_by)}"))
    say(joined(" · ", heading))
    if tool.why_missing:
        say(commands.complete_in(tool.why_missing))
    for refusal in tool.refusals:
        problem = f"{refusal.refused_by} will refuse it: {refusal.path} {refusal.problem}. {refusal.fix}."
        say(marked(WARNING, "not_portable:") + " " + plain(problem))
    if tool.description:
        out.print(
            Padding(Text(visible(reveal_hidden_messages(tool.description))), (1, 0, 0, 2), expand=False),
            soft_wrap=False,
        )
    if tool.parameters:
        _print_parameters("PARAMETER", tool.parameters)
    else:
        say()
        say("It declares no parameters." if tool.has_schema else "No schema was reported.")
    if tool.output_fields:
        _print_parameters("RESULT FIELD", tool.output_fields)


def _print_parameters(heading: str, rows: list[Parameter]) -> None:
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
    say()
    out.print(shown)
