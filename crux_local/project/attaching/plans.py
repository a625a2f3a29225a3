"""Plans what attaching or detaching does to one client's config, and saves the result. Planning changes nothing."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from crux_local.errors import CruxError
from crux_local.paths import DATA_FOLDER, DATABASE_NAME, project_around, state_folder
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.project.attaching.edits import EntryEditor, TextEdit, apply_edits
from crux_local.project.attaching.layout import KeyPath, read_layout
from crux_local.project.attaching.obstacles import find_obstacle
from crux_local.project.config import Server, SkippedServer, claude_code, clients
from crux_local.project.config.claude_code import ClaudeSettings
from crux_local.project.config_file import ConfigFile
from crux_local.project.files import BYTE_ORDER_MARK, read_text, write_atomically
from crux_local.project.taps import HEADER_VARIABLE, RawEntry, TapArguments, find_tap, without_tap

# An editor has neither our PATH nor our working folder. With -E and -P, the PYTHON variables and the folder that an
# entry gives to its server do not change what the tap imports.
LAUNCHER = [sys.executable, "-E", "-P", "-m", "crux_local", "tap"]


@dataclass(frozen=True)
class PlannedAction:
    """What becomes of one server. Its tap is added, updated, removed or kept, or the server is left alone."""

    name: str
    kind: Literal["attach", "update", "detach", "keep", "leave"]
    # For `attach` this is the server's program or endpoint, in a form that is safe to show. For `update` and `keep`
    # it is the database in which the tap has recorded so far, and for `leave` it is the reason.
    note: str = ""


@dataclass
class ConfigPlan:
    path: Path
    # Both texts have the file's own line ends and byte-order mark.
    text: str
    new_text: str
    # The database in which the taps are to record.
    database: Path | None = None
    actions: list[PlannedAction] = field(default_factory=list)

    @property
    def has_changes(self) -> bool:
        return self.new_text != self.text

    def has_action(self, kind: str) -> bool:
        return any(action.kind == kind for action in self.actions)


def plan_attach(path: Path, root: Path, *, database: Path | None = None, capture: Capture = NO_CAPTURE) -> ConfigPlan:
    """`root` is the current project. Raises `CruxError`."""
    file = _read_config(path)
    if file.is_toml and "mcp" in file.data:
        raise CruxError(f"{path} is Crux's own config. Name the config of an editor, or none to find them.")
    database = database or _choose_database(path, root)
    editors = _make_editors(file, _find_entries(file.data, project=root))
    if not editors:
        return ConfigPlan(path, file.text, file.text, database)
    servers = _read_servers(file, root, [editor.path for editor in editors])
    is_claude_code = path.name in (claude_code.PROJECT_FILE, claude_code.PERSONAL_FILE)
    claude = ClaudeSettings.read(file, clients.find_workspace(path, root)) if is_claude_code else ClaudeSettings()

    options = _make_tap_options(database, capture)
    actions = []
    edits: list[TextEdit] = []
    for editor in editors:
        name = editor.name
        server = servers.get(editor.path)
        tap = find_tap(editor.entry)
        if server is None:
            continue
        if tap is not None:
            updates = editor.update(tap, LAUNCHER[0], options) if _was_written_by_attach(editor.entry, tap) else []
            edits += updates
            actions.append(PlannedAction(name, "update" if updates else "keep", tap.options.get("--db", "")))
        elif isinstance(server, SkippedServer):
            actions.append(PlannedAction(name, "leave", server.reason))
        else:
            obstacle = claude.why_not_tapped() or find_obstacle(name, editor.entry, path, root)
            if obstacle:
                actions.append(PlannedAction(name, "leave", obstacle))
            else:
                edits += editor.attach(LAUNCHER, {"--id": name, **options})
                actions.append(PlannedAction(name, "attach", _describe_target(server)))
    return ConfigPlan(path, file.text, _apply_and_verify(file, edits), database, actions)


def plan_detach(path: Path) -> ConfigPlan:
    """Raises `CruxError`."""
    file = _read_config(path)
    tapped = {key_path: entry for key_path, entry in _find_entries(file.data).items() if find_tap(entry)}
    actions = []
    edits: list[TextEdit] = []
    for editor in _make_editors(file, tapped):
        tap = find_tap(editor.entry)
        assert tap is not None
        if tap.command_position is None and not _has_only_header_variables(editor.entry, tap):
            reason = "it has variables that are not headers, and a url has no place for them. Remove them first"
            actions.append(PlannedAction(editor.name, "leave", reason))
        else:
            edits += editor.detach(tap)
            actions.append(PlannedAction(editor.name, "detach"))
    return ConfigPlan(path, file.text, _apply_and_verify(file, edits), actions=actions)


def save(plan: ConfigPlan) -> Path:
    """Writes the new text, and returns the backup of the old. Raises `CruxError`, and then the file is as it was."""
    try:
        if not plan.path.stat().st_mode & 0o222 or not os.access(plan.path, os.W_OK):
            raise CruxError(f"{plan.path} is read-only, and was not changed")
        backup = _back_up(plan)
        write_atomically(plan.path, plan.new_text, replacing=plan.text)
    except OSError as error:
        raise CruxError(f"{plan.path} was not changed: cannot write it: {error.strerror}") from None
    return backup


def is_under_version_control(path: Path) -> bool:
    """Whether git tracks the file, or the link to it."""
    # A repository's own config can name a program for git to run as its monitor, so that is turned off.
    git = ["git", "-c", "core.fsmonitor=false"]
    for file in dict.fromkeys([path, path.resolve()]):
        command = [*git, "-C", str(file.parent), "ls-files", "--error-unmatch", "--", file.name]
        with suppress(OSError, subprocess.TimeoutExpired):
            if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).returncode == 0:
                return True
    return False


def _read_config(path: Path) -> ConfigFile:
    text = read_text(path, exactly=True)
    # Some editors create their config as an empty file.
    is_empty = not text.removeprefix(BYTE_ORDER_MARK).strip()
    return ConfigFile(path, text, {}) if is_empty else ConfigFile.parse(path, text)


def _find_entries(data: dict[str, Any], project: Path | None = None) -> dict[KeyPath, RawEntry]:
    """Every server's entry. Of Claude Code's entries for single projects, those for `project` count, or else all."""
    sections: dict[KeyPath, Any] = dict([clients.find_section_with_servers(data)])
    projects = data.get("projects") if project is None else claude_code.find_project_tables(data, project)
    if isinstance(projects, dict):
        for folder, section in projects.items():
            sections["projects", folder] = section
    tables: dict[KeyPath, Any] = {}
    for path, section in sections.items():
        for key in clients.SERVER_TABLE_KEYS:
            if isinstance(section, dict) and isinstance(section.get(key), dict):
                tables[*path, key] = section[key]
    if not tables:
        # A plugin's file has its servers at the top level.
        tables[()] = data
    return {
        (*path, name): entry
        for path, table in tables.items()
        for name, entry in table.items()
        if isinstance(entry, dict) and any(isinstance(entry.get(key), str) for key in ("command", "url"))
    }


def _read_servers(file: ConfigFile, root: Path, paths: list[KeyPath]) -> dict[KeyPath, Server | SkippedServer]:
    """The server of each of these entries, where the client reads one."""
    by_name = {server.id: server for server in clients.read_servers(file, root)}
    servers = {path: by_name[str(path[-1])] for path in paths if path[-1] in by_name}
    # In Claude Code's personal config, an entry that this project overrides still serves the other projects.
    own_names = {path[-1] for path in paths if path[0] == "projects"}
    overridden = [path for path in paths if path[0] == "mcpServers" and path[-1] in own_names]
    if overridden:
        servers |= _read_servers(replace(file, data=file.data | {"projects": {}}), root, overridden)
    return servers


def _make_editors(file: ConfigFile, entries: dict[KeyPath, RawEntry]) -> list[EntryEditor]:
    if not entries:
        return []
    try:
        layout = read_layout(file.text, is_toml=file.is_toml)
    except ValueError:
        raise _cannot_edit(file.path) from None
    return [EntryEditor(file.text, layout, file.is_toml, path, entry) for path, entry in entries.items()]


def _choose_database(config: Path, root: Path) -> Path:
    """A project's config records in that project. Any other serves all projects, and records in the one at `root`."""
    is_in_client_folder = config.parent.name in clients.CLIENT_FOLDERS
    folder = config.parent.parent if is_in_client_folder else config.parent
    has_project_name = is_in_client_folder or config.name == claude_code.PROJECT_FILE
    if has_project_name and folder.resolve() != Path.home().resolve():
        root = project_around(folder)
    return root / DATA_FOLDER / DATABASE_NAME


