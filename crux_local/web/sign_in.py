"""The Sign in and Sign out buttons. A request names a configured server, and nothing else."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from crux_local.errors import CruxError, NotFound
from crux_local.guards.http import require_launch_token
from crux_local.web.links import server_url, with_query
from crux_local.web.rendering import Page, done_response, is_api, page_response
from crux_local.web.site import Site, import_in_thread

if TYPE_CHECKING:
    from crux_local.project.config import Server
    from crux_local.project.discovery import DiscoveryResult


@dataclass
class _SignInProgress:
    """One attempt to sign in. It is only in memory, so its page can show error text that the run does not keep."""

    id: str
    # What each stage that succeeded has found.
    stages: dict[str, str] = field(default_factory=dict)
    authorization_url: str | None = None
    result: "DiscoveryResult | None" = None
    # This is set once there is somewhere to send the browser, or the attempt has ended.
    is_ready: asyncio.Event = field(default_factory=asyncio.Event)

    def send_browser_to(self, url: str) -> None:
        self.authorization_url = url
        self.is_ready.set()

    def view(self) -> dict[str, Any]:
        result = self.result
        diagnosis = result.diagnosis if result else None
        status = "waiting"
        if result:
            status = "failed" if diagnosis else "ok"
        return {
            "id": self.id,
            "status": status,
            "stages": self.stages,
            "failed_stage": diagnosis.evidence.get("step", "first request") if diagnosis else None,
            "authorization_url": None if result else self.authorization_url,
            "run_id": result.run_id if result else None,
            "diagnosis": diagnosis,
            "detail": result.detail if result else "",
        }


class SignInRoutes:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._attempts: dict[str, _SignInProgress] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._starting = asyncio.Lock()
        handlers = [("/login", "POST", self._start), ("/login", "GET", self._show), ("/logout", "POST", self._sign_out)]
        self.routes = [
            Route(prefix + path, handler, methods=[method])
            for path, method, handler in handlers
            for prefix in ("", "/api")
        ]

    async def aclose(self) -> None:
        for id in list(self._tasks):
            await self._cancel(id)

    async def _cancel(self, id: str) -> None:
        task = self._tasks.pop(id, None)
        self._attempts.pop(id, None)
        if task and task.cancel():
            await asyncio.wait([task])

    async def _find_server(self, request: Request) -> "Server":
        require_launch_token(request)
        await self._site.notice_edits()
        id = request.query_params.get("server", "")
        server = self._site.project.servers.get(id)
        if server is None:
            raise NotFound(f"{id!r} is not a server in the config")
        return server

    async def _start(self, request: Request) -> Response:
        server = await self._find_server(request)
        attempt = _SignInProgress(server.id)
        async with self._starting:
            # The person has left the earlier attempt, which may hold the port that this one needs.
            await self._cancel(server.id)
            task = asyncio.create_task(self._sign_in(server, attempt, str(request.base_url).rstrip("/")))
            task.add_done_callback(lambda _: attempt.is_ready.set())
            self._tasks[server.id] = task
            self._attempts[server.id] = attempt
        await attempt.is_ready.wait()
        if task.cancelled():
            raise CruxError("this sign-in was stopped, because another one began")
        if task.done():
            # This raises the task's error, if it had one.
            task.result()
        if attempt.result and not is_api(request):
            return RedirectResponse(_page_after(attempt), 303)
        response = page_response(self._site, request, Page("sign_in.html", attempt.view()))
        if attempt.authorization_url and not is_api(request):
            # Our pages let a form lead only to our own origin, and a browser applies that to redirects too.
            response.headers["refresh"] = f"0; url={attempt.authorization_url}"
        return response

    async def _show(self, request: Request) -> Response:
        server = await self._find_server(request)
        attempt = self._attempts.get(server.id)
        if attempt is not None:
            return page_response(self._site, request, Page("sign_in.html", attempt.view()))
        if is_api(request):
            raise NotFound(f"no sign-in to {server.id!r} has been started here")
        return RedirectResponse(server_url(server.id), 303)

    async def _sign_out(self, request: Request) -> Response:
        from crux_local.project.sign_in import sign_out

        server = await self._find_server(request)
        await self._cancel(server.id)
        await asyncio.to_thread(sign_out, server)
        return done_response(request, server_url(server.id))

    async def _sign_in(self, server: "Server", attempt: _SignInProgress, origin: str) -> None:
        await import_in_thread("crux_local.runtime.oauth.sign_in", "crux_local.project.sign_in")
        from crux_local.ingest.recorder import Recorder
        from crux_local.project.sign_in import sign_in_and_discover
        from crux_local.runtime.oauth.callback import CallbackServer
        from crux_local.runtime.oauth.sign_in import SignInDisplay

        last_known = await self._site.read_last_known_names()
        recorder = Recorder(self._site.pipeline)
        callback = CallbackServer()
        try:
            attempt.result = await sign_in_and_discover(
                server,
                recorder.provider,
                display=SignInDisplay(open_url=attempt.send_browser_to, stage_done=attempt.stages.__setitem__),
                callback=callback,
                capture=self._site.pipeline.privacy.capture,
                last_known=last_known,
            )
        finally:
            # The run is written first, so that the page which the browser lands on has it.
            with suppress(CruxError):
                await asyncio.to_thread(recorder.close)
            await callback.close("Back to Crux Local", "You can close this tab.", origin + _page_after(attempt))


def _page_after(attempt: _SignInProgress) -> str:
    has_failed = attempt.result is not None and attempt.result.diagnosis is not None
    return with_query("/login", server=attempt.id) if has_failed else server_url(attempt.id)
