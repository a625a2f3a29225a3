"""Which servers a person has switched off in Cursor or VS Code. The editors keep that in their own state.

The formats are not documented, so state that is absent or of another shape is taken to switch nothing off.
"""

import json
import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

T = TypeVar("T")

_STATE_DATABASE = "state.vscdb"


def settings_folders() -> list[Path]:
    """Where desktop applications keep their settings, on macOS and elsewhere."""
    elsewhere = os.environ.get("APPDATA") or os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [Path.home() / "Library/Application Support", Path(elsewhere)]


def find_off_in_vs_code(workspace: Path, *, is_personal: bool) -> dict[str, str]:
    """Why each server is off, by name. The servers are those of the personal config, or else the workspace's."""
    is_on_by_id: dict[str, bool] = {}
    for database in _find_state_databases("Code", workspace):
        is_on_by_id.update(_read_state(database, "mcp.enablement", list[tuple[str, bool]]) or ())
    prefix = "mcp.config.usrlocal." if is_personal else "mcp.config.ws0."
    return {
        id.removeprefix(prefix): "it is disabled in VS Code"
        for id, is_on in is_on_by_id.items()
        if id.startswith(prefix) and not is_on
    }


def find_off_in_cursor(workspace: Path, *, is_personal: bool) -> dict[str, str]:
    """As `find_off_in_vs_code`, for Cursor's editor and its command line."""
    prefix_pattern = "user-" if is_personal else rf"project-\d+-{re.escape(workspace.name)}-"
    reasons = {}
    for database in _find_state_databases("Cursor", workspace):
        for key in ("cursor/disabledGlobalMcpServers", "cursor/disabledMcpServers"):
            for id in _read_state(database, key, list[str]) or ():
                prefix = re.match(prefix_pattern, id)
                if prefix:
                    reasons[id[prefix.end() :]] = "it is switched off in Cursor's settings"
    # Cursor's command line keeps a list of its own, in a folder that is named after the workspace's path.
    project = "-".join(re.findall(r"[A-Za-z0-9]+", str(workspace.resolve())))
    listed_in = Path.home() / ".cursor/projects" / project / "mcp-disabled.json"
    with suppress(OSError, msgspec.DecodeError):
        reasons |= dict.fromkeys(msgspec.json.decode(listed_in.read_bytes(), type=list[str]), f"it is in {listed_in}")
    return reasons


def _find_state_databases(editor: str, workspace: Path) -> list[Path]:
    """The user's state, and then this workspace's, which overrides it."""
    from urllib.request import url2pathname  # It imports an HTTP client, which every command would wait for.

    user_folders = [folder / editor / "User" for folder in settings_folders()]
    databases = [user / "globalStorage" / _STATE_DATABASE for user in user_folders]
    descriptions = [path for user in user_folders for path in user.glob("workspaceStorage/*/workspace.json")]
    for description in descriptions:
        with suppress(OSError, ValueError, LookupError, TypeError):
            folder = url2pathname(urlsplit(json.loads(description.read_bytes())["folder"]).path)
            if workspace.samefile(folder):
                databases.append(description.with_name(_STATE_DATABASE))
    return databases


def _read_state(database: Path, key: str, kind: type[T]) -> T | None:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True, timeout=2)) as state:
            row = state.execute("SELECT value FROM ItemTable WHERE key = ?", (key,)).fetchone()
        return msgspec.json.decode(row[0], type=kind) if row else None
    except (sqlite3.Error, msgspec.DecodeError, TypeError):
        return None
