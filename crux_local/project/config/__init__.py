"""Reads the servers of `crux.toml`, or of another MCP client's config. Reading a config starts nothing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from crux_local.advised_commands import shell_quoted
from crux_local.errors import CruxError
from crux_local.paths import CONFIG_NAME, absolute_path, project_root
from crux_local.project.config import crux_toml
from crux_local.project.config.server import Server, SkippedServer
from crux_local.project.config_file import ConfigFile

__all__ = ["Config", "Server", "SkippedServer", "find_project_server_ids", "load_config"]

_HOW_TO_ADD_A_SERVER = f"""Describe a server in {CONFIG_NAME}:
  [[mcp.servers]]
  name = "files"
  transport = {{ type = "stdio", command = "node", args = ["server.js"] }}"""


@dataclass(frozen=True)
class Config:
    servers: tuple[Server, ...]
    # The path is None when the project has no `crux.toml` and no other file was named.
    path: Path | None
    root: Path
    # When there are no servers, these are the configs of other clients that exist. They have not been read.
    found: tuple[Path, ...] = ()
    # The top level of a `crux.toml`, which has tables such as `[gateway]`. It is empty for another client's config.
    tables: dict[str, Any] = field(default_factory=dict, repr=False)
    # The entries that nothing may start. They are not among `servers`.
    skipped: tuple[SkippedServer, ...] = ()

    @property
    def declared_ids(self) -> set[str]:
        """The ids of all entries, those that are not started included."""
        return {server.id for server in self.servers} | {skipped.id for skipped in self.skipped}

    def select(self, ids: Sequence[str] = ()) -> tuple[Server, ...]:
        """The named servers, or all of them. Raises `CruxError`, saying what to do, if that leaves none."""
        if self.path is None:
            raise CruxError(f"there is no {CONFIG_NAME} in {self.root}. {self._advise_on_servers()}")
        for skipped in self.skipped:
            if skipped.id in ids:
                raise CruxError(skipped.message)
        if self.skipped and not self.servers:
            reasons = "".join(f"\n  {skipped.message}" for skipped in self.skipped)
            raise CruxError(f"no server in {self.path} can be started.{reasons}")
        if not self.servers:
            raise CruxError(f"{self.path} has no servers. {self._advise_on_servers()}")
        by_id = {server.id: server for server in self.servers}
        for name in ids:
            if name not in by_id:
                suggestions = ", ".join(get_close_matches(name, by_id, n=1) or by_id)
                raise CruxError(f"{self.path} has no server named {name!r}. Did you mean {suggestions}?")
        return tuple(by_id[name] for name in dict.fromkeys(ids or by_id))

    def _advise_on_servers(self) -> str:
        options = "".join(f"\n  --config {shell_quoted([str(path)])}" for path in self.found)
        return f"Pass one of these to use its servers:{options}" if options else _HOW_TO_ADD_A_SERVER


def load_config(path: Path | None = None) -> Config:
    """The given file, or else the project's `crux.toml`. Raises `CruxError`, naming the file and the line."""
    root = project_root(path)
    if path is None and not (root / CONFIG_NAME).exists():
        return Config(servers=(), path=None, root=root, found=_find_client_configs(root))
    file = ConfigFile.read(absolute_path(path or root / CONFIG_NAME))
    entries = crux_toml.read_servers(file) if file.is_crux_config else _read_client_servers(file, root)
    # A `crux.toml` often has only settings, such as `[privacy]`, while the servers stay in an editor's file.
    has_only_settings = file.is_crux_config and not entries
    found = _find_client_configs(root) if has_only_settings else ()
    return Config(
        servers=tuple(_note_config(entry, file.path, root) for entry in entries if isinstance(entry, Server)),
        path=file.path,
        root=root,
        found=tuple(other for other in found if other != file.path),
        tables=file.data if file.is_crux_config else {},
        skipped=tuple(entry for entry in entries if isinstance(entry, SkippedServer)),
    )


def find_project_server_ids(root: Path) -> set[str]:
    """The servers of every config that the project keeps. A config that cannot be read has none."""
    from crux_local.project.config import clients

    ids: set[str] = set()
    for name in (CONFIG_NAME, *clients.PROJECT_CONFIGS):
        with suppress(CruxError):
            ids |= load_config(root / name).declared_ids
    return ids


def _find_client_configs(root: Path) -> tuple[Path, ...]:
    from crux_local.project.config import clients  # A `crux.toml` that has servers need not wait for this.

    return clients.find_client_configs(root)


def _read_client_servers(file: ConfigFile, root: Path) -> Sequence[Server | SkippedServer]:
    from crux_local.project.config import clients

    return clients.read_servers(file, root)


def _note_config(server: Server, config: Path, root: Path) -> Server:
    """A discovery records its config's name, by which the Catalog later knows a server that was taken out of it."""
    login_command = _format_login_command(server.id, config, root)
    return replace(server, source=replace(server.source, config_name=config.name, login_command=login_command))


def _format_login_command(id: str, config: Path, root: Path) -> str:
    """Advice is stored, so the path leaves out the folders above the project and the user's name."""
    command = f"crux login {shell_quoted([id])}"
    if config.name == CONFIG_NAME:
        return command
    if config.is_relative_to(root):
        return f"{command} --config {shell_quoted([str(config.relative_to(root))])}"
    if config.is_relative_to(Path.home()):
        return f"{command} --config ~/{shell_quoted([str(config.relative_to(Path.home()))])}"
    return f"{command} --config {shell_quoted([str(config)])}"
