"""The MCP configs of Claude Code, Claude Desktop, Cursor, VS Code and Codex: where they are, and what they list."""

import json
import os
import re
from pathlib import Path
from typing import Any

from crux_local.errors import CruxError
from crux_local.project.config import claude_code, editors
from crux_local.project.config.claude_code import ClaudeSettings
from crux_local.project.config.client_entries import ClientConventions, ClientEntry, ClientName, EntryRules
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import NAMES_ONLY, dollar_syntax
from crux_local.project.config.server import Scalar, Server, SkippedServer, as_text
from crux_local.project.config_file import ConfigFile, ConfigLocation
from crux_local.project.taps import without_tap

DESKTOP_FILE = "claude_desktop_config.json"
_CLIENT_FOLDERS = (".cursor", ".vscode", ".codex")


def find_client_configs(root: Path) -> tuple[Path, ...]:
    user = Path.home()
    settings = editors.settings_folders()
    candidates = [
        *(root / name for name in (".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".codex/config.toml")),
        claude_code.user_file(),
        user / ".cursor/mcp.json",
        _codex_user_file(),
        *(folder / name for folder in settings for name in (f"Claude/{DESKTOP_FILE}", "Code/User/mcp.json")),
    ]
    return tuple(path for path in dict.fromkeys(candidates) if os.access(path, os.R_OK))


def read_servers(document: ConfigFile, root: Path) -> tuple[Server | SkippedServer, ...]:
    reader = _ClientConfigReader(document, root)
    return tuple(reader.server(name, table) for name, table in reader.entries.items())


class _ClientConfigReader:
    def __init__(self, document: ConfigFile, root: Path):
        self._document, path = document, document.path
        self._section = _section_with_servers(document.data)
        self._key = next((key for key in ("mcp_servers", "mcpServers", "servers") if key in self._section), None)
        self._start = document.line_of(rf"\b{self._key}\b") if self._key else 1
        self._plugin_root = self._find_plugin_root()
        self._client = self._find_client()
        # A plugin serves whichever project is open.
        self._workspace = root if self._plugin_root else workspace_of(path, root)
        self._local_entries = _entries_for_project(document.data, root)
        self.entries = self._find_entries()
        is_claude_code = self._client == "Claude Code"
        self._claude = ClaudeSettings.read(document, self._workspace) if is_claude_code else ClaudeSettings()
        self._switched_off = _switched_off(path, self._key or "mcpServers", self._workspace)
        self._file = self._client_file()

    def _find_plugin_root(self) -> Path | None:
        path = self._document.path
        if path.parent.name == claude_code.PLUGIN_FOLDER:
            return path.parent.parent
        has_manifest = os.path.isdir(path.parent / claude_code.PLUGIN_FOLDER)  # noqa: PTH112 - never raises
        # A plugin need not have a manifest.
        is_plugins = has_manifest or self._key is None or "${CLAUDE_PLUGIN_ROOT}" in self._document.text
        return path.parent if path.name == claude_code.PROJECT_FILE and is_plugins else None

    def _find_client(self) -> ClientName:
        path = self._document.path
        if self._document.is_toml:
            return "Codex"
        if path.name == DESKTOP_FILE:
            return "Claude Desktop"
        if self._plugin_root or path.name in (claude_code.PROJECT_FILE, claude_code.USER_FILE):
            return "Claude Code"
        if path.parent.name == ".cursor":
            return "Cursor"
        return "VS Code" if self._key == "servers" else "another client"

    def _find_entries(self) -> dict[str, Any]:
        path = self._document.path
        if self._key:
            entries = self._section[self._key]
        else:
            # A plugin's file has them at the top level.
            candidates = self._section if path.name.endswith("mcp.json") else {}
            entries = {name: table for name, table in candidates.items() if _is_entry(table)}
            if not entries and not self._local_entries:
                raise CruxError(f'{path}: found no MCP servers. Expected "mcpServers" or "servers" at the top level.')
        if not isinstance(entries, dict):
            raise CruxError(f"{path}:{self._start}: {self._key} must map each server's name to its settings")
        if self._client == "Codex" and path.parent.name == ".codex" and path != _codex_user_file():
            personal = _codex_entries(_codex_user_file())
            return {name: _laid_over(personal.get(name), table) for name, table in entries.items()}
        return entries | self._local_entries

    def _client_file(self) -> ClientConventions:
        if self._client in ("Codex", "Claude Desktop"):
            return ClientConventions(self._client, NAMES_ONLY, self._workspace)
        folders = {}
        if self._client == "Claude Code":
            folders["CLAUDE_PROJECT_DIR"] = str(self._workspace)
        if self._plugin_root:
            folders["CLAUDE_PLUGIN_ROOT"] = str(self._plugin_root)
        variables = self._claude.variables()
        syntax = dollar_syntax(
            self._workspace,
            bare_names=self._key != "servers" and self._client != "Cursor",
            folders=folders,
            overrides=variables | folders,
            input_defaults=_input_defaults(self._section),
        )
        return ClientConventions(self._client, syntax, self._workspace, variables | folders)

    def server(self, name: str, written: Any) -> Server | SkippedServer:
        document = self._document
        table = without_tap(written, is_codex=document.is_toml)
        spellings = "|".join(map(re.escape, {name, json.dumps(name)[1:-1]}))
        line = document.line_of(rf"""(?<![\w-])(?:{spellings})["']?\s*(?:[:=]\s*(?:\{{|$)|[\].])""", self._start)
        place = ConfigLocation(document, line, f"server {name!r}")
        if not name.strip() or not name.isprintable():
            raise place.error("a server needs a printable name")
        entry = place.convert(table, ClientEntry)
        rules = EntryRules(table, place)
        refusal = rules.why_off() or entry.why_unsupported()
        if not refusal and not _is_entry(table) and any(map(_is_entry, self.entries.values())):
            refusal = "it has no command or url", "Give it one, or remove it."
        if refusal:
            reason, fix = refusal
            return SkippedServer(name, reason, fix, file=document.path, line=line)

        template = self._file.template(entry, place, self._helper(name, entry))
        # A plugin's own repository may also be a project, in which the server goes by its plain name.
        names = [name]
        if self._plugin_root:
            names.append(f"plugin:{claude_code.plugin_name(self._plugin_root)}:{name}")
        why_off = self._switched_off.get(name) or self._claude.why_off(name, template, also_named=names[-1])
        if why_off:
            fix = "Turn it on there, or describe it in crux.toml."
            return SkippedServer(name, why_off, fix, file=document.path, line=line)
        selection = rules.selection(
            denied=tuple(rule for each in names for rule in self._claude.denied_tools(each)),
            asked_for=tuple(rule for each in names for rule in self._claude.tools_to_ask_for(each)),
        )
        to_connect, for_call = self._file.timeouts(entry, {**os.environ, **self._file.variables})
        source = template.source(name, selection=selection, timeout_secs=to_connect, call_timeout_secs=for_call)
        return Server(source, document.path, line)

    def _helper(self, name: str, entry: ClientEntry) -> HeadersHelper | None:
        if entry.http_headers_helper:
            return HeadersHelper("http_headers_helper", entry.http_headers_helper, self._workspace, name)
        if not entry.headers_helper:
            return None
        is_personal = self._document.path.name == claude_code.USER_FILE
        folder = self._plugin_root or self._workspace
        if is_personal and name not in self._local_entries and claude_code.user_folder().is_dir():
            folder = claude_code.user_folder()
        return HeadersHelper("headersHelper", entry.headers_helper, folder, name, hides_credentials=not is_personal)


def _is_entry(table: Any) -> bool:
    return isinstance(table, dict) and ("command" in table or "url" in table)


def _section_with_servers(data: dict[str, Any]) -> dict[str, Any]:
    """VS Code also keeps servers in its settings, and in a workspace file."""
    match data:
        case {"mcp": {"servers": dict()} as section} | {"settings": {"mcp": {"servers": dict()} as section}}:
            return dict(section)
    return data


def _entries_for_project(data: dict[str, Any], root: Path) -> dict[str, Any]:
    """Claude Code's personal file has entries for each project, which take the place of those for every project."""
    projects = data.get("projects")
    match projects.get(str(root)) if isinstance(projects, dict) else None:
        case {"mcpServers": dict(entries)}:
            return entries
    return {}


def _input_defaults(section: dict[str, Any]) -> dict[str, str]:
    inputs = section.get("inputs")
    described = [each for each in inputs if isinstance(each, dict)] if isinstance(inputs, list) else []
    return {
        str(each.get("id")): as_text(each["default"]) for each in described if isinstance(each.get("default"), Scalar)
    }


def _laid_over(below: Any, above: Any) -> Any:
    """Codex merges a project's entry with the user's of the same name, table by table."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _laid_over(below.get(key), value) for key, value in above.items()}


def _codex_user_file() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex") / "config.toml"


def _codex_entries(path: Path) -> dict[str, Any]:
    entries = ConfigFile.read(path).data.get("mcp_servers") if path.is_file() else None
    return entries if isinstance(entries, dict) else {}


def _switched_off(path: Path, key: str, workspace: Path) -> dict[str, str]:
    """Why each server is off, by name, where Cursor, VS Code or Codex says so outside this file."""
    if key == "mcp_servers":
        return _off_in_codex(workspace)
    if path.parent.name == ".cursor":
        return editors.off_in_cursor(workspace, is_personal=path.parent.parent == Path.home())
    if key == "servers" and path.parent.name in (".vscode", "User"):
        return editors.off_in_vs_code(workspace, is_personal=path.parent.name == "User")
    return {}


def _off_in_codex(workspace: Path) -> dict[str, str]:
    """Codex lays the project's config over the user's, so either may turn off a server that the other describes."""
    reasons = {}
    for path in (_codex_user_file(), workspace / ".codex/config.toml"):
        for name, table in _codex_entries(path).items():
            enabled = table.get("enabled") if isinstance(table, dict) else None
            if enabled is False:
                reasons[name] = f"{path} sets enabled to false"
            elif enabled is True:
                reasons.pop(name, None)
    return reasons


def workspace_of(path: Path, root: Path) -> Path:
    """The project that a file belongs to. A personal file serves whichever project is open."""
    folder = path.parent.parent if path.parent.name in _CLIENT_FOLDERS else path.parent
    is_personal = path in (claude_code.user_file(), _codex_user_file()) or path.parent.name in ("User", "Claude")
    return root if is_personal or folder == Path.home() else folder
