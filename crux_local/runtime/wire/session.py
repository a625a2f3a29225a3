"""An MCP session in either protocol era, giving replies as the server sent them. It raises only `Failure`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
import msgspec
from mcp.client.session import ClientSession, IncomingMessage
from mcp.client.subscriptions import SubscriptionLost, listen
from mcp.shared import inbound
from mcp.shared._otel import SendSpan
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS
from opentelemetry.trace import INVALID_SPAN
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from crux_local import limits
from crux_local.runtime.failure import Failure, too_large
from crux_local.runtime.relay import Client, Json, Relay, RpcError
from crux_local.runtime.selection import RawTool
from crux_local.runtime.transports import Fixture, Http, Stdio, Transport
from crux_local.runtime.wire.channel import Channel, InProcess, message_too_deep
from crux_local.runtime.wire.child import Child
from crux_local.runtime.wire.http import Remote
from crux_local.runtime.wire.rpc_failures import explained, malformed, protocol_mismatch

CLOSE_SECS = 5
_PROBE_SECS = 5
OWN_CLIENT = Client(LATEST_HANDSHAKE_VERSION, {"name": "crux-local", "version": version("crux-local")})
# The TypeScript client also accepts this draft, so servers that answer with it are still about.
_HANDSHAKE_VERSIONS = ("2024-10-07", *HANDSHAKE_PROTOCOL_VERSIONS)

# The SDK logs reply bodies. Without a handler, Python would print them to the terminal.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


def _with_trace_context(params: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A server that is traced would otherwise start a trace, and so a run, for each message that it gets."""
    # Not the global propagator, which would also hand the application's baggage to the server.
    context: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(context)
    if not context:
        return params
    params = params or {}
    return {**params, "_meta": context | params.get("_meta", {})}


class _Untraced(JSONRPCDispatcher[Any]):
    """The SDK's own spans repeat ours and carry a server's error text, so it is given a span that is not kept."""

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None, **more: Any
    ) -> dict[str, Any]:
        quiet: CallOptions = {**(opts or {}), "_span": SendSpan(INVALID_SPAN)}
        return await super().send_raw_request(method, _with_trace_context(params), quiet, **more)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None, **more: Any
    ) -> None:
        await super().notify(method, _with_trace_context(params), opts, **more)

    on_end: Callable[[], None]
    relay: Relay | None = None

    async def run(self, *handlers: Any, **options: Any) -> None:
        if self.relay:
            handlers = _relayed(self.relay, *handlers)
        try:
            await super().run(*handlers, **options)
        finally:
            self.on_end()


def _relayed(relay: Relay, _own_answer: Any, own_notice: Any, own_intercept: Any) -> tuple[Any, ...]:
    """The dispatcher's handlers, with the server's requests and notifications going to the relay as they were sent."""

    async def answer(_context: object, method: str, params: Mapping[str, Any] | None) -> Json:
        if method == "ping":
            return {}
        try:
            return await relay.answer(method, dict(params or {}))
        except RpcError as error:
            raise MCPError(error.code, error.message, error.data) from None

    def intercept(method: str, params: Mapping[str, Any] | None) -> bool:
        relay.take_notification(method, dict(params or {}))
        return bool(own_intercept(method, params))

    return answer, own_notice, intercept


def _channel(transport: Transport, shown: Transport) -> Channel:
    if isinstance(transport, Http):
        return Remote(transport, shown.facts()["endpoint"])
    server = transport.server if isinstance(transport, Fixture) else transport
    return Child(server, shown.facts()["executable"]) if isinstance(server, Stdio) else InProcess(server)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _bytes_in(page: dict[str, Any]) -> int:
    try:
        return len(msgspec.json.encode(page))
    except RecursionError:
        raise message_too_deep() from None


