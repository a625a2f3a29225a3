"""Sends a server the token of its sign-in, and refreshes it. Everything that speaks HTTP to a server uses this."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

import httpx2

from crux_local.privacy.secrets import remember_issued
from crux_local.runtime.oauth.saved import SignIn, SignInFolder
from crux_local.runtime.transports import Http

if TYPE_CHECKING:
    from mcp.client.oauth import Tokens, UserAuth

# The first retry may carry a token that another process has replaced in the meantime.
_RETRIES = 2


def token_auth(transport: Http) -> httpx2.Auth | None:
    """The `auth` for an HTTP client. None where the config has its own Authorization, which goes first.

    It never opens a browser, and imports the SDK only once there is a token to send. A request raises `Failure` if
    the token has expired and cannot be renewed. A refusal by the server itself is returned as it came.
    """
    return None if transport.has_authorization() else _TokenAuth(transport)


def is_same_origin(url: httpx2.URL, transport: Http) -> bool:
    server = httpx2.URL(transport.url)
    return (url.scheme, url.netloc) == (server.scheme, server.netloc)


class _TokenAuth(httpx2.Auth):
    def __init__(self, transport: Http):
        self._transport = transport
        self._folder = SignInFolder(transport.url)
        self._sign_in: SignIn | None = None
        self._user_auth: UserAuth | None = None
        # Reading the tokens from the store for each request would double what a call costs this process.
        self._tokens: Tokens | None = None

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if not is_same_origin(request.url, self._transport):
            yield request
            return
        token = await self._token()
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        response = yield request
        for _ in range(_RETRIES):
            if response.status_code != 401 or token is None:
                break
            token = await self._token(rejected=token)
            if token is None:
                break
            request.headers["Authorization"] = f"Bearer {token}"
            response = yield request
        # The refusal of a configured key is about that key, and must not be taken for a call to sign in.
        is_about_oauth = "authorization" in request.headers or not self._transport.has_credential()
        if is_about_oauth and response.status_code in (401, 403) and "www-authenticate" in response.headers:
            self._save_challenge(response)

    async def _token(self, rejected: str | None = None) -> str | None:
        """The sign-in is read for each request, so that a running process follows `crux login` and `logout`."""
        sign_in = self._folder.sign_in()
        if sign_in is None and self._transport.oauth.grant != "client_credentials":
            return None
        if sign_in != self._sign_in:
            self._sign_in = sign_in
            self._user_auth = None
            self._tokens = None
        tokens = self._tokens
        if tokens is None or tokens.expires_soon or tokens.access_token == rejected:
            return await self._load_or_renew(rejected)
        remember_issued(tokens.access_token)
        return tokens.access_token

    async def _load_or_renew(self, rejected: str | None) -> str | None:
        """The SDK renews under a lock in the store, unless another process has done so already."""
        from mcp.client.oauth import OAuthError

        from crux_local.runtime.oauth import client, failures

        transport = self._transport
        try:
            if self._user_auth is None:
                self._user_auth = client.create_user_auth(transport, client_issuer=client.find_client_issuer(transport))
            auth = self._user_auth
            token = await auth.get_access_token(rejected_token=rejected)
            tokens = await auth.get_tokens()
        except OAuthError as error:
            self._tokens = None
            if error.reason in ("token_rejected", "new_token_rejected"):
                return None  # The server's own 401 says more.
            raise failures.renewal_failure(error, transport) from None
        remember_issued(token)
        if tokens:
            client.remember_tokens(tokens)
        self._tokens = tokens
        return token

    def _save_challenge(self, response: httpx2.Response) -> None:
        from crux_local.runtime.oauth.refusals import read_challenge

        challenge = read_challenge(response, self._transport)
        if challenge is None or self._transport.oauth.grant == "client_credentials":
            return
        if challenge.insufficient_scope or challenge.resource_metadata_url:
            self._folder.save_challenge(challenge.params, challenge.scopes if challenge.insufficient_scope else ())
