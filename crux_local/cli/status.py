"""`crux status`."""

import sys
from datetime import UTC, datetime
from pathlib import Path

import click
from rich.text import Text

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.terminal import out, plain, print_json, state, table
from crux_local.gateway.status import GatewayStatus, UpstreamStatus, running_gateways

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
        out.print(plain(f"No gateway is running for {database}."), soft_wrap=True)
        out.print("A client starts one with `crux gateway`; the Setup page has the entry.", soft_wrap=True)
    else:
        for index, gateway in enumerate(gateways):
            out.line(min(index, 1))
            _print(gateway)
    sys.exit(int(any(map(_has_finding, gateways))))


def _has_finding(gateway: GatewayStatus) -> bool:
    if gateway.trouble or gateway.stuck_hooks:
        return True
    return any(server.state == "failed" or server.withheld for server in gateway.servers)


def _print(gateway: GatewayStatus) -> None:
    facts = [
        f"since {gateway.started_at.astimezone():%Y-%m-%d %H:%M}",
        f'client "{gateway.client}"' if gateway.client else "no client yet",
        "plan mode" if gateway.plan else "",
        f"{gateway.deferred} deferred" if gateway.deferred else "",
    ]
    heading = [plain(f"Gateway {gateway.pid}", "bold"), *map(plain, filter(None, facts))]
    out.print(Text(" · ").join(heading), soft_wrap=True)
    servers = table("SERVER", "STATE", "TOOLS", "NEXT RETRY", "RUN")
    for server in gateway.servers:
        tools = str(server.tool_count) if server.state == "connected" else "–"
        servers.add_row(plain(server.id), state(server.state), tools, _retry(server), plain(server.run_id, "dim"))
    out.print(servers)
    for server in gateway.servers:
        if diagnosis := server.diagnosis:
            _finding(f"✕ {server.id}:", f"{diagnosis.summary} [{diagnosis.cause}]. {diagnosis.fix}", "red")
        for why in list(server.withheld.values())[:_SHOWN_WITHHELD]:
            _finding(f"! {server.id}:", why, "yellow")
        if (more := len(server.withheld) - _SHOWN_WITHHELD) > 0:
            out.print(plain(f"… and {more} more for {server.id}; --json lists them all.", "dim"))
        for warning in server.warnings:
            _finding(f"! {server.id}:", f"{warning.summary}. {warning.fix}", "yellow")
    for message in gateway.skipped.values():
        _finding("–", message, "dim")
    for warning in gateway.warnings:
        _finding("! Hooks:", f"{warning.summary}. {warning.fix}", "yellow")
    for hook, count in gateway.stuck_hooks.items():
        calls = "1 call, which was" if count == 1 else f"{count} calls, which were"
        _finding("✕ Stuck hook:", f"{hook} has not returned from {calls} blocked. Correct it, and restart.", "red")
    if gateway.trouble:
        _finding("✕ Not recording:", f"{gateway.trouble.rstrip('.')}. Calls carry on.", "red")
    if gateway.dropped_spans:
        _finding("! Dropped:", f"{gateway.dropped_spans:,} spans, while the database could not take them.", "yellow")


def _retry(server: UpstreamStatus) -> str:
    if server.next_retry_at:
        return f"in {max((server.next_retry_at - datetime.now(UTC)).total_seconds(), 0):.0f} s"
    return "never" if server.state == "failed" else "–"


def _finding(lead: str, text: str, colour: str) -> None:
    out.print(Text(" ").join([plain(lead, colour), plain(text)]), soft_wrap=True)
