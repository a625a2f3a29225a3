"""What Claude Code's settings say about a server: whether it is turned off, and which tools are denied or need a yes.

None of this is in the server's entry. `/mcp disable` writes to the project's part of `~/.claude.json`, refusing a
server of `.mcp.json` writes to `.claude/settings.local.json`, and any settings file may hold the other lists.
"""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from crux_local.project.config.server import Scalar, TransportTemplate, as_text
from crux_local.project.config_file import ConfigFile, ConfigLocation
from crux_local.project.files import read_text
from crux_local.runtime.failure import Failure
from crux_local.runtime.transports import Http, Stdio

PROJECT_FILE = ".mcp.json"
USER_FILE = ".claude.json"
PLUGIN_FOLDER = ".claude-plugin"
_MANAGED_FOLDER = Path(
    {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}.get(
        sys.platform, "/etc/claude-code"
    )
)


class _ServerRule(Struct, rename="camel"):
    """An item of `allowedMcpServers` or `deniedMcpServers`."""

    server_name: str | None = None
    server_command: list[str] | None = None
    server_url: str | None = None

    def matches(self, name: str, transport: Stdio | Http) -> bool:
        if isinstance(transport, Stdio) and self.server_command is not None:
            return self.server_command == [transport.command, *transport.args]
        if isinstance(transport, Http) and self.server_url is not None:
            pattern = ".*".join(map(re.escape, self.server_url.split("*")))
            return re.fullmatch(pattern, transport.url, re.IGNORECASE) is not None
        return self.server_name == name

    def is_by_address(self, transport: Stdio | Http) -> bool:
        address = self.server_command if isinstance(transport, Stdio) else self.server_url
        return address is not None


class _Permissions(Struct):
    deny: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()


class _ClaudeSettingsTable(Struct, rename="camel"):
    disabled_mcp_servers: tuple[str, ...] = ()
    disabled_mcpjson_servers: tuple[str, ...] = ()
    denied_mcp_servers: tuple[_ServerRule, ...] = ()
    allowed_mcp_servers: tuple[_ServerRule, ...] | None = None
    allow_managed_mcp_servers_only: bool = False
    permissions: _Permissions | None = None
    env: dict[str, Any] = {}


