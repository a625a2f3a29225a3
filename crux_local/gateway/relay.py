"""Carries one client's requests to one server, and that server's questions and notifications back."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio

from crux_local.gateway.eras import is_modern
from crux_local.gateway.messages import (
    CAN_NEED_INPUT,
    CAPABILITY_FOR,
    ClientChannel,
    ClientRequest,
    as_id,
    ask_one,
    method_not_found,
    without,
)
from crux_local.runs import advice
from crux_local.runtime import protocol
from crux_local.runtime.failure import Failure, timed_out
from crux_local.runtime.protocol import ClientIdentity, Json, RpcError, as_object
from crux_local.runtime.tools import Tool

if TYPE_CHECKING:
    from crux_local.runtime.client.session import McpSession

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
NO_ROOTS: Json = {"roots": []}
_CHANGE_NOTIFICATIONS = (
    "notifications/prompts/list_changed",
    "notifications/resources/list_changed",
    "notifications/resources/updated",
)
# These notifications are about one connection, and the runtime deals with them.
_NOT_FOR_THE_CLIENT = (
    "notifications/cancelled",
    "notifications/tools/list_changed",
    "notifications/subscriptions/acknowledged",
)
_ENVELOPE_KEYS = (
    protocol.PROTOCOL_VERSION_META_KEY,
    protocol.CLIENT_INFO_META_KEY,
    protocol.CLIENT_CAPABILITIES_META_KEY,
)
_MOST_ROUNDS = 100
_BETWEEN_POLLS_SECS = 0.25
_SENDING_ROOTS_SECS = 0.01
# A server may look at each root on disk before it applies them.
_APPLYING_ROOTS_SECS = 0.1


@dataclass
class ClientSide:
    """The client, as the relays of its servers see it."""

    client: ClientIdentity
    # The channel for messages that belong to no request. The newer era has none.
    channel: ClientChannel | None = None
    # Whether the client is served over HTTP, where it can leave without the gateway noticing.
    is_remote: bool = False
    log_level: str | None = None

    @property
    def is_shared(self) -> bool:
        """Whether requests may come from several clients that look the same, since the newer era has no sessions."""
        return self.is_remote and self.channel is None


@dataclass(eq=False)
class _ForwardedRequest:
    request: ClientRequest
    time_limit: anyio.CancelScope
    progress_token: str | int | None


class ServerRelay:
    """A relay outlives the server's connections. `on_change` gets its notifications about prompts and resources."""

    def __init__(
        self,
        side: ClientSide,
        *,
        timeout_secs: float | None,
        on_change: Callable[[str, Json], None],
        ping: Callable[[], Awaitable[None]],
        record_question: Callable[[str], AbstractContextManager[None]],
    ):
        self.client = side.client
        # With a client of the newer era, these are the roots that the server was given, or None if it has not asked.
        self.roots: Json | None = None
        self.open_questions = 0
        # Whether the server may still be working on a request that nobody waits for.
        self.has_abandoned_request = False
        self._side = side
        self._timeout_secs = timeout_secs
        self._on_change = on_change
        self._record_question = record_question
        self._is_client_modern = is_modern(side.client)
        self._under_way: list[_ForwardedRequest] = []
        self._tokens = itertools.count(1)
        self._roots_to_apply = 0
        self._roots_applied = asyncio.Event()
        self._ping = ping
        self._releasing: set[asyncio.Task[None]] = set()

    async def wait_for_roots(self) -> None:
        """A call that overtook the client's roots would run with the server's wider default."""
        if not self._roots_to_apply:
            return
        with anyio.move_on_after(self._timeout_secs):
            while self._roots_to_apply:
                self._roots_applied.clear()
                await self._roots_applied.wait()

    async def call_tool(self, request: ClientRequest, tool: Tool, arguments: Json, trace: Json) -> Json:
        session = tool.connection.session
        # Some servers read keys in any case, and must get only the name and arguments that the rules have seen.
        params = {key: value for key, value in request.params.items() if key.casefold() not in ("name", "arguments")}
        params["arguments"] = arguments
        return await self._forward(session, request, params, trace, lambda sent: session.call_tool(tool.raw, sent))

    async def request(self, session: "McpSession", request: ClientRequest, params: Json, trace: Json) -> Json:
        return await self._forward(session, request, params, trace, lambda sent: session.request(request.method, sent))

    async def _forward(
        self,
        session: "McpSession",
        request: ClientRequest,
        params: Json,
        trace: Json,
        send: Callable[[Json], Awaitable[Json]],
    ) -> Json:
        """Sends a request under the server's time limit, which progress renews. Raises `Failure`."""
        meta = trace | self._meta_for(session, request)
        under_way = _ForwardedRequest(
            request, anyio.CancelScope(deadline=self._deadline()), as_id(meta.get("progressToken"))
        )
        # The client's `requestState` is one that the gateway gave out, and means nothing to the server.
        params = without(params, "requestState") | {"_meta": meta}
        if not session.is_modern:
            params.pop("inputResponses", None)
        self._under_way.append(under_way)
        try:
            with under_way.time_limit:
                return await self._send_until_complete(request, params, send)
        except asyncio.CancelledError:
            self.has_abandoned_request = True
            raise
        finally:
            self._under_way.remove(under_way)
        # Only the time limit leaves the block above without a result or an exception.
        self.has_abandoned_request = True
        raise timed_out("the result", self._timeout_secs)

    def _meta_for(self, session: "McpSession", request: ClientRequest) -> Json:
        meta = without(request.meta, *_ENVELOPE_KEYS)
        if self._side.is_shared and "progressToken" in meta:  # Two clients may have chosen the same token.
            meta["progressToken"] = next(self._tokens)
        if session.is_modern and not self._is_client_modern and "logging" in session.capabilities:
            meta[protocol.LOG_LEVEL_META_KEY] = self._side.log_level or LOG_LEVELS[0]
        return meta

    async def _send_until_complete(
        self, request: ClientRequest, params: Json, send: Callable[[Json], Awaitable[Json]]
    ) -> Json:
        """A server of the newer era answers with questions, until it has been sent all that it needs."""
        for _ in range(_MOST_ROUNDS):
            result = await send(params)
            if result.get("resultType") != "input_required":
                return result
            params = without(params, "inputResponses", "requestState")
            if "requestState" in result:
                params["requestState"] = result["requestState"]
            questions = as_object(result.get("inputRequests"))
            if questions:
                params["inputResponses"] = await self._ask_client(request, questions)
            else:
                await anyio.sleep(_BETWEEN_POLLS_SECS)
        summary = f"the server asked for more input {_MOST_ROUNDS} times, in place of a result"
        raise Failure("server_error", summary, advice.READ_THE_LOG)

    async def _ask_client(self, request: ClientRequest, questions: dict[str, Json]) -> Json:
        try:
            with self._waiting_for_client(), ExitStack() as spans:
                for question in questions.values():
                    spans.enter_context(self._record_question(str(as_object(question).get("method"))))
                return await request.channel.ask(questions)
        except RpcError as error:
            fix = "Use a client that supports what the server asks for, or pass what it needs as arguments."
            failure = Failure("protocol_mismatch", "the server's question got no answer", fix, detail=error.message)
            failure.reply = error
            raise failure from None

    def _deadline(self) -> float:
        if self._timeout_secs is None or self.open_questions:
            return math.inf
        # A notification is handled outside any task, where `anyio.current_time` cannot be used.
        return asyncio.get_running_loop().time() + self._timeout_secs

    @contextmanager
    def _waiting_for_client(self) -> Iterator[None]:
        """The time that a person or a model takes to answer is not held against the server."""
        self._count_questions(1)
        try:
            yield
        finally:
            self._count_questions(-1)

    def _count_questions(self, change: int) -> None:
        self.open_questions += change
        for each in self._under_way:
            each.time_limit.deadline = self._deadline()

    async def answer(self, method: str, params: Json) -> Json:
        """Answers a request from a server of the older era."""
        holds_calls = method == "roots/list" and not self._under_way
        if holds_calls:
            self._roots_to_apply += 1
        try:
            with self._waiting_for_client(), self._record_question(method):
                if self._side.channel is None:
                    return await self._ask_during_a_request(method, params)
                return await ask_one(self._latest_channel(self._side.channel), method, params)
        finally:
            if holds_calls:
                task = asyncio.create_task(self._release_calls())
                self._releasing.add(task)
                task.add_done_callback(self._releasing.discard)

    def _latest_channel(self, session_channel: ClientChannel) -> ClientChannel:
        """Over HTTP, a message is surest to reach the client in the response to a request that is under way."""
        return self._under_way[-1].request.channel if self._under_way else session_channel

    async def _release_calls(self) -> None:
        """A server does not say when it has applied its roots. A ping shows that it has at least read them."""
        try:
            await anyio.sleep(_SENDING_ROOTS_SECS)
            await self._ping()
            await anyio.sleep(_APPLYING_ROOTS_SECS)
        finally:
            self._roots_to_apply -= 1
            self._roots_applied.set()

    async def _ask_during_a_request(self, method: str, params: Json) -> Json:
        if CAPABILITY_FOR.get(method) not in self.client.capabilities:
            raise method_not_found(method)
        request = next((each for each in self._requests_for_server_message() if each.method in CAN_NEED_INPUT), None)
        if method == "roots/list":
            # `Upstream.take_turn` asks the client before each later request, and restarts the server on a change.
            if self.roots is None:
                self.roots = NO_ROOTS
                if request:
                    self.roots = await ask_one(request.channel, method, params)
            return self.roots
        if request is None:
            raise RpcError(protocol.INVALID_REQUEST, "this client can be asked only while it waits for a result")
        return await ask_one(request.channel, method, params)

    def _requests_for_server_message(self) -> list[ClientRequest]:
        """The requests that a message from the server may be sent back with, latest first."""
        if self._side.is_shared and len(self._under_way) > 1:
            return []  # The message does not say which request it is for, and the requests may be from two clients.
        return [each.request for each in reversed(self._under_way)]

    def take_notification(self, method: str, params: Json) -> None:
        if method in _NOT_FOR_THE_CLIENT:
            return
        if method in _CHANGE_NOTIFICATIONS:
            meta = without(as_object(params.pop("_meta", None)), protocol.SUBSCRIPTION_ID_META_KEY)
            self._on_change(method, params | {"_meta": meta} if meta else params)
        elif method == "notifications/progress":
            self._take_progress(params)
        elif self._side.channel:
            self._latest_channel(self._side.channel).notify(method, params)
        else:
            requests = self._requests_for_server_message()
            if method == "notifications/message":
                requests = [request for request in requests if _wants_log(request, params.get("level"))]
            if requests:
                requests[0].channel.notify(method, params)

    def _take_progress(self, params: Json) -> None:
        for each in self._under_way:
            if each.progress_token is not None and each.progress_token == params.get("progressToken"):
                each.time_limit.deadline = self._deadline()
                original = {"progressToken": each.request.meta["progressToken"]}
                each.request.channel.notify("notifications/progress", params | original)
                return
        if self._side.channel:  # A task goes on reporting after its request has been answered.
            self._side.channel.notify("notifications/progress", params)


def _wants_log(request: ClientRequest, level: object) -> bool:
    """In the newer era, each request says from what level it wants the server's log."""
    lowest = request.meta.get(protocol.LOG_LEVEL_META_KEY)
    return lowest in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(lowest) :]
