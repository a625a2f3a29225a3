"""The SDK's OAuth client, set up for one server. Every request to a URL that a server supplied is made here."""

import ipaddress
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

import httpx2
from mcp.client.oauth import (
    FileOAuthStore,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthStore,
    RegisteredClient,
    ServerSettings,
    Tokens,
    UserAuth,
    client_credentials,
)

from crux_local.privacy.secrets import remember_issued
from crux_local.runtime.client.http_settings import network_options
from crux_local.runtime.oauth.saved import SignInFolder
from crux_local.runtime.oauth.tokens import is_same_origin
from crux_local.runtime.transports import Http, OAuth

CLIENT_NAME = "Crux Local"
_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "client_secret")
# A token from client credentials can be asked for again at any time, so it is never written to disk.
_UNSAVED_TOKENS = InMemoryOAuthStore()


def _is_safe_to_fetch(url: httpx2.URL) -> bool:
    """This is stricter than the SDK, which takes plain HTTP under `.localhost`. Such a name may resolve anywhere."""
    if url.scheme != "http":
        return url.scheme == "https"
    try:
        return url.host == "localhost" or ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        return False


def check_safe_to_fetch(url: httpx2.URL) -> None:
    if not _is_safe_to_fetch(url):
        raise OAuthError(f"Refusing {url.scheme}://{url.host} because it is not HTTPS", reason="unsafe_url")


class OAuthHttpClient(httpx2.AsyncClient):
    """The SDK makes a client for each request, and sends each hop of a redirect through `send`."""

    def __init__(self, transport: Http):
        super().__init__(**network_options())
        self._server = transport

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        check_safe_to_fetch(request.url)
        if is_same_origin(request.url, self._server):
            # A proxy in front of the server may want these, on the metadata and the token endpoint too.
            for name, value in self._server.headers.items():
                request.headers.setdefault(name, value.strip())
        # An authorization server's error may quote the request.
        form = dict(parse_qsl((await request.aread()).decode(errors="replace")))
        basic_credentials = request.headers.get("authorization", "").removeprefix("Basic ")
        remember_issued(basic_credentials, *(form.get(name) for name in _SECRET_FIELDS))
        return await super().send(request, **options)


def remember_tokens(tokens: Tokens) -> None:
    """From now on, these secrets are masked wherever they appear in outside text."""
    id_token = tokens.extra.get("id_token")
    remember_issued(
        tokens.access_token,
        tokens.refresh_token,
        id_token if isinstance(id_token, str) else None,
        tokens.client.client_secret if tokens.client else None,
    )


def find_client_issuer(transport: Http) -> str | None:
    """Where a pre-registered client belongs: as configured, or else where it first signed in.

    A server that later names another authorization server therefore cannot have the client's secret sent there.
    """
    if transport.oauth.issuer:
        return transport.oauth.issuer
    sign_in = SignInFolder(transport.url).sign_in()
    return sign_in.issuer if sign_in and sign_in.client_id == transport.oauth.client_id else None


def _server_settings(oauth: OAuth, client_issuer: str | None) -> ServerSettings:
    client = None
    if oauth.client_id and client_issuer:
        client = RegisteredClient(issuer=client_issuer, client_id=oauth.client_id, client_secret=oauth.client_secret)
    is_machine = oauth.grant == "client_credentials"
    try:
        return ServerSettings(
            client=client,
            issuer=oauth.issuer,
            resource=oauth.resource,
            grant=client_credentials if is_machine else None,
            scopes=(oauth.scopes or ()) if is_machine else oauth.scopes,
            allow_fixed_redirect_uri=bool(oauth.client_id or oauth.redirect_uri),
            assume_pkce_support=oauth.assume_pkce,
        )
    except ValueError as error:
        raise OAuthError(str(error), reason="invalid_settings") from None


def create_user_auth(
    transport: Http,
    *,
    client_issuer: str | None,
    steps: OAuthSteps | None = None,
    http_client: Callable[[], OAuthHttpClient] | None = None,
) -> UserAuth:
    """The result has no way to open a browser, so what needs a person raises `AuthorizationRequiredError`."""
    oauth = transport.oauth
    check_safe_to_fetch(httpx2.URL(transport.url))
    store: OAuthStore
    if oauth.grant == "client_credentials":
        # A source with the wrong secret must not be given the token of a source with the right one.
        store = _UNSAVED_TOKENS
        user = sha256(str(oauth.client_secret).encode(errors="replace")).hexdigest()
    else:
        user = "local"
        try:
            store = FileOAuthStore(SignInFolder(transport.url).create(), encryption_key=None)
        except OSError as error:
            raise OAuthError(str(error), reason="store_failed") from None
    try:
        app = OAuthApp(
            CLIENT_NAME,
            store=store,
            client_metadata_url=oauth.client_metadata_url,
            server_settings={transport.url: _server_settings(oauth, client_issuer)},
            steps=steps,
            http_client_factory=http_client or partial(OAuthHttpClient, transport),
        )
    except ValueError as error:
        raise OAuthError(str(error), reason="invalid_settings") from None
    return app.auth(transport.url, user_id=user)
