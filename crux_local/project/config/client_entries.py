"""One server's entry in another client's config, read as that client reads it: its transport, timeouts and rules."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from crux_local.errors import CruxError
from crux_local.project.config.claude_code import ClaudeToolRules
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import ReferenceSyntax, mark_variable
from crux_local.project.config.server import Scalar, TransportTemplate, scalar_to_text
from crux_local.project.config_file import ConfigLocation
from crux_local.runtime.selection import Selection
from crux_local.runtime.sources import DEFAULT_TIMEOUT_SECS
from crux_local.runtime.transports import BASIC_VARIABLES, Http, OAuth, Stdio

ClientName = Literal["Claude Code", "Claude Desktop", "Cursor", "VS Code", "Codex", "another client"]
_Timeout = Annotated[float, Meta(gt=0, le=1e9)]

# These two clients give a command only some variables. The others give it their whole environment.
_INHERITED_VARIABLES: dict[ClientName, tuple[str, ...]] = {
    "Claude Desktop": BASIC_VARIABLES,
    "Codex": (*BASIC_VARIABLES, "LANG", "LC_ALL", "TMPDIR", "TZ", "__CF_USER_TEXT_ENCODING"),
}
# This is the default of Codex, and of the TypeScript SDK that others are built on.
_CALL_SECS = 60
# Claude Code lets a call run for a day, but gives up on one that has been silent for this long.
_STDIO_IDLE_SECS = 1800
_HTTP_IDLE_SECS = 300
_UNSUPPORTED_TYPES = {"ws": "WebSocket", "ws-ide": "WebSocket", "sdk": "a server inside the client's own process"}

# The keys that turn a server off or limit its tools, as `_normalize_key` spells them. Clients have different names
# for these, and people copy entries from one client to another, so every name counts in every file.
_MEANING_BY_KEY = {
    "disabled": "off",
    "disable": "off",
    "enabled": "on",
    "enable": "on",
    "sandboxenabled": "sandbox",
    "enabledtools": "allow",
    "includetools": "allow",
    "allowedtools": "allow",
    "disabledtools": "deny",
    "excludetools": "deny",
    "blockedtools": "deny",
    "requireapproval": "ask",
    "defaulttoolsapprovalmode": "approval mode",
}
# Codex asks before every call in the first mode. In the second it goes by a hint of the server's, which Crux does not.
_ASKING_MODES = ("prompt", "writes")


class SkipReason(NamedTuple):
    """Why a server is not started, and what to do about that."""

    reason: str
    fix: str


class _CodexToolSettings(Struct):
    approval_mode: str | None = None
    enabled: bool = True


class _ForwardedVariable(Struct):
    name: str


class _OAuthKeys(Struct):
    """The `oauth` of Claude Code, VS Code and Codex, and Cursor's `auth`, with keys as `_normalize_key` spells them."""

    clientid: str | None = None
    clientsecret: str | None = None
    callbackport: Annotated[int, Meta(ge=1, le=65535)] | None = None
    scopes: str | tuple[str, ...] | None = None
    authservermetadataurl: str | None = None
    enterprisemanaged: bool = False


class ClientEntry(Struct):
    type: str | None = None
    command: str | None = None
    args: tuple[Scalar, ...] | None = None
    env: dict[str, Scalar | None] | None = None
    env_file: str | None = msgspec.field(default=None, name="envFile")
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, Scalar] | None = None
    headers_helper: str | None = msgspec.field(default=None, name="headersHelper")
    # These three may have any type, because clients that Crux does not know use them in other ways.
    timeout: Any = None
    oauth: Any = None
    auth: Any = None
    # The remaining keys are Codex's.
    env_vars: tuple[str | _ForwardedVariable, ...] = ()
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    http_headers_helper: str | None = None
    scopes: tuple[str, ...] | None = None
    oauth_resource: str | None = None
    startup_timeout_sec: _Timeout | None = None
    startup_timeout_ms: _Timeout | None = None
    tool_timeout_sec: _Timeout | None = None
    environment_id: str | None = None
    experimental_environment: str | None = None

    def why_unsupported(self) -> SkipReason | None:
        if self.type in _UNSUPPORTED_TYPES:
            reason = f"its type means {_UNSUPPORTED_TYPES[self.type]}, which Crux cannot connect to"
            return SkipReason(reason, "Use its Streamable HTTP endpoint, if it has one.")
        if self.url == "" and not self.command:
            return SkipReason("its url is empty", "Fill it in.")
        environment = self.environment_id or self.experimental_environment or "local"
        if self.command and environment != "local":
            return SkipReason("Codex runs it on another machine", "To run it on this one, describe it in crux.toml.")
        return None


