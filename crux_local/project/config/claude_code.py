"""What Claude Code's settings say about a server: whether it is turned off, and which tools are denied or need a yes.

None of this is in the server's entry. `/mcp disable` writes to the project's part of `~/.claude.json`, refusing a
server of `.mcp.json` writes to `.claude/settings.local.json`, and any settings file may hold the other lists.
"""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct

from crux_local.project.config.server import Scalar, TransportTemplate, scalar_to_text
from crux_local.project.config_file import ConfigFile, ConfigLocation
from crux_local.project.files import read_text
from crux_local.runtime.failure import Failure
from crux_local.runtime.selection import spell_as_client
from crux_local.runtime.transports import Http, Stdio

PROJECT_FILE = ".mcp.json"
PERSONAL_FILE = ".claude.json"
PLUGIN_FOLDER = ".claude-plugin"
# An administrator's settings are in this folder.
_MANAGED_FOLDERS = {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}
_MANAGED_FOLDER = Path(_MANAGED_FOLDERS.get(sys.platform, "/etc/claude-code"))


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


class _ToolPermissions(Struct):
    deny: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()


class _ClaudeSettingsTable(Struct, rename="camel"):
    disabled_mcp_servers: tuple[str, ...] = ()
    disabled_mcpjson_servers: tuple[str, ...] = ()
    denied_mcp_servers: tuple[_ServerRule, ...] = ()
    allowed_mcp_servers: tuple[_ServerRule, ...] | None = None
    allow_managed_mcp_servers_only: bool = False
    permissions: _ToolPermissions | None = None
    env: dict[str, Any] = {}


@dataclass(frozen=True)
class ClaudeToolRules:
    """Claude Code's permissions for one server, as globs of remote names."""

    deny: tuple[str, ...]
    ask: tuple[str, ...]
    # Those of the above that come from a rule for many servers, such as `mcp__*__delete_*`.
    shared: tuple[str, ...]


@dataclass(frozen=True)
class ClaudeSettings:
    # Each table of settings, with the file that it is from. An earlier table outranks a later one.
    tables: tuple[tuple[Path, _ClaudeSettingsTable], ...] = ()
    is_for_project_file: bool = False

    @classmethod
    def read(cls, config: ConfigFile, workspace: Path) -> "ClaudeSettings":
        """Raises `CruxError` for a file that cannot be read, since it may be the one that turns a server off."""
        projects = _find_project_folders(workspace)
        paths = [
            _MANAGED_FOLDER / "managed-settings.json",
            *sorted(_MANAGED_FOLDER.glob("managed-settings.d/*.json")),
            *(folder / ".claude" / name for folder in projects for name in ("settings.local.json", "settings.json")),
            personal_folder() / "settings.json",
            personal_config(),
        ]
        files = [ConfigFile.read(path) for path in dict.fromkeys(paths) if path != config.path and _has_content(path)]
        # A plugin's file is left out, since it has its servers at the top level, where one could be named as a setting.
        if "mcpServers" in config.data or config.path.name == PERSONAL_FILE:
            files.append(config)
        tables = []
        for file in files:
            location = ConfigLocation(file, 1, "Claude Code's settings")
            for table in [file.data, *find_project_tables(file.data, workspace).values()]:
                tables.append((file.path, location.convert(table, _ClaudeSettingsTable)))
        return cls(tuple(tables), is_for_project_file=config.path.name == PROJECT_FILE)

    def variables(self) -> dict[str, str]:
        """The variables that the settings add to Claude Code's environment."""
        variables: dict[str, Any] = {}
        for path, settings in reversed(self.tables):
            if path.name != PROJECT_FILE:
                variables |= settings.env
        return {name: scalar_to_text(value) for name, value in variables.items() if isinstance(value, Scalar)}

    def why_off(self, name: str, template: TransportTemplate, *, also_named: str) -> str | None:
        if not self.tables:
            return None
        # A rule may name a command or URL as it is written, or with its references resolved.
        transports = [template.transport]
        with suppress(Failure):  # If a variable is missing, the server cannot start anyway.
            transports.append(template.expand())
        for path, settings in self.tables:
            if name in settings.disabled_mcp_servers or also_named in settings.disabled_mcp_servers:
                return f"it is in disabledMcpServers in {path}"
            refused = map(spell_as_client, settings.disabled_mcpjson_servers)
            if self.is_for_project_file and spell_as_client(name) in refused:
                return f"it is in disabledMcpjsonServers in {path}"
            if any(rule.matches(name, each) for rule in settings.denied_mcp_servers for each in transports):
                return f"it matches deniedMcpServers in {path}"
        return self._why_not_allowed(name, transports)

    def _why_not_allowed(self, name: str, transports: list[Stdio | Http]) -> str | None:
        managed = [(path, settings) for path, settings in self.tables if path.is_relative_to(_MANAGED_FOLDER)]
        is_managed_only = any(settings.allow_managed_mcp_servers_only for _, settings in managed)
        tables = managed if is_managed_only else self.tables
        files = [path for path, settings in tables if settings.allowed_mcp_servers is not None]
        rules = [rule for _, settings in tables for rule in settings.allowed_mcp_servers or ()]
        # Once the list names commands or URLs, a server of that kind cannot pass by its name alone.
        rules_by_address = [rule for rule in rules if rule.is_by_address(transports[0])]
        if rules_by_address:
            rules = rules_by_address
        if not files or any(rule.matches(name, each) for rule in rules for each in transports):
            return None
        return f"it is not in allowedMcpServers in {files[0]}"

    def why_not_tapped(self) -> str | None:
        """A tap has another command than its server, and no URL, so a list of those would shut it out."""
        for path, settings in self.tables:
            if any(rule.server_command or rule.server_url for rule in settings.allowed_mcp_servers or ()):
                return f"allowedMcpServers in {path} goes by command or URL, and would not allow the tap"
        return None

    def tool_rules(self, server_names: list[str]) -> ClaudeToolRules:
        """What `permissions` says about the server that goes by these names."""
        permissions = [settings.permissions for _, settings in self.tables if settings.permissions]
        deny = [rule for each in permissions for rule in each.deny]
        ask = [rule for each in permissions for rule in each.ask]
        prefixes = [f"mcp__{spell_as_client(name)}__" for name in server_names]
        not_naming_the_server = [rule for rule in deny + ask if not rule.startswith(tuple(prefixes))]
        return ClaudeToolRules(
            deny=_find_tool_globs(deny, prefixes),
            ask=_find_tool_globs(ask, prefixes),
            shared=_find_tool_globs(not_naming_the_server, prefixes),
        )


