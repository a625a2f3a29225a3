"""Calls a tool of a configured server for a page or a script. Only a POST that has the launch token calls anything."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from secrets import token_hex
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from crux_local.errors import CruxError, NotFound
from crux_local.gateway.call_request import CallRequest
from crux_local.guards.http import RefusedRequest, require_launch_token
from crux_local.privacy.escaping import one_line, visible
from crux_local.runs.arguments import parse_object, refuse_placeholders
from crux_local.views.call_detail import CallTarget
from crux_local.views.call_form import CallForm, call_form, check_arguments, find_call_to_repeat, repeat_form
from crux_local.views.call_outcome import CallOutcome
from crux_local.views.reader import Reader
from crux_local.web.rendering import Page, json_response, page_response
from crux_local.web.request_bodies import read_body
from crux_local.web.site import Site, import_in_thread

if TYPE_CHECKING:
    from crux_local.runtime.approval import Approval, ApprovalRequest

_REMEMBERED_IDS = 10_000
_LONGEST_ID = 100


class _CallRequestBody(msgspec.Struct, forbid_unknown_fields=True):
    server: str = ""
    tool: str = ""
    arguments: dict[str, Any] | None = None
    # The span id of the call to repeat, in place of `server` and `tool`.
    repeats: str = msgspec.field(default="", name="from")
    # A second request with the same id calls nothing.
    id: str = ""


class _ApprovalQuestion(msgspec.Struct):
    server: str
    tool: str
    reason: str
    # The arguments as the hooks left them, in JSON.
    arguments: str


@dataclass
class _CallProgress:
    """What a page asks for while its call is under way."""

    done: float | None = None
    total: float | None = None
    message: str | None = None
    question: _ApprovalQuestion | None = None


class CallRoutes:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._calls_under_way: dict[str, _LiveCall] = {}
        # The ids of the latest calls, oldest first, so that none is made twice.
        self._used_ids: OrderedDict[str, None] = OrderedDict()
        self.routes = [
            Route("/call", self._show_form, methods=["GET"]),
            Route("/call", self._call_from_form, methods=["POST"]),
            Route("/api/call", self._call_from_script, methods=["POST"]),
            Route("/api/call/check", self._check_arguments, methods=["POST"]),
            Route("/api/call/{id}/progress", self._show_progress, methods=["GET"]),
            Route("/api/call/{id}/{action}", self._control_call, methods=["POST"]),
        ]

    def _form_page(
        self, request: Request, form: CallForm, outcome: CallOutcome | None = None, problem: str | None = None
    ) -> Response:
        extras = {"outcome": outcome, "problem": problem}
        return page_response(self._site, request, Page("call.html", form, extras, 400 if problem else 200))

    async def _show_form(self, request: Request) -> Response:
        await self._site.notice_edits()
        return self._form_page(request, await self._site.read(partial(_make_form, request.query_params)))

    def _mark_id_used(self, id: str) -> None:
        if len(id) > _LONGEST_ID:
            raise CruxError(f"id must have at most {_LONGEST_ID} characters")
        self._used_ids[id] = None
        if len(self._used_ids) > _REMEMBERED_IDS:
            self._used_ids.popitem(last=False)

    async def _call_once(self, id: str, request: CallRequest, *, can_ask: bool) -> CallOutcome:
        """A request that comes again, as by a double click or a reload, calls nothing. Hanging up stops nothing."""
        id = id or token_hex(12)
        if id not in self._calls_under_way:
            if id in self._used_ids:
                raise CruxError("that call was already made or cancelled, so this request did nothing")
            self._mark_id_used(id)
            self._calls_under_way[id] = _LiveCall(self._site, request, can_ask=can_ask)
            self._calls_under_way[id].task.add_done_callback(lambda _: self._calls_under_way.pop(id))
        try:
            return await asyncio.shield(self._calls_under_way[id].task)
        except asyncio.CancelledError:
            raise CruxError("Crux Local is stopping, so the call is being cancelled") from None

    async def aclose(self) -> None:
        """Cancels each call that is under way, and waits until its server is closed and its run is stored."""
        calls = list(self._calls_under_way.values())
        for call in calls:
            call.cancel()
        await asyncio.gather(*(call.task for call in calls), return_exceptions=True)

    async def _call_from_form(self, request: Request) -> Response:
        require_launch_token(request)
        given = await _read_form(request)
        await self._site.notice_edits()
        form = await self._site.read(partial(_make_form, given))
        form.arguments = given.get("arguments", "{}")
        target, original = form.target, form.original
        try:
            arguments = parse_object(form.arguments)
            if (given.get("server"), given.get("tool")) != (target.server, target.tool):
                raise CruxError(f"that call now belongs to {target.tool} on {target.server}. Reload the page")
            if original:
                refuse_placeholders(arguments)
            if original and not original.by_hand and not given.get("confirmed"):
                raise CruxError(f"confirm that {target.tool} on {target.server} is to be called again")
            repeats = (original.run.id, original.span_id) if original else None
            call = CallRequest(target.server, target.tool, arguments, repeats)
            outcome = await self._call_once(given.get("id", ""), call, can_ask="can_ask" in given)
        except CruxError as error:
            return await asyncio.to_thread(self._form_page, request, form, problem=str(error))
        # A large result takes a while to lay out.
        return await asyncio.to_thread(self._form_page, request, form, outcome=outcome)

    async def _call_from_script(self, request: Request) -> Response:
        require_launch_token(request)
        try:
            given = msgspec.convert(parse_object(await _read_whole_body(request), "the body"), _CallRequestBody)
        except msgspec.ValidationError as error:
            raise CruxError(f"the body must be {{server, tool, arguments}}: {error}") from None
        if given.repeats and not (given.server or given.tool):
            await self._site.notice_edits()
            original, target, repeatable = await self._site.read(partial(find_call_to_repeat, span=given.repeats))
            arguments = repeatable.completed(given.arguments, given_by="`arguments`")
            call = CallRequest(target.server, target.tool, arguments, (original.run.id, original.span_id))
        elif given.server and given.tool and not given.repeats:
            call = CallRequest(given.server, given.tool, given.arguments or {})
        else:
            raise CruxError("give either server and tool, or from")
        return json_response(await self._call_once(given.id, call, can_ask=False))

    async def _check_arguments(self, request: Request) -> Response:
        """This reads the Catalog and reaches no server, so it needs no token."""
        given = await _read_form(request)
        target = CallTarget(given.get("server", ""), given.get("tool", ""))
        checked = await self._site.read(partial(check_arguments, target=target, text=given.get("arguments", "")))
        return json_response(checked)

    async def _show_progress(self, request: Request) -> Response:
        require_launch_token(request)
        call = self._calls_under_way.get(request.path_params["id"])
        return json_response(call.progress) if call else Response(status_code=204)

    async def _control_call(self, request: Request) -> Response:
        require_launch_token(request)
        id = request.path_params["id"]
        action = request.path_params["action"]
        call = self._calls_under_way.get(id)
        if action not in ("cancel", "approve", "deny"):
            raise NotFound("a call can be told to cancel, approve or deny")
        if call is None and action == "cancel":
            # The cancellation may have overtaken its call, which must then not be made.
            self._mark_id_used(id)
        elif call is None:
            raise NotFound("no call with that id is under way")
        elif action == "cancel":
            call.cancel()
        else:
            call.answer(is_approved=action == "approve")
        return Response(status_code=204)


class _LiveCall:
    """A call that is under way, which a page can watch, approve or cancel."""

    def __init__(self, site: Site, request: CallRequest, *, can_ask: bool) -> None:
        self.progress = _CallProgress()
        self._site = site
        self._request = request
        self._can_ask = can_ask
        self._approval: asyncio.Future[bool] | None = None
        self._cancellable_task: asyncio.Task[Any] | None = None
        self._is_cancelled = False
        self.task = asyncio.create_task(self._call_and_record())

    def cancel(self) -> None:
        if self._cancellable_task and not self._is_cancelled:
            self._cancellable_task.cancel()
        self._is_cancelled = True

    def answer(self, *, is_approved: bool) -> None:
        if self._approval is None or self._approval.done():
            raise CruxError("that call is not waiting for approval")
        self._approval.set_result(is_approved)

    async def _ask_for_approval(self, request: "ApprovalRequest") -> "Approval":
        arguments = visible(msgspec.json.format(msgspec.json.encode(request.arguments)).decode())
        self._approval = asyncio.get_running_loop().create_future()
        self.progress.question = _ApprovalQuestion(
            one_line(request.server), one_line(request.tool), request.reason, arguments
        )
        try:
            async with asyncio.timeout(max(request.expires_at - time.time(), 0)):
                return request.approve() if await self._approval else request.deny()
        except TimeoutError:
            return request.deny("Nobody answered in time.")
        finally:
            self.progress.question = None

    async def _note_progress(self, done: float, total: float | None, message: str | None) -> None:
        self.progress.done = done
        self.progress.total = total
        self.progress.message = one_line(message[:300]) if message else None

    async def _call_and_record(self) -> CallOutcome:
        site = self._site
        request = self._request
        await import_in_thread(
            "crux_local.runtime.validation", "crux_local.gateway.by_hand", "crux_local.ingest.recorder"
        )
        from crux_local.gateway.by_hand import call_by_hand
        from crux_local.ingest.recorder import Recorder

        await asyncio.to_thread(site.project.read_again)
        config = site.project.config
        if site.project.config_problem:
            # Its last good reading may lack a rule that the broken edit was meant to add.
            raise CruxError(f"nothing is called while the config cannot be read: {site.project.config_problem}")
        if config is None or request.server not in {*site.project.servers, *(each.id for each in config.skipped)}:
            raise NotFound(f"{request.server!r} is not a server in the config")
        if self._is_cancelled:
            return CallOutcome(request.server, request.tool, "cancelled", result=None, diagnosis=None)

        recorder = Recorder(site.pipeline)
        not_recorded = None
        calling = call_by_hand(
            request,
            config=config,
            database=site.path,
            provider=recorder.provider,
            capture=site.pipeline.privacy.capture,
            ask=self._ask_for_approval if self._can_ask else None,
            on_progress=self._note_progress,
        )
        try:
            # Only the call itself can be cancelled, and not the recording of it.
            self._cancellable_task = asyncio.current_task()
            answer = await calling
        finally:
            self._cancellable_task = None
            try:
                await asyncio.to_thread(recorder.close)
            except CruxError as error:
                not_recorded = str(error)
        outcome = CallOutcome.from_answer(request, answer)
        outcome.not_recorded = not_recorded
        if not_recorded is None:
            await site.read(partial(outcome.add_stored_facts, run_id=answer.run_id))
        return outcome


async def _read_whole_body(request: Request) -> bytes:
    try:
        async with read_body(request) as body:
            return body
    except RefusedRequest as refused:
        raise CruxError(refused.reason) from None


async def _read_form(request: Request) -> dict[str, str]:
    try:
        return dict(parse_qsl((await _read_whole_body(request)).decode(), errors="strict"))
    except UnicodeError:
        raise CruxError("the form must be sent as UTF-8") from None


def _make_form(given: Mapping[str, str], reader: Reader) -> CallForm:
    if given.get("span"):
        return repeat_form(reader, given["span"], given.get("run", ""))
    return call_form(reader, CallTarget(given.get("server", ""), given.get("tool", "")))
