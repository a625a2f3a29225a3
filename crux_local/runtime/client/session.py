"""An MCP session in either protocol era, giving replies as the server sent them. It raises only `Failure`."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
import msgspec
from mcp.client.session import ClientSession, IncomingMessage
from mcp.client.subscriptions import SubscriptionLost, listen
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from crux_local import limits
from crux_local.runs.advice import PAGINATION_LOOP
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.client.channel import InProcessChannel, ServerChannel, message_too_deep
from crux_local.runtime.client.dispatcher import Dispatcher
from crux_local.runtime.client.http import HttpChannel, RequestFailed
from crux_local.runtime.client.http_failures import SessionForgotten
from crux_local.runtime.client.negotiation import Agreement, Negotiation, ProbeIgnored, as_object, envelope
from crux_local.runtime.client.rpc_failures import explained, malformed
from crux_local.runtime.client.stdio import StdioChannel
from crux_local.runtime.failure import Failure, too_large
from crux_local.runtime.protocol import ClientIdentity, Json, Relay
from crux_local.runtime.selection import RawTool
from crux_local.runtime.transports import Fixture, Http, Stdio, Transport

CLOSE_SECS = 5
_PROBE_SECS = 1.5
_ACKNOWLEDGE_SECS = 0.2
_WRONG_TRANSPORT = ("not_mcp", "bad_request", "not_found")
OWN_CLIENT = ClientIdentity(MODERN_PROTOCOL_VERSIONS[-1], {"name": "crux-local", "version": version("crux-local")})
# The destinations of servers that exit or fall silent at `server/discover`. A process finds that out once for each.
_hurt_by_probe: set[str] = set()

# The SDK logs reply bodies. Without a handler, Python would print them to the terminal.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


def _channel(transport: Transport, shown: Transport) -> ServerChannel:
    if isinstance(transport, Http):
        return HttpChannel(transport, shown.facts()["endpoint"])
    server = transport.server if isinstance(transport, Fixture) else transport
    return StdioChannel(server, shown.facts()["executable"]) if isinstance(server, Stdio) else InProcessChannel(server)


def _other_transport(transport: Transport, failure: Failure) -> Http | None:
    """The HTTP transport to try next, for a server whose own client would try both."""
    if not isinstance(transport, Http) or not transport.tries_both_kinds:
        return None
    if transport.kind == "sse":
        return replace(transport, kind="streamable-http") if failure.cause in _WRONG_TRANSPORT else None
    return replace(transport, kind="sse") if failure.cause == "legacy_sse" else None


def _bytes_in(page: dict[str, Any]) -> int:
    try:
        return len(msgspec.json.encode(page))
    except RecursionError:
        raise message_too_deep() from None


class McpSession:
    """The SDK's task groups live in a task of their own, so that they never wrap the application's code."""

    def __init__(
        self,
        transport: Transport,
        shown: Transport,
        on_tools_changed: Callable[[], None] | None,
        relay: Relay | None = None,
    ):
        self.channel = _channel(transport, shown)
        self._transport, self._shown = transport, shown
        # Whether the server has said that it no longer knows this session.
        self.is_forgotten = False
        self._agreement = Agreement()
        self._relay = relay
        self._client = relay.client if relay else OWN_CLIENT
        self._on_tools_changed = on_tools_changed
        # How long the probe may go unanswered. None once it is answered, or if there is to be none.
        self._probe_secs: float | None = None

    @property
    def protocol_version(self) -> str | None:
        return self._agreement.protocol_version

    @property
    def server_info(self) -> Json:
        return self._agreement.server_info

    @property
    def capabilities(self) -> Json:
        return self._agreement.capabilities

    @property
    def instructions(self) -> object:
        return self._agreement.instructions

    @property
    def is_modern(self) -> bool:
        return self.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def open(self, timeout_secs: float | None = None) -> None:
        """The caller enforces `timeout_secs`. It is given so that a probe leaves time for the handshake."""
        probe_secs = min(_PROBE_SECS, timeout_secs / 4) if timeout_secs else _PROBE_SECS
        try:
            await self._open_in_either_era(probe_secs)
        except Failure as failure:
            other = _other_transport(self._transport, failure)
            if other is None:
                raise
            self._transport = other
            await self._replace_channel()
            try:
                await self._open_in_either_era(probe_secs)
            except Failure as second:
                raise (failure if second.cause in _WRONG_TRANSPORT else second) from None

    async def _open_in_either_era(self, probe_secs: float) -> None:
        destination = repr(self._transport.destination())
        self._probe_secs = probe_secs if self._can_probe() and destination not in _hurt_by_probe else None
        try:
            await self._start()
            return
        except Failure as failure:
            is_silent = isinstance(failure, ProbeIgnored)
            # A child that ended without reading the probe would have ended anyway.
            died_of_it = self._probe_secs and failure.cause == "process_exited" and not self.channel.has_unread_input()
            if not (is_silent or died_of_it):
                raise
        await self._replace_channel()
        self._probe_secs = None
        started = time.monotonic()
        await self._start()
        # A host that is as slow to answer the handshake may have been waking up, and have nothing against the probe.
        if isinstance(self.channel, StdioChannel) or time.monotonic() - started < probe_secs:
            _hurt_by_probe.add(destination)

    def _can_probe(self) -> bool:
        if self._client.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return False
        # On Windows the SDK runs the child, and does not say whether it has started or why it ended.
        return self._transport.kind != "sse" and not (
            sys.platform == "win32" and isinstance(self.channel, StdioChannel)
        )

    async def _start(self) -> None:
        self._scope = anyio.CancelScope()
        self._started = asyncio.Event()
        self._holder = asyncio.create_task(self._hold(), name="crux connection")
        await self._started.wait()
        if self.channel.failure and self.protocol_version is None:
            raise self.channel.failure

    async def _replace_channel(self) -> None:
        await run_to_completion(self.close())
        self.channel = _channel(self._transport, self._shown)

    async def close(self) -> None:
        if not self._started.is_set():
            self._scope.cancel()
        self._scope.deadline = anyio.current_time() + CLOSE_SECS
        self.channel.ended.set()
        await self._holder

    async def ended(self) -> Failure:
        await self.channel.ended.wait()
        return self.channel.failure or explained(ConnectionClosedError(types.CONNECTION_CLOSED, ""), "")

    async def _hold(self) -> None:
        try:
            with self._scope:
                async with self.channel.streams() as streams:
                    self._dispatcher = Dispatcher(*streams)
                    self._dispatcher.on_end = self.channel.ended.set
                    self._dispatcher.relay = self._relay
                    client = ClientSession(
                        dispatcher=self._dispatcher,
                        message_handler=self._notice,
                        client_info=types.Implementation.model_validate(OWN_CLIENT.info),
                    )
                    async with client, anyio.create_task_group() as tasks:
                        tasks.start_soon(self._begin, client)
                        await self.channel.ended.wait()
                        tasks.cancel_scope.cancel()
        except Exception as error:
            self.channel.fail(explained(error, "initialize"))
        finally:
            if not self._started.is_set():
                self.channel.ended.set()
                self.channel.failure = await self.ended()
                self._started.set()

    async def _begin(self, client: ClientSession) -> None:
        try:
            await self._negotiate(client)
        except Exception as error:
            self.channel.fail(explained(error, "initialize"))
            return
        if self.is_modern and self._on_tools_changed:
            # Some servers never acknowledge the subscription, which is no reason to hold up the connection.
            asyncio.get_running_loop().call_later(_ACKNOWLEDGE_SECS, self._started.set)
            await self._listen(client)
        self._started.set()

    async def _negotiate(self, client: ClientSession) -> None:
        negotiation = Negotiation(self._client, self.channel, self._dispatcher, client)
        agreement = await negotiation.probe(self._probe_secs) if self._probe_secs else None
        self._probe_secs = None
        self._agreement = agreement or await negotiation.handshake()

    async def _notice(self, message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification) and self._on_tools_changed:
            self._on_tools_changed()

    async def _listen(self, client: ClientSession) -> None:
        """Ask for change notices, which the newer era sends only on request. They reach `_notice`."""
        while self._on_tools_changed and as_object(self.capabilities.get("tools")).get("listChanged"):
            with suppress(Exception, SubscriptionLost), anyio.move_on_after(CLOSE_SECS) as until_accepted:
                async with listen(client, tools_list_changed=True) as notices:
                    until_accepted.deadline = float("inf")
                    if self._started.is_set():  # The tools may have been listed, and there is no replay of changes.
                        self._on_tools_changed()
                    self._started.set()
                    async for _ in notices:
                        pass
            self._started.set()
            await anyio.sleep(CLOSE_SECS)

    async def notify(self, method: str, params: Json) -> None:
        assert self.protocol_version is not None
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.protocol_version}
        await self._dispatcher.notify(method, params or None, {"headers": headers})

    async def request(self, method: str, params: Json) -> Json:
        """Any request but a tool call. Cancelling this tells the server to stop."""
        name = params.get(inbound.NAME_BEARING_METHODS.get(method, "taskId"))
        if self.is_modern and isinstance(name, str):
            return await self._request(
                method, params, {"headers": {inbound.MCP_NAME_HEADER: inbound.encode_header_value(name)}}
            )
        return await self._request(method, params, {})

    async def _request(self, method: str, params: dict[str, Any], options: CallOptions) -> dict[str, Any]:
        """Sent past `ClientSession`, which would refuse a whole reply for one flaw and drop unknown fields."""
        assert self.protocol_version is not None
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.protocol_version, **options.get("headers", {})}
        if self.is_modern:
            headers[inbound.MCP_METHOD_HEADER] = method
            params = params | {"_meta": params.get("_meta", {}) | envelope(self._client, self.protocol_version)}
        if self.channel.failure:
            raise self.channel.failure.before_sending()
        try:
            return await self._dispatcher.send_raw_request(method, params, {**options, "headers": headers})
        except RequestFailed as refused:
            if isinstance(refused.failure, SessionForgotten):
                self.is_forgotten = True
                if self._relay:  # Its owner connects again, and restores what its client had set up.
                    self.channel.fail(refused.failure.for_other_requests())
            raise refused.failure from None
        except Exception as error:
            raise self.channel.failure or explained(error, method) from None

    async def tool_pages(self) -> AsyncIterator[list[RawTool]]:
        cursors: list[Any] = []
        count = size = 0
        fix = PAGINATION_LOOP.fix
        while len(cursors) < limits.LISTING_PAGES:
            try:
                page = await self._request("tools/list", {"cursor": cursors[-1]} if cursors else {}, {})
            except Failure as failure:
                unknown_method = failure.evidence.get("rpc_code") == types.METHOD_NOT_FOUND
                if unknown_method and not cursors and "tools" not in self.capabilities:
                    return  # it offers only prompts or resources
                raise
            if not isinstance(tools := page.get("tools"), list):
                raise malformed("the reply to tools/list")
            if (count := count + len(tools)) > limits.LISTING_TOOLS:
                raise too_large(f"it lists more than the limit of {limits.LISTING_TOOLS:,} tools")
            is_paged = (cursor := page.get("nextCursor")) is not None or cursors
            if is_paged and (size := size + _bytes_in(page)) > limits.MCP_MESSAGE_BYTES:
                raise too_large(f"its pages add up to over the limit of {limits.MCP_MESSAGE_BYTES // limits.MIB} MiB")
            yield [as_object(tool) for tool in tools]
            if cursor is None:
                return
            if cursor in cursors:
                raise Failure("pagination_loop", f"page {len(cursors) + 1} of the list repeats a cursor", fix)
            cursors.append(cursor)
        raise Failure("pagination_loop", f"the list runs past the limit of {limits.LISTING_PAGES} pages", fix)

    def schema_flaw(self, input_schema: Any) -> str | None:
        """A reason for which this protocol era requires clients to drop a tool."""
        return inbound.find_invalid_x_mcp_header(input_schema) if self.is_modern else None

    @property
    def runs_calls_as_tasks(self) -> bool:
        """In the newer era, tasks are an extension that Crux does not speak."""
        match self.capabilities:
            case {"tasks": {"requests": {"tools": {"call": dict()}}}}:
                return not self.is_modern
        return False

    async def call_tool(self, tool: RawTool, params: Json, on_progress: Any = None) -> Json:
        """`params` has all but the tool's name. Cancelling this tells the server to stop."""
        arguments = params.get("arguments", {})
        options: CallOptions = {"on_progress": on_progress} if on_progress else {}
        if self.is_modern and isinstance(self.channel, HttpChannel):
            mirrored = inbound.mcp_param_headers(inbound.x_mcp_header_map(tool["inputSchema"]), arguments)
            options["headers"] = {inbound.MCP_NAME_HEADER: inbound.encode_header_value(tool["name"]), **mirrored}
        return await self._request("tools/call", {"name": tool["name"], **params}, options)
