"""Serves any number of clients over Streamable HTTP. The gateway lends out credentials, so each needs the token."""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from secrets import token_hex

import anyio
import mcp_types
import msgspec
import uvicorn
from mcp.shared import inbound
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from crux_local import limits
from crux_local.gateway.client_connection import ClientConnection
from crux_local.gateway.messages import RequestId, as_id, decode_message, error_reply, too_long_error
from crux_local.gateway.session_manager import SessionManager
from crux_local.guards.access import Access
from crux_local.guards.http import Guard
from crux_local.guards.upgrades import Http11Protocol
from crux_local.runtime import protocol
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.protocol import HANDSHAKE_PROTOCOL_VERSIONS, MCP_SESSION_ID_HEADER, Json, RpcError, as_object

PATH = "/mcp"
# An editor may sit idle for hours, and few clients start a new session by themselves.
_SESSION_SECS = 24 * 3600
_KEEP_ALIVE_SECS = 15
# Notifications past this many are dropped while a client is not reading.
_MOST_UNREAD = 10_000
# The newer era gives these errors a status of their own, wherever they arise.
_HTTP_STATUSES = {protocol.METHOD_NOT_FOUND: 404, mcp_types.MISSING_REQUIRED_CLIENT_CAPABILITY: 400}


async def serve_http(manager: SessionManager, sockets: list[socket.socket], access: Access) -> None:
    """Serves until it is cancelled."""
    endpoint = _Endpoint(manager)
    config = uvicorn.Config(
        Guard(endpoint, access),
        http=Http11Protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    try:
        await _Listener(config).serve(sockets)
    finally:
        await run_to_completion(*(session.close() for session in endpoint.sessions.values()))


class _Listener(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The gateway handles signals itself, since it has its servers to close."""
        yield


class _ResponseStream:
    """The messages for one HTTP response. None in the queue ends the response."""

    def __init__(self) -> None:
        self.messages: asyncio.Queue[Json | None] = asyncio.Queue()

    def write(self, message: Json, _during: RequestId | None = None) -> None:
        if "id" in message or self.messages.qsize() < _MOST_UNREAD:
            self.messages.put_nowait(message)

    def end(self, _task: object = None) -> None:
        self.messages.put_nowait(None)

    async def events(self, first: Json | None = None) -> AsyncIterator[bytes]:
        yield _encode_event(first) if first else b": open\n\n"
        while True:
            with anyio.move_on_after(_KEEP_ALIVE_SECS) as quiet:
                message = await self.messages.get()
            if quiet.cancelled_caught:
                yield b": still here\n\n"
            elif message is None:
                return
            else:
                yield _encode_event(message)


class _HttpSession:
    """A client of the older era, and the responses that are open to it."""

    def __init__(self, manager: SessionManager):
        self.connection = ClientConnection(manager, self._write, is_remote=True)
        # The streams by the id of their request. The stream that the client opened with GET has the key None.
        self.streams: dict[RequestId | None, _ResponseStream] = {}
        self._unsent: deque[Json] = deque(maxlen=_MOST_UNREAD)

    @contextmanager
    def stream(self, id: RequestId | None) -> Iterator[_ResponseStream]:
        stream = _ResponseStream()
        self.streams[id] = stream
        while self._unsent:
            stream.write(self._unsent.popleft())
        try:
            with self.connection.session.in_use() if self.connection.session else nullcontext():
                yield stream
        finally:
            if self.streams.get(id) is stream:
                del self.streams[id]

    def _write(self, message: Json, during: RequestId | None) -> None:
        if "method" not in message:
            if during is not None and during in self.streams:
                self.streams.pop(during).write(message)
            return
        # A client need not open a stream with GET, and a server that asks for roots still needs its answer.
        stream = self.streams.get(during) or self.streams.get(None) or next(iter(self.streams.values()), None)
        if stream:
            stream.write(message)
        else:
            self._unsent.append(message)

    async def close(self) -> None:
        for stream in self.streams.values():
            stream.end()
        await self.connection.close()


class _Endpoint:
    """The ASGI app behind `/mcp`."""

    def __init__(self, manager: SessionManager):
        self._manager = manager
        self.sessions: dict[str, _HttpSession] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        with suppress(ClientDisconnect):
            response = await self._respond(request, send)
            if response:
                await response(scope, receive, send)

    async def _respond(self, request: Request, send: Send) -> Response | None:
        """Returns None if the response has already been sent, as a stream."""
        if request.url.path.rstrip("/") != PATH:
            return PlainTextResponse(f"The MCP endpoint is {PATH}\n", 404)
        message = None
        if request.method == "POST":
            body = await _read_body(request)
            if body is None:
                return _error_response(None, too_long_error(), 413)
            try:
                message = decode_message(body)
            except RpcError as error:
                return _error_response(None, error, 400)
        version = request.headers.get(protocol.MCP_PROTOCOL_VERSION_HEADER)
        is_modern = version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS
        if message is not None and MCP_SESSION_ID_HEADER not in request.headers:
            meta = as_object(as_object(message.get("params")).get("_meta"))
            has_envelope = protocol.PROTOCOL_VERSION_META_KEY in meta
            if message.get("method") == "initialize" and not has_envelope:
                return await self._initialize(message)
            if is_modern or has_envelope:
                return await self._serve_sessionless(request, message, send)
        if request.method not in ("POST", "GET", "DELETE") or (is_modern and message is None):
            return Response(status_code=405, headers={"allow": "POST"})
        if is_modern:
            return _invalid_request("a session does not have this protocol version")
        return await self._serve_in_session(request, message, send)

    async def _initialize(self, message: Json) -> Response:
        await self._forget_old_sessions()
        session = _HttpSession(self._manager)
        id = as_id(message.get("id"))
        if id is None:
            return _invalid_request("Invalid request")
        with session.stream(id) as stream:
            session.connection.receive(message)
            reply = await stream.messages.get()
        assert reply is not None
        if "error" in reply:
            await session.close()
            return _json_response(reply, 400)
        session_id = token_hex(16)
        self.sessions[session_id] = session
        return _json_response(reply, headers={MCP_SESSION_ID_HEADER: session_id})

    async def _serve_in_session(self, request: Request, message: Json | None, send: Send) -> Response | None:
        session_id = request.headers.get(MCP_SESSION_ID_HEADER)
        if session_id is None:
            return _invalid_request("Mcp-Session-Id is missing: send `initialize`")
        if session_id not in self.sessions:
            return _invalid_request("Session not found", status=404)
        session = self.sessions[session_id]
        if request.method == "DELETE":
            await self.sessions.pop(session_id).close()
            return Response()
        id = as_id(message.get("id")) if message else None
        if message is not None and (id is None or "method" not in message):
            session.connection.receive(message)
            return Response(status_code=202)
        if id in session.streams:
            if message is not None:
                return _invalid_request("a request with this id is under way", id=id)
            session.streams[None].end()  # The client has lost its last GET stream, or it would not open another.
        with session.stream(id) as stream:
            if message is not None:
                # In the older era, losing the connection does not cancel the request.
                task = session.connection.receive(message)
                if task:
                    task.add_done_callback(stream.end)
                else:
                    stream.end()
            await _stream_response(stream.events())(request.scope, request.receive, send)
        return None

    async def _serve_sessionless(self, request: Request, message: Json, send: Send) -> Response | None:
        """Serves a request of the newer era, which is cancelled when its connection closes."""
        if "id" not in message:
            return Response(status_code=202)
        id = as_id(message["id"])
        rejection = self._check_headers(request, message)
        if rejection:
            return _error_response(id, RpcError(rejection.code, rejection.message, rejection.data), 400)
        stream = _ResponseStream()
        connection = ClientConnection(self._manager, stream.write, is_remote=True)
        task = connection.receive(message)
        if task is None:
            return _invalid_request("Invalid request", id=id)
        task.add_done_callback(stream.end)
        try:
            first = await _first_message(stream, request)
            if first and "method" not in first:
                return _json_response(first, _HTTP_STATUSES.get(as_object(first.get("error")).get("code", 0), 200))
            await _stream_response(stream.events(first))(request.scope, request.receive, send)
            return None
        finally:
            await connection.close()

    def _check_headers(self, request: Request, message: Json) -> inbound.InboundLadderRejection | None:
        """The newer era repeats parts of a request in its headers, and the two must agree."""
        repeated = inbound.find_duplicated_routing_header(request.headers.items())
        if repeated:
            return inbound.InboundLadderRejection(mcp_types.HEADER_MISMATCH, f"{repeated} appears more than once")
        route = inbound.classify_inbound_request(message, headers=request.headers)
        if isinstance(route, inbound.InboundLadderRejection):
            return route
        if message.get("method") != "tools/call":
            return None
        name = str(message["params"].get("name"))
        arguments = as_object(message["params"].get("arguments"))
        for session in self._manager.sessions:
            if session.side.is_shared and name in session.group.tools and name not in session.group.deferred:
                schema = session.group.tools[name].input_schema
                return inbound.validate_mcp_param_headers(schema, arguments, request.headers)
        return None

    async def _forget_old_sessions(self) -> None:
        for session_id, each in list(self.sessions.items()):
            session = each.connection.session
            if session and session.is_idle_for(_SESSION_SECS):
                self.sessions.pop(session_id, None)
                await each.close()


async def _first_message(stream: _ResponseStream, request: Request) -> Json | None:
    """Returns None if the first message takes so long that a stream has to start, to keep the connection open."""
    first = asyncio.ensure_future(stream.messages.get())
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([first, leaving], timeout=_KEEP_ALIVE_SECS, return_when=asyncio.FIRST_COMPLETED)
        if leaving.done() or (first.done() and first.result() is None):
            raise ClientDisconnect
        return first.result() if first.done() else None
    finally:
        first.cancel()
        leaving.cancel()


async def _read_body(request: Request) -> bytes | None:
    """Returns None as soon as the body passes the limit."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MCP_MESSAGE_BYTES:
            return None
    return bytes(body)


def _encode_event(message: Json) -> bytes:
    return b"event: message\ndata: " + msgspec.json.encode(message) + b"\n\n"


def _stream_response(events: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})


def _json_response(message: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(message), status, headers, "application/json")


def _error_response(id: RequestId | None, error: RpcError, status: int) -> Response:
    return _json_response(error_reply(id, error), status)


def _invalid_request(message: str, *, id: RequestId | None = None, status: int = 400) -> Response:
    return _error_response(id, RpcError(protocol.INVALID_REQUEST, message), status)
