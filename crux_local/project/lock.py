"""`crux.lock`: the tool definitions that the project has reviewed."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crux_local import limits
from crux_local.catalog.definitions import LOCK_KEY, Definition
from crux_local.catalog.diff.results import DEFAULT_THRESHOLD, failing_changes, worst_severity
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.normal_form import normalize_schema
from crux_local.errors import CruxError
from crux_local.privacy.escaping import INVISIBLE, one_line
from crux_local.project.files import read_json, write_atomically

LOCK_NAME = "crux.lock"
VERSION = 1
# The keys of a tool's entry in the lock, in order, each with the field of `Definition` that it holds.
_FIELD_BY_KEY = {
    "title": "title",
    "description": "description",
    "annotations": "annotations",
    "inputSchema": "input_schema",
    "outputSchema": "output_schema",
    "metaDigest": "meta_digest",
}

# One server's tools, by remote name.
LockedTools = dict[str, Definition]


@dataclass(frozen=True)
class Lock:
    # Each server's whole listing, hidden tools included, by server id.
    servers: dict[str, LockedTools] = field(default_factory=dict)

    def describe_mismatch(self, server: str, raw_tool: Mapping[str, Any]) -> str | None:
        """Why `crux check` would fail on this live tool, as a clause; None if it would pass.

        Comparing a changed tool can take a moment, so ask once for each listing, off the event loop.
        """
        if server not in self.servers:
            return f"its server is not in {LOCK_NAME}"
        live = in_lock_order(to_comparable_definition(raw_tool))
        locked = self.servers[server].get(live.name)
        if locked is None:
            return f"it is not in {LOCK_NAME}"
        # This loads the solver, which is slow to import. Most readers of the lock never compare anything with it.
        from crux_local.catalog.diff.tools import diff_tools

        changes = failing_changes(diff_tools(locked, live).changes, DEFAULT_THRESHOLD)
        if not changes:
            return None
        # Paths and messages quote the server. This clause may reach a model, so it names only the top-level keys.
        keys = dict.fromkeys(change.path.partition(".")[0].partition("[")[0] for change in changes)
        severity = worst_severity(change.severity for change in changes)
        return f"it differs from {LOCK_NAME} in {', '.join(keys)} ({severity})"

    def text(self) -> str:
        servers = {
            server: {"tools": {name: _to_entry(tool) for name, tool in sorted(tools.items())}}
            for server, tools in sorted(self.servers.items())
        }
        text = json.dumps({"version": VERSION, "servers": servers}, indent=2, ensure_ascii=False)
        # Invisible characters are escaped, so that a reviewer sees all that a model would.
        return INVISIBLE.sub(lambda match: sorted_json(match[0])[1:-1], text) + "\n"

    def write(self, path: Path) -> None:
        try:
            write_atomically(path, self.text())
        except OSError as error:
            raise CruxError(f"cannot write {path}: {error.strerror}") from None


def read_lock(path: Path) -> Lock | None:
    """None if there is no such file. Raises `CruxError` if there is one that cannot be used."""
    return parse_lock(read_json(path), path) if os.path.lexists(path) else None


def parse_lock(data: Any, path: Path) -> Lock:
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is int and version > VERSION:
        raise CruxError(
            f"{path} has lock version {version}, and this Crux Local reads up to version {VERSION}. Upgrade crux-local."
        )
    if type(version) is not int or version != VERSION or not isinstance(data.get("servers"), dict):
        raise CruxError(f'{path} is not a lock file: it needs "version": {VERSION} and "servers"')
    servers = {}
    for server, entry in data["servers"].items():
        if not isinstance(entry, dict) or not isinstance(entry.get("tools"), dict):
            raise CruxError(f'{path}: server {one_line(server)} needs "tools", an object')
        servers[server] = {name: _parse_entry(name, tool, path) for name, tool in entry["tools"].items()}
    return Lock(servers)


def to_comparable_definition(tool: Mapping[str, Any]) -> Definition:
    """An entry of `tools/list` as the lock holds it. A tool without an input schema accepts anything."""
    # Both sides of a comparison come through here, so a lock that still has a credential in it matches.
    masked = Definition.from_json(tool, LOCK_KEY).without_credentials()
    definition = replace(masked, original_fingerprints=None, meta_in_lock=None)
    return replace(definition, input_schema={}) if definition.input_schema is None else definition


def in_lock_order(tool: Definition) -> Definition:
    """The tool with its schemas in normal form, so that a server which only reorders them leaves the lock as it is."""
    return replace(
        tool, input_schema=normalize_schema(tool.input_schema), output_schema=normalize_schema(tool.output_schema)
    )


def to_locked_tools(raw_tools: Iterable[Mapping[str, Any]]) -> LockedTools:
    return {tool.name: in_lock_order(tool) for tool in map(to_comparable_definition, raw_tools)}


def check_tool(tool: Any, label: str) -> None:
    """Raises `CruxError` unless this tool from a file is an object that recursive code can safely walk."""
    if not isinstance(tool, dict):
        raise CruxError(f"{label} is not an object")
    try:
        limits.check_nesting(tool)
    except limits.TooDeep as error:
        raise CruxError(f"{label} is {error}") from None


def _to_entry(tool: Definition) -> dict[str, Any]:
    values = {key: getattr(tool, attribute) for key, attribute in _FIELD_BY_KEY.items()}
    # The trip through JSON sorts the keys inside each value, and leaves the entry's own keys in their order.
    return {key: json.loads(sorted_json(value)) for key, value in values.items() if value is not None}


def _parse_entry(name: str, entry: Any, path: Path) -> Definition:
    check_tool(entry, f"{path}: tool {one_line(name)}")
    digest = entry.get("metaDigest")
    definition = to_comparable_definition(entry | {"name": name})
    return replace(definition, meta_digest=None if digest is None else str(digest))
