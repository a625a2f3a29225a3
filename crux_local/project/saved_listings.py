"""Reads the two sides of `crux diff`: saved tool lists, or lock files."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crux_local import limits
from crux_local.catalog.definitions import Definition
from crux_local.errors import CruxError
from crux_local.project.files import read_json
from crux_local.project.lock import Lock, checked_tool, in_lock_order, parse_lock, to_comparable_definition

_OTHER_APIS = ("input_schema", "parameters")


def read_listings(old: Path, new: Path, server: str | None) -> list[list[Definition]]:
    """Where two locks hold several servers and none is chosen, tools are named `server/tool`."""
    sides = [_read(old), _read(new)]
    locks = [side for side in sides if isinstance(side, Lock)]
    ids = sorted({id for lock in locks for id in lock.servers})
    if server is not None and server not in ids:
        raise CruxError(f"no lock file here has a server named {server!r}; they have: {', '.join(ids) or 'none'}")
    if server is None and len(locks) == 1 and len(ids) > 1:
        raise CruxError(f"choose the locked server to compare with --server: {', '.join(ids)}")
    chosen = ids if server is None else [server]

    def tools_of(lock: Lock) -> list[Definition]:
        return [
            replace(tool, name=f"{id}/{name}") if len(chosen) > 1 else tool
            for id in chosen
            for name, tool in lock.servers.get(id, {}).items()
        ]

    lists = [tools_of(side) if isinstance(side, Lock) else side for side in sides]
    # A lock has lost the server's order, so that is no difference from one.
    return [list(map(in_lock_order, tools)) for tools in lists] if locks else lists


def _read(path: Path) -> Lock | list[Definition]:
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
    return [_definition(tool, path, f"tool {number}") for number, tool in enumerate(data, 1)]


def _definition(entry: Any, path: Path, label: str) -> Definition:
    tool = checked_tool(entry, path, label)
    if not isinstance(tool.get("name"), str):
        raise CruxError(f"{path}: {label} has no name")
    if "inputSchema" not in tool and (key := next((each for each in _OTHER_APIS if each in tool), None)):
        raise CruxError(f'{path}: {label} has "{key}" where MCP has "inputSchema". Save the list as it is sent.')
    return to_comparable_definition(tool)
