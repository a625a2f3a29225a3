"""A server's present state, and its discoveries as pages show them."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from crux_local.catalog.availability import ToolState, current_tool_states
from crux_local.catalog.discoveries import (
    INDEX_UPDATE_PREFIX,
    CalledTool,
    ConnectionDifference,
    ResolvedDiscovery,
    ResolvedOutcome,
    compare_connections,
)
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.store import discoveries
from crux_local.store.discoveries import DiscoveryRow
from crux_local.units import to_datetime
from crux_local.views.history import read_history
from crux_local.views.reader import Reader, RunLink

if TYPE_CHECKING:
    from crux_local.project.config import Server


class ServerState(Struct):
    # The tools, by remote name.
    tools: dict[str, ToolState]
    # The settings of each declaration as it is now. Without any, they are as each prompt last reported them.
    authored_settings: list[AuthoredSettings]
    latest: ResolvedDiscovery | None
    last_success: ResolvedDiscovery | None
    # The time of the latest call of each kind that reached a tool.
    calls: dict[CalledTool, int]
    # Every prefix under which a consumer has offered its tools, or is declared to.
    prefixes: list[str]
    gateway_prefixes: set[str]

    @property
    def authored(self) -> AuthoredSettings | None:
        return next(iter(self.authored_settings), None)

    @property
    def is_failing(self) -> bool:
        return self.latest is not None and self.latest.failed

    @property
    def stale_count(self) -> int:
        return sum(tool.availability == "stale" for tool in self.tools.values())

    def find_remote_name(self, name: str) -> str | None:
        """The remote name of the tool that has this name on the server or for any consumer."""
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


def read_server_state(reader: Reader, server: str) -> ServerState:
    return reader.cache_for_server(server, "state", lambda: _build_state(reader, server))


def is_present(tool: ToolState) -> bool:
    """Whether the server has the tool, as far as is known."""
    return tool.availability in ("active", "stale")


def gateway_names(reader: Reader, server: str, remote: str) -> list[str]:
    """What gateways have called the tool. A call to it after it was removed has only such a name."""
    return [prefix + remote for prefix in sorted(read_server_state(reader, server).gateway_prefixes)]


def describe_discovery(reader: Reader, server: str, discovery: DiscoveryRow | ResolvedDiscovery) -> DiscoveryView:
    """Crux reports a discovery twice, as spans and as an index update. Each knows something that the other lacks."""
    attempt = discovery.attempt.removeprefix(INDEX_UPDATE_PREFIX)
    reports = discoveries.find_reports(reader.db, server, discovery.at, attempt)
    run = reports[0].run
    outcome = reader.outcome(reports[0].outcome)
    update = reader.outcome(reports[-1].outcome)
    listing = outcome.listing or update.listing
    return DiscoveryView(
        at=to_datetime(discovery.at),
        succeeded=outcome.kind != "failed",
        run=reader.run_links([run]).get(run),
        diagnosis=outcome.diagnosis,
        warnings=outcome.warnings,
        list_fingerprint=outcome.fingerprint,
        tool_count=len(reader.listing(listing.id).entries) if listing else None,
        connection=update.connection | outcome.connection,
    )


def compare_with_last_success(reader: Reader, server: str, at: int, connection: dict[str, Any]) -> SinceItWorked | None:
    row = discoveries.last_success(reader.db, server, at)
    if row is None:
        return None
    worked = describe_discovery(reader, server, row)
    return SinceItWorked(worked.at, worked.run, list(compare_connections(worked.connection, connection)))


def last_known_names(reader: Reader, servers: Sequence["Server"]) -> dict[str, set[str]]:
    """The names that each server exposed when it last listed its tools, by which a discovery finds collisions.

    Give every configured server. Today's rules are applied to the stored names, so a prefix that was just added
    settles a collision.
    """
    return {server.id: server.source.selection.exposed_names(_usable_tools(reader, server.id)) for server in servers}


def _usable_tools(reader: Reader, server: str) -> list[str]:
    usable = []
    for tool in read_server_state(reader, server).tools.values():
        problem = tool.listed.problem if tool.listed else None
        if is_present(tool) and not (problem and problem.cause == "invalid_schema"):
            usable.append(tool.remote)
    return usable


def _build_state(reader: Reader, server: str) -> ServerState:
    history = read_history(reader, server)
    calls = discoveries.called_tools(reader.db, server)
    tools = current_tool_states(history, calls)
    newest_first = history.discoveries[::-1]
    outcomes = list(dict.fromkeys(discovery.resolved for discovery in newest_first))

    authored_settings = _find_authored_settings(reader, server, outcomes)
    # A tool that an allow list names is expected, even if no discovery has listed it.
    for authored in authored_settings:
        for remote in authored.allow or ():
            is_pattern = authored.globs and not set(remote).isdisjoint("*?[{")
            if remote not in tools and not is_pattern:
                tools[remote] = ToolState(remote, authored.prefix + remote, "expected")

    prefixes = {""}
    prefixes.update(each.listed.prefix or "" for each in outcomes if each.listed)
    prefixes.update(tool.name.removesuffix(remote) for remote, tool in tools.items() if tool.name.endswith(remote))
    prefixes.update(authored.prefix for authored in authored_settings)
    return ServerState(
        tools=tools,
        authored_settings=authored_settings,
        latest=next(iter(newest_first), None),
        last_success=next((discovery for discovery in newest_first if not discovery.failed), None),
        calls=calls,
        prefixes=sorted(prefixes),
        gateway_prefixes={each.listed.prefix or "" for each in outcomes if each.listed and each.outcome.by_gateway},
    )


def _find_authored_settings(reader: Reader, server: str, newest_first: list[ResolvedOutcome]) -> list[AuthoredSettings]:
    declarations = reader.declared.by_server.get(server)
    if declarations:
        # Declarations in tests count only where there are no others.
        return [each.authored for each in declarations if not each.in_test or declarations[0].in_test]
    by_prompt: dict[str | None, object] = {}
    for resolved in newest_first:
        if "authored" in resolved.outcome.connection:
            by_prompt.setdefault(resolved.outcome.prompt, resolved.outcome.connection["authored"])
    return [msgspec.convert(reported, AuthoredSettings) for reported in by_prompt.values()]
