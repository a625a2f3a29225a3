"""Puts the routes together, behind the guard."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from crux_local.errors import CruxError, NotFound
from crux_local.guards.http import Guard, RefusedRequest, plain_refusal
from crux_local.web import STATIC
from crux_local.web.actions import ActionRoutes
from crux_local.web.background import background_tasks
from crux_local.web.pages import PageRoutes
from crux_local.web.receiver import Receiver, wrong_path
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.rendering import error_response
from crux_local.web.sign_in import SignInRoutes
from crux_local.web.site import Site
from crux_local.web.tool_calls import CallRoutes


def make_app(site: Site) -> ASGIApp:
    rediscovery = Rediscovery(site)
    receiver = Receiver(site.pipeline, site.notices)
    sign_ins = SignInRoutes(site)
    calls = CallRoutes(site)
    ingest_paths = {route.path for route in receiver.routes}

    async def handle_unknown_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if request.method == "POST":
            return receiver.refuse(request, wrong_path(request.scope["path"], f"http://{request.url.netloc}"))
        if error.status_code == 405:
            return PlainTextResponse(f"This path does not take {request.method}.\n", 405, error.headers)
        return error_response(site, request, NotFound("there is no such page"))

    async def handle_error(request: Request, error: Exception) -> Response:
        assert isinstance(error, CruxError)
        return error_response(site, request, error)

    def handle_refusal(request: Request, refused: RefusedRequest) -> Response:
        """A sender is refused in OTLP's own format, and Setup lists the refusal."""
        path = request.scope["path"]
        if request.method != "GET" and (path in ingest_paths or "/v1/" in path):
            return receiver.refuse(request, refused)
        return plain_refusal(request, refused)

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        async with background_tasks(site, rediscovery), aclosing(sign_ins), aclosing(calls):
            yield

    app = Starlette(
        routes=[
            *receiver.routes,
            *PageRoutes(site, rediscovery).routes,
            *ActionRoutes(site, rediscovery).routes,
            *sign_ins.routes,
            *calls.routes,
            Mount("/static", StaticFiles(directory=STATIC)),
        ],
        exception_handlers={HTTPException: handle_unknown_route, CruxError: handle_error},
        lifespan=lifespan,
    )
    # An exporter does not follow a redirect, so a path with a slash too many gets an error with the fix.
    app.router.redirect_slashes = False
    return Guard(app, site.settings.access, ingest_paths, handle_refusal, accepts_links=True)
