"""The MCP configs of Claude Code, Claude Desktop, Cursor, VS Code and Codex: where they are, and what they list.

A project's config is kept in the project. A personal config is kept in the user's own folders, and serves whichever
project is open.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from crux_local.errors import CruxError
from crux_local.project.config import claude_code, editors
from crux_local.project.config.claude_code import ClaudeSettings
from crux_local.project.config.client_entries import ClientConventions, ClientEntry, ClientName, EntryRules, SkipReason
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import MARKED_VARIABLES_SYNTAX, dollar_syntax
from crux_local.project.config.server import Scalar, Server, SkippedServer, scalar_to_text
from crux_local.project.config_file import ConfigFile, ConfigLocation
from crux_local.project.taps import without_tap

DESKTOP_FILE = "claude_desktop_config.json"
# The folders of a project in which clients keep their configs.
CLIENT_FOLDERS = (".cursor", ".vscode", ".codex")
# The keys under which a config lists its servers: Codex's, that of most clients, and VS Code's.
SERVER_TABLE_KEYS = ("mcp_servers", "mcpServers", "servers")
_CODEX_PROJECT_CONFIG = ".codex/config.toml"
PROJECT_CONFIGS = (".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", _CODEX_PROJECT_CONFIG)


def find_client_configs(root: Path) -> tuple[Path, ...]:
    """The configs that exist for the project at `root`: its own first, and then the personal ones."""
    candidates = [root / name for name in PROJECT_CONFIGS]
    candidates += [claude_code.personal_config(), Path.home() / ".cursor/mcp.json", _codex_personal_config()]
    for folder in editors.settings_folders():
        candidates += [folder / "Claude" / DESKTOP_FILE, folder / "Code/User/mcp.json"]
    return tuple(path for path in dict.fromkeys(candidates) if os.access(path, os.R_OK))


def read_servers(file: ConfigFile, root: Path) -> tuple[Server | SkippedServer, ...]:
    return _ClientConfigReader(file, root).read_servers()


def find_workspace(config: Path, root: Path) -> Path:
    """The project that a config belongs to. For a personal config that is the current project, at `root`."""
    folder = config.parent.parent if config.parent.name in CLIENT_FOLDERS else config.parent
    # VS Code and Claude Desktop keep their files in folders of these names, but a project may have such a name too.
    is_in_settings_folder = config.parent.name in ("User", "Claude") and config.name != claude_code.PROJECT_FILE
    is_personal = (
        config in (claude_code.personal_config(), _codex_personal_config())
        or is_in_settings_folder
        or folder == Path.home()
    )
    return root if is_personal else folder


def find_section_with_servers(data: dict[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The keys that lead to the section, and the section. VS Code's settings and workspace files nest theirs."""
    match data:
        case {"mcp": {"servers": dict()}}:
            return ("mcp",), data["mcp"]
        case {"settings": {"mcp": {"servers": dict()}}}:
            return ("settings", "mcp"), data["settings"]["mcp"]
    return (), data


def read_merged_codex_entries(name: str, config: Path, root: Path) -> tuple[Any, Any]:
    """The personal entry and the project's, which Codex merges. `config` is either file. A missing entry is None."""
    personal = _codex_personal_config()
    project = root / _CODEX_PROJECT_CONFIG if config == personal else config
    if project == personal or project.parent.name != ".codex":
        return None, None
    return _read_codex_entries(personal).get(name), _read_codex_entries(project).get(name)


