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
from crux_local.catalog.diff.tools import diff_tools
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.normal_form import normalize_schema
from crux_local.errors import CruxError
from crux_local.privacy.escaping import INVISIBLE, one_line
from crux_local.project.files import read_json


def checked_tool(tool: Any, path: Path, label: str) -> dict[str, Any]:
    """One tool from a file, if it is safe to walk."""
    if not isinstance(tool, dict):
        raise CruxError(f"{path}: {label} is not an object")
    try:
        limits.check_nesting(tool)
    except limits.TooDeep as error:
        raise CruxError(f"{path}: {label} is {error}") from None
    return tool


LOCK_NAME = "crux.lock"
VERSION = 1
_FIELDS = {
    "title": "title",
    "description": "description",
    "annotations": "annotations",
    "inputSchema": "input_schema",
    "outputSchema": "output_schema",
    "metaDigest": "meta_digest",
}

# By remote name.
LockedTools = dict[str, Definition]


def to_comparable_definition(tool: Mapping[str, Any]) -> Definition:
    """An entry of `tools/list` as the lock holds it. One without a schema constrains nothing."""
    # Both sides of a comparison come through here, so a lock that still has a credential in it matches.
    masked = Definition.from_json(tool, LOCK_KEY).without_credentials()
    definition = replace(masked, original_fingerprints=None, meta_in_lock=None)
    return replace(definition, input_schema={}) if definition.input_schema is None else definition


def in_lock_order(tool: Definition) -> Definition:
    return replace(
        tool, input_schema=normalize_schema(tool.input_schema), output_schema=normalize_schema(tool.output_schema)
    )


def to_locked_tools(raw_tools: Iterable[Mapping[str, Any]]) -> LockedTools:
    return {tool.name: in_lock_order(tool) for tool in map(to_comparable_definition, raw_tools)}


@dataclass(frozen=True)
class Lock:
    # Each server's whole list, hidden tools included, by server id.
    servers: dict[str, LockedTools] = field(default_factory=dict)

    def objection(self, server: str, raw_tool: Mapping[str, Any]) -> str | None:
        """Why `crux check` would fail on this live tool, as a clause; None if it would pass.

        A changed tool can take a moment to judge, so ask once for each listing, off the event loop.
        """
        if server not in self.servers:
            return f"its server is not in {LOCK_NAME}"
        ((name, live),) = to_locked_tools([raw_tool]).items()
        if name not in self.servers[server]:
            return f"it is not in {LOCK_NAME}"
        changes = failing_changes(diff_tools(self.servers[server][name], live).changes, DEFAULT_THRESHOLD)
        if not changes:
            return None
        # Paths and messages quote the server. This clause may reach a model, which must not read that.
        fields = dict.fromkeys(change.path.partition(".")[0].partition("[")[0] for change in changes)
        return f"it differs from {LOCK_NAME} in {', '.join(fields)} ({worst_severity(change.severity for change in changes)})"

    def text(self) -> str:
        servers = {
            server: {"tools": {name: _entry(tool) for name, tool in sorted(tools.items())}}
            for server, tools in sorted(self.servers.items())
        }
        text = json.dumps({"version": VERSION, "servers": servers}, indent=2, ensure_ascii=False)
        # Escaped, so that a reviewer sees what a model would.
        return INVISIBLE.sub(lambda match: sorted_json(match[0])[1:-1], text) + "\n"

    def write(self, path: Path) -> None:
        """A reader sees the old file or the new one, never a part."""
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with draft.open("wb") as file:
                file.write(self.text().encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            raise CruxError(f"cannot write {path}: {error.strerror}") from None
        finally:
            if draft.exists():
                draft.unlink()


def _entry(tool: Definition) -> dict[str, Any]:
    values = {key: getattr(tool, attribute) for key, attribute in _FIELDS.items()}
    return {key: json.loads(sorted_json(value)) for key, value in values.items() if value is not None}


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
        servers[server] = {name: _locked(name, tool, path) for name, tool in entry["tools"].items()}
    return Lock(servers)


def _locked(name: str, entry: Any, path: Path) -> Definition:
    tool = checked_tool(entry, path, f"tool {one_line(name)}")
    digest = tool.get("metaDigest")
    return replace(to_comparable_definition(tool | {"name": name}), meta_digest=None if digest is None else str(digest))
