"""A configured server, whichever file it came from."""

import io
import os
import re
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from crux_local.errors import CruxError
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import ReferenceExpander, ReferenceSyntax, file_text, path_from
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.failure import Failure
from crux_local.runtime.sources import Source
from crux_local.runtime.transports import Http, OAuth, Stdio, variables_named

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
    def authored(self) -> AuthoredSettings:
        return self.source.authored

    def for_client(self) -> "Server":
        """As an MCP client uses it, which adapts a tool's name to its model."""
        selection = replace(self.source.selection, for_client=True)
        return replace(self, source=replace(self.source, selection=selection))


@dataclass(frozen=True)
class SkippedServer:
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
class TransportTemplate:
    """A transport with references in it. Calling it resolves them, as a source's transport function."""

    transport: Stdio | Http
    syntax: ReferenceSyntax
    # Where a child starts, and where a relative `cwd` or `env_file` starts from.
    folder: Path
    env_file: str | None = None
    # Variables that a child inherits if they are set.
    forwarded: tuple[str, ...] = ()
    # The variables that the config's own client passes to every child. None for a config of Crux's.
    inherits: tuple[str, ...] | Literal["all"] | None = None
    # Variables that the client adds to its environment, and those that the entry takes out of it.
    client_variables: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    # VS Code expands a leading ~ in arguments, and adds an entry's PATH to the end of its own.
    as_in_vs_code: bool = False
    # For each header that is sent only if a variable has a value, that variable.
    optional_headers: Mapping[str, str] = field(default_factory=dict)
    helper: HeadersHelper | None = None

    def source(self, id: str, **settings: Any) -> Source:
        written = self.transport
        if isinstance(written, Http):
            headers = {**written.headers, **dict.fromkeys(self.optional_headers, "")}
            written = replace(written, url=_without_defaults(written.url), headers=headers)
        else:
            env = dict.fromkeys([*written.env, *self.forwarded], "")
            written = replace(written, command=_without_defaults(written.command), env=env)
        return Source(id, self, written=written, **settings)

    def url(self) -> str | None:
        """A remote server's URL, with nothing else resolved. Raises `Failure`."""
        if not isinstance(self.transport, Http):
            return None
        return ReferenceExpander(self.syntax)(self.transport.url, "url").strip()

    def __call__(self, context: object) -> Stdio | Http | Awaitable[Http]:
        transport = self.expanded()
        if self.helper and isinstance(transport, Http):
            return self.helper.add_to(transport, self._whole_environment())
        return transport

    def expanded(self) -> Stdio | Http:
        """With its references resolved. It runs nothing, so a helper's headers are missing. Raises `Failure`."""
        written = self.transport
        return self._remote(written) if isinstance(written, Http) else self._child(written)

    def _remote(self, written: Http) -> Http:
        expand = ReferenceExpander(self.syntax)
        url = expand(written.url, "url").strip()
        headers = {name: expand(value, f"headers.{name}") for name, value in written.headers.items()}
        origins = {name: expand.origins[f"headers.{name}"] for name in headers if f"headers.{name}" in expand.origins}
        caveats = list(written.caveats)
        for name, variable in self.optional_headers.items():
            if os.environ.get(variable, "").strip():
                headers[name], origins[name] = os.environ[variable], variable
            else:
                caveats.append(f"Its {name} header comes from {variable}, which is not set.")
        return replace(
            written,
            url=url,
            headers=headers,
            header_origins=origins,
            substituted=tuple(expand.values),
            oauth=_resolved_oauth(written.oauth, self.syntax),
            caveats=tuple(caveats),
        )

    def _child(self, written: Stdio) -> Stdio:
        expand = ReferenceExpander(self.syntax)
        command = expand(written.command, "command")
        args = [expand(value, f"args[{index}]") for index, value in enumerate(written.args)]
        env = {name: expand(value, f"env.{name}") for name, value in written.env.items()}
        cwd = path_from(self.folder, expand(written.cwd or "", "cwd"))
        if command.startswith("~/"):
            command = str(path_from(cwd, command))
        if self.as_in_vs_code:
            args = [f"{Path.home()}{each[1:]}" if each == "~" or each.startswith("~/") else each for each in args]
            if "PATH" in env and os.environ.get("PATH"):
                env["PATH"] = os.environ["PATH"] + os.pathsep + env["PATH"]
        env = variables_named(self.forwarded) | self._read_env_file(expand) | env
        return Stdio(command, tuple(args), env, str(cwd), substituted=tuple(expand.values), inherited=self._inherited())

    def _inherited(self) -> dict[str, str] | None:
        if self.inherits is None:
            return None
        variables = self._whole_environment() if self.inherits == "all" else variables_named(self.inherits)
        return {name: value for name, value in variables.items() if name not in self.unset}

    def _whole_environment(self) -> dict[str, str]:
        """Without Crux's own secrets, which the client would not have had."""
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("CRUX_INPUT_", "CRUX_TOKEN"))}
        return {**ours, **self.client_variables}

    def _read_env_file(self, expand: ReferenceExpander) -> dict[str, str]:
        if self.env_file is None:
            return {}
        from dotenv import dotenv_values

        text = file_text(self.folder, expand(self.env_file, "envFile")).resolve("envFile")
        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        return {name: value for name, value in values.items() if value is not None}


def _resolved_oauth(written: OAuth, syntax: ReferenceSyntax) -> OAuth:
    """Only the secret is private, so these are not among the substituted values, which are masked everywhere."""
    expand = ReferenceExpander(syntax)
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