def personal_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def personal_config() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home()) / PERSONAL_FILE


def read_plugin_name(folder: Path) -> str:
    """Settings know a plugin's server as `plugin:NAME:SERVER`."""
    manifest = folder / PLUGIN_FOLDER / "plugin.json"
    name = ConfigFile.read(manifest).data.get("name") if _has_content(manifest) else None
    return name if isinstance(name, str) else folder.name


def find_project_tables(data: dict[str, Any], workspace: Path) -> dict[str, Any]:
    """What `~/.claude.json` keeps for the project, by its key under `projects`. The nearest folder comes first."""
    projects = data.get("projects")
    if not isinstance(projects, dict):
        return {}
    folders = _find_project_folders(workspace)
    return {key: table for folder in folders for key, table in projects.items() if Path(key) == folder}


def _find_project_folders(workspace: Path) -> list[Path]:
    """Claude Code knows a project by the root of its repository, or else by the folder that it was started in."""
    repository = next((folder for folder in (workspace, *workspace.parents) if (folder / ".git").exists()), workspace)
    return list(dict.fromkeys([workspace, workspace.resolve(), repository, repository.resolve()]))


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) and bool(read_text(path).strip())  # noqa: PTH113 - never raises


def _find_tool_globs(rules: list[str], prefixes: list[str]) -> tuple[str, ...]:
    """The globs of remote names that rules such as `mcp__crm__delete_*` have for a prefix such as `mcp__crm__`."""
    globs = []
    for prefix in prefixes:
        for rule in rules:
            is_whole_server = f"{rule}__" == prefix
            globs += ["*"] if is_whole_server else _find_rests(rule, prefix)
    return tuple(dict.fromkeys(globs))


def _find_rests(rule: str, prefix: str) -> list[str]:
    """What is left of the rule, for each way in which its start can match the prefix."""
    rests = []
    for end in range(1, len(rule) + 1):
        start, rest = rule[:end], rule[end:]
        if fnmatchcase(prefix, start):
            # A star that matches the end of the prefix can go on into the tool's name.
            rests.append(f"*{rest}" if start.endswith("*") else rest)
    return [rest for rest in rests if rest]