@dataclass(frozen=True)
class ClaudeSettings:
    # Each with the file that it is from.
    layers: tuple[tuple[Path, _ClaudeSettingsTable], ...] = ()
    is_for_project_file: bool = False

    @classmethod
    def read(cls, config: ConfigFile, workspace: Path) -> "ClaudeSettings":
        """Raises `CruxError` for a file that cannot be read, since it may be the one that turns a server off."""
        projects = _project_folders(workspace)
        paths = [
            _MANAGED_FOLDER / "managed-settings.json",
            *sorted(_MANAGED_FOLDER.glob("managed-settings.d/*.json")),
            *(folder / ".claude" / name for folder in projects for name in ("settings.local.json", "settings.json")),
            user_folder() / "settings.json",
            user_file(),
        ]
        present = [path for path in dict.fromkeys(paths) if path != config.path and _has_content(path)]
        layers = []
        # A plugin's file has its servers at the top level, where one could have the name of a setting.
        own = [config] if "mcpServers" in config.data or config.path.name == USER_FILE else []
        documents = [*map(ConfigFile.read, present), *own]
        for document in documents:
            place = ConfigLocation(document, 1, "Claude Code's settings")
            for table in [document.data, *_tables_for(projects, document.data)]:
                layers.append((document.path, place.convert(table, _ClaudeSettingsTable)))
        return cls(tuple(layers), is_for_project_file=config.path.name == PROJECT_FILE)

    def variables(self) -> dict[str, str]:
        """Those that the settings add to Claude Code's environment. An earlier file outranks a later one."""
        layers = [settings for path, settings in reversed(self.layers) if path.name != PROJECT_FILE]
        variables = {name: value for settings in layers for name, value in settings.env.items()}
        return {name: as_text(value) for name, value in variables.items() if isinstance(value, Scalar)}

    def why_off(self, name: str, template: TransportTemplate, *, also_named: str) -> str | None:
        if not self.layers:
            return None
        transports = [template.transport]
        with suppress(Failure):  # If a variable is missing, the server cannot start anyway.
            transports.append(template.expanded())
        for path, settings in self.layers:
            if not {name, also_named}.isdisjoint(settings.disabled_mcp_servers):
                return f"it is in disabledMcpServers in {path}"
            refused = map(_in_tool_names, settings.disabled_mcpjson_servers)
            if self.is_for_project_file and _in_tool_names(name) in refused:
                return f"it is in disabledMcpjsonServers in {path}"
            if any(rule.matches(name, each) for rule in settings.denied_mcp_servers for each in transports):
                return f"it matches deniedMcpServers in {path}"
        return self._why_not_allowed(name, transports)

    def _why_not_allowed(self, name: str, transports: list[Stdio | Http]) -> str | None:
        managed = [(path, settings) for path, settings in self.layers if path.is_relative_to(_MANAGED_FOLDER)]
        is_managed_only = any(settings.allow_managed_mcp_servers_only for _, settings in managed)
        layers = managed if is_managed_only else self.layers
        files = [path for path, settings in layers if settings.allowed_mcp_servers is not None]
        rules = [rule for _, settings in layers for rule in settings.allowed_mcp_servers or ()]
        # Once the list names commands or URLs, a server of that kind cannot pass by its name alone.
        rules = [rule for rule in rules if rule.is_by_address(transports[0])] or rules
        if not files or any(rule.matches(name, each) for rule in rules for each in transports):
            return None
        return f"it is not in allowedMcpServers in {files[0]}"

    def why_not_tapped(self) -> str | None:
        """A tap has another command than its server, and no URL."""
        for path, settings in self.layers:
            if any(rule.server_command or rule.server_url for rule in settings.allowed_mcp_servers or ()):
                return f"allowedMcpServers in {path} goes by command or URL, and would not allow the tap"
        return None

    def denied_tools(self, server: str) -> tuple[str, ...]:
        return _tools_of(server, [rule for each in self._permissions() for rule in each.deny])

    def tools_to_ask_for(self, server: str) -> tuple[str, ...]:
        return _tools_of(server, [rule for each in self._permissions() for rule in each.ask])

    def _permissions(self) -> list[_Permissions]:
        return [settings.permissions for _, settings in self.layers if settings.permissions]


def user_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def user_file() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home()) / USER_FILE


def plugin_name(folder: Path) -> str:
    """Settings know a plugin's server as `plugin:NAME:SERVER`."""
    manifest = folder / PLUGIN_FOLDER / "plugin.json"
    name = ConfigFile.read(manifest).data.get("name") if _has_content(manifest) else None
    return name if isinstance(name, str) else folder.name


def _project_folders(workspace: Path) -> list[Path]:
    """Claude Code knows a project by the root of its repository, or else by the folder that it was started in."""
    repository = next((folder for folder in (workspace, *workspace.parents) if (folder / ".git").exists()), workspace)
    return list(dict.fromkeys([workspace, workspace.resolve(), repository, repository.resolve()]))


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) and bool(read_text(path).strip())  # noqa: PTH113 - never raises


def _tables_for(folders: list[Path], data: dict[str, Any]) -> list[Any]:
    projects = data.get("projects")
    if not isinstance(projects, dict):
        return []
    return [table for folder, table in projects.items() if Path(folder) in folders]


def _in_tool_names(server: str) -> str:
    """A server's name as Claude Code writes it in `mcp__server__tool`."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", server)


def _tools_of(server: str, rules: list[str]) -> tuple[str, ...]:
    """The globs of remote names that the permission rules have for this server."""
    whole_server = f"mcp__{_in_tool_names(server)}"
    globs = []
    for rule in rules:
        if rule in (whole_server, "mcp__*"):
            globs.append("*")
        elif rule.startswith(f"{whole_server}__"):
            globs.append(rule.removeprefix(f"{whole_server}__"))
    return tuple(dict.fromkeys(globs))
