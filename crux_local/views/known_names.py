"""The names that servers exposed when they last listed their tools."""

from collections.abc import Sequence

from crux_local.project.config import Server
from crux_local.views.reader import Reader
from crux_local.views.server_state import state_of


def last_known_names(reader: Reader, servers: Sequence[Server]) -> dict[str, set[str]]:
    """`last_known` for `discover`. Give every configured server, and call it inside `reader.snapshot()`.

    Today's rules are applied to the stored names, so a prefix that was just added settles a collision.
    """
    return {server.id: server.source.selection.exposed_names(_usable_tools(reader, server.id)) for server in servers}


def _usable_tools(reader: Reader, server: str) -> list[str]:
    return [
        tool.remote
        for tool in state_of(reader, server).tools.values()
        if tool.availability in ("active", "stale")
        and not (tool.listed and tool.listed.problem and tool.listed.problem.cause == "invalid_schema")
    ]