@dataclass(frozen=True, repr=False)
class ClientConventions:
    """How one client turns the entries of one file into transports."""

    client: ClientName
    syntax: ReferenceSyntax
    # The folder in which a command starts.
    workspace: Path
    # The variables that the client adds to its own environment, and so to a command's.
    variables: Mapping[str, str] = field(default_factory=dict)

    def make_template(
        self, entry: ClientEntry, location: ConfigLocation, helper: HeadersHelper | None
    ) -> TransportTemplate:
        if entry.command and (entry.type == "stdio" or not entry.url):
            return self._make_stdio_template(entry.command, entry)
        if not entry.url:
            raise location.error("needs a command or a url")
        written_headers = {**(entry.headers or {}), **entry.http_headers}
        headers = {name: scalar_to_text(value) for name, value in written_headers.items()}
        if entry.bearer_token_env_var:
            headers["Authorization"] = f"Bearer {mark_variable(entry.bearer_token_env_var)}"
        oauth, caveats = _read_oauth(entry, location)
        transport = Http(
            kind="sse" if entry.type == "sse" else "streamable-http",
            url=entry.url,
            headers=headers,
            # Every one of these clients follows redirects, such as the common one from /mcp to /mcp/.
            redirect="follow",
            oauth=oauth,
            tries_both_kinds=self.client in ("Cursor", "VS Code"),
            caveats=caveats,
        )
        return TransportTemplate(
            transport,
            self.syntax,
            self.workspace,
            optional_headers=entry.env_http_headers,
            helper=helper,
            client_variables=self.variables,
        )

    def _make_stdio_template(self, command: str, entry: ClientEntry) -> TransportTemplate:
        written = entry.env or {}
        env = {name: scalar_to_text(value) for name, value in written.items() if value is not None}
        transport = Stdio(command, tuple(map(scalar_to_text, entry.args or ())), env, entry.cwd)
        return TransportTemplate(
            transport,
            self.syntax,
            self.workspace,
            env_file=entry.env_file,
            forwarded=tuple(variable if isinstance(variable, str) else variable.name for variable in entry.env_vars),
            inherits=_INHERITED_VARIABLES.get(self.client, "all"),
            client_variables=self.variables,
            unset=tuple(name for name, value in written.items() if value is None),
            as_in_vs_code=self.client == "VS Code",
        )

    def connect_timeout_secs(self, entry: ClientEntry) -> float:
        if entry.startup_timeout_sec:
            return entry.startup_timeout_sec
        if entry.startup_timeout_ms:
            return entry.startup_timeout_ms / 1000
        if self.client == "Claude Code":
            return self._read_timeout_variable("MCP_TIMEOUT") or DEFAULT_TIMEOUT_SECS
        return DEFAULT_TIMEOUT_SECS

    def call_timeout_secs(self, entry: ClientEntry) -> float:
        written = entry.tool_timeout_sec or _milliseconds_to_seconds(entry.timeout)
        if written:
            return written
        if self.client == "Claude Code":
            idle_secs = _STDIO_IDLE_SECS if entry.command else _HTTP_IDLE_SECS
            return self._read_timeout_variable("MCP_TOOL_TIMEOUT") or idle_secs
        return _CALL_SECS

    def _read_timeout_variable(self, name: str) -> float | None:
        return _milliseconds_to_seconds(self.variables.get(name, os.environ.get(name)))


