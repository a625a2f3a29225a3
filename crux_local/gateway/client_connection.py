"""JSON-RPC with one client, in either protocol era and over any transport."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex

from crux_local.gateway.messages import ClientRequest, RequestId, as_id, error_reply
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.session import GatewaySession
from crux_local.gateway.session_manager import SessionManager
from crux_local.runtime import protocol
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.protocol import (
    HANDSHAKE_PROTOCOL_VERSIONS,
    LATEST_HANDSHAKE_VERSION,
    ClientIdentity,
    Json,
    RpcError,
    as_object,
)

logger = logging.getLogger(__name__)

# Writes a message without waiting. It also gets the id of the client's request that the message belongs with, if any.
WriteMessage = Callable[[Json, RequestId | None], None]
_MOST_EARLY_NOTIFICATIONS = 1000
_UNNAMED = {"name": "unknown", "version": "0"}


@dataclass(frozen=True)
class _ConnectionChannel:
    """The `ClientChannel` of a connection. Its messages belong with the request whose id is `during`, if any."""

    connection: "ClientConnection"
    during: RequestId | None

    def notify(self, method: str, params: Json) -> None:
        self.connection.notify(method, params, self.during)

    async def ask(self, questions: dict[str, Json]) -> Json:
        answers = {}
        for key, question in questions.items():
            method = str(as_object(question).get("method"))
            params = as_object(as_object(question).get("params"))
            if method == "elicitation/create" and params.get("mode") == "url":
                params = {"elicitationId": token_hex(8), **params}  # Only the older era needs this id.
            answers[key] = await self.connection.request(method, params, self.during)
        return answers


class ClientConnection:
    def __init__(self, manager: SessionManager, write: WriteMessage, *, is_remote: bool = False):
        # Only a client of the older era has a session here. In the newer era, each request names its client.
        self.session: GatewaySession | None = None
        self._manager = manager
        self._write = write
        self._is_remote = is_remote
        self._serving: dict[RequestId, asyncio.Task[None]] = {}
        self._ids = itertools.count(1)
        self._replies: dict[RequestId, asyncio.Future[Json]] = {}
        # Servers connect during the client's handshake, and what they send has to wait for the end of it.
        self._is_initialized = asyncio.Event()
        self._has_answered_initialize = False
        self._was_initialized_early = False
        self._early_notifications: deque[Json] = deque(maxlen=_MOST_EARLY_NOTIFICATIONS)

    def receive(self, message: Json) -> asyncio.Task[None] | None:
        """Takes one message. For a request, it returns the task that ends once that is answered or cancelled."""
        method = message.get("method")
        params = message.get("params")
        id = as_id(message.get("id"))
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
            self._write(error_reply(id, RpcError(protocol.INVALID_REQUEST, "Invalid request")), id)
            return None
        if self._has_answered_initialize:  # Some clients leave out `notifications/initialized`.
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
            await self._manager.close_session(self.session)

    def _take_notification(self, method: str, params: Json) -> None:
        if method == "notifications/cancelled":
            id = as_id(params.get("requestId"))
            if id in self._serving:
                self._serving[id].cancel()
        elif method == "notifications/initialized":
            if self._has_answered_initialize:
                self._end_handshake()
            else:
                self._was_initialized_early = True
        elif self.session:
            self.session.take_notification(method, params)

    def _end_handshake(self) -> None:
        self._is_initialized.set()
        while self._early_notifications:
            self._write(self._early_notifications.popleft(), None)

    async def _serve(self, id: RequestId, request: ClientRequest) -> None:
        try:
            self._write({"jsonrpc": "2.0", "id": id, "result": await self._result(id, request)}, id)
        except RpcError as error:
            self._write(error_reply(id, error), id)
        except Exception as error:
            # The exception's text may quote a message, so only its class is logged.
            logger.warning("answering %s raised %s", request.method[:64], type(error).__name__)
            self._write(error_reply(id, RpcError(protocol.INTERNAL_ERROR, "Internal error in the gateway")), id)
        if request.method == "initialize" and self.session:
            self._has_answered_initialize = True
            if self._was_initialized_early:
                self._end_handshake()

    async def _result(self, id: RequestId, request: ClientRequest) -> Json:
        is_modern = protocol.PROTOCOL_VERSION_META_KEY in request.meta and not self.session
        if is_modern and (self._is_remote or request.method != "initialize"):
            session = self._manager.session_for(_read_client_identity(request), is_remote=self._is_remote)
        elif request.method == "ping":
            return {}
        elif request.method == "initialize":
            session = await self._initialize(request)
        elif self.session:
            session = self.session
        else:
            raise RpcError(protocol.INVALID_PARAMS, "send `initialize` first, or the protocol version in `_meta`")
        with session.in_use():
            await self._manager.connect(session)
            return await session.serve(id, request)

    async def _initialize(self, request: ClientRequest) -> GatewaySession:
        if self.session:
            raise RpcError(protocol.INVALID_REQUEST, "this session is already initialized")
        version = request.string_param("protocolVersion")
        client = ClientIdentity(
            protocol_version=version if version in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION,
            info=as_object(request.params.get("clientInfo")) or _UNNAMED,
            capabilities=as_object(request.params.get("capabilities")),
        )
        # Over stdio, any other session is this same client's, from trying the newer era first.
        abandoned = [] if self._is_remote else list(self._manager.sessions)
        self.session = self._manager.open_session(
            ClientSide(client, _ConnectionChannel(self, None), is_remote=self._is_remote)
        )
        for session in abandoned:
            await self._manager.close_session(session)
        return self.session

    def notify(self, method: str, params: Json, during: RequestId | None) -> None:
        message = _build_message(method, params)
        if self.session and not self._is_initialized.is_set():
            self._early_notifications.append(message)
        else:
            self._write(message, during)

    async def request(self, method: str, params: Json, during: RequestId | None) -> Json:
        """Sends the client a request, and returns its result or raises `RpcError`. Cancelling withdraws it."""
        await self._is_initialized.wait()
        id = next(self._ids)
        self._replies[id] = asyncio.get_running_loop().create_future()
        try:
            self._write(_build_message(method, params) | {"id": id}, during)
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
        raise RpcError(protocol.INTERNAL_ERROR, "the client's answer is not valid JSON-RPC")


def _build_message(method: str, params: Json) -> Json:
    message: Json = {"jsonrpc": "2.0", "method": method}
    return message | {"params": params} if params else message


def _read_client_identity(request: ClientRequest) -> ClientIdentity:
    """Reads the `_meta` of a request of the newer era. The SDK's check of it would add half a second to the start."""
    meta = request.meta
    version = meta[protocol.PROTOCOL_VERSION_META_KEY]
    capabilities = meta.get(protocol.CLIENT_CAPABILITIES_META_KEY)
    if not isinstance(capabilities, dict):
        raise RpcError(protocol.INVALID_PARAMS, f"_meta needs {protocol.CLIENT_CAPABILITIES_META_KEY}, as an object")
    if not isinstance(version, str):
        raise RpcError(protocol.INVALID_PARAMS, f"_meta needs {protocol.PROTOCOL_VERSION_META_KEY}, as a string")
    if version not in protocol.MODERN_PROTOCOL_VERSIONS:
        versions = {"supported": list(protocol.MODERN_PROTOCOL_VERSIONS), "requested": version}
        raise RpcError(protocol.UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version", versions)
    return ClientIdentity(version, as_object(meta.get(protocol.CLIENT_INFO_META_KEY)) or _UNNAMED, capabilities)