class _ClientConfigReader:
    def __init__(self, file: ConfigFile, root: Path):
        self._file = file
        _, self._section = find_section_with_servers(file.data)
        # The key is None for a plugin's file, which has its servers at the top level.
        self._table_key = next((key for key in SERVER_TABLE_KEYS if key in self._section), None)
        self._table_line = file.find_line(rf"\b{self._table_key}\b") if self._table_key else 1
        self._plugin_root = self._find_plugin_root()
        self._client = self._identify_client()
        # A plugin serves whichever project is open.
        self._workspace = root if self._plugin_root else find_workspace(file.path, root)
        self._project_entries = _find_entries_for_project(file.data, root)
        self._entries = self._find_entries()
        is_claude_code = self._client == "Claude Code"
        self._claude = ClaudeSettings.read(file, self._workspace) if is_claude_code else ClaudeSettings()
        self._why_off_by_name = self._find_switched_off()
        self._conventions = self._make_conventions()

    def read_servers(self) -> tuple[Server | SkippedServer, ...]:
        return tuple(self._read_server(name, table) for name, table in self._entries.items())

    def _find_plugin_root(self) -> Path | None:
        path = self._file.path
        if path.parent.name == claude_code.PLUGIN_FOLDER:
            return path.parent.parent
        if path.name != claude_code.PROJECT_FILE:
            return None
        has_manifest = os.path.isdir(path.parent / claude_code.PLUGIN_FOLDER)  # noqa: PTH112 - never raises
        # A plugin need not have a manifest.
        is_plugin = has_manifest or self._table_key is None or "${CLAUDE_PLUGIN_ROOT}" in self._file.text
        return path.parent if is_plugin else None

    def _identify_client(self) -> ClientName:
        path = self._file.path
        if self._file.is_toml:
            return "Codex"
        if path.name == DESKTOP_FILE:
            return "Claude Desktop"
        if self._plugin_root or path.name in (claude_code.PROJECT_FILE, claude_code.PERSONAL_FILE):
            return "Claude Code"
        if path.parent.name == ".cursor":
            return "Cursor"
        return "VS Code" if self._table_key == "servers" else "another client"

    def _find_entries(self) -> dict[str, Any]:
        path = self._file.path
        if self._table_key:
            entries = self._section[self._table_key]
        else:
            # A plugin's file has them at the top level.
            candidates = self._section if path.name.endswith("mcp.json") else {}
            entries = {name: table for name, table in candidates.items() if _has_transport(table)}
            if not entries and not self._project_entries:
                raise CruxError(f'{path}: found no MCP servers. Expected "mcpServers" or "servers" at the top level.')
        if not isinstance(entries, dict):
            problem = f"{self._table_key} must map each server's name to its settings"
            raise CruxError(f"{path}:{self._table_line}: {problem}")
        if self._client == "Codex" and path.parent.name == ".codex" and path != _codex_personal_config():
            personal = _read_codex_entries(_codex_personal_config())
            return {name: _merge_as_codex(personal.get(name), table) for name, table in entries.items()}
        return entries | self._project_entries

    def _find_switched_off(self) -> dict[str, str]:
        """Why each server is off, by name, where Cursor, VS Code or Codex says so outside this file."""
        folder = self._file.path.parent
        if self._table_key == "mcp_servers":
            return _find_off_in_codex(self._workspace)
        if folder.name == ".cursor":
            return editors.find_off_in_cursor(self._workspace, is_personal=folder.parent == Path.home())
        if self._table_key == "servers" and folder.name in (".vscode", "User"):
            return editors.find_off_in_vs_code(self._workspace, is_personal=folder.name == "User")
        return {}

    def _make_conventions(self) -> ClientConventions:
        if self._client in ("Codex", "Claude Desktop"):
            return ClientConventions(self._client, MARKED_VARIABLES_SYNTAX, self._workspace)
        folders = {}
        if self._client == "Claude Code":
            folders["CLAUDE_PROJECT_DIR"] = str(self._workspace)
        if self._plugin_root:
            folders["CLAUDE_PLUGIN_ROOT"] = str(self._plugin_root)
        variables = self._claude.variables() | folders
        syntax = dollar_syntax(
            self._workspace,
            has_bare_names=self._table_key != "servers" and self._client != "Cursor",
            folders=folders,
            overrides=variables,
            input_defaults=_read_input_defaults(self._section),
        )
        return ClientConventions(self._client, syntax, self._workspace, variables)

    def _read_server(self, name: str, written: Any) -> Server | SkippedServer:
        table = without_tap(written, is_codex=self._file.is_toml)
        location = self._locate_entry(name)
        if not name.strip() or not name.isprintable():
            raise location.error("a server needs a printable name")
        entry = location.convert(table, ClientEntry)
        rules = EntryRules(table, location)
        skip = rules.why_off() or entry.why_unsupported()
        # Where no entry has a transport, the file is more likely of a form that Crux does not know: that is an error.
        if not skip and not _has_transport(table) and any(map(_has_transport, self._entries.values())):
            skip = SkipReason("it has no command or url", "Give it one, or remove it.")
        if skip:
            return SkippedServer(name, skip.reason, skip.fix, file=self._file.path, line=location.line)

        template = self._conventions.make_template(entry, location, self._make_helper(name, entry))
        # A plugin's own repository may also be a project, in which the server goes by its plain name.
        names = [name]
        if self._plugin_root:
            names.append(f"plugin:{claude_code.read_plugin_name(self._plugin_root)}:{name}")
        why_off = self._why_off_by_name.get(name) or self._claude.why_off(name, template, also_named=names[-1])
        if why_off:
            fix = "Turn it on there, or describe it in crux.toml."
            return SkippedServer(name, why_off, fix, file=self._file.path, line=location.line)

        source = template.source(
            name,
            selection=rules.read_selection(self._claude.tool_rules(names)),
            timeout_secs=self._conventions.connect_timeout_secs(entry),
            call_timeout_secs=self._conventions.call_timeout_secs(entry),
        )
        return Server(source, file=self._file.path, line=location.line)

    def _locate_entry(self, name: str) -> ConfigLocation:
        spellings = "|".join(map(re.escape, {name, json.dumps(name)[1:-1]}))
        # The name is a key that opens an object or ends its line, or it is part of a TOML heading or dotted key.
        as_key = rf"""(?<![\w-])(?:{spellings})["']?\s*(?:[:=]\s*(?:\{{|$)|[\].])"""
        return ConfigLocation(self._file, self._file.find_line(as_key, self._table_line), f"server {name!r}")

    def _make_helper(self, name: str, entry: ClientEntry) -> HeadersHelper | None:
        if entry.http_headers_helper:
            return HeadersHelper("http_headers_helper", entry.http_headers_helper, folder=self._workspace, server=name)
        if not entry.headers_helper:
            return None
        is_personal = self._file.path.name == claude_code.PERSONAL_FILE
        folder = self._plugin_root or self._workspace
        if is_personal and name not in self._project_entries and claude_code.personal_folder().is_dir():
            folder = claude_code.personal_folder()
        return HeadersHelper(
            "headersHelper", entry.headers_helper, folder=folder, server=name, hides_credentials=not is_personal
        )


