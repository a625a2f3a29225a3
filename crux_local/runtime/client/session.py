"""An MCP session in either protocol era. It gives replies as the server sent them, and raises only `Failure`."""

import asyncio
import itertools
import math
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import anyio
import msgspec

from crux_local import limits
from crux_local.runs.advice import PAGINATION_LOOP
from crux_local.runtime import protocol
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.client import negotiation
from crux_local.runtime.client.channel import RequestId, ServerChannel
from crux_local.runtime.client.negotiation import ProbeIgnored, ServerIdentity
from crux_local.runtime.client.rpc_failures import (
    SessionForgotten,
    diagnose_rpc_error,
    malformed_reply,
    message_too_deep,
)
from crux_local.runtime.client.stdio import StdioChannel
from crux_local.runtime.failure import Failure, too_large
from crux_local.runtime.protocol import MODERN_PROTOCOL_VERSIONS, Json, OnProgress, Relay, RpcError, as_object
from crux_local.runtime.transports import Fixture, Http, Stdio, Transport

_PROBE_SECS = 1.5
# How long connecting waits for a subscription to be acknowledged, and how long before it is asked for again.
_ACKNOWLEDGE_SECS = 0.2
_RESUBSCRIBE_SECS = 5
_WRONG_TRANSPORT = ("not_mcp", "bad_request", "not_found")
# The destinations of servers that exit or fall silent at `server/discover`. A process finds that out once for each.
_cannot_take_probe: set[str] = set()


