"""What attaching or detaching would do to one client's config. Planning changes nothing."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.project.attaching.edits import EntryEditor, TextEdit, edited
from crux_local.project.attaching.layout import KeyPath, layout_of
from crux_local.project.attaching.obstacles import obstacle
from crux_local.project.config import Server, SkippedServer, claude_code, clients
from crux_local.project.config.claude_code import ClaudeSettings
from crux_local.project.config_file import ConfigFile
from crux_local.project.taps import HEADER_VARIABLE, RawEntry, TapArguments, find_tap, without_tap

# An editor has neither our PATH nor our working folder. With -E and -P, the PYTHON variables and the folder that an
# entry gives to its server do not change what the tap imports.
LAUNCHER = [sys.executable, "-E", "-P", "-m", "crux_local", "tap"]
_TABLE_NAMES = ("mcp_servers", "mcpServers", "servers")
_PROJECT_FOLDERS = (".cursor", ".vscode", ".codex")

Action = Literal["attach", "redirect", "detach", "keep", "leave"]


@dataclass(frozen=True)
class PlannedAction:
    """What becomes of one server. `keep` is for a tap that is as it should be."""

    name: str
    action: Action
    # The server's program or endpoint, in a form that is safe to show; or why it is left alone.
    note: str


@dataclass
class ConfigPlan:
    path: Path
    # Both with the file's own line ends and byte-order mark.
    text: str
    new_text: str
    database: Path | None = None
    decisions: list[PlannedAction] = field(default_factory=list)

    @property
    def has_changes(self) -> bool:
        return self.new_text != self.text


def database_for(path: Path, root: Path) -> Path:
    """A project's file records in that project. Any other serves all projects, and records in the one at `root`."""
    folder = path.parent.parent if path.parent.name in _PROJECT_FOLDERS else path.parent
    is_of_a_project = path.parent.name in _PROJECT_FOLDERS or path.name == claude_code.PROJECT_FILE
    if is_of_a_project and folder.resolve() != Path.home().resolve():
        root = paths.project_around(folder)
    return root / paths.DATA_FOLDER / paths.DATABASE_NAME


def _read(path: Path) -> ConfigFile | None:
    """None for an empty file. Reading it as text would change its line ends."""
    try:
        text = path.read_bytes().decode()
    except OSError as error:
        raise CruxError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CruxError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    return _parse(path, text) if text.removeprefix("\ufeff").strip() else None


def _parse(path: Path, text: str) -> ConfigFile:
    return ConfigFile(path, text, ConfigFile.parse(path, text.removeprefix("\ufeff")).data)


def _entries(data: dict[str, Any], project: Path | None = None) -> dict[KeyPath, RawEntry]:
    """Every server's entry. Of Claude Code's entries for single projects, those for `project`, or else all."""
    holders: dict[KeyPath, Any] = {(): data}
    if isinstance(data.get("projects"), dict):
        for folder, settings in data["projects"].items():
            if project is None or Path(folder) == project:
                holders["projects", folder] = settings
    tables: dict[KeyPath, Any] = {}
    for path, holder in holders.items():
        if isinstance(holder, dict):
            tables |= {(*path, name): holder[name] for name in _TABLE_NAMES if isinstance(holder.get(name), dict)}
    # A plugin's file has its servers at the top level.
    tables = tables or {(): data}
    return {
        (*path, name): entry
        for path, table in tables.items()
        for name, entry in table.items()
        if isinstance(entry, dict) and any(isinstance(entry.get(key), str) for key in ("command", "url"))
    }


def _texts(document: ConfigFile, entries: dict[KeyPath, RawEntry]) -> list[EntryEditor]:
    if not entries:
        return []
    try:
        layout = layout_of(document.text, is_toml=document.is_toml)
    except ValueError:
        raise _cannot_edit(document.path) from None
    return [EntryEditor(document.text, layout, document.is_toml, path, entry) for path, entry in entries.items()]


def _cannot_edit(path: Path) -> CruxError:
    return CruxError(
        f"{path} is written in a way that Crux cannot edit safely. Edit it by hand: see `crux tap --help`."
    )


def plan_attach(path: Path, root: Path, *, database: Path | None = None, capture: Capture = NO_CAPTURE) -> ConfigPlan:
    """`root` is the current project. Raises `CruxError`."""
    document = _read(path)
    if document is None:
        return ConfigPlan(path, "", "")
    if document.is_toml and "mcp" in document.data:
        raise CruxError(f"{path} is Crux's own config. Name the config of an editor, or none to find them.")
    database = database or database_for(path, root)
    plan = ConfigPlan(path, document.text, document.text, database)
    entries = _entries(document.data, project=root)
    if not entries:
        return plan
    servers = {server.id: server for server in clients.read_servers(ConfigFile.read(path), root)}
    is_claude_code = path.name in (claude_code.PROJECT_FILE, claude_code.USER_FILE)
    claude = ClaudeSettings.read(document, clients.workspace_of(path, root)) if is_claude_code else ClaudeSettings()

    options = _options(database, capture)
    edits: list[TextEdit] = []
    for each in _texts(document, entries):
        name, tap = str(each.path[-1]), find_tap(each.entry)
        server = servers.get(name)
        if server is None:
            continue
        if tap is not None:
            redirection = each.redirect(tap, LAUNCHER[0], options) if _is_ours(each.entry, tap) else []
            edits += redirection
            plan.decisions.append(PlannedAction(name, "redirect" if redirection else "keep", tap.value("--db") or ""))
        elif isinstance(server, SkippedServer):
            plan.decisions.append(PlannedAction(name, "leave", server.reason))
        else:
            reason = claude.why_not_tapped()
            reason = reason or obstacle(name, each.entry, path)
            plan.decisions.append(PlannedAction(name, "leave" if reason else "attach", reason or _shown(server)))
            if reason is None:
                edits += each.attach(LAUNCHER, {"--id": name, **options})
    plan.new_text = edited(document.text, edits)
    if edits:
        _check_same_servers(document, plan.new_text)
    return plan


