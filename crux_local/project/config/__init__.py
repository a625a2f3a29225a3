"""Reads `crux.toml`, or the MCP config of another client. Reading starts nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.errors import CruxError
from crux_local.project.config import clients, crux_toml
from crux_local.project.config.server import Server, SkippedServer
from crux_local.project.config_file import ConfigFile

__all__ = ["Config", "Server", "SkippedServer", "load_config"]


@dataclass(frozen=True)
class Config:
    servers: tuple[Server, ...]
    # None when the project has no `crux.toml` and no other file was named.
    path: Path | None
    root: Path
    # When `path` is None: other clients' files that exist. They have not been read.
    found: tuple[Path, ...] = ()
    # The top level of a `crux.toml`, for the code that owns a table such as `[gateway]`.
    tables: dict[str, Any] = field(default_factory=dict, repr=False)
    # Entries that nothing may start. They are not among `servers`.
    skipped: tuple[SkippedServer, ...] = ()

    def select(self, ids: Sequence[str] = ()) -> tuple[Server, ...]:
        """The named servers, or all of them. If that is none, the error says what to do."""
        if self.path is None:
            offers = "".join(f"\n  --config {path}" for path in self.found)
            advice = f"Pass one of these to use its servers:{offers}" if offers else _FIRST_SERVER
            raise CruxError(f"there is no {paths.CONFIG_NAME} in {self.root}. {advice}")
        for skipped in self.skipped:
            if skipped.id in ids:
                raise CruxError(skipped.message)
        if self.skipped and not self.servers:
            reasons = "".join(f"\n  {skipped.message}" for skipped in self.skipped)
            raise CruxError(f"no server in {self.path} can be started.{reasons}")
        if not self.servers:
            raise CruxError(f"{self.path} has no servers. {_FIRST_SERVER}")
        by_id = {server.id: server for server in self.servers}
        for name in ids:
            if name not in by_id:
                known = ", ".join(get_close_matches(name, by_id, 1) or by_id)
                raise CruxError(f"{self.path} has no server named {name!r}. Did you mean {known}?")
        return tuple(by_id[name] for name in dict.fromkeys(ids or by_id))


_FIRST_SERVER = f"""Describe a server in {paths.CONFIG_NAME}:
  [[mcp.servers]]
  name = "files"
  transport = {{ type = "stdio", command = "node", args = ["server.js"] }}"""


def _login_command(id: str, config: Path, root: Path) -> str:
    """Advice is stored, so the path leaves out the folders above the project and the user's name."""
    command = f"crux login {shell_quoted([id])}"
    if config.name == paths.CONFIG_NAME:
        return command
    if config.is_relative_to(root):
        return f"{command} --config {shell_quoted([str(config.relative_to(root))])}"
    if config.is_relative_to(Path.home()):
        return f"{command} --config ~/{shell_quoted([str(config.relative_to(Path.home()))])}"
    return f"{command} --config {shell_quoted([str(config)])}"


def _declared_in(document: ConfigFile, servers: Iterable[Server], root: Path) -> tuple[Server, ...]:
    """A discovery records its config's name, by which the Catalog later knows a server that was taken out of it."""
    declared = []
    for server in servers:
        login_command = _login_command(server.id, document.path, root)
        source = replace(server.source, config_name=document.path.name, login_command=login_command)
        declared.append(replace(server, source=source))
    return tuple(declared)


def load_config(path: Path | None = None) -> Config:
    """The given file, else the project's `crux.toml`. Raises `CruxError`, naming file and line."""
    root = paths.project_root(path)
    if path is None and not (root / paths.CONFIG_NAME).exists():
        return Config((), None, root, found=clients.find_client_configs(root))
    document = ConfigFile.read((path or root / paths.CONFIG_NAME).absolute())
    if document.is_toml and "mcp_servers" not in document.data:
        servers = _declared_in(document, crux_toml.read_servers(document), root)
        return Config(servers, document.path, root, tables=document.data)
    entries = clients.read_servers(document, root)
    servers = _declared_in(document, (entry for entry in entries if isinstance(entry, Server)), root)
    skipped = tuple(entry for entry in entries if isinstance(entry, SkippedServer))
    return Config(servers, document.path, root, skipped=skipped)