class McpSession:
    def __init__(
        self,
        transport: Transport,
        shown: Transport,
        on_tools_changed: Callable[[], None] | None,
        relay: Relay | None = None,
    ):
        """`shown` is the transport as its config has it, with references unexpanded. Messages name that one."""
        self.channel = _create_channel(transport, shown)
        self.server = ServerIdentity()
        # Whether the server has said that it no longer knows this session.
        self.is_forgotten = False
        self._transport = transport
        self._shown = shown
        self._on_tools_changed = on_tools_changed
        self._relay = relay
        self._client = relay.client if relay else protocol.own_client()
        self._subscription: _ToolChangeSubscription | None = None

    @property
    def capabilities(self) -> Json:
        return self.server.capabilities

    @property
    def instructions(self) -> object:
        return self.server.instructions

    @property
    def is_modern(self) -> bool:
        return self.server.protocol_version in MODERN_PROTOCOL_VERSIONS

    @property
    def runs_calls_as_tasks(self) -> bool:
        """In the newer era, tasks are an extension that Crux does not speak."""
        match self.capabilities:
            case {"tasks": {"requests": {"tools": {"call": dict()}}}}:
                return not self.is_modern
        return False

    async def open(self, timeout_secs: float | None = None) -> None:
        """The caller enforces `timeout_secs`. It is given so that a probe leaves time for the handshake."""
        probe_secs = min(_PROBE_SECS, timeout_secs / 4) if timeout_secs else _PROBE_SECS
        try:
            self.server = await self._negotiate_on_either_transport(probe_secs)
        except Failure as failure:
            self.channel.fail(failure)
            raise
        announces_changes = as_object(self.capabilities.get("tools")).get("listChanged")
        if self.is_modern and self._on_tools_changed and announces_changes:
            self._subscription = _ToolChangeSubscription(self, self._on_tools_changed)
            await self._subscription.start()

    async def close(self) -> None:
        await self.channel.close()

    async def _negotiate_on_either_transport(self, probe_secs: float) -> ServerIdentity:
        try:
            return await self._negotiate(probe_secs)
        except Failure as failure:
            other = _other_http_transport(self._transport, failure)
            if other is None:
                raise
            self._transport = other
            await self._replace_channel()
            try:
                return await self._negotiate(probe_secs)
            except Failure as second_failure:
                raise (failure if second_failure.cause in _WRONG_TRANSPORT else second_failure) from None

    async def _negotiate(self, probe_secs: float) -> ServerIdentity:
        await self.channel.open(self._answer_request, self._take_notification)
        destination = repr(self._transport.destination())
        wants_newer_era = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
        if not wants_newer_era or not self.channel.can_be_probed or destination in _cannot_take_probe:
            return await negotiation.handshake(self.channel, self._client)
        try:
            server = await negotiation.probe(self.channel, self._client, probe_secs)
        except Failure as failure:
            # A child that ended without reading the probe would have ended anyway.
            died_of_probe = failure.cause == "process_exited" and not self.channel.has_unread_input()
            if not (died_of_probe or isinstance(failure, ProbeIgnored)):
                raise
        else:
            return server or await negotiation.handshake(self.channel, self._client)

        await self._replace_channel()
        started = time.monotonic()
        await self.channel.open(self._answer_request, self._take_notification)
        server = await negotiation.handshake(self.channel, self._client)
        # A host that is as slow to answer the handshake may have been waking up, and have nothing against the probe.
        if isinstance(self.channel, StdioChannel) or time.monotonic() - started < probe_secs:
            _cannot_take_probe.add(destination)
        return server

    async def _replace_channel(self) -> None:
        await run_to_completion(self.channel.close())
        self.channel = _create_channel(self._transport, self._shown)

    async def _answer_request(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        if self._relay is None:
            raise RpcError(protocol.METHOD_NOT_FOUND, "Method not found", method)
        return await self._relay.answer(method, params)

    def _take_notification(self, method: str, params: Json) -> None:
        if method == "notifications/tools/list_changed" and self._on_tools_changed:
            self._on_tools_changed()
        if self._subscription:
            self._subscription.take_notification(method, params)
        if self._relay:
            self._relay.take_notification(method, params)

    async def notify(self, method: str, params: Json) -> None:
        await self.channel.notify(method, params)

    async def request(
        self,
        method: str,
        params: Json,
        *,
        request_id: RequestId | None = None,
        on_progress: OnProgress | None = None,
        input_schema: Any = None,
    ) -> Json:
        """Cancelling this tells the server to stop."""
        version = self.server.protocol_version
        if version in MODERN_PROTOCOL_VERSIONS:
            params = params | {"_meta": params.get("_meta", {}) | self._client.as_meta(version)}
        if self.channel.failure:
            raise self.channel.failure.before_sending()
        try:
            return await self.channel.request(
                method, params, request_id=request_id, on_progress=on_progress, input_schema=input_schema
            )
        except RpcError as error:
            raise diagnose_rpc_error(error, method) from None
        except SessionForgotten as failure:
            self.is_forgotten = True
            if self._relay:  # The gateway connects again, and restores what its client had set up.
                self.channel.fail(failure.for_other_requests())
            raise

    async def call_tool(self, tool: Json, params: Json, on_progress: OnProgress | None = None) -> Json:
        """`tool` is the tool as the server listed it, and `params` has all but its name."""
        params = {"name": tool["name"], **params}
        return await self.request("tools/call", params, on_progress=on_progress, input_schema=tool["inputSchema"])

    async def tool_pages(self) -> AsyncIterator[list[Json]]:
        cursors: list[Any] = []
        earlier_tools: list[Any] = []
        total_bytes = 0
        while len(cursors) < limits.LISTING_PAGES:
            try:
                page = await self.request("tools/list", {"cursor": cursors[-1]} if cursors else {})
            except Failure as failure:
                is_unknown_method = failure.evidence.get("rpc_code") == protocol.METHOD_NOT_FOUND
                if is_unknown_method and not cursors and "tools" not in self.capabilities:
                    return  # The server has only prompts or resources.
                raise
            tools = page.get("tools")
            cursor = page.get("nextCursor")
            if not isinstance(tools, list):
                raise malformed_reply("tools/list")
            # A gateway must serve what its client could have listed. Anyone else is told of the faulty paging.
            if self._relay and cursors and protocol.is_past_last_page(cursors[-1], tools, earlier_tools):
                return
            earlier_tools += tools
            # The transport has already limited the size of a single page.
            if cursors or cursor is not None:
                total_bytes += _size_in_bytes(page)
            _check_listing_limits(len(earlier_tools), total_bytes)
            yield [as_object(tool) for tool in tools]
            if cursor is None:
                return
            if cursor in cursors:
                summary = f"page {len(cursors) + 1} of the list repeats a cursor"
                raise Failure.from_advice(PAGINATION_LOOP.with_summary(summary))
            cursors.append(cursor)
        summary = f"the list runs past the limit of {limits.LISTING_PAGES} pages"
        raise Failure.from_advice(PAGINATION_LOOP.with_summary(summary))

    def find_header_error(self, input_schema: Any) -> str | None:
        """Says what is wrong with a tool's `x-mcp-header`. The newer era has a client leave such a tool out."""
        if not self.is_modern or b'"x-mcp-header"' not in msgspec.json.encode(input_schema):
            return None
        from mcp.shared.inbound import find_invalid_x_mcp_header  # Few schemas are worth the wait for the SDK.

        return find_invalid_x_mcp_header(input_schema)


class _ToolChangeSubscription:
    """Keeps asking a server of the newer era to announce changes of its tools, which it does only on request."""

    def __init__(self, session: McpSession, on_tools_changed: Callable[[], None]):
        self._session = session
        self._on_tools_changed = on_tools_changed
        self._request_id = ""
        self._request_scope = anyio.CancelScope()
        self._started = asyncio.Event()

    async def start(self) -> None:
        self._session.channel.start_task(self._keep_subscribed())
        # Some servers never acknowledge the subscription, which is no reason to hold up the connection.
        with anyio.move_on_after(_ACKNOWLEDGE_SECS):
            await self._started.wait()
        self._started.set()

    async def _keep_subscribed(self) -> None:
        params = {"notifications": {"toolsListChanged": True}}
        for attempt in itertools.count(1):
            self._request_id = f"listen-{attempt}"
            self._request_scope = anyio.move_on_after(_RESUBSCRIBE_SECS)
            # The reply comes only when the subscription ends.
            with self._request_scope, suppress(Failure):
                await self._session.request("subscriptions/listen", params, request_id=self._request_id)
            self._started.set()
            await anyio.sleep(_RESUBSCRIBE_SECS)

    def take_notification(self, method: str, params: Json) -> None:
        if method == "notifications/cancelled" and params.get("requestId") == self._request_id:
            self._request_scope.cancel()
        elif method == "notifications/subscriptions/acknowledged":
            if as_object(params.get("_meta")).get(protocol.SUBSCRIPTION_ID_META_KEY) != self._request_id:
                return
            self._request_scope.deadline = math.inf
            # The tools may have been listed by now, and a server does not repeat the changes that we missed.
            if self._started.is_set():
                self._on_tools_changed()
            self._started.set()


async def prepare_channel(transport: Transport, shown: Transport) -> None:
    """Does the slow work that comes before a session and is not the server's. Raises `Failure`.

    It works in a thread, so that the connections to other servers go on meanwhile, and are timed rightly.
    """
    if isinstance(transport, Http):
        await asyncio.to_thread(_prepare_http_channel, transport, shown.facts()["endpoint"])
    elif sys.platform == "win32":
        await asyncio.to_thread(import_module, "crux_local.runtime.client.sdk_channels")


def _prepare_http_channel(transport: Http, endpoint: str) -> None:
    from crux_local.runtime.client import http_settings

    http_settings.check_settings(transport)
    if "mcp" not in sys.modules:
        # A server on this machine that is not running is a common failure, and need not wait for the SDK.
        http_settings.check_local_port(transport, endpoint)
    import_module("crux_local.runtime.client.http")


def _create_channel(transport: Transport, shown: Transport) -> ServerChannel:
    """The modules that need the SDK are imported only for the transports that use them."""
    if isinstance(transport, Http):
        from crux_local.runtime.client.http import HttpChannel

        return HttpChannel(transport, shown.facts()["endpoint"])
    server = transport.server if isinstance(transport, Fixture) else transport
    if isinstance(server, Stdio) and sys.platform != "win32":
        return StdioChannel(server, shown.facts()["executable"])
    from crux_local.runtime.client.sdk_channels import InProcessChannel, WindowsStdioChannel

    return WindowsStdioChannel(server) if isinstance(server, Stdio) else InProcessChannel(server)


def _other_http_transport(transport: Transport, failure: Failure) -> Http | None:
    """The HTTP transport to try next, for a server whose own client would try both."""
    if not isinstance(transport, Http) or not transport.tries_both_kinds:
        return None
    if transport.kind == "sse":
        return replace(transport, kind="streamable-http") if failure.cause in _WRONG_TRANSPORT else None
    return replace(transport, kind="sse") if failure.cause == "legacy_sse" else None


def _size_in_bytes(page: Json) -> int:
    try:
        return len(msgspec.json.encode(page))
    except RecursionError:
        raise message_too_deep() from None


def _check_listing_limits(tool_count: int, total_bytes: int) -> None:
    if tool_count > limits.LISTING_TOOLS:
        raise too_large(f"it lists more than the limit of {limits.LISTING_TOOLS:,} tools")
    if total_bytes > limits.MCP_MESSAGE_BYTES:
        raise too_large(f"its pages add up to over the limit of {limits.MCP_MESSAGE_BYTES // limits.MIB} MiB")
