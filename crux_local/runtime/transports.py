"""How to reach a server. These are plain values: making one starts nothing."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, Literal, NamedTuple, get_args
from urllib.parse import unquote

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.catalog.fingerprints import canonical_json
from crux_local.errors import CruxError
from crux_local.privacy.digests import keyed_digest
from crux_local.privacy.secrets import MASK, is_secret_key, safe_path, safe_url, scrub

Redirect = Literal["error", "follow"]
Grant = Literal["authorization_code", "client_credentials"]

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

_FLAG_NAME = re.compile(r"--?[a-z][a-z-]{0,23}")
_LOOPBACK_REDIRECT = re.compile(r"http://(?:localhost|127\.0\.0\.1|\[::1\]):(?P<port>[0-9]{1,5})(?:/[\w./~-]*)?")
_SEPARATORS = re.compile(r"""[\s=:@&?,;"']+""")
_SCRIPT = re.compile(r"[\w ./@~-]+\.(?:py|[cm]?[jt]s|sh|rb|php|jar|dll|go|csproj)")
BASIC_VARIABLES = ("HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
# Without these, a launcher such as npx or uvx cannot download a server from behind a company's proxy.
_PASSED_ON = (
    *BASIC_VARIABLES,
    *_PROXY_VARIABLES,
    *map(str.lower, _PROXY_VARIABLES),
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "NODE_USE_ENV_PROXY",
    "NODE_USE_SYSTEM_CA",
    "UV_NATIVE_TLS",
    "UV_SYSTEM_CERTS",
)


# These classes have no generated repr, which would put credentials in tracebacks and logs.
@dataclass(frozen=True, repr=False)
class Stdio:
    kind: ClassVar[str] = "stdio"
    command: str
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    # The values that references in a config file stood for.
    substituted: tuple[str, ...] = ()
    # What another client would pass on from its own environment. None for Crux's short list.
    inherited: Mapping[str, str] | None = None

    def facts(self) -> dict[str, Any]:
        """What may be recorded about the transport, as fields of `AuthoredSettings`."""
        # A whole command line may have been written as the command, and its arguments are private.
        program = self.command if os.path.lexists(self.command) else re.split(r"[\s\0]", self.command.strip())[0]
        digest = keyed_digest(paths.local_key(), canonical_json(self.args)) if self.args else None
        return {
            "executable": scrub(re.sub("=.*", f"={MASK}", PureWindowsPath(program).name)),
            "arguments_digest": digest,
            "variable_names": tuple(sorted(self.env)),
        }

    def environment(self) -> dict[str, str]:
        inherited = variables_named(_PASSED_ON) if self.inherited is None else self.inherited
        return {**inherited, **self.env}

    def private_values(self, *, paths_are_private: bool = True) -> set[str]:
        """A person's own terminal may show the paths among the arguments, since a mistyped one is a common mistake."""
        arguments = [argument for argument in self.args if not _FLAG_NAME.fullmatch(argument)]
        if not paths_are_private:
            arguments = [argument for argument in arguments if not _is_path(argument)]
        inherited = [value for name, value in self.environment().items() if _may_be_secret(name, value)]
        return _with_pieces([*arguments, *self.env.values(), *self.substituted, *inherited])

    def destination(self) -> Any:
        """Where calls go, without credentials that may rotate."""
        return [self.command, self.args, self.cwd]


@dataclass(frozen=True, repr=False, kw_only=True)
class OAuth:
    """How to sign in to a server. One that lets clients register themselves needs none of this."""

    # These two are for an app that you registered with the provider.
    client_id: str | None = None
    client_secret: str | None = None
    # The URL of your Client ID Metadata Document, for a provider that takes one in place of a registration.
    client_metadata_url: str | None = None
    # Where the browser comes back to: an http URL on this machine, with a port.
    redirect_uri: str | None = None
    # These three take the place of what the server's metadata says.
    scopes: Sequence[str] | None = None
    issuer: str | None = None
    resource: str | None = None
    # With `client_credentials`, no person signs in.
    grant: Grant = "authorization_code"
    # For a provider that supports PKCE and does not say so in its metadata.
    assume_pkce: bool = False

    def __post_init__(self) -> None:
        if self.grant not in get_args(Grant):
            raise CruxError('grant must be "authorization_code" or "client_credentials"')
        if isinstance(self.scopes, str):
            raise CruxError("scopes must be a list with one item for each scope, not one string")
        if self.client_secret is not None and not self.client_id:
            raise CruxError("client_secret needs a client_id")
        if self.grant == "client_credentials" and not (self.client_id and self.client_secret and self.issuer):
            raise CruxError(
                "the client_credentials grant needs client_id, client_secret and issuer. "
                "The issuer is the URL of the authorization server, and the secret is sent nowhere else"
            )
        if self.redirect_uri is not None and not _is_loopback_redirect(self.redirect_uri):
            raise CruxError("redirect_uri must be on this machine, with a port, as in http://127.0.0.1:8976/callback")


class _UrlParts(NamedTuple):
    user_info: str
    # The URL without its user info, query and fragment.
    address: str
    query: list[tuple[str, str]]


@dataclass(frozen=True, repr=False)
class Http:
    kind: Literal["streamable-http", "sse"]
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    redirect: Redirect = "error"
    # The values that references in a config file stood for.
    substituted: tuple[str, ...] = ()
    # For each header that a config file fills in, the variable or file that its value comes from.
    header_origins: Mapping[str, str] = field(default_factory=dict)
    oauth: OAuth = OAuth()
    # The command that advice gives when the server needs a sign-in. `Source.resolve` fills it in.
    login_command: str = "crux login NAME --url URL"
    # Whether a server that turns out to speak the other HTTP transport is connected with that one.
    tries_both_kinds: bool = False
    # Sentences about what its config asks for and did not get. They are added to the fix if connecting fails.
    caveats: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.redirect not in ("error", "follow"):
            raise CruxError('redirect must be "error" or "follow"')

    def facts(self) -> dict[str, Any]:
        return {"endpoint": safe_url(self.url).partition("?")[0], "header_names": tuple(sorted(self.headers))}

    def _split_url(self) -> _UrlParts:
        """The URL may be malformed, or hold references of a config file, and `urlsplit` would raise for some."""
        address, _, query = self.url.partition("#")[0].partition("?")
        pairs = [(name, value) for name, _, value in (pair.partition("=") for pair in query.split("&"))]
        user_info = re.search(r"(?<=://)[^/]*@", address)
        if user_info is None:
            return _UrlParts("", address, pairs)
        return _UrlParts(user_info[0].removesuffix("@"), address.replace(user_info[0], "", 1), pairs)

    def has_authorization(self) -> bool:
        """Whether the config fills the Authorization header, which leaves no place for an OAuth token."""
        return bool(self._split_url().user_info) or "authorization" in map(str.lower, self.headers)

    def login_by_url(self, id: str) -> str:
        """The command that signs in to this server where no config has it. It leaves a secret URL to the reader."""
        is_safe = self.facts()["endpoint"] == self.url
        words = [id, "--url", self.url if is_safe else "URL"]
        return f"crux login {shell_quoted(words)}" + (" --sse" if self.kind == "sse" else "")

    def credential_header(self) -> str | None:
        """The name of the configured header that is likeliest to hold a credential."""
        return max(filter(_names_a_credential, self.headers), key=is_secret_key, default=None)

    def has_credential(self) -> bool:
        url = self._split_url()
        names = [*self.headers, *(name for name, _ in url.query)]
        return bool(url.user_info) or any(map(_names_a_credential, names))

    def private_values(self) -> set[str]:
        url = self._split_url()
        tokens = [segment for segment in url.address.split("/")[3:] if safe_path(segment) == MASK]
        in_url = [*url.user_info.split(":"), *(value or name for name, value in url.query), *tokens]
        configured = [*self.headers.values(), *self.substituted, self.oauth.client_secret or ""]
        return _with_pieces([*in_url, *map(unquote, in_url), *configured])

    def destination(self) -> Any:
        url = self._split_url()
        return [url.address, sorted(pair for pair in url.query if not is_secret_key(pair[0]))]


@dataclass(frozen=True, repr=False)
class Fixture:
    kind: ClassVar[str] = "fixture"
    # A `Stdio`, or a server object of the `mcp` package.
    server: Any
    revision: str

    def facts(self) -> dict[str, Any]:
        return self.server.facts() if isinstance(self.server, Stdio) else {}

    def private_values(self) -> set[str]:
        return self.server.private_values() if isinstance(self.server, Stdio) else set()

    def destination(self) -> Any:
        return ["fixture", self.revision]


Transport = Stdio | Http | Fixture


def stdio(
    *,
    command: str | Path,
    args: Sequence[str | Path] = (),
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
) -> Stdio:
    """A child process, started without a shell. It gets a minimal environment plus `env`."""
    if isinstance(args, str):
        raise CruxError("args must be a list with one item for each argument, not one string")
    return Stdio(str(command), tuple(map(str, args)), _check_strings("env", env), None if cwd is None else str(cwd))


def streamable_http(
    *, url: str, headers: Mapping[str, str] | None = None, redirect: Redirect = "error", oauth: OAuth | None = None
) -> Http:
    """A Streamable HTTP endpoint. Following a redirect to another origin drops `headers`.

    Unless `headers` has an Authorization, it is sent the token that `crux login` saved for this URL.
    """
    return Http("streamable-http", url, _check_strings("headers", headers), redirect, oauth=oauth or OAuth())


def sse(
    *, url: str, headers: Mapping[str, str] | None = None, redirect: Redirect = "error", oauth: OAuth | None = None
) -> Http:
    """An endpoint of the legacy HTTP+SSE transport."""
    return Http("sse", url, _check_strings("headers", headers), redirect, oauth=oauth or OAuth())


def fixture(server: Any, *, revision: str) -> Fixture:
    """A stand-in for evals: an `MCPServer` run in this process, or a `stdio(...)` one.

    Change `revision` whenever its behaviour or data changes.
    """
    if not revision:
        raise CruxError("a fixture needs a revision, such as 'v1'")
    if isinstance(server, Http | Fixture | str):
        raise CruxError("a fixture is an in-process MCP server or stdio(...); a remote server is live")
    return Fixture(server, revision)


def _check_strings(field_name: str, values: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (values or {}).items():
        if not isinstance(value, str):
            raise CruxError(f"{field_name}[{name!r}] must be a string, not {type(value).__name__}")
    return dict(values or {})


def variables_named(names: Iterable[str]) -> dict[str, str]:
    """The environment variables of these names that are set."""
    return {name: os.environ[name] for name in names if name in os.environ}


def _is_loopback_redirect(uri: str) -> bool:
    parts = _LOOPBACK_REDIRECT.fullmatch(uri)
    return parts is not None and int(parts["port"]) <= 65535


def _names_a_credential(name: str) -> bool:
    return is_secret_key(name) or "key" in name.lower()


def _may_be_secret(name: str, value: str) -> bool:
    """To mask every inherited variable would hide the folders and common words in a server's errors."""
    if name in BASIC_VARIABLES or len(value) < 8 or _is_path(value.partition(os.pathsep)[0]):
        return False
    return _names_a_credential(name) or "@" in value or len(value) >= 16


def _is_path(text: str) -> bool:
    """A token can begin with a slash too, so an absolute path has to begin with a folder that exists."""
    if _SCRIPT.fullmatch(text) or text.startswith(("./", "../", "~/")):
        return True
    top_folder = re.match(r"/[^/]+", text)
    return top_folder is not None and os.path.isdir(top_folder[0])  # noqa: PTH112 - Unlike Path.is_dir, it never raises.


def _with_pieces(values: Iterable[str]) -> set[str]:
    """The values and their parts, since a server may print only the token of `Bearer <token>`."""
    found = set()
    for value in values:
        found |= {value, re.split("[ =]", value)[-1], canonical_json(value).decode()[1:-1]}
        found |= {piece for piece in _SEPARATORS.split(value) if len(piece) >= 8}
    return found
