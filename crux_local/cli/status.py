"""`crux status`."""

import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from crux_local import paths
from crux_local.advised_commands import CommandCompleter
from crux_local.cli import options
from crux_local.cli.terminal import joined, marked, out, plain, print_json, say, state, table
from crux_local.gateway.status import GatewayStatus, UpstreamStatus, running_gateways
from crux_local.states import BAD, INACTIVE, WARNING, Tone

_SHOWN_WITHHELD = 10


@click.command("status")
@options.config
@options.db
@options.as_json
def command(config: Path | None, db: Path | None, as_json: bool) -> None:
    """Show each running gateway's servers: connected, pending or failed, with the next retry.

    Exits 1 if a server has failed, a tool is withheld, a hook is stuck, or spans are not being recorded.
    """
    database = paths.database_path(db, config)
    gateways = running_gateways(database)
    if as_json:
        print_json({"gateways": gateways})
    elif not gateways:
        say(f"No gateway is running for {database}.")
        say("A client starts one with `crux gateway`; the Setup page has the entry.")
    else:
        commands = _make_completer(config, database)
        for index, gateway in enumerate(gateways):
            if index > 0:
                say()
            _print_gateway(gateway, commands)
    sys.exit(1 if any(map(_has_finding, gateways)) else 0)


def _make_completer(config: Path | None, database: Path) -> CommandCompleter:
    # These imports take longer than the rest of the command, and a script that polls with --json needs none of them.
    from crux_local.views.project import Project, make_completer

    return make_completer(Project.locate(config), database)


def _has_finding(gateway: GatewayStatus) -> bool:
    if gateway.recording_error or gateway.stuck_hooks:
        return True
    return any(server.state == "failed" or server.withheld for server in gateway.servers)


def _print_gateway(gateway: GatewayStatus, commands: CommandCompleter) -> None:
    heading = [
        plain(f"Gateway {gateway.pid}", "bold"),
        plain(f"since {gateway.started_at.astimezone():%Y-%m-%d %H:%M}"),
        plain(f'client "{gateway.client}"' if gateway.client else "no client yet"),
    ]
    if gateway.plan:
        heading.append(plain("plan mode"))
    if gateway.deferred:
        heading.append(plain(f"{gateway.deferred} deferred"))
    say(joined(" · ", heading))

    servers = table("SERVER", "STATE", "TOOLS", "NEXT RETRY", "RUN")
    for server in gateway.servers:
        tools = str(server.tool_count) if server.state == "connected" else "–"
        servers.add_row(
            plain(server.id), state(server.state), tools, _describe_next_retry(server), plain(server.run_id, "dim")
        )
    out.print(servers)

    for server in gateway.servers:
        _print_server_findings(server, replace(commands, servers=(server.id,)))
    for message in gateway.skipped.values():
        _print_finding(INACTIVE, "", message)
    for warning in gateway.warnings:
        _print_finding(WARNING, "Hooks:", f"{warning.summary}. {warning.fix}")
    for hook, count in gateway.stuck_hooks.items():
        calls = "1 call, which was" if count == 1 else f"{count} calls, which were"
        _print_finding(BAD, "Stuck hook:", f"{hook} has not returned from {calls} blocked. Correct it, and restart.")
    if gateway.recording_error:
        _print_finding(BAD, "Not recording:", f"{gateway.recording_error.rstrip('.')}. Calls carry on.")
    if gateway.dropped_spans:
        _print_finding(WARNING, "Dropped:", f"{gateway.dropped_spans:,} spans, while the database could not take them.")


def _print_server_findings(server: UpstreamStatus, commands: CommandCompleter) -> None:
    subject = f"{server.id}:"
    diagnosis = server.diagnosis
    if diagnosis:
        _print_finding(BAD, subject, f"{diagnosis.summary} [{diagnosis.cause}]. {commands.complete_in(diagnosis.fix)}")
    reasons = list(server.withheld.values())
    for reason in reasons[:_SHOWN_WITHHELD]:
        _print_finding(WARNING, subject, commands.complete_in(reason))
    if len(reasons) > _SHOWN_WITHHELD:
        say(f"… and {len(reasons) - _SHOWN_WITHHELD} more for {server.id}; --json lists them all.", "dim")
    for warning in server.warnings:
        _print_finding(WARNING, subject, f"{warning.summary}. {commands.complete_in(warning.fix)}")


def _describe_next_retry(server: UpstreamStatus) -> str:
    if server.next_retry_at:
        return f"in {max((server.next_retry_at - datetime.now(UTC)).total_seconds(), 0):.0f} s"
    return "never" if server.state == "failed" else "–"


def _print_finding(tone: Tone, subject: str, text: str) -> None:
    say(joined(" ", [marked(tone, subject), text]))