class EntryRules:
    """The keys of an entry that turn its server off or limit its tools. One of the wrong type raises `CruxError`."""

    def __init__(self, table: dict[str, Any], location: ConfigLocation):
        self._table = table
        self._location = location

    def why_off(self) -> SkipReason | None:
        for key, is_off in self._read_keys("off", bool).items():
            if is_off:
                return SkipReason(f"its entry sets {key} to true", "Remove that to start it.")
        for key, is_on in self._read_keys("on", bool).items():
            if not is_on:
                return SkipReason(f"its entry sets {key} to false", "Remove that to start it.")
        for key, is_sandboxed in self._read_keys("sandbox", bool).items():
            if is_sandboxed:
                reason = f"its entry sets {key}, and Crux cannot give it the editor's sandbox"
                return SkipReason(reason, "To run it without one, describe it in crux.toml.")
        for key in self._table:
            normalized = _normalize_key(key)
            if normalized not in _MEANING_BY_KEY and get_close_matches(normalized, _MEANING_BY_KEY, cutoff=0.85):
                reason = f"its key {key!r} looks like a misspelt rule, which would do nothing"
                return SkipReason(reason, "Correct or remove it.")
        return None

    def read_selection(self, permissions: ClaudeToolRules) -> Selection:
        """The entry's own rules, together with those of Claude Code's settings."""
        # Each of these three has lists of tools, by the key under which they are written.
        allow = self._read_keys("allow", tuple[str, ...])
        deny = self._read_keys("deny", tuple[str, ...])
        ask = self._read_keys("ask", tuple[str, ...])
        # Copilot lists the allowed tools under the key where Codex keeps each tool's settings.
        tools = self._read_key("tools", tuple[str, ...] | dict[str, _CodexToolSettings] | str | None)
        if isinstance(tools, tuple) and "*" not in tools:
            allow["tools"] = tools
        if isinstance(tools, dict):
            deny["tools"] = tuple(name for name, settings in tools.items() if not settings.enabled)
            ask["tools"] = tuple(name for name, settings in tools.items() if settings.approval_mode in _ASKING_MODES)
        for key, mode in self._read_keys("approval mode", str).items():
            if mode in _ASKING_MODES:
                ask[key] = ("*",)
        deny["permissions.deny"] = permissions.deny
        ask["permissions.ask"] = permissions.ask

        # Where there are two lists of allowed tools, a tool has to be in both.
        allowed = None
        for names in allow.values():
            allowed = names if allowed is None else tuple(name for name in allowed if name in names)
        return Selection(
            allow=allowed,
            deny=tuple(name for names in deny.values() for name in names),
            require_approval=tuple(name for names in ask.values() for name in names),
            written_as=(" or ".join(allow), _join_used_keys(deny), _join_used_keys(ask)),
            shared_rules=permissions.shared,
        )

    def _read_keys(self, meaning: str, kind: Any) -> dict[str, Any]:
        """The value of each key that has this meaning, by the key as it is written."""
        return {
            key: self._read_key(key, kind)
            for key, value in self._table.items()
            if value is not None and _MEANING_BY_KEY.get(_normalize_key(key)) == meaning
        }

    def _read_key(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self._table.get(key), kind)
        except msgspec.ValidationError as error:
            raise self._location.error(f"{key}: {str(error).lower()}", key) from None


def _read_oauth(entry: ClientEntry, location: ConfigLocation) -> tuple[OAuth, tuple[str, ...]]:
    """The entry's settings for signing in, and a sentence about each that Crux does not honour."""
    tables = [table for table in (entry.auth, entry.oauth) if isinstance(table, dict)]
    normalized = {_normalize_key(key): value for table in tables for key, value in table.items()}
    keys = location.convert(normalized, _OAuthKeys, "oauth.")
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
        raise location.error(f"oauth: {error}") from None
    return oauth, tuple(caveats)


def _normalize_key(key: str) -> str:
    """Makes `allowedTools`, `allowed_tools` and `allowed-tools` the same."""
    return key.casefold().replace("_", "").replace("-", "")


def _join_used_keys(tools_by_key: dict[str, tuple[str, ...]]) -> str:
    return " or ".join(key for key, tools in tools_by_key.items() if tools)


def _milliseconds_to_seconds(value: Any) -> float | None:
    """None for a value that is not a number, or is below a second. Claude Code ignores those too."""
    with suppress(TypeError, ValueError, OverflowError):
        if 1000 <= float(value) <= 1e12:
            return float(value) / 1000
    return None
