"""One entry of another client's config, read as that client reads it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from crux_local.errors import CruxError
from crux_local.project.config.headers_helper import HeadersHelper
from crux_local.project.config.references import ReferenceSyntax, by_name
from crux_local.project.config.server import Scalar, TransportTemplate, as_text
from crux_local.project.config_file import ConfigLocation
from crux_local.runtime.selection import Selection
from crux_local.runtime.sources import DEFAULT_TIMEOUT_SECS
from crux_local.runtime.transports import BASIC_VARIABLES, Http, OAuth, Stdio

# The keys with which an entry in another client's config turns its server off, or limits its tools.
#
# Clients spell these differently, and people copy entries from one to another. Every spelling counts in every file.

# The meaning of each key, by its `_plain` form.
_MEANINGS = {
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
    "defaulttoolsapprovalmode": "mode",
}
# Codex asks before every call in the first mode. In the second it goes by a hint of the server's, which Crux does not.
_ASKING_MODES = ("prompt", "writes")


class _ToolSettings(Struct):
    approval_mode: str | None = None
    enabled: bool = True


class EntryRules:
    """Its methods raise `CruxError` if a rule has a value of the wrong type."""

    def __init__(self, table: dict[str, Any], place: ConfigLocation):
        self._table, self._place = table, place

    def why_off(self) -> tuple[str, str] | None:
        """A reason not to start the server, and what to do about it."""
        for key, is_off in self._values("off", bool).items():
            if is_off:
                return f"its entry sets {key} to true", "Remove that to start it."
        for key, is_on in self._values("on", bool).items():
            if not is_on:
                return f"its entry sets {key} to false", "Remove that to start it."
        for key, is_sandboxed in self._values("sandbox", bool).items():
            if is_sandboxed:
                fix = "To run it without one, describe it in crux.toml."
                return f"its entry sets {key}, and Crux cannot give it the editor's sandbox", fix
        for key in self._table:
            meant = get_close_matches(_plain(key), _MEANINGS, n=1, cutoff=0.85)
            if meant and _plain(key) not in _MEANINGS:
                return f"its key {key!r} looks like a misspelt rule, which would do nothing", "Correct or remove it."
        return None

    def selection(self, *, denied: tuple[str, ...] = (), asked_for: tuple[str, ...] = ()) -> Selection:
        """`denied` and `asked_for` are the globs of Claude Code's permissions."""
        allow, deny, ask = (self._values(meaning, tuple[str, ...]) for meaning in ("allow", "deny", "ask"))
        # Copilot lists the allowed tools under the key where Codex keeps each tool's settings.
        tools = self._value("tools", tuple[str, ...] | dict[str, _ToolSettings] | str | None) or ()
        if isinstance(self._table.get("tools"), list) and "*" not in tools:
            allow["tools"] = tools
        if isinstance(tools, dict):
            deny["tools"] = tuple(name for name, each in tools.items() if not each.enabled)
            ask["tools"] = tuple(name for name, each in tools.items() if each.approval_mode in _ASKING_MODES)
        ask |= {key: ("*",) for key, mode in self._values("mode", str).items() if mode in _ASKING_MODES}
        deny["permissions.deny"], ask["permissions.ask"] = denied, asked_for

        allowed = None
        for names in allow.values():  # With two lists, a tool has to be in both.
            allowed = names if allowed is None else tuple(name for name in allowed if name in names)
        return Selection(
            allow=allowed,
            deny=tuple(name for names in deny.values() for name in names),
            require_approval=tuple(name for names in ask.values() for name in names),
            written_as=(" or ".join(allow), _keys_in_use(deny), _keys_in_use(ask)),
        )

    def _values(self, meaning: str, kind: Any) -> dict[str, Any]:
        """The value of each key that has this meaning, by the key as it is written."""
        keys = [
            key for key, value in self._table.items() if _MEANINGS.get(_plain(key)) == meaning and value is not None
        ]
        return {key: self._value(key, kind) for key in keys}

    def _value(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self._table.get(key), kind)
        except msgspec.ValidationError as error:
            raise self._place.error(f"{key}: {str(error).lower()}", key) from None


def _plain(key: str) -> str:
    return key.casefold().replace("_", "").replace("-", "")


def _keys_in_use(rules: dict[str, tuple[str, ...]]) -> str:
    return " or ".join(key for key, names in rules.items() if names)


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


class _ForwardedVariable(Struct):
    name: str


class _OAuthKeys(Struct):
    """The `oauth` of Claude Code, VS Code and Codex, and Cursor's `auth`. The fields have the keys' `_normalize_oauth_key` form."""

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
    # Clients that Crux does not know give these three other shapes.
    timeout: Any = None
    oauth: Any = None
    auth: Any = None
    # The rest is Codex's.
    env_vars: tuple[str | _ForwardedVariable, ...] = ()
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
class ClientConventions:
    """What the entries of one file have in common."""

    client: ClientName
    syntax: ReferenceSyntax
    # Where a child starts.
    workspace: Path
    # Variables that the client adds to its own environment, and so to a child's.
    variables: Mapping[str, str] = field(default_factory=dict)

    def template(self, entry: ClientEntry, place: ConfigLocation, helper: HeadersHelper | None) -> TransportTemplate:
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
        return TransportTemplate(
            remote,
            self.syntax,
            self.workspace,
            optional_headers=entry.env_http_headers,
            helper=helper,
            client_variables=self.variables,
        )

    def _child(self, command: str, entry: ClientEntry) -> TransportTemplate:
        written = entry.env or {}
        env = {name: as_text(value) for name, value in written.items() if value is not None}
        child = Stdio(command, tuple(map(as_text, entry.args or ())), env, entry.cwd)
        return TransportTemplate(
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

    def timeouts(self, entry: ClientEntry, environment: Mapping[str, str]) -> tuple[float, float | None]:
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


def _normalize_oauth_key(key: str) -> str:
    return key.casefold().replace("_", "")


def _sign_in_settings(entry: ClientEntry, place: ConfigLocation) -> tuple[OAuth, tuple[str, ...]]:
    """The settings, and a sentence for each that is not honoured."""
    tables = [table for table in (entry.auth, entry.oauth) if isinstance(table, dict)]
    keys = place.convert(
        {_normalize_oauth_key(key): value for table in tables for key, value in table.items()}, _OAuthKeys, "oauth."
    )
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
