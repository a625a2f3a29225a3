"""A configured server, whichever file it came from, and the template from which its transport is made."""

import io
import os
import re
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from crux_local.errors import CruxError
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import ReferenceExpander, ReferenceSyntax, read_referenced_file, resolve_path
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.failure import Failure
from crux_local.runtime.sources import Source
from crux_local.runtime.transports import Http, OAuth, Stdio, variables_named

# What a config may have where a command or a header needs text.
Scalar = str | int | float | bool


@dataclass(frozen=True)
class Server:
    source: Source
    # Where the server is written. Both are None for a server that is given on the command line.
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
        """The server as an MCP client uses it. Such a client adapts tool names to its model, so any name will do."""
        selection = replace(self.source.selection, for_client=True)
        return replace(self, source=replace(self.source, selection=selection))


@dataclass(frozen=True)
class SkippedServer:
    """A server that is never started, because its owner turned it off or asked for what Crux cannot give it."""

    id: str
    # The reason is a clause in lower case, and the fix is whole sentences.
    reason: str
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
    """A transport with references in it. It is a `Source`'s transport function: calling it resolves them."""

    transport: Stdio | Http
    syntax: ReferenceSyntax
    # A command starts in this folder, and so does a relative `cwd` or `env_file`.
    folder: Path
    env_file: str | None = None
    # The variables that the entry asks to have passed on to its command, if they are set.
    forwarded: tuple[str, ...] = ()
    # The variables that the config's own client passes to every command. This is None for a config of Crux's.
    inherits: tuple[str, ...] | Literal["all"] | None = None
    # The variables that the client adds to its environment, and those that the entry takes out of it.
    client_variables: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    # VS Code expands a leading ~ in arguments, and adds an entry's PATH to the end of its own.
    as_in_vs_code: bool = False
    # The headers that are sent only if a variable has a value, each with the name of that variable.
    optional_headers: Mapping[str, str] = field(default_factory=dict)
    helper: HeadersHelper | None = None

    def source(self, id: str, **settings: Any) -> Source:
        """A `Source` that connects through this template, and describes itself by what the config has written."""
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
        return ReferenceExpander(self.syntax).expand(self.transport.url, "url").strip()

    def __call__(self, context: object) -> Stdio | Http | Awaitable[Http]:
        transport = self.expand()
        if self.helper and isinstance(transport, Http):
            return self.helper.add_headers(transport, self._client_environment())
        return transport

    def expand(self) -> Stdio | Http:
        """Resolves the references. It runs nothing, so a helper's headers are missing. Raises `Failure`."""
        written = self.transport
        return self._expand_http(written) if isinstance(written, Http) else self._expand_stdio(written)

    def _expand_http(self, written: Http) -> Http:
        expander = ReferenceExpander(self.syntax)
        url = expander.expand(written.url, "url").strip()
        headers = {}
        origins = {}
        for name, value in written.headers.items():
            header_field = f"headers.{name}"
            headers[name] = expander.expand(value, header_field)
            if header_field in expander.origin_by_field:
                origins[name] = expander.origin_by_field[header_field]
        caveats = list(written.caveats)
        for name, variable in self.optional_headers.items():
            if os.environ.get(variable, "").strip():
                headers[name] = os.environ[variable]
                origins[name] = variable
            else:
                caveats.append(f"Its {name} header comes from {variable}, which is not set.")
        return replace(
            written,
            url=url,
            headers=headers,
            header_origins=origins,
            substituted=tuple(expander.private_values),
            oauth=_expand_oauth(written.oauth, self.syntax),
            caveats=tuple(caveats),
        )

    def _expand_stdio(self, written: Stdio) -> Stdio:
        expander = ReferenceExpander(self.syntax)
        command = expander.expand(written.command, "command")
        args = [expander.expand(value, f"args[{index}]") for index, value in enumerate(written.args)]
        env = {name: expander.expand(value, f"env.{name}") for name, value in written.env.items()}
        cwd = resolve_path(self.folder, expander.expand(written.cwd or "", "cwd"))
        if command.startswith("~/"):
            command = str(resolve_path(cwd, command))
        if self.as_in_vs_code:
            args = [f"{Path.home()}{arg[1:]}" if arg == "~" or arg.startswith("~/") else arg for arg in args]
            if "PATH" in env and os.environ.get("PATH"):
                env["PATH"] = os.environ["PATH"] + os.pathsep + env["PATH"]
        env = variables_named(self.forwarded) | self._read_env_file(expander) | env
        return Stdio(
            command,
            tuple(args),
            env,
            cwd=str(cwd),
            substituted=tuple(expander.private_values),
            inherited=self._inherited_variables(),
        )

    def _inherited_variables(self) -> dict[str, str] | None:
        if self.inherits is None:
            return None
        variables = self._client_environment() if self.inherits == "all" else variables_named(self.inherits)
        return {name: value for name, value in variables.items() if name not in self.unset}

    def _client_environment(self) -> dict[str, str]:
        """The environment that the config's own client would have. That lacks Crux's own secrets."""
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("CRUX_INPUT_", "CRUX_TOKEN"))}
        return {**ours, **self.client_variables}

    def _read_env_file(self, expander: ReferenceExpander) -> dict[str, str]:
        if self.env_file is None:
            return {}
        # Few configs have such a file, so the others are spared this import.
        from dotenv import dotenv_values

        text = read_referenced_file(self.folder, expander.expand(self.env_file, "envFile"), "envFile")
        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        return {name: value for name, value in values.items() if value is not None}


def scalar_to_text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _expand_oauth(written: OAuth, syntax: ReferenceSyntax) -> OAuth:
    """This has an expander of its own, because a client id or an issuer must not be masked as other values are."""
    expander = ReferenceExpander(syntax)
    resolved: dict[str, Any] = {}
    for name in ("client_id", "client_secret", "client_metadata_url", "issuer", "resource"):
        text = getattr(written, name)
        if text:
            resolved[name] = expander.expand(text, f"oauth.{name}").strip()
    try:
        return replace(written, **resolved)
    except CruxError as error:
        raise Failure("missing_variable", str(error), "A value in its oauth settings is empty. Set it.") from None


def _without_defaults(text: str) -> str:
    """The default in `${TOKEN:-...}` is a value, and may be a secret."""
    return re.sub(r"(\$\{\w+):-[^{}]*\}", r"\1}", text)
