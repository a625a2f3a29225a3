"""JSON-RPC with one server: requests are matched with their replies, and the server's own messages are handed on.

The SDK's dispatcher is not used. A server could not be spoken to, or timed, until the SDK had been imported, and the
dispatcher has no public way to turn off its spans, which repeat ours and hold a server's error text.
"""

import asyncio
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import anyio
import msgspec

from crux_local.runtime import protocol
from crux_local.runtime.client.rpc_failures import closed_by_client, connection_closed
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.protocol import Json, OnProgress, RpcError
from crux_local.runtime.tracing import trace_meta

logger = logging.getLogger(__name__)

T = TypeVar("T")
RequestId = int | str
AnswerRequest = Callable[[str, Json], Awaitable[Json]]
TakeNotification = Callable[[str, Json], None]

CLOSE_SECS = 5
_CANCEL_SECS = 5
# The specification forbids cancelling these requests.
_NEVER_CANCELLED = ("initialize", "server/discover")


class JsonRpcErrorObject(msgspec.Struct):
    code: int
    message: str
    data: Any = None


class JsonRpcMessage(msgspec.Struct):
    """A request, a notification or a reply from a server."""

    jsonrpc: Literal["2.0"]
    id: RequestId | None = None
    method: str | None = None
    params: Json | None = None
    result: Json | None = None
    error: JsonRpcErrorObject | None = None

    def __post_init__(self) -> None:
        if self.method is None and self.error is None and (self.result is None or self.id is None):
            raise ValueError("it is not a request, a notification or a reply")


@dataclass
class _PendingRequest:
    method: str
    reply: asyncio.Future[Json | RpcError | Failure]


