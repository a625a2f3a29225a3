"""A server's present state, and its attempts, as several views need them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.catalog.availability import ToolState, current_tool_states
from crux_local.catalog.discoveries import (
    INDEX_UPDATE_PREFIX,
    CalledTool,
    ConnectionDifference,
    ResolvedDiscovery,
    compare_connections,
)
from crux_local.project.config import Server
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.store import discoveries
from crux_local.store.discoveries import DiscoveryRow
from crux_local.units import to_datetime
from crux_local.views.history import read_history
from crux_local.views.reader import Reader, RunLink


class ServerState(Struct):
    # By remote name.
    tools: dict[str, ToolState]
    # Each declaration as it is now; or else as each prompt last reported it, the latest first.
    written: list[AuthoredSettings]
    latest: ResolvedDiscovery | None
    last_success: ResolvedDiscovery | None
    # The time of the latest call of each kind that reached a tool.
    calls: dict[CalledTool, int]
    # Every prefix under which a consumer has offered its tools, or is declared to.
    prefixes: list[str]
    gateway_prefixes: set[str]

    @property
    def authored(self) -> AuthoredSettings | None:
        return next(iter(self.written), None)

    @property
    def is_failing(self) -> bool:
        return self.latest is not None and self.latest.failed

    @property
    def stale_count(self) -> int:
        return sum(tool.availability == "stale" for tool in self.tools.values())

    def remote_of(self, name: str) -> str | None:
        """The remote name of the tool that the server, or any consumer, calls so."""
        for prefix in self.prefixes:
            if name.startswith(prefix) and name.removeprefix(prefix) in self.tools:
                return name.removeprefix(prefix)
        return None


class DiscoveryView(Struct):
    at: datetime
    succeeded: bool
    run: RunLink | None
    diagnosis: Diagnosis | None
    warnings: tuple[Diagnosis, ...]
    list_fingerprint: str | None
    # None when the list was not reported.
    tool_count: int | None
    # `reported_name` and `reported_version` are the server's own word.
    connection: dict[str, Any]


class SinceItWorked(Struct):
    at: datetime
    run: RunLink | None
    differences: list[ConnectionDifference]


def _work_out(reader: Reader, server: str) -> ServerState:
    history, calls = read_history(reader, server), discoveries.called_tools(reader.db, server)
    tools = current_tool_states(history, calls)
    newest_first = history.discoveries[::-1]
    findings = list(dict.fromkeys(each.resolved for each in newest_first))

    declarations = reader.authorship.declarations.get(server, ())
    written = [each.authored for each in declarations if not each.in_test or declarations[0].in_test]
    if not written:
        reported: dict[str | None, object] = {}
        for outcome in (each.outcome for each in findings if "authored" in each.outcome.connection):
            reported.setdefault(outcome.prompt, outcome.connection["authored"])
        written = [msgspec.convert(each, AuthoredSettings) for each in reported.values()]
    for authored in written:
        for remote in authored.allow or ():
            is_pattern = authored.globs and not set(remote).isdisjoint("*?[{")
            if remote not in tools and not is_pattern:
                tools[remote] = ToolState(remote, authored.prefix + remote, "expected")

    prefixes = {each.listed.prefix or "" for each in findings if each.listed}
    prefixes.update(tool.name.removesuffix(remote) for remote, tool in tools.items() if tool.name.endswith(remote))
    return ServerState(
        tools=tools,
        written=written,
        latest=next(iter(newest_first), None),
        last_success=next((each for each in newest_first if not each.failed), None),
        calls=calls,
        prefixes=sorted({"", *prefixes, *(authored.prefix for authored in written)}),
        gateway_prefixes={each.listed.prefix or "" for each in findings if each.listed and each.outcome.by_gateway},
    )


def read_server_state(reader: Reader, server: str) -> ServerState:
    return reader.remembered(server, "state", lambda: _work_out(reader, server))


def gateway_names(reader: Reader, server: str, remote: str) -> list[str]:
    """What gateways have called the tool. A call to it after it was removed has only such a name."""
    return [prefix + remote for prefix in sorted(read_server_state(reader, server).gateway_prefixes)]


def describe_discovery(reader: Reader, server: str, discovery: DiscoveryRow | ResolvedDiscovery) -> DiscoveryView:
    """Crux reports an attempt twice, as spans and as an index update. Each knows something that the other lacks."""
    reports = discoveries.reports_of(
        reader.db, server, discovery.at, discovery.attempt.removeprefix(INDEX_UPDATE_PREFIX)
    )
    traced, updated = reports[0], reports[-1]
    outcome, other = reader.outcome(traced.outcome), reader.outcome(updated.outcome)
    listing = outcome.listing or other.listing
    return DiscoveryView(
        at=to_datetime(discovery.at),
        succeeded=outcome.kind != "failed",
        run=reader.run_links([traced.run]).get(traced.run),
        diagnosis=outcome.diagnosis,
        warnings=outcome.warnings,
        list_fingerprint=outcome.fingerprint,
        tool_count=len(reader.outline(listing.id).entries) if listing else None,
        connection=other.connection | outcome.connection,
    )


def compare_with_last_success(reader: Reader, server: str, at: int, connection: dict[str, Any]) -> SinceItWorked | None:
    row = discoveries.last_success(reader.db, server, at)
    if row is None:
        return None
    worked = describe_discovery(reader, server, row)
    return SinceItWorked(worked.at, worked.run, list(compare_connections(worked.connection, connection)))


# The names that servers exposed when they last listed their tools.


def last_known_names(reader: Reader, servers: Sequence[Server]) -> dict[str, set[str]]:
    """`last_known` for `discover`. Give every configured server, and call it inside `reader.snapshot()`.

    Today's rules are applied to the stored names, so a prefix that was just added settles a collision.
    """
    return {server.id: server.source.selection.exposed_names(_usable_tools(reader, server.id)) for server in servers}


def _usable_tools(reader: Reader, server: str) -> list[str]:
    return [
        tool.remote
        for tool in read_server_state(reader, server).tools.values()
        if tool.availability in ("active", "stale")
        and not (tool.listed and tool.listed.problem and tool.listed.problem.cause == "invalid_schema")
    ]