class Session:
    """The SDK's task groups live in a task of their own, so that they never wrap the application's code."""

    def __init__(
        self,
        transport: Transport,
        shown: Transport,
        on_tools_changed: Callable[[], None] | None,
        relay: Relay | None = None,
    ):
        self.channel = _channel(transport, shown)
        self.protocol_version: str | None = None
        self.server_info: dict[str, Any] = {}
        self.capabilities: dict[str, Any] = {}
        self.instructions: object = None
        self._relay = relay
        self._client = relay.client if relay else OWN_CLIENT
        self._on_tools_changed = on_tools_changed
        self._scope = anyio.CancelScope()
        self._started = asyncio.Event()

    @property
    def is_modern(self) -> bool:
        return self.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def open(self) -> None:
        self._holder = asyncio.create_task(self._hold(), name="crux connection")
        await self._started.wait()
        if self.channel.failure and self.protocol_version is None:
            raise self.channel.failure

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
                    self._dispatcher = _Untraced(*streams)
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
            await self._listen(client)
        self._started.set()

    async def _negotiate(self, client: ClientSession) -> None:
        wanted = self._client.protocol_version
        if wanted in MODERN_PROTOCOL_VERSIONS:
            if await self._accepts_modern_client(client):
                return
            wanted = LATEST_HANDSHAKE_VERSION
        # The handshake goes first: some older servers exit on `server/discover`, and others never answer it.
        hello = {"protocolVersion": wanted, "capabilities": self._client.capabilities, "clientInfo": self._client.info}
        try:
            reply = await self._dispatcher.send_raw_request("initialize", hello, {"cancel_on_abandon": False})
        except ConnectionClosedError:
            raise
        except MCPError as refusal:
            await self._discover(client, refusal)
            return
        spoken = reply.get("protocolVersion")
        if not isinstance(spoken, str):
            raise malformed("the reply to initialize")
        if spoken in MODERN_PROTOCOL_VERSIONS:
            await self._discover(client, protocol_mismatch([spoken]))
            return
        if spoken not in _HANDSHAKE_VERSIONS:
            raise protocol_mismatch([spoken])
        # The SDK's `initialize` refuses a reply with any field missing. It needs only the version.
        client.adopt(
            types.InitializeResult(
                protocol_version=max(spoken, HANDSHAKE_PROTOCOL_VERSIONS[0]),
                capabilities=types.ServerCapabilities(),
                server_info=types.Implementation(name="", version=""),
            )
        )
        await client.send_notification(types.InitializedNotification())
        self.protocol_version, self.server_info = spoken, _object(reply.get("serverInfo"))
        self.capabilities, self.instructions = _object(reply.get("capabilities")), reply.get("instructions")

    async def _accepts_modern_client(self, client: ClientSession) -> bool:
        """A server of both eras should speak the client's. Asking first is harmless only over Streamable HTTP."""
        if isinstance(self.channel, Remote) and self.channel.transport.kind != "sse":
            with suppress(Exception), anyio.move_on_after(_PROBE_SECS):
                await self._discover(client, protocol_mismatch([]))
        return self.is_modern

    async def _discover(self, client: ClientSession, refusal: Exception) -> None:
        try:
            reply = await client.send_discover(MODERN_PROTOCOL_VERSIONS[-1])
        except MCPError as error:
            # Unless this error is about versions, the server is of the older era and the first one says more.
            raise (error if error.code == types.UNSUPPORTED_PROTOCOL_VERSION else refusal) from None
        result = types.DiscoverResult.model_validate(reply)
        if not set(result.supported_versions) & set(MODERN_PROTOCOL_VERSIONS):
            raise protocol_mismatch(result.supported_versions)
        client.adopt(result)
        self.protocol_version = client.protocol_version
        self.server_info = _object(_object(reply.get("_meta")).get(types.SERVER_INFO_META_KEY))
        self.capabilities, self.instructions = _object(reply.get("capabilities")), reply.get("instructions")

    async def _notice(self, message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification) and self._on_tools_changed:
            self._on_tools_changed()

    async def _listen(self, client: ClientSession) -> None:
        """Ask for change notices, which the newer era sends only on request. They reach `_notice`."""
        while self._on_tools_changed and _object(self.capabilities.get("tools")).get("listChanged"):
            resuming = self._started.is_set()
            with suppress(Exception, SubscriptionLost), anyio.move_on_after(CLOSE_SECS) as until_accepted:
                async with listen(client, tools_list_changed=True) as notices:
                    until_accepted.deadline = float("inf")
                    self._started.set()
                    if resuming:  # there is no replay of what was missed
                        self._on_tools_changed()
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
            envelope = {
                types.PROTOCOL_VERSION_META_KEY: self.protocol_version,
                types.CLIENT_INFO_META_KEY: self._client.info,
                types.CLIENT_CAPABILITIES_META_KEY: self._client.capabilities,
            }
            params = params | {"_meta": params.get("_meta", {}) | envelope}
        try:
            return await self._dispatcher.send_raw_request(method, params, {**options, "headers": headers})
        except Exception as error:
            raise self.channel.failure or explained(error, method) from None

    async def tool_pages(self) -> AsyncIterator[list[RawTool]]:
        cursors: list[Any] = []
        count = size = 0
        fix = "Correct the server's paging: the last page must have no nextCursor."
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
            yield [_object(tool) for tool in tools]
            if cursor is None:
                return
            if cursor in cursors:
                raise Failure("pagination_loop", f"page {len(cursors) + 1} of the list repeats a cursor", fix)
            cursors.append(cursor)
        raise Failure("pagination_loop", f"the list runs past the limit of {limits.LISTING_PAGES} pages", fix)

    def schema_flaw(self, input_schema: Any) -> str | None:
        """A reason for which this protocol era requires clients to drop a tool."""
        return inbound.find_invalid_x_mcp_header(input_schema) if self.is_modern else None

    async def call_tool(self, tool: RawTool, params: Json, on_progress: Any = None) -> Json:
        """`params` has all but the tool's name. Cancelling this tells the server to stop."""
        arguments = params.get("arguments", {})
        options: CallOptions = {"on_progress": on_progress} if on_progress else {}
        if self.is_modern and isinstance(self.channel, Remote):
            mirrored = inbound.mcp_param_headers(inbound.x_mcp_header_map(tool["inputSchema"]), arguments)
            options["headers"] = {inbound.MCP_NAME_HEADER: inbound.encode_header_value(tool["name"]), **mirrored}
        return await self._request("tools/call", {"name": tool["name"], **params}, options)
