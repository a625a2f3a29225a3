"""The MCP configs of Claude Code, Claude Desktop, Cursor, VS Code and Codex. Keys we do not use are theirs."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from crux_local.errors import CruxError
from crux_local.project.config import claude_code, editors
from crux_local.project.config.claude_code import ClaudeSettings
from crux_local.project.config.entry_rules import EntryRules
from crux_local.project.config.files import Document, Place
from crux_local.project.config.references import NAMES_ONLY, Syntax, by_name, dollar_syntax
from crux_local.project.config.server import Scalar, Server, Skipped, Template, as_text
from crux_local.project.config.taps import without_tap
from crux_local.runtime.sources import DEFAULT_TIMEOUT_SECS
from crux_local.runtime.transports import Http, Stdio

DESKTOP_FILE = "claude_desktop_config.json"
_CLIENT_FOLDERS = (".cursor", ".vscode", ".codex")
Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class _Forwarded(Struct):
    name: str


class _Entry(Struct):
    type: str | None = None
    command: str | None = None
    args: tuple[Scalar, ...] | None = None
    env: dict[str, Scalar | None] | None = None
    env_file: str | None = field(default=None, name="envFile")
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, Scalar] | None = None
    # The rest is Codex's.
    env_vars: tuple[str | _Forwarded, ...] = ()
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    startup_timeout_sec: Seconds = DEFAULT_TIMEOUT_SECS
    # Codex's default, and that of the TypeScript client in the others.
    tool_timeout_sec: Seconds = 60


def files_found(root: Path) -> tuple[Path, ...]:
    user = Path.home()
    settings = editors.settings_folders()
    candidates = [
        *(root / name for name in (".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".codex/config.toml")),
        *(user / name for name in (".claude.json", ".cursor/mcp.json", ".codex/config.toml")),
        *(folder / name for folder in settings for name in (f"Claude/{DESKTOP_FILE}", "Code/User/mcp.json")),
    ]
    return tuple(path for path in dict.fromkeys(candidates) if os.access(path, os.R_OK))


def read_servers(document: Document, root: Path) -> tuple[Server | Skipped, ...]:
    path, data = document.path, document.data
    key = next((key for key in ("mcp_servers", "mcpServers", "servers") if key in data), "mcpServers")
    tables = [data[key]] if key in data else []
    match data:
        case {"projects": dict(projects)} if isinstance(project := projects.get(str(root)), dict):
            tables += [project[key]] if key in project else []  # Claude Code's entries for this project alone
    start = document.line_of(rf"\b{key}\b")
    if not tables:
        raise CruxError(f'{path}: found no MCP servers. Expected "mcpServers" or "servers" at the top level.')
    if not all(isinstance(table, dict) for table in tables):
        raise CruxError(f"{path}:{start}: {key} must map each server's name to its settings")

    workspace = workspace_of(path, root)
    if document.is_toml or path.name == DESKTOP_FILE:
        syntax = NAMES_ONLY
    else:
        syntax = dollar_syntax(workspace, bare_names=key == "mcpServers" and path.parent.name != ".cursor")
    is_claude_code = path.name in (claude_code.PROJECT_FILE, claude_code.USER_FILE)
    claude = ClaudeSettings.read(document, workspace) if is_claude_code else ClaudeSettings()
    switched_off = _switched_off(path, key, workspace)
    servers: list[Server | Skipped] = []
    for name, written in {name: table for each in tables for name, table in each.items()}.items():
        table = without_tap(written, is_codex=document.is_toml)
        spellings = "|".join(map(re.escape, {name, json.dumps(name)[1:-1]}))
        line = document.line_of(rf"""(?<![\w-])(?:{spellings})["']?\s*(?:[:=]\s*(?:\{{|$)|[\].])""", start)
        place = Place(document, line, f"server {name!r}")
        if not name.strip() or not name.isprintable():
            raise place.error("a server needs a printable name")
        entry = place.convert(table, _Entry)
        rules = EntryRules(table, place)
        if refusal := rules.why_off():
            reason, fix = refusal
            servers.append(Skipped(name, reason, fix, file=path, line=line))
            continue
        template = _template(entry, place, syntax, workspace)
        if why_off := switched_off.get(name) or claude.why_off(name, template):
            fix = "Turn it on there, or describe it in crux.toml."
            servers.append(Skipped(name, why_off, fix, file=path, line=line))
            continue
        source = template.source(
            name,
            selection=rules.selection(denied=claude.denied_tools(name), asked_for=claude.tools_to_ask_for(name)),
            timeout_secs=entry.startup_timeout_sec,
            call_timeout_secs=entry.tool_timeout_sec,
        )
        servers.append(Server(source, path, line))
    return tuple(servers)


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
    user_folder = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    reasons = {}
    for path in (user_folder / "config.toml", workspace / ".codex/config.toml"):
        servers = Document.read(path).data.get("mcp_servers") if path.is_file() else None
        for name, table in servers.items() if isinstance(servers, dict) else ():
            enabled = table.get("enabled") if isinstance(table, dict) else None
            if enabled is False:
                reasons[name] = f"{path} sets enabled to false"
            elif enabled is True:
                reasons.pop(name, None)
    return reasons


def workspace_of(path: Path, root: Path) -> Path:
    """The project that a file belongs to. A personal file serves whichever project is open."""
    folder = path.parent.parent if path.parent.name in _CLIENT_FOLDERS else path.parent
    return root if folder == Path.home() or path.parent.name in ("User", "Claude") else folder


def _template(entry: _Entry, place: Place, syntax: Syntax, workspace: Path) -> Template:
    if entry.command and (entry.type == "stdio" or not entry.url):
        env = {name: as_text(value) for name, value in (entry.env or {}).items() if value is not None}
        forwarded = [each if isinstance(each, str) else each.name for each in entry.env_vars]
        child = Stdio(entry.command, tuple(map(as_text, entry.args or ())), env, entry.cwd)
        return Template(child, syntax, workspace, entry.env_file, tuple(forwarded))
    if not entry.url:
        raise place.error("needs a command or a url")
    headers: dict[str, Any] = {**(entry.headers or {}), **entry.http_headers}
    headers |= {name: by_name(variable) for name, variable in entry.env_http_headers.items()}
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer {by_name(entry.bearer_token_env_var)}"
    texts = {name: as_text(value) for name, value in headers.items()}
    return Template(Http("sse" if entry.type == "sse" else "streamable-http", entry.url, texts), syntax, workspace)
