"""Reads the two files that `crux diff` compares. Each is a saved listing or a lock."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crux_local import limits
from crux_local.catalog.definitions import Definition
from crux_local.errors import CruxError
from crux_local.project.files import read_json
from crux_local.project.lock import Lock, check_tool, in_lock_order, parse_lock, to_comparable_definition

# Model APIs have these keys where MCP has `inputSchema`.
_SCHEMA_KEYS_OF_MODEL_APIS = ("input_schema", "parameters")


def read_listings(old: Path, new: Path, server: str | None) -> list[list[Definition]]:
    """The old tools and the new. Where two locks hold several servers and none is chosen, tools are `server/tool`."""
    contents = [_read_file(old), _read_file(new)]
    locks = [content for content in contents if isinstance(content, Lock)]
    ids = sorted({id for lock in locks for id in lock.servers})
    if server is not None and server not in ids:
        raise CruxError(f"no lock file here has a server named {server!r}; they have: {', '.join(ids) or 'none'}")
    if server is None and len(locks) == 1 and len(ids) > 1:
        raise CruxError(f"choose the locked server to compare with --server: {', '.join(ids)}")
    chosen = ids if server is None else [server]

    listings = [_list_tools(content, chosen) if isinstance(content, Lock) else content for content in contents]
    if not locks:
        return listings
    # A lock does not keep the order in which the server wrote a schema, so that order must not count as a change.
    return [[in_lock_order(tool) for tool in listing] for listing in listings]


def _list_tools(lock: Lock, servers: list[str]) -> list[Definition]:
    return [
        replace(tool, name=f"{server}/{name}") if len(servers) > 1 else tool
        for server in servers
        for name, tool in lock.servers.get(server, {}).items()
    ]


def _read_file(path: Path) -> Lock | list[Definition]:
    data = read_json(path)
    if isinstance(data, dict) and "tools" not in data:
        if "version" in data:
            return parse_lock(data, path)
        if "error" in data:
            raise CruxError(f"{path} is an error reply, not a tool list")
        data = data.get("result")
    if isinstance(data, dict):
        if data.get("nextCursor") is not None:
            raise CruxError(f"{path} is one page of a longer list (it has nextCursor). Save every page as one list.")
        data = data.get("tools")
    if not isinstance(data, list):
        raise CruxError(
            f'{path} is not a tool list: expected an object with "tools", a JSON-RPC reply, an array or a lock'
        )
    if len(data) > limits.LISTING_TOOLS:
        raise CruxError(f"{path} has more than the limit of {limits.LISTING_TOOLS:,} tools")
    return [_parse_tool(tool, f"{path}: tool {number}") for number, tool in enumerate(data, 1)]


def _parse_tool(tool: Any, label: str) -> Definition:
    check_tool(tool, label)
    if not isinstance(tool.get("name"), str):
        raise CruxError(f"{label} has no name")
    for key in _SCHEMA_KEYS_OF_MODEL_APIS:
        if key in tool and "inputSchema" not in tool:
            raise CruxError(f'{label} has "{key}" where MCP has "inputSchema". Save the list as it is sent.')
    return to_comparable_definition(tool)
