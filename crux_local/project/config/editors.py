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
from urllib.request import url2pathname

import msgspec

T = TypeVar("T")

_STATE = "state.vscdb"


def settings_folders() -> list[Path]:
    """Where desktop applications keep their settings, on macOS and elsewhere."""
    elsewhere = os.environ.get("APPDATA") or os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [Path.home() / "Library/Application Support", Path(elsewhere)]


def off_in_vs_code(workspace: Path, *, is_personal: bool) -> dict[str, str]:
    """Why each server is off, by name. `is_personal` is for the user's own mcp.json, as opposed to a workspace's."""
    switches: dict[str, bool] = {}
    for database in _state_databases("Code", workspace):
        switches.update(_stored(database, "mcp.enablement", list[tuple[str, bool]]) or ())
    start = "mcp.config.usrlocal." if is_personal else "mcp.config.ws0."
    return {
        id.removeprefix(start): "it is disabled in VS Code"
        for id, is_on in switches.items()
        if id.startswith(start) and not is_on
    }


def off_in_cursor(workspace: Path, *, is_personal: bool) -> dict[str, str]:
    """As `off_in_vs_code`, for Cursor's editor and its command line."""
    start = "user-" if is_personal else rf"project-\d+-{re.escape(workspace.name)}-"
    reasons = {}
    for database in _state_databases("Cursor", workspace):
        for key in ("cursor/disabledGlobalMcpServers", "cursor/disabledMcpServers"):
            for id in _stored(database, key, list[str]) or ():
                if found := re.match(start, id):
                    reasons[id[found.end() :]] = "it is switched off in Cursor's settings"
    project = "-".join(re.findall(r"[A-Za-z0-9]+", str(workspace.resolve())))
    listed_in = Path.home() / ".cursor/projects" / project / "mcp-disabled.json"
    with suppress(OSError, msgspec.DecodeError):
        reasons |= dict.fromkeys(msgspec.json.decode(listed_in.read_bytes(), type=list[str]), f"it is in {listed_in}")
    return reasons


def _state_databases(editor: str, workspace: Path) -> list[Path]:
    """The user's state, and then this workspace's, which overrides it."""
    users = [folder / editor / "User" for folder in settings_folders()]
    databases = [user / "globalStorage" / _STATE for user in users]
    for description in (path for user in users for path in user.glob("workspaceStorage/*/workspace.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            folder = url2pathname(urlsplit(json.loads(description.read_bytes())["folder"]).path)
            if workspace.samefile(folder):
                databases.append(description.with_name(_STATE))
    return databases


def _stored(database: Path, key: str, kind: type[T]) -> T | None:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True, timeout=2)) as state:
            row = state.execute("SELECT value FROM ItemTable WHERE key = ?", (key,)).fetchone()
        return msgspec.json.decode(row[0], type=kind) if row else None
    except (sqlite3.Error, msgspec.DecodeError, TypeError):
        return None
