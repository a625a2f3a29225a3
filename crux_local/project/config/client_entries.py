"""One entry of another client's config, read as that client reads it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from crux_local.errors import CruxError
from crux_local.project.config.files import Place
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import Syntax, by_name
from crux_local.project.config.server import Scalar, Template, as_text
from crux_local.runtime.sources import DEFAULT_TIMEOUT_SECS
from crux_local.runtime.transports import BASIC_VARIABLES, Http, OAuth, Stdio

ClientName = Literal["Claude Code", "Claude Desktop", "Cursor", "VS Code", "Codex", "another client"]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]

# These two give a child only some variables. The others give it their whole environment.
_INHERITED: dict[ClientName, tuple[str, ...]] = {
    "Claude Desktop": BASIC_VARIABLES,
    "Codex": (*BASIC_VARIABLES, "LANG", "LC_ALL", "TMPDIR", "TZ", "__CF_USER_TEXT_ENCODING"),
}
# The default of Codex, and of the TypeScript SDK that others are built on.
_CALL_SECS = 60
# Claude Code lets a call run for a day, but gives up on one that has been silent for this long.
_IDLE_SECS_OF_A_CHILD, _IDLE_SECS_OF_A_URL = 1800, 300
_UNSUPPORTED_TYPES = {"ws": "WebSocket", "ws-ide": "WebSocket", "sdk": "a server inside the client's own process"}


class _Forwarded(Struct):
    name: str


class _OAuthKeys(Struct):
    """The `oauth` of Claude Code, VS Code and Codex, and Cursor's `auth`. The fields have the keys' `_plain` form."""

    clientid: str | None = None
    clientsecret: str | None = None
    callbackport: Annotated[int, Meta(ge=1, le=65535)] | None = None
    scopes: str | tuple[str, ...] | None = None
    authservermetadataurl: str | None = None
    enterprisemanaged: bool = False


class Entry(Struct):
    type: str | None = None
    command: str | None = None
    args: tuple[Scalar, ...] | None = None
    env: dict[str, Scalar | None] | None = None
    env_file: str | None = msgspec.field(default=None, name="envFile")
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, Scalar] | None = None
    headers_helper: str | None = msgspec.field(default=None, name="headersHelper")
    # Clients that Crux does not know give these three other shapes.
    timeout: Any = None
    oauth: Any = None
    auth: Any = None
    # The rest is Codex's.
    env_vars: tuple[str | _Forwarded, ...] = ()
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    http_headers_helper: str | None = None
    scopes: tuple[str, ...] | None = None
    oauth_resource: str | None = None
    startup_timeout_sec: Seconds | None = None
    startup_timeout_ms: Seconds | None = None
    tool_timeout_sec: Seconds | None = None
    environment_id: str | None = None
    experimental_environment: str | None = None

    def why_unsupported(self) -> tuple[str, str] | None:
        """A reason for which Crux cannot start it, and what to do about that."""
        if self.type in _UNSUPPORTED_TYPES:
            reason = f"its type means {_UNSUPPORTED_TYPES[self.type]}, which Crux cannot connect to"
            return reason, "Use its Streamable HTTP endpoint, if it has one."
        if self.url == "" and not self.command:
            return "its url is empty", "Fill it in."
        if self.command and (self.environment_id or self.experimental_environment or "local") != "local":
            return "Codex runs it on another machine", "To run it on this one, describe it in crux.toml."
        return None


@dataclass(frozen=True, repr=False)
class ClientFile:
    """What the entries of one file have in common."""

    client: ClientName
    syntax: Syntax
    # Where a child starts.
    workspace: Path
    # Variables that the client adds to its own environment, and so to a child's.
    variables: Mapping[str, str] = field(default_factory=dict)

    def template(self, entry: Entry, place: Place, helper: HeadersHelper | None) -> Template:
        if entry.command and (entry.type == "stdio" or not entry.url):
            return self._child(entry.command, entry)
        if not entry.url:
            raise place.error("needs a command or a url")
        headers = {name: as_text(value) for name, value in ((entry.headers or {}) | entry.http_headers).items()}
        if entry.bearer_token_env_var:
            headers["Authorization"] = f"Bearer {by_name(entry.bearer_token_env_var)}"
        oauth, caveats = _sign_in_settings(entry, place)
        remote = Http(
            kind="sse" if entry.type == "sse" else "streamable-http",
            url=entry.url,
            headers=headers,
            # Every one of these clients follows redirects, such as the common one from /mcp to /mcp/.
            redirect="follow",
            oauth=oauth,
            tries_both_kinds=self.client in ("Cursor", "VS Code"),
            caveats=caveats,
        )
        return Template(
            remote,
            self.syntax,
            self.workspace,
            optional_headers=entry.env_http_headers,
            helper=helper,
            client_variables=self.variables,
        )

    def _child(self, command: str, entry: Entry) -> Template:
        written = entry.env or {}
        env = {name: as_text(value) for name, value in written.items() if value is not None}
        child = Stdio(command, tuple(map(as_text, entry.args or ())), env, entry.cwd)
        return Template(
            child,
            self.syntax,
            self.workspace,
            env_file=entry.env_file,
            forwarded=tuple(each if isinstance(each, str) else each.name for each in entry.env_vars),
            inherits=_INHERITED.get(self.client, "all"),
            client_variables=self.variables,
            unset=tuple(name for name, value in written.items() if value is None),
            as_in_vs_code=self.client == "VS Code",
        )

    def timeouts(self, entry: Entry, environment: Mapping[str, str]) -> tuple[float, float | None]:
        """Seconds to connect, and seconds for a call."""
        to_connect = entry.startup_timeout_sec or (entry.startup_timeout_ms or 0) / 1000
        for_call = entry.tool_timeout_sec or _from_milliseconds(entry.timeout)
        if self.client == "Claude Code":
            to_connect = to_connect or _from_milliseconds(environment.get("MCP_TIMEOUT"))
            for_call = for_call or _from_milliseconds(environment.get("MCP_TOOL_TIMEOUT"))
            for_call = for_call or (_IDLE_SECS_OF_A_CHILD if entry.command else _IDLE_SECS_OF_A_URL)
        return to_connect or DEFAULT_TIMEOUT_SECS, for_call or _CALL_SECS


def _from_milliseconds(value: Any) -> float:
    """0 for a value that is to be ignored, as Claude Code ignores one below a second."""
    with suppress(TypeError, ValueError, OverflowError):
        if 1000 <= float(value) <= 1e12:
            return float(value) / 1000
    return 0


def _plain(key: str) -> str:
    return key.casefold().replace("_", "")


def _sign_in_settings(entry: Entry, place: Place) -> tuple[OAuth, tuple[str, ...]]:
    """The settings, and a sentence for each that is not honoured."""
    tables = [table for table in (entry.auth, entry.oauth) if isinstance(table, dict)]
    keys = place.convert({_plain(key): value for table in tables for key, value in table.items()}, _OAuthKeys, "oauth.")
    scopes = keys.scopes.split() if isinstance(keys.scopes, str) else keys.scopes
    caveats = []
    if keys.authservermetadataurl:
        caveats.append("Crux does not honour its authServerMetadataUrl; if that is needed, set issuer in a crux.toml.")
    if keys.enterprisemanaged:
        caveats.append("Crux does not honour its enterpriseManaged sign-in.")
    try:
        oauth = OAuth(
            client_id=keys.clientid or None,
            client_secret=keys.clientsecret or None,
            redirect_uri=f"http://localhost:{keys.callbackport}/callback" if keys.callbackport else None,
            scopes=scopes or entry.scopes,
            resource=entry.oauth_resource,
        )
    except CruxError as error:
        raise place.error(f"oauth: {error}") from None
    return oauth, tuple(caveats)
