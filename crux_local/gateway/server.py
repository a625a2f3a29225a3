"""The MCP server that clients see. The SDK speaks the protocol, in both eras."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel.server import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from crux_local.gateway import approvals, bridge, eras
from crux_local.gateway.calls import Caller, Calls
from crux_local.gateway.offer import Offer
from crux_local.gateway.refusals import PLAN_MODE
from crux_local.privacy.inert import one_line
from crux_local.privacy.secrets import scrub
from crux_local.runtime.approval import ApprovalRequired
from crux_local.runtime.failure import Failure

Request = ServerRequestContext[Any, Any]


async def _no_tools(_request: Request, _params: object) -> types.ListToolsResult:
    return types.ListToolsResult(tools=[])


async def _no_content(_request: Request, _params: object) -> types.CallToolResult:
    return types.CallToolResult(content=[])


class GatewayServer(Server[Any]):
    """The SDK drops the fields of a handler's result that it does not know, but leaves a middleware's alone.

    So the handlers give empty results, for which the SDK checks the request and makes the era's envelope,
    and `_fill` puts the content in.
    """

    def __init__(self, offer: Offer, calls: Calls, approval_secs: float):
        self._bus = InMemorySubscriptionBus()
        super().__init__(
            "crux-gateway",
            version=version("crux-local"),
            instructions=PLAN_MODE if offer.plan else None,
            lifespan=self._publishing_changes,
            get_tool_input_schema=self._input_schema,
            on_list_tools=_no_tools,
            on_call_tool=_no_content,
            on_subscriptions_listen=ListenHandler(self._bus),
        )
        self.middleware = [self._fill]
        self.add_notification_handler("notifications/initialized", types.NotificationParams, self._notify_of_changes)
        # What the latest client calls itself.
        self.client: str | None = None
        self._claimed_name: str | None = None
        self._offer, self._calls, self._approval_secs = offer, calls, approval_secs

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))

    @asynccontextmanager
    async def _publishing_changes(self, _server: object) -> AsyncIterator[None]:
        """For the newer era, whose clients subscribe."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._offer.announce_changes, partial(self._bus.publish, ToolsListChanged()))
            yield
            tasks.cancel_scope.cancel()

    async def _notify_of_changes(self, request: Request, _params: object) -> None:
        """For a client of the older era. The SDK cancels this when that client's session ends."""
        await self._offer.announce_changes(request.session.send_tool_list_changed)

    def _input_schema(self, name: str) -> dict[str, Any] | None:
        tool = None if name in self._offer.deferred else self._offer.tools.get(name)
        return tool.input_schema if tool else None

    def _note_client(self, request: Request) -> None:
        if (hello := request.session.client_params) and hello.client_info.name != self._claimed_name:
            self._claimed_name = hello.client_info.name
            self.client = one_line(scrub(self._claimed_name[:256]))[:64]
            self._offer.pulse.fire()

    async def _fill(self, ctx: Request, call_next: CallNext) -> HandlerResult:
        self._note_client(ctx)
        envelope = await call_next(ctx)
        if not isinstance(envelope, dict):  # a notification
            return envelope
        modern = ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        if ctx.method == "tools/list":
            return envelope | {"tools": [eras.tool_for(tool, modern) for tool in await self._offer.listing()]}
        return await self._call(ctx, envelope, modern) if ctx.method == "tools/call" else envelope

    async def _call(self, request: Request, envelope: dict[str, Any], modern: bool) -> dict[str, Any]:
        params, caller = request.params or {}, self._caller(request, modern)
        name, sent = _unwrapped(params["name"], params.get("arguments") or {})
        if name in bridge.INPUTS:
            return eras.result_for((await self._calls.use_bridge(name, sent, caller)).raw, envelope, modern)
        answer, arguments = (modern and approvals.answer_in(params, sent)) or (None, sent)
        try:
            result = await self._calls.call(name, arguments, caller, answer)
        except ApprovalRequired as required:
            return {"_meta": envelope["_meta"]} | approvals.input_required(required.request, sent)
        return eras.result_for(result.raw, envelope, modern)

    def _caller(self, request: Request, modern: bool) -> Caller:
        session, meta = request.session, (request.params or {}).get("_meta") or {}
        parent = meta.get("traceparent")
        return Caller(
            name=self.client if session.client_params else None,
            trace=TraceContextTextMapPropagator().extract({"traceparent": parent}) if isinstance(parent, str) else None,
            on_progress=session.report_progress if meta.get("progressToken") is not None else None,
            used_bridge=(request.params or {}).get("name") == bridge.INVOKE,
            can_ask=approvals.can_ask(session),
            ask=None if modern else partial(approvals.ask, session, request.request_id, seconds=self._approval_secs),
        )


def _unwrapped(name: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The call inside a sound `invoke_tool`, so that everything after this sees the real name."""
    if name == bridge.INVOKE:
        with suppress(Failure):
            inner = bridge.checked(name, arguments)
            return inner["name"], inner.get("args", {})
    return name, arguments
