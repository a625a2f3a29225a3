"""Checks every HTTP request's host, origin and token. It is plain ASGI for speed, since every span passes through."""

import re
from collections.abc import Callable, Container
from urllib.parse import quote, urlencode

from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crux_local.errors import CruxError
from crux_local.guards.access import Access, bearer_token

_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::\d{1,5})?")
_TOKEN_PREFIX = re.compile(r"/t/([^/]+)(/.*)")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    # A tool's result can hold pictures and sound, which a page carries within itself.
    "img-src 'self' data:; media-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]
_HAS_TOKEN = "crux.has_launch_token"


class TokenNeeded(CruxError):
    """A route needs the launch token, although the listener as a whole does not."""


class RefusedRequest(Exception):
    def __init__(self, status: int, reason: str, fix: str) -> None:
        self.status = status
        self.reason = reason
        self.fix = fix


def has_launch_token(request: HTTPConnection) -> bool:
    return bool(request.scope.get(_HAS_TOKEN))


def require_launch_token(request: HTTPConnection) -> None:
    """Guards a route that spends the user's credentials, which any program on the machine could otherwise use."""
    if not has_launch_token(request):
        raise TokenNeeded(
            "this needs the launch token: open the link that `crux local` printed at start, "
            "or send the token as `Authorization: Bearer TOKEN`"
        )


def plain_refusal(_request: Request, refused: RefusedRequest) -> Response:
    return PlainTextResponse(f"Refused: {refused.reason}. {refused.fix}\n", refused.status)


class Guard:
    """ASGI middleware that refuses what `access` does not allow, and adds the security headers to every response.

    An allowed origin may post to `ingest_paths`. With `accepts_links`, the token may come in a URL or a cookie.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        ingest_paths: Container[str] = (),
        refuse: Callable[[Request, RefusedRequest], Response] = plain_refusal,
        *,
        accepts_links: bool = False,
    ) -> None:
        self._app = app
        self._access = access
        self._ingest_paths = ingest_paths
        self._refuse = refuse
        self._accepts_links = accepts_links

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path_token = None
        prefixed = _TOKEN_PREFIX.fullmatch(scope["path"])
        if prefixed and self._accepts_links:
            path_token, scope["path"] = prefixed.groups()
        request = Request(scope)
        headers = list(_SECURITY_HEADERS)
        app: ASGIApp = self._app
        try:
            self._check_host(request)
            origin = self._check_origin(request)
            if origin:
                headers += [(b"access-control-allow-origin", origin.encode("latin-1")), (b"vary", b"origin")]
            if origin and scope["method"] == "OPTIONS":
                app = _answer_preflight(request)
            else:
                app = self._check_token(request, path_token) or app
        except RefusedRequest as refused:
            app = self._refuse(request, refused)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *headers]
                if message["status"] == 401:
                    message["headers"].append((b"www-authenticate", b"Bearer"))
            await send(message)

        await app(scope, receive, send_with_headers)

    def _check_host(self, request: HTTPConnection) -> None:
        host = _HOST.fullmatch(request.headers.get("host", ""))
        if not host or not self._access.allows_host(host[1]):
            name = host[1][:100] if host else "NAME"
            fix = f"Use localhost, or start with --allow-host {name}, which also requires a token."
            raise RefusedRequest(403, "the Host header is not a name that this server answers to", fix)

    def _check_origin(self, request: HTTPConnection) -> str | None:
        """Returns the origin of a request that comes from another origin and is allowed."""
        headers = request.headers
        origin = headers.get("origin")
        is_own_origin = origin is None or origin.partition("://")[2] == headers.get("host")
        if is_own_origin and headers.get("sec-fetch-site") in (None, "same-origin", "none"):
            return None
        is_link = headers.get("sec-fetch-mode") == "navigate" and headers.get("sec-fetch-dest") == "document"
        if is_link and origin is None and request.scope["method"] == "GET":
            return None  # The page that holds the link cannot read the page that it leads to.
        if request.scope["path"] not in self._ingest_paths:
            raise RefusedRequest(403, "a page from another origin cannot use this server", "Open the link itself.")
        if origin and origin.lower() in self._access.origins:
            return origin
        fix = f"To let it send data, start with --allow-origin {(origin or 'ORIGIN')[:200]}"
        raise RefusedRequest(403, "the request comes from a page of another origin", fix)

    def _check_token(self, request: HTTPConnection, path_token: str | None) -> Response | None:
        """Notes whether the request has the token. Returns a redirect if the token is in the URL of a page."""
        access = self._access
        scope = request.scope
        offered = [bearer_token(request.headers.get("authorization"))]
        if self._accepts_links:
            link_token = path_token or (request.query_params.get("token") if scope["query_string"] else None)
            is_page = scope["method"] == "GET" and not scope["path"].startswith("/api/")
            if is_page and access.is_launch_token(link_token):
                return _redirect_with_cookie(request, access.launch_token)
            offered.append(link_token)
            if request.cookies:
                offered.append(request.cookies.get(_cookie_name(request)))
        scope[_HAS_TOKEN] = any(access.is_launch_token(each) for each in offered if each)
        if access.always_needs_token and not scope[_HAS_TOKEN]:
            fix = "Send the token as `Authorization: Bearer TOKEN`"
            if self._accepts_links:
                fix += ", or open the link that was printed at start"
            raise RefusedRequest(401, "the token is missing or wrong", fix + ".")
        return None


def _cookie_name(request: HTTPConnection) -> str:
    # Browsers share cookies between ports, so each port has a cookie of its own.
    return f"crux_token_{request.url.port}"


def _answer_preflight(request: HTTPConnection) -> Response:
    allowed = {
        "access-control-allow-methods": "POST",
        "access-control-allow-headers": request.headers.get("access-control-request-headers", "content-type"),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _redirect_with_cookie(request: HTTPConnection, token: str) -> Response:
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    # With more than one leading slash, the browser would read the path as another host.
    path = "/" + quote(request.scope["path"].lstrip("/\\"))
    response = RedirectResponse(f"{path}?{query}" if query else path, 303)
    response.set_cookie(_cookie_name(request), token, httponly=True, samesite="lax")
    return response
