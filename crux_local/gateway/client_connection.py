"""JSON-RPC with one client, in either protocol era and over any transport."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex

import mcp_types as types
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from crux_local.gateway.messages import ClientRequest, RequestId, as_id, as_object, error_reply
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.server import GatewayServer
from crux_local.gateway.session import GatewaySession
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.protocol import ClientIdentity, Json, RpcError

logger = logging.getLogger(__name__)

# Writes a message without waiting. It also gets the id of the client's request that the message belongs with, if any.
Write = Callable[[Json, RequestId | None], None]
_MOST_EARLY_NOTIFICATIONS = 1000
_UNNAMED = {"name": "unknown", "version": "0"}


@dataclass(frozen=True)
class _ConnectionChannel:
    connection: "ClientConnection"
    during: RequestId | None

    def notify(self, method: str, params: Json) -> None:
        self.connection.notify(method, params, self.during)

    async def ask(self, questions: dict[str, Json]) -> Json:
        answers = {}
        for key, question in questions.items():
            method, params = str(as_object(question).get("method")), as_object(as_object(question).get("params"))
            if method == "elicitation/create" and params.get("mode") == "url":
                params = {"elicitationId": token_hex(8), **params}  # Only the older era needs one.
            answers[key] = await self.connection.request(method, params, self.during)
        return answers


class ClientConnection:
    def __init__(self, server: GatewayServer, write: Write, *, is_remote: bool = False):
        # Only in the older era. A request of the newer one says for itself whose it is.
        self.session: GatewaySession | None = None
        self._server, self._write, self._is_remote = server, write, is_remote
        self._serving: dict[RequestId, asyncio.Task[None]] = {}
        self._ids = itertools.count(1)
        self._replies: dict[RequestId, asyncio.Future[Json]] = {}
        # Servers connect during the client's handshake, and what they send has to wait for the end of it.
        self._is_initialized = asyncio.Event()
        self._has_introduced_itself = self._was_initialized_early = False
        self._early: deque[Json] = deque(maxlen=_MOST_EARLY_NOTIFICATIONS)

    def receive(self, message: Json) -> asyncio.Task[None] | None:
        """For a request, gives the task that ends once it has been answered or cancelled."""
        method, params, id = message.get("method"), message.get("params"), as_id(message.get("id"))
        if "method" not in message:
            reply = self._replies.get(id) if id is not None else None
            if reply and not reply.done():
                reply.set_result(message)
            return None
        # Some clients give a notification a null id.
        is_notification = id is None and ("id" not in message or str(method).startswith("notifications/"))
        is_valid = isinstance(method, str) and isinstance(params, dict | None) and message.get("jsonrpc") == "2.0"
        if is_notification:
            if is_valid:
                self._take_notification(str(method), params or {})
            return None
        if id is None or id in self._serving or not is_valid:
            self._write(error_reply(id, RpcError(types.INVALID_REQUEST, "Invalid request")), id)
            return None
        if self._has_introduced_itself:  # Some clients leave out `notifications/initialized`.
            self._end_handshake()
        task = asyncio.create_task(
            self._serve(id, ClientRequest(str(method), params or {}, _ConnectionChannel(self, id)))
        )
        self._serving[id] = task
        task.add_done_callback(lambda _: self._serving.pop(id))
        return task

    async def close(self) -> None:
        tasks = list(self._serving.values())
        for task in tasks:
            task.cancel()
        await run_to_completion(asyncio.gather(*tasks, return_exceptions=True))
        if self.session:
            await self._server.close_session(self.session)

    def _take_notification(self, method: str, params: Json) -> None:
        if method == "notifications/cancelled":
            id = as_id(params.get("requestId"))
            if id in self._serving:
                self._serving[id].cancel()
        elif method == "notifications/initialized":
            if self._has_introduced_itself:
                self._end_handshake()
            else:
                self._was_initialized_early = True
        elif self.session:
            self.session.take_notification(method, params)

    def _end_handshake(self) -> None:
        self._is_initialized.set()
        while self._early:
            self._write(self._early.popleft(), None)

    async def _serve(self, id: RequestId, request: ClientRequest) -> None:
        try:
            self._write({"jsonrpc": "2.0", "id": id, "result": await self._result(id, request)}, id)
        except RpcError as error:
            self._write(error_reply(id, error), id)
        except Exception as error:
            # Its text may quote a message.
            logger.warning("answering %s raised %s", request.method[:64], type(error).__name__)
            self._write(error_reply(id, RpcError(types.INTERNAL_ERROR, "Internal error in the gateway")), id)
        if request.method == "initialize" and self.session:
            self._has_introduced_itself = True
            if self._was_initialized_early:
                self._end_handshake()

    async def _result(self, id: RequestId, request: ClientRequest) -> Json:
        is_modern = types.PROTOCOL_VERSION_META_KEY in request.meta and not self.session
        if is_modern and (self._is_remote or request.method != "initialize"):
            session = self._server.session_like(_described_in(request), is_remote=self._is_remote)
        elif request.method == "ping":
            return {}
        elif request.method == "initialize":
            session = await self._initialize(request)
        elif self.session:
            session = self.session
        else:
            raise RpcError(types.INVALID_PARAMS, "send `initialize` first, or the protocol version in `_meta`")
        with session.in_use():
            await self._server.connect(session)
            return await session.serve(id, request)

    async def _initialize(self, request: ClientRequest) -> GatewaySession:
        if self.session:
            raise RpcError(types.INVALID_REQUEST, "this session is already initialized")
        version = request.text("protocolVersion")
        client = ClientIdentity(
            protocol_version=version if version in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION,
            info=as_object(request.params.get("clientInfo")) or _UNNAMED,
            capabilities=as_object(request.params.get("capabilities")),
        )
        # Over stdio, any other session is this same client's, from trying the newer era first.
        abandoned = [] if self._is_remote else list(self._server.sessions)
        self.session = self._server.open_session(
            ClientSide(client, _ConnectionChannel(self, None), is_remote=self._is_remote)
        )
        for session in abandoned:
            await self._server.close_session(session)
        return self.session

    def notify(self, method: str, params: Json, during: RequestId | None) -> None:
        message = _message(method, params)
        if self.session and not self._is_initialized.is_set():
            self._early.append(message)
        else:
            self._write(message, during)

    async def request(self, method: str, params: Json, during: RequestId | None) -> Json:
        """Raises `RpcError`. Cancelling this withdraws the request."""
        await self._is_initialized.wait()
        id = next(self._ids)
        self._replies[id] = asyncio.get_running_loop().create_future()
        try:
            self._write(_message(method, params) | {"id": id}, during)
            reply = await self._replies[id]
        except asyncio.CancelledError:
            self.notify("notifications/cancelled", {"requestId": id}, during)
            raise
        finally:
            del self._replies[id]
        match reply:
            case {"result": dict(result)}:
                return result
            case {"error": {"code": int(code), "message": str(message)} as error}:
                raise RpcError(code, message, error.get("data"))
        raise RpcError(types.INTERNAL_ERROR, "the client's answer is not valid JSON-RPC")


def _message(method: str, params: Json) -> Json:
    message: Json = {"jsonrpc": "2.0", "method": method}
    return message | {"params": params} if params else message


def _described_in(request: ClientRequest) -> ClientIdentity:
    route = classify_inbound_request({"method": request.method, "params": request.params})
    if isinstance(route, InboundLadderRejection):
        raise RpcError(route.code, route.message, route.data)
    if not isinstance(route.client_capabilities, dict):
        raise RpcError(types.INVALID_PARAMS, "the client's capabilities must be an object")
    return ClientIdentity(route.protocol_version, as_object(route.client_info) or _UNNAMED, route.client_capabilities)