def _make_tap_options(database: Path, capture: Capture) -> dict[str, str]:
    options = {"--db": str(database)}
    if capture:
        options["--capture"] = ",".join(sorted(capture))
    # An editor may not have these variables, and the tap would then miss the user's sign-ins and digest key.
    if os.environ.get("CRUX_STATE_DIR") or os.environ.get("XDG_STATE_HOME"):
        options["--state"] = str(state_folder().absolute())
    return options


def _was_written_by_attach(entry: RawEntry, tap: TapArguments) -> bool:
    """A tap that a person wrote is never changed."""
    launcher_args = LAUNCHER[1:]
    return "--db" in tap.options and bool(entry["args"][: len(launcher_args)] == launcher_args)


def _describe_target(server: Server) -> str:
    authored = server.authored
    return authored.endpoint or f"{authored.executable}{' …' if authored.arguments_digest else ''}"


def _has_only_header_variables(entry: RawEntry, tap: TapArguments) -> bool:
    env = entry.get("env", {})
    if not isinstance(env, dict) or not all(name.startswith(HEADER_VARIABLE) for name in env):
        return False
    forwarded = [tap.options["--bearer-from"]] if "--bearer-from" in tap.options else None
    return entry.get("env_vars") == forwarded


def _apply_and_verify(file: ConfigFile, edits: list[TextEdit]) -> str:
    """The edits are made to text, so the real parser has the last word: but for taps, the file must mean the same."""
    if not edits:
        return file.text
    new_text = apply_edits(file.text, edits)
    with suppress(CruxError):
        if _describe_without_taps(file.path, new_text) == _describe_without_taps(file.path, file.text):
            return new_text
    raise _cannot_edit(file.path)


def _describe_without_taps(path: Path, text: str) -> str:
    file = ConfigFile.parse(path, text)
    for entry in _find_entries(file.data).values():
        server = dict(without_tap(entry, is_codex=file.is_toml))
        if server.get("args") == []:
            del server["args"]
        entry.clear()
        entry.update({key: server[key] for key in sorted(server)})
    # The data is compared as text, since NaN is not equal to itself.
    return repr(file.data)


def _cannot_edit(path: Path) -> CruxError:
    advice = "Edit it by hand: see `crux tap --help`."
    return CruxError(f"{path} is written in a way that Crux cannot edit safely. {advice}")


def _back_up(plan: ConfigPlan) -> Path:
    """A config can hold secrets. Beside it, a copy might be committed, so it goes in the user's own state folder."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}-{plan.path.name.lstrip('.')}"
    try:
        backup = state_folder() / "backups" / name
        backup.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(backup, plan.text, new_mode=0o600)
    except OSError as error:
        problem = f"cannot write {error.filename or 'its backup in your state folder'}: {error.strerror}"
        raise CruxError(f"{plan.path} was not changed: {problem}") from None
    return backup
