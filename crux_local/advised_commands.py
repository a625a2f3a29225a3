"""Completes the `crux` commands that advice names, so that they act on the files at hand from any folder."""

import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from crux_local import paths

TAKE_DATABASE = frozenset(
    {
        "local",
        "discover",
        "login",
        "logout",
        "runs",
        "call",
        "calls",
        "catalog",
        "lock",
        "check",
        "gateway",
        "tap",
        "status",
        "import",
        "export",
        "prune",
        "mcp",
    }
)
TAKE_CONFIG = TAKE_DATABASE - {"import", "export", "prune", "tap"}
# These find crux.lock in the project, which is the current folder unless the config is a crux.toml.
_USE_THE_LOCK = frozenset({"lock", "check", "call", "local", "catalog"})
_TAKE_MANY_SERVERS = frozenset({"discover", "lock", "check"})
_COMMAND = re.compile(r"crux ([a-z]+)( .*)?")


def shell_quoted(words: list[str]) -> str:
    """The words as they are typed into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@dataclass(frozen=True)
class CommandCompleter:
    # The three paths are absolute. A project may have no config, and the demo has no project.
    database: Path
    config: Path | None = None
    root: Path | None = None
    # For a project without a config, this gives the ids of the servers in each config of another client, with the
    # config to prefer first. It is called only when a command needs it.
    read_client_configs: Callable[[], Mapping[Path, Collection[str]]] = dict
    # The servers that the advice is about, for a command that names none.
    servers: Collection[str] = ()

    def complete_in(self, advice: str) -> str:
        """Completes each command that the advice has between backticks."""
        return re.sub(r"`([^`]+)`", lambda match: f"`{self.complete(match[1])}`", advice)

    def complete(self, command: str) -> str:
        """The command with `--config` and `--db` where it takes them. Any other text is returned as it is."""
        match = _COMMAND.fullmatch(command)
        if match is None or match[1] not in TAKE_DATABASE:
            return command
        name = match[1]
        # What follows `--` is a server's own command line.
        arguments, separator, server_command = (match[2] or "").partition(" -- ")
        words = arguments.split()
        if "--db" in words or "--demo" in words:
            return command

        needs_config = _needs_config(name, words)
        config = self.config if name in TAKE_CONFIG and "--config" not in words else None
        arguments_by_config = {config: arguments}
        if needs_config and config is None and "--config" not in words:
            arguments_by_config = self._choose_client_configs(name, arguments)
        completed = "; ".join(
            f"crux {name}{own_arguments} {self._format_options(chosen)}{separator}{server_command}"
            for chosen, own_arguments in arguments_by_config.items()
        )
        uses_the_project = name in _USE_THE_LOCK or needs_config
        if self.root and uses_the_project and not _names_the_project(config):
            return f"cd {shell_quoted([str(self.root)])} && {completed}"
        return completed

    def _choose_client_configs(self, name: str, arguments: str) -> dict[Path | None, str]:
        """Each config that the command has to be run with, and its arguments there."""
        ids_by_config = self.read_client_configs()
        if not ids_by_config:
            return {None: arguments}
        preferred = next(iter(ids_by_config))

        def find_config(server: str) -> Path | None:
            return next((config for config, ids in ids_by_config.items() if server in ids), None)

        words = _split(arguments)
        names_only_servers = name in _TAKE_MANY_SERVERS and not any(word.startswith("-") for word in words)
        if words and names_only_servers:
            servers_by_config: dict[Path, list[str]] = {}
            for server in words:
                servers_by_config.setdefault(find_config(server) or preferred, []).append(server)
            return {config: f" {shell_quoted(servers)}" for config, servers in servers_by_config.items()}

        fitting = [config for config in map(find_config, [*words[:1], *self.servers]) if config]
        # Any of the configs may have the server that is meant. Other commands must not be repeated, since a second
        # `crux lock` would drop the servers of the first.
        if name == "discover":
            return dict.fromkeys(fitting or ids_by_config, arguments)
        return {fitting[0] if fitting else preferred: arguments}

    def _format_options(self, config: Path | None) -> str:
        options = ["--config", str(config)] if config else []
        if not _names_the_project(config) or self.database != paths.database_path(config=config):
            options += ["--db", str(self.database)]
        return shell_quoted(options)


def _needs_config(name: str, words: list[str]) -> bool:
    """Whether the command acts on configured servers, and so cannot run without a config."""
    if name in ("discover", "login", "logout"):
        return "--id" not in words and "--url" not in words
    return name in ("lock", "check", "call", "gateway") or (name == "local" and "--watch" in words)


def _names_the_project(config: Path | None) -> bool:
    return config is not None and config.name == paths.CONFIG_NAME


def _split(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError:
        return []
