"""A configured server, whichever file it came from."""

import io
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crux_local.errors import CruxError
from crux_local.project.config.references import Expansion, Syntax, file_text, path_from
from crux_local.runs.vocabulary import Authored
from crux_local.runtime.failure import Failure
from crux_local.runtime.sources import Source
from crux_local.runtime.transports import Http, OAuth, Stdio

Scalar = str | int | float | bool


def as_text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Server:
    source: Source
    # Where it is written. None for a server given on the command line.
    file: Path | None = None
    line: int | None = None
    auto_reconnect: bool = True

    @property
    def id(self) -> str:
        return self.source.id

    @property
    def authored(self) -> Authored:
        return self.source.authored


@dataclass(frozen=True)
class Skipped:
    """A server that is never started, because its owner turned it off or asked for what Crux cannot give it."""

    id: str
    # A lower-case clause.
    reason: str
    # Whole sentences.
    fix: str
    file: Path
    line: int

    @property
    def message(self) -> str:
        return f"{self.id} is not started: {self.reason}. {self.fix}"

    def as_data(self) -> dict[str, str]:
        return {"id": self.id, "reason": self.reason, "fix": self.fix}


@dataclass(frozen=True, repr=False)
class Template:
    """A transport with references in it. Calling it resolves them, as a source's transport function."""

    transport: Stdio | Http
    syntax: Syntax
    # Where a child starts, and where a relative `cwd` or `env_file` starts from.
    folder: Path
    env_file: str | None = None
    # Variables that a child inherits if they are set.
    forwarded: tuple[str, ...] = ()

    def source(self, id: str, **settings: Any) -> Source:
        written = self.transport
        if isinstance(written, Http):
            written = replace(written, url=_without_defaults(written.url))
        else:
            env = dict.fromkeys([*written.env, *self.forwarded], "")
            written = replace(written, command=_without_defaults(written.command), env=env)
        return Source(id, self, written=written, **settings)

    def url(self) -> str | None:
        """A remote server's URL, with nothing else resolved. Raises `Failure`."""
        if not isinstance(self.transport, Http):
            return None
        return Expansion(self.syntax)(self.transport.url, "url").strip()

    def __call__(self, context: object) -> Stdio | Http:
        expand, written = Expansion(self.syntax), self.transport
        if isinstance(written, Http):
            url = expand(written.url, "url").strip()
            headers = {name: expand(value, f"headers.{name}") for name, value in written.headers.items()}
            origins = {name: origin for name in headers if (origin := expand.origins.get(f"headers.{name}"))}
            oauth = _resolved_oauth(written.oauth, self.syntax)
            substituted = tuple(expand.values)
            return replace(
                written, url=url, headers=headers, header_origins=origins, substituted=substituted, oauth=oauth
            )
        command = expand(written.command, "command")
        args = tuple(expand(value, f"args[{index}]") for index, value in enumerate(written.args))
        env = {name: expand(value, f"env.{name}") for name, value in written.env.items()}
        inherited = {name: os.environ[name] for name in self.forwarded if name in os.environ}
        env = inherited | self._read_env_file(expand) | env
        cwd = path_from(self.folder, expand(written.cwd or "", "cwd"))
        command = str(path_from(cwd, command)) if command.startswith("~/") else command
        return Stdio(command, args, env, str(cwd), substituted=tuple(expand.values))

    def _read_env_file(self, expand: Expansion) -> dict[str, str]:
        if self.env_file is None:
            return {}
        from dotenv import dotenv_values

        text = file_text(self.folder, expand(self.env_file, "envFile")).resolve("envFile")
        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        return {name: value for name, value in values.items() if value is not None}


def _resolved_oauth(written: OAuth, syntax: Syntax) -> OAuth:
    """Only the secret is private, so these are not among the substituted values, which are masked everywhere."""
    expand = Expansion(syntax)
    resolved: dict[str, Any] = {}
    for name in ("client_id", "client_secret", "client_metadata_url", "issuer", "resource"):
        text = getattr(written, name)
        if text:
            resolved[name] = expand(text, f"oauth.{name}").strip()
    try:
        return replace(written, **resolved)
    except CruxError as error:
        raise Failure("missing_variable", str(error), "A value in its oauth settings is empty. Set it.") from None


def _without_defaults(text: str) -> str:
    """The default in `${TOKEN:-...}` is a value, and may be a secret."""
    return re.sub(r"(\$\{\w+):-[^{}]*\}", r"\1}", text)