class ServerChannel(ABC):
    """A subclass for each transport moves the messages. A channel is opened once, and must then be closed."""

    # Whether it is safe to begin with `server/discover`, which some older servers cannot take.
    can_be_probed = True

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        # Why the channel ended, unless we closed it.
        self.failure: Failure | None = None
        # The last step that closing needed, such as "sigterm", and what went wrong with it.
        self.cleanup_step: str | None = None
        self.cleanup_failure: Failure | None = None
        # It is None until the two sides have agreed on a version.
        self.protocol_version: str | None = None
        self._request_ids = itertools.count(1)
        self._pending: dict[RequestId, _PendingRequest] = {}
        self._progress_handlers: dict[RequestId, OnProgress] = {}
        self._answering: dict[RequestId, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_open = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._runner: asyncio.Task[None] | None = None

    @abstractmethod
    async def _run_transport(self) -> None:
        """Opens the transport, awaits `_stay_open` while giving each message to `_receive`, and closes it."""

    @abstractmethod
    async def _send(self, message: Json, input_schema: Any = None) -> None:
        """For a tool call, `input_schema` says which arguments HTTP repeats in headers."""

    def has_unread_input(self) -> bool:
        """Whether a child process has yet to read what it was sent, or ended without reading it."""
        return False

    def stderr_tail(self, private_values: Collection[str]) -> str:
        return ""

    def take_warning(self) -> Failure | None:
        """Returns what has gone wrong without ending the channel, since this was last called."""
        return None

    async def open(self, answer_request: AnswerRequest, take_notification: TakeNotification) -> None:
        """Raises `Failure`. The two functions are given the server's requests and notifications."""
        self._answer_request = answer_request
        self._take_notification = take_notification
        # The transport has a task of its own, so that its task groups never wrap the application's code.
        self._runner = asyncio.create_task(self._run(), name="crux connection")
        await self._is_open.wait()
        if self._runner.done():
            raise self.why_ended()

    async def close(self) -> None:
        if self.protocol_version is None:
            self._scope.cancel()
        self._scope.deadline = anyio.current_time() + CLOSE_SECS
        if not self.ended.is_set():
            self.fail_all_requests(closed_by_client())
        self._end()
        if self._runner:
            await self._runner

    def fail(self, failure: Failure) -> None:
        """Ends the channel, and every request in flight with it."""
        self.failure = self.failure or failure
        self._end()

    def why_ended(self) -> Failure:
        return self.failure or connection_closed()

    async def request(
        self,
        method: str,
        params: Json,
        *,
        request_id: RequestId | None = None,
        on_progress: OnProgress | None = None,
        input_schema: Any = None,
    ) -> Json:
        """Raises `RpcError` for the server's error, and `Failure` otherwise. Cancelling it tells the server to stop."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self.ended.is_set():
            raise self.why_ended()
        request_id = request_id or next(self._request_ids)
        message = _message(method, params, progress_token=request_id if on_progress else None)
        message["id"] = request_id
        pending = _PendingRequest(method, asyncio.get_running_loop().create_future())
        self._pending[request_id] = pending
        if on_progress:
            self._progress_handlers[request_id] = on_progress
        try:
            await self._send(message, input_schema)
            reply = await pending.reply
        except asyncio.CancelledError:
            if method not in _NEVER_CANCELLED:
                cancellation = {"requestId": request_id, "reason": "caller cancelled"}
                with anyio.move_on_after(_CANCEL_SECS, shield=True):
                    await self.notify("notifications/cancelled", cancellation)
            raise
        except Exception as error:
            raise unexpected("the MCP client", error) from None
        finally:
            del self._pending[request_id]
            if on_progress:
                del self._progress_handlers[request_id]
        if isinstance(reply, Exception):
            raise reply
        return reply

    @contextmanager
    def follow_progress(self, on_progress: OnProgress | None) -> Iterator[Json]:
        """For progress that outlasts its request, as a task's does. Gives what the request's `_meta` has to hold."""
        if on_progress is None:
            yield {}
            return
        token = next(self._request_ids)
        self._progress_handlers[token] = on_progress
        try:
            yield {"progressToken": token}
        finally:
            del self._progress_handlers[token]

    async def notify(self, method: str, params: Json) -> None:
        if not self.ended.is_set():
            await self._send(_message(method, params))

    def start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task that is cancelled when the channel ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget_task)
        return task

    def settle_request(self, request_id: RequestId | None, reply: Json | RpcError | Failure) -> None:
        """A reply that nobody waits for is dropped."""
        pending = self._find_pending(request_id)
        if pending and not pending.reply.done():
            pending.reply.set_result(reply)

    def fail_all_requests(self, failure: Failure) -> None:
        for request_id in self._pending:
            self.settle_request(request_id, failure)

    async def _run(self) -> None:
        try:
            with self._scope:
                await self._run_transport()
        except Exception as error:
            self.fail(self._diagnose(_first_in_group(error)))
        finally:
            self._end()
            self._is_open.set()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=CLOSE_SECS)

    async def _stay_open(self) -> None:
        self._is_open.set()
        await self.ended.wait()

    def _diagnose(self, error: BaseException) -> Failure:
        """Says what an exception from the transport means."""
        return error if isinstance(error, Failure) else unexpected("the MCP client", error)

    def _end(self) -> None:
        self.ended.set()
        self.fail_all_requests(self.why_ended())
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    def _forget_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.warning("handling a message from a server raised %s", type(task.exception()).__name__)

    def _find_pending(self, request_id: object) -> _PendingRequest | None:
        return _find_by_id(self._pending, request_id)

    def _receive(self, message: JsonRpcMessage) -> None:
        if self.ended.is_set():
            return
        if message.method is None:
            error = message.error
            reply = RpcError(error.code, error.message, error.data) if error else message.result or {}
            self.settle_request(message.id, reply)
        elif message.id is None:
            self._receive_notification(message.method, message.params or {})
        else:
            self._answering[message.id] = self.start_task(
                self._answer(message.id, message.method, message.params or {})
            )

    def _receive_notification(self, method: str, params: Json) -> None:
        try:
            if method == "notifications/progress":
                self._report_progress(params)
            elif method == "notifications/cancelled":
                self._stop_answering(params.get("requestId"))
            self._take_notification(method, params)
        except Exception as error:  # One malformed notification must not cost the messages behind it.
            logger.warning("handling a notification from a server raised %s", type(error).__name__)

    def _report_progress(self, params: Json) -> None:
        on_progress = _find_by_id(self._progress_handlers, params.get("progressToken"))
        progress = _as_number(params.get("progress"))
        if on_progress is None or progress is None:
            return
        total = _as_number(params.get("total"))
        text = params.get("message")

        async def report() -> None:
            await on_progress(progress, total, text if isinstance(text, str) else None)

        self.start_task(report())

    def _stop_answering(self, request_id: object) -> None:
        if isinstance(request_id, int | str) and request_id in self._answering:
            self._answering.pop(request_id).cancel()

    async def _answer(self, request_id: RequestId, method: str, params: Json) -> None:
        reply: Json = {"jsonrpc": "2.0", "id": request_id}
        try:
            reply["result"] = await self._answer_request(method, params)
        except RpcError as error:
            reply["error"] = error.as_json()
        except Exception as error:
            logger.warning("answering a request from a server raised %s", type(error).__name__)
            reply["error"] = RpcError(protocol.INTERNAL_ERROR, "Internal error").as_json()
        finally:
            self._answering.pop(request_id, None)
        await self._send(reply)


def _message(method: str, params: Json, progress_token: RequestId | None = None) -> Json:
    """Builds a notification. With an id added, it is a request."""
    # Without our trace context, a traced server would start a trace, and so a run, for each message. Some servers
    # of both eras take any `_meta` on the handshake for the newer era's, and refuse it.
    meta = {} if method == "initialize" else trace_meta()
    params = dict(params)
    meta |= protocol.as_object(params.pop("_meta", None))
    if progress_token is not None:
        meta["progressToken"] = progress_token
    if meta:
        params["_meta"] = meta
    message: Json = {"jsonrpc": "2.0", "method": method}
    if params:
        message["params"] = params
    return message


def _find_by_id(entries: dict[RequestId, T], id: object) -> T | None:
    # Some servers send a numeric id back as a string.
    if isinstance(id, str):
        with suppress(ValueError):
            id = int(id)
    return entries.get(id) if isinstance(id, int | str) else None


def _as_number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _first_in_group(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
