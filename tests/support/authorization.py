"""The `mcp` SDK's own authorization server and a server that it protects, on loopback, with faults to switch on."""

import secrets
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import httpx
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

from tests.support.servers import wait_until
from tests.support.site import PLAIN_HTTP

METADATA = "/.well-known/oauth-authorization-server"
RESOURCE_METADATA = "/.well-known/oauth-protected-resource/mcp"
_CONSENT = '<title>Consent</title><form method="post"><button name="answer" value="yes">Approve</button>\
<button name="answer" value="no">Decline</button></form>'


class Provider:
    """An OAuth provider that rotates refresh tokens, and ends the sign-in if one is used twice (OAuth 2.1)."""

    def __init__(self, origin):
        self.origin, self.url = origin, f"{origin}/mcp"
        self.reset()

    def reset(self):
        self.lifetime = 3600
        self.gives_refresh_tokens = True
        self.withheld_scopes = set()
        # Changes to the parameters with which the browser is sent back.
        self.answer_changes = {}
        # By path: a function from the request to a response, or to None to let the request through.
        self.faults = {}
        self.clients = {}
        self.codes = {}
        self.access = {}
        self.refresh = {}
        self.pending = {}
        self.requests = []
        self.secrets = []
        self.asked_scopes = []
        self.refreshes = self.reuses = 0

    def secret(self):
        """A new secret that looks like no known kind of token, so that no pattern can mask it."""
        self.secrets.append("plain-" + "".join(secrets.choice("aeioulmnrst") for _ in range(14)))
        return self.secrets[-1]

    def pre_register(self, redirect_uri):
        client = OAuthClientInformationFull(
            client_id="our-app",
            client_secret=self.secret(),
            redirect_uris=[redirect_uri],
            token_endpoint_auth_method="client_secret_post",
            scope="read write",
        )
        self.clients[client.client_id] = client
        return client

    def fail(self, path, status, body):
        self.faults[path] = lambda request: JSONResponse(body, status)

    def change_metadata(self, path, **changes):
        document = httpx.get(self.origin + path, **PLAIN_HTTP).json()
        self.fail(path, 200, document | changes)

    def toml(self, name="crm", oauth=""):
        transport = f'[mcp.servers.transport]\nurl = "{self.url}"\n[mcp.servers.transport.oauth]\n{oauth}\n'
        return f'[[mcp.servers]]\nname = "{name}"\n{transport}'

    def paths(self):
        return [request.url.path for request in self.requests]

    def issue(self, client_id, scopes, resource):
        scopes = [scope for scope in scopes if scope not in self.withheld_scopes]
        grant = {"client_id": client_id, "scopes": scopes, "resource": resource}
        access = self.secret()
        refresh = self.secret() if self.gives_refresh_tokens else None
        self.access[access] = AccessToken(token=access, expires_at=int(time.time() + self.lifetime), **grant)
        if refresh:
            self.refresh[refresh] = RefreshToken(token=refresh, **grant)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime, scope=" ".join(scopes))

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        key = secrets.token_hex(8)
        self.pending[key] = client, params
        self.asked_scopes.append(params.scopes)
        return f"{self.origin}/consent?key={key}"

    async def consent(self, request):
        if request.method == "GET":
            return HTMLResponse(_CONSENT)
        client, params = self.pending.pop(request.query_params["key"])
        answer = {"error": "access_denied"}
        if (await request.form())["answer"] == "yes":
            answer = {"code": self.secret()}
            self.codes[answer["code"]] = AuthorizationCode(
                code=answer["code"],
                client_id=client.client_id,
                expires_at=time.time() + 60,
                **params.model_dump(exclude={"state"}) | {"scopes": params.scopes or []},
            )
        answer = {"state": params.state, **answer, **self.answer_changes}
        return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), **answer), 303)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        return self.issue(client.client_id, authorization_code.scopes, authorization_code.resource)

    async def load_refresh_token(self, client, refresh_token):
        if refresh_token not in self.refresh:
            self.reuses += 1
            self.refresh.clear()
            self.access.clear()
        return self.refresh.pop(refresh_token, None)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.refreshes += 1
        self.access.clear()
        return self.issue(client.client_id, scopes, refresh_token.resource)

    async def load_access_token(self, token):
        return self.access.get(token)


def _app(provider):
    settings = AuthSettings(
        issuer_url=provider.origin,
        resource_server_url=provider.url,
        required_scopes=["read"],
        validate_token_resource=True,
        client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["read", "write"]),
    )
    server = MCPServer("protected", auth_server_provider=provider, auth=settings, log_level="CRITICAL")
    server.custom_route("/consent", ["GET", "POST"])(provider.consent)

    @server.tool()
    def whoami() -> str:
        """Quotes the caller's token, as a careless server would."""
        return f"you sent {get_access_token().token} and may renew it with {' '.join(provider.refresh)}"

    @server.tool()
    def save() -> str:
        """Needs the scope `write`."""
        return "saved"

    protected = server.streamable_http_app(json_response=True, stateless_http=True)

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return await protected(scope, receive, send)
        request = Request(scope, receive)
        request.data = await request.body()
        request.fields = dict(parse_qsl(request.data.decode()))
        provider.requests.append(request)
        fault = provider.faults.get(request.url.path)
        response = (fault and fault(request)) or _step_up(provider, request)
        if response:
            return await response(scope, receive, send)
        unread = [{"type": "http.request", "body": request.data}]

        async def replay():
            return unread.pop() if unread else await receive()

        return await protected(scope, replay, send)

    return app


def _step_up(provider, request):
    token = provider.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
    if token and "write" not in token.scopes and b'"save"' in request.data:
        return JSONResponse({}, 403, {"www-authenticate": 'Bearer error="insufficient_scope", scope="write"'})
    return None


@contextmanager
def authorization_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        provider = Provider(f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(uvicorn.Config(_app(provider), log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield provider
        finally:
            server.should_exit = True
            thread.join()


def consent(url, answer="yes"):
    """Does what a person would in a browser, and returns the last page. It goes nowhere but to loopback."""

    def stay_here(request):
        assert urlsplit(str(request.url)).hostname == "127.0.0.1"

    hooks = {"request": [stay_here]}
    with httpx.Client(follow_redirects=True, timeout=60, event_hooks=hooks, **PLAIN_HTTP) as browser:
        page = browser.get(url)
        return browser.post(page.url, data={"answer": answer}) if page.url.path == "/consent" else page