def _has_transport(table: Any) -> bool:
    return isinstance(table, dict) and ("command" in table or "url" in table)


def _find_entries_for_project(data: dict[str, Any], root: Path) -> dict[str, Any]:
    """Claude Code's personal config has entries for single projects, which go before those for every project."""
    for project in claude_code.find_project_tables(data, root).values():
        entries = project.get("mcpServers") if isinstance(project, dict) else None
        if entries and isinstance(entries, dict):
            return entries
    return {}


def _read_input_defaults(section: dict[str, Any]) -> dict[str, str]:
    """The default of each value that VS Code would ask the user for, by the input's id."""
    inputs = section.get("inputs")
    if not isinstance(inputs, list):
        return {}
    return {
        str(input.get("id")): scalar_to_text(input["default"])
        for input in inputs
        if isinstance(input, dict) and isinstance(input.get("default"), Scalar)
    }


def _merge_as_codex(personal: Any, project: Any) -> Any:
    """Codex merges a project's entry into the personal entry of the same name, table by table."""
    if not (isinstance(personal, dict) and isinstance(project, dict)):
        return project
    return personal | {key: _merge_as_codex(personal.get(key), value) for key, value in project.items()}


def _codex_personal_config() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex") / "config.toml"


def _read_codex_entries(path: Path) -> dict[str, Any]:
    entries = ConfigFile.read(path).data.get("mcp_servers") if path.is_file() else None
    return entries if isinstance(entries, dict) else {}


def _find_off_in_codex(workspace: Path) -> dict[str, str]:
    """Since Codex merges the two configs, either may turn off a server that the other describes."""
    reasons = {}
    for path in (_codex_personal_config(), workspace / _CODEX_PROJECT_CONFIG):
        for name, table in _read_codex_entries(path).items():
            enabled = table.get("enabled") if isinstance(table, dict) else None
            if enabled is False:
                reasons[name] = f"{path} sets enabled to false"
            elif enabled is True:
                reasons.pop(name, None)
    return reasons