def _is_ours(entry: RawEntry, tap: TapArguments) -> bool:
    """A tap that a person wrote is never changed."""
    return "--db" in tap.options and bool(entry["args"][: len(LAUNCHER) - 1] == LAUNCHER[1:])


def _options(database: Path, capture: Capture) -> dict[str, str]:
    options = {"--db": str(database)}
    if capture:
        options["--capture"] = ",".join(sorted(capture))
    # An editor may not have these variables, and the tap would then miss the user's sign-ins and digest key.
    if os.environ.get("CRUX_STATE_DIR") or os.environ.get("XDG_STATE_HOME"):
        options["--state"] = str(paths.state_folder().absolute())
    return options


def _shown(server: Server) -> str:
    authored = server.authored
    return authored.endpoint or f"{authored.executable}{' …' if authored.arguments_digest else ''}"


def plan_detach(path: Path) -> ConfigPlan:
    """Raises `CruxError`."""
    document = _read(path)
    if document is None:
        return ConfigPlan(path, "", "")
    plan = ConfigPlan(path, document.text, document.text)
    entries = {place: entry for place, entry in _entries(document.data).items() if find_tap(entry)}
    edits: list[TextEdit] = []
    for each in _texts(document, entries):
        name, tap = str(each.path[-1]), find_tap(each.entry)
        assert tap is not None
        if tap.command_at is None and not _has_only_headers(each.entry, tap):
            reason = "it has variables that are not headers, and a url has no place for them. Remove them first"
            plan.decisions.append(PlannedAction(name, "leave", reason))
        else:
            edits += each.detach(tap)
            plan.decisions.append(PlannedAction(name, "detach", ""))
    plan.new_text = edited(document.text, edits)
    if edits:
        _check_same_servers(document, plan.new_text)
    return plan


def _has_only_headers(entry: RawEntry, tap: TapArguments) -> bool:
    bearer = tap.value("--bearer-from")
    env = entry.get("env", {})
    is_headers = isinstance(env, dict) and all(name.startswith(HEADER_VARIABLE) for name in env)
    return is_headers and entry.get("env_vars") == ([bearer] if bearer else None)


def _check_same_servers(document: ConfigFile, new_text: str) -> None:
    """The edits are made to text, so the real parser has the last word: but for taps, the file must mean the same."""
    try:
        after = _meaning(_parse(document.path, new_text))
    except CruxError:
        raise _cannot_edit(document.path) from None
    if after != _meaning(_parse(document.path, document.text)):
        raise _cannot_edit(document.path)


def _meaning(document: ConfigFile) -> str:
    """Changes the document's data."""
    for entry in _entries(document.data).values():
        server = dict(without_tap(entry, is_codex=document.is_toml))
        entry.clear()
        entry.update({key: server[key] for key in sorted(server) if key != "args" or server[key] != []})
    # As text, since NaN is not equal to itself.
    return repr(document.data)


# Writes a planned change to a client's config: with a backup, and all at once or not at all.


def save(plan: ConfigPlan) -> Path:
    """Returns the backup. Raises `CruxError`, and then the file is as it was."""
    # A config is often a link into a repository of dotfiles, and has to stay one.
    target = plan.path.resolve()
    try:
        status = target.stat()
        if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
            raise CruxError(f"{plan.path} is read-only, and was not changed")
        backup = _back_up(plan)
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        draft = Path(name)
        try:
            _write(descriptor, plan.new_text)
            shutil.copymode(target, draft)
            if sys.platform != "win32":
                with suppress(PermissionError):
                    os.chown(draft, status.st_uid, status.st_gid)
            if target.read_bytes() != plan.text.encode():
                raise CruxError(f"{plan.path} was changed by something else just now. Run this again.")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CruxError(
            f"{plan.path} was not changed: cannot write {error.filename or 'it'}: {error.strerror}"
        ) from None
    return backup


def _back_up(plan: ConfigPlan) -> Path:
    """A config can hold secrets. Beside it, a copy might be committed, so it goes in the user's own state folder."""
    folder = paths.state_folder() / "backups"
    folder.mkdir(mode=0o700, exist_ok=True)
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=prefix, suffix=f"-{plan.path.name.lstrip('.')}")
    _write(descriptor, plan.text)
    return Path(name)


def _write(descriptor: int, text: str) -> None:
    with os.fdopen(descriptor, "wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(descriptor)


def is_under_version_control(path: Path) -> bool:
    """Whether git tracks the file, or the link to it."""
    for each in dict.fromkeys([path, path.resolve()]):
        # A repository's own config can name a program for git to run as its monitor.
        command = [
            "git",
            "-c",
            "core.fsmonitor=false",
            "-C",
            str(each.parent),
            "ls-files",
            "--error-unmatch",
            "--",
            each.name,
        ]
        with suppress(OSError, subprocess.TimeoutExpired):
            if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).returncode == 0:
                return True
    return False
