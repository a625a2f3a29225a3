"""Completes the `crux` commands that advice names, so that they act on the files at hand from any folder."""

import re
import shlex
import subprocess
import sys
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
_COMMAND = re.compile(r"crux ([a-z]+)( .*)?")


def shell_quoted(words: list[str]) -> str:
    """The words as they are typed into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _starts_configured_servers(name: str, words: list[str]) -> bool:
    """Such a command cannot run without a config."""
    if name in ("discover", "login", "logout"):
        return {"--id", "--url"}.isdisjoint(words)
    return name in ("lock", "check", "call", "gateway") or (name == "local" and "--watch" in words)


@dataclass(frozen=True)
class CommandCompleter:
    # All three are absolute. A project may have no config, and the demo has no project.
    database: Path
    config: Path | None = None
    root: Path | None = None

    def complete(self, command: str) -> str:
        """The command with `--config` and `--db` where it takes them. Any other text is returned as it is."""
        match = _COMMAND.fullmatch(command)
        if match is None or match[1] not in TAKE_DATABASE:
            return command
        name, rest = match[1], match[2] or ""
        # What follows `--` is a server's own command line.
        own, separator, server_command = rest.partition(" -- ")
        if {"--db", "--demo"}.intersection(own.split()):
            return command

        starts_configured_servers = _starts_configured_servers(name, own.split())
        config = self.config
        if config is None and starts_configured_servers:
            config = self._only_client_config()

        options = []
        if config and name in TAKE_CONFIG and "--config" not in own.split():
            options += ["--config", str(config)]
        config_names_the_project = bool(options) and config is not None and config.name == paths.CONFIG_NAME
        if not config_names_the_project or self.database != paths.database_path(config=config):
            options += ["--db", str(self.database)]

        completed = f"crux {name}{own} {shell_quoted(options)}{separator}{server_command}"
        uses_the_project = name in _USE_THE_LOCK or starts_configured_servers
        if self.root and uses_the_project and not config_names_the_project:
            return f"cd {shell_quoted([str(self.root)])} && {completed}"
        return completed

    def _only_client_config(self) -> Path | None:
        """Where the project has several, the command is left without one, and lists them when it is run."""
        if self.root is None:
            return None
        found = [self.root / name for name in paths.CLIENT_CONFIGS if (self.root / name).is_file()]
        return found[0] if len(found) == 1 else None

    def complete_in(self, advice: str) -> str:
        """Completes each command that the advice has between backticks."""
        return re.sub(r"`([^`]+)`", lambda match: f"`{self.complete(match[1])}`", advice)
