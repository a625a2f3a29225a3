"""Gives the client stdio, and passes its messages to and from a server on Streamable HTTP.

The SDK's transport would parse each message and write it anew. Here a message is read only to choose its headers.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import httpx2

from crux_local.errors import CruxError
from crux_local.privacy.secrets import all_issued
from crux_local.runs import advice
from crux_local.runtime.client import http_failures
from crux_local.runtime.client.http_settings import (
    MOST_REDIRECTS,
    check_settings,
    client_options,
    content_type,
    routing_headers,
)
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.oauth.tokens import token_auth
from crux_local.runtime.protocol import (
    INTERNAL_ERROR,
    MCP_PROTOCOL_VERSION_HEADER,
    MCP_SESSION_ID_HEADER,
    PROTOCOL_VERSION_META_KEY,
    Json,
    as_object,
)
from crux_local.runtime.transports import Http
from crux_local.tap.copies import Copies, log_to_stderr

_EVENT_STREAM = "text/event-stream"
# After one of these statuses, a stream of events may be offered again.
_PASSING_FAILURES = (408, 429, 500, 502, 503, 504)
_RECONNECT_SECONDS = 1.0
_LONGEST_RECONNECT_SECONDS = 30.0
# A notification may hold up the messages behind it for this long, so that the server gets them in order.
_ORDER_SECONDS = 5.0
# Once stdin has closed, the answers that are still due are awaited for this long.
_LAST_ANSWERS_SECONDS = 30.0
_CLOSE_SECONDS = 1.0


def _parse_message(text: bytes) -> Json:
    """Returns an empty message for a batch or for text that is not JSON. The tap passes both on all the same."""
    try:
        return as_object(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _as_fields(failure: Failure) -> dict[str, Any]:
    return {name: getattr(failure, name) for name in ("cause", "summary", "fix", "detail", "evidence")}


@dataclass
class _Exchange:
    """One message of the client's, and what has come of it."""

    line: bytes
    message: Json
    is_answered: bool = False
    is_cancelled: bool = False
    # The answer to a handshake that the tap repeats is not for the client.
    is_repeat: bool = False
    # The server's event stream says where to resume it, and after how long.
    last_event_id: str = ""
    retry_seconds: float = _RECONNECT_SECONDS

    @property
    def method(self) -> Any:
        return self.message.get("method")

    @property
    def params(self) -> dict[str, Any]:
        return as_object(self.message.get("params"))

    @property
    def stated_version(self) -> str | None:
        """The version in the request's `_meta`. Since 2026-07-28 each request has one, and there is no session."""
        version = as_object(self.params.get("_meta")).get(PROTOCOL_VERSION_META_KEY)
        return version if isinstance(version, str) else None

    @property
    def awaits_answer(self) -> bool:
        return "method" in self.message and "id" in self.message and not self.is_answered

    @property
    def is_answer_due(self) -> bool:
        """A server need not answer a cancelled request. If it does, the answer is still passed on."""
        return self.awaits_answer and not self.is_cancelled


class _HttpRelay:
    def __init__(self, transport: Http, http: httpx2.AsyncClient, copies: Copies) -> None:
        self._transport = transport
        self._endpoint: str = transport.facts()["endpoint"]
        self._http = http
        self._copies = copies
        self._session_headers: dict[str, str] = {}
        # The client's own `initialize` and `initialized`, to repeat if the server forgets the session.
        self._handshake: list[_Exchange] = []
        self._renewing = asyncio.Lock()
        self._input_schemas: dict[str, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._requests: dict[asyncio.Task[None], _Exchange] = {}
        self._listener: asyncio.Task[None] | None = None
        self._authorization: str | None = None

    async def send(self, line: bytes) -> None:
        """Starts to send one line of the client's, and returns when the next may follow."""
        exchange = _Exchange(line, _parse_message(line))
        if exchange.method == "notifications/cancelled":
            for task, request in self._requests.items():
                if request.message["id"] != exchange.params.get("requestId"):
                    continue
                request.is_cancelled = True
                if request.stated_version:
                    # Since 2026-07-28, a request is cancelled by closing its HTTP connection.
                    task.cancel()
                    return
        if exchange.method == "initialize":
            self._handshake = [exchange]
        elif exchange.method == "notifications/initialized":
            self._handshake[1:] = [exchange]

        task = self._start(self._deliver(exchange))
        if exchange.awaits_answer:
            self._requests[task] = exchange
            task.add_done_callback(self._requests.pop)
        if exchange.method == "initialize" or not exchange.awaits_answer:
            await asyncio.wait([task], timeout=_ORDER_SECONDS)

    async def wait_for_last_answers(self) -> None:
        waiting = [
            task
            for task, request in self._requests.items()
            if not request.is_cancelled and request.method != "subscriptions/listen"
        ]
        if waiting:
            await asyncio.wait(waiting, timeout=_LAST_ANSWERS_SECONDS)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if MCP_SESSION_ID_HEADER not in self._session_headers:
            self._copies.note("closed", (None, None))
            return
        failure = None
        try:
            async with asyncio.timeout(_CLOSE_SECONDS), self._request("DELETE", self._session_headers) as response:
                # 404 means that the session is gone already, and 405 that the server does not let clients end it.
                if response.is_error and response.status_code not in (404, 405):
                    failure = http_failures.status_failure(response, b"", self._transport, self._endpoint)
        except TimeoutError:
            failure = Failure.from_advice(advice.SESSION_END_UNCONFIRMED)
        except Failure as error:
            failure = error
        self._copies.note("closed", ("delete", _as_fields(failure) if failure else None))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _deliver(self, exchange: _Exchange) -> None:
        try:
            await self._post(exchange)
            while exchange.is_answer_due and exchange.last_event_id:
                await asyncio.sleep(exchange.retry_seconds)
                if not await self._get_events(exchange):
                    break
            if exchange.is_answer_due:
                unanswered = advice.CONNECTION_CLOSED.with_summary("the server ended its reply without an answer")
                raise Failure.from_advice(unanswered)
        except Exception as error:
            failure = error if isinstance(error, Failure) else unexpected("the tap", error)
            if not exchange.is_answer_due:
                log_to_stderr(f"{failure.summary}. {failure.fix}")
                return
            # The client would have seen the HTTP failure itself. On stdio, only an error answer can tell it.
            self._copies.note("failure", (exchange.message["id"], _as_fields(failure)))
            rpc_error = {"code": INTERNAL_ERROR, "message": f"crux tap: {failure.summary}. {failure.fix}"}
            _write_to_client(
                json.dumps({"jsonrpc": "2.0", "id": exchange.message["id"], "error": rpc_error}).encode() + b"\n"
            )

    async def _post(self, exchange: _Exchange, *, may_renew: bool = True) -> None:
        headers = {"accept": f"application/json, {_EVENT_STREAM}", "content-type": "application/json"}
        if exchange.stated_version:
            called_tool = str(exchange.params.get("name"))
            input_schema = self._input_schemas.get(called_tool) if exchange.method == "tools/call" else None
            headers |= routing_headers(exchange.message, input_schema)
        elif exchange.method != "initialize":
            headers |= self._session_headers
        async with self._request("POST", headers, exchange.line) as response:
            is_forgotten = response.status_code == 404 and MCP_SESSION_ID_HEADER in headers
            if not is_forgotten:
                await self._take_reply(exchange, response)
        if is_forgotten:
            if not may_renew:
                raise http_failures.session_forgotten()
            await self._renew_session(headers[MCP_SESSION_ID_HEADER])
            await self._post(exchange, may_renew=False)
        elif exchange.method == "notifications/initialized":
            if self._listener is not None:
                self._listener.cancel()
            self._listener = self._start(self._listen())

    async def _renew_session(self, forgotten: str) -> None:
        """Repeats the handshake. A client on HTTP would do so itself on a 404, but a client on stdio cannot be told."""
        async with self._renewing:
            if self._session_headers.get(MCP_SESSION_ID_HEADER) == forgotten:
                for original in self._handshake:
                    await self._post(_Exchange(original.line, original.message, is_repeat=True), may_renew=False)

    async def _take_reply(self, exchange: _Exchange, response: httpx2.Response) -> None:
        if exchange.method == "initialize" and response.is_success:
            session = response.headers.get(MCP_SESSION_ID_HEADER)
            self._session_headers = {MCP_SESSION_ID_HEADER: session} if session else {}
        if response.is_success and content_type(response) == _EVENT_STREAM:
            await self._take_events(exchange, response)
            return
        body = await response.aread()
        is_json = content_type(response) == "application/json"
        if response.is_error:
            reply = _parse_message(body)
            is_answer = exchange.awaits_answer and "error" in reply and reply.get("id") == exchange.message["id"]
            if response.status_code == 401:
                from crux_local.runtime.oauth.refusals import look_for_metadata  # It imports the SDK.

                await look_for_metadata(response, self._transport)
            if not is_answer or response.status_code in (401, 403):
                raise http_failures.status_failure(response, body, self._transport, self._endpoint)
            self._pass_on(exchange, body)
        elif is_json and body.strip() and (exchange.awaits_answer or not exchange.message):
            self._pass_on(exchange, body)
        elif exchange.awaits_answer and response.status_code == 202:
            exchange.is_answered = True  # The answer will come on the stream that `_listen` reads.
        elif exchange.awaits_answer:
            raise http_failures.not_mcp(content_type(response), legacy=False)

    async def _take_events(self, exchange: _Exchange, response: httpx2.Response) -> None:
        try:
            async for event in httpx2.EventSource(response, max_event_size=None):
                exchange.last_event_id = event.id or exchange.last_event_id
                if event.retry is not None:
                    exchange.retry_seconds = event.retry / 1000
                if event.event == "endpoint":
                    raise http_failures.legacy_sse()
                if event.event == "message" and event.data.strip():
                    self._pass_on(exchange, event.data.encode())
                if exchange.is_answered and (exchange.method == "initialize" or exchange.last_event_id):
                    return  # A server need not close such a stream.
        except httpx2.RequestError:
            if not exchange.last_event_id and not exchange.is_answered:
                raise

    async def _get_events(self, exchange: _Exchange) -> bool:
        """Opens a stream of events, or resumes one. Returns whether the server offered it."""
        headers = {"accept": _EVENT_STREAM, **self._session_headers}
        if exchange.last_event_id:
            headers["last-event-id"] = exchange.last_event_id
        async with self._request("GET", headers) as response:
            if response.status_code in _PASSING_FAILURES:
                raise http_failures.status_failure(response, b"", self._transport, self._endpoint)
            if not response.is_success or content_type(response) != _EVENT_STREAM:
                return False
            await self._take_events(exchange, response)
        return True

    async def _listen(self) -> None:
        """Reads what the server sends of its own accord, for as long as it offers that."""
        stream = _Exchange(b"", {})
        failed_attempts = 0
        while True:
            try:
                if not await self._get_events(stream):
                    return
                failed_attempts = 0
            except Failure:
                failed_attempts = min(failed_attempts + 1, 8)
            await asyncio.sleep(min(stream.retry_seconds * 2**failed_attempts, _LONGEST_RECONNECT_SECONDS))

    def _pass_on(self, exchange: _Exchange, text: bytes) -> None:
        reply = _parse_message(text) if exchange.awaits_answer else {}
        if reply and "method" not in reply and reply.get("id") == exchange.message["id"]:
            exchange.is_answered = True
            self._learn_from(exchange, as_object(reply.get("result")))
        if not exchange.is_repeat:
            # In JSON a line break can only be white space, and on stdio it would end the message.
            line = text.strip().replace(b"\r", b" ").replace(b"\n", b" ") + b"\n"
            self._copies.add("server", line)
            _write_to_client(line)

    def _learn_from(self, exchange: _Exchange, result: dict[str, Any]) -> None:
        if exchange.method == "initialize" and isinstance(result.get("protocolVersion"), str):
            self._session_headers[MCP_PROTOCOL_VERSION_HEADER] = result["protocolVersion"]
        elif exchange.method == "tools/list" and exchange.stated_version and isinstance(result.get("tools"), list):
            for tool in map(as_object, result["tools"]):
                self._input_schemas[str(tool.get("name"))] = tool.get("inputSchema")

    @asynccontextmanager
    async def _request(
        self, method: str, headers: dict[str, str], content: bytes | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Follows redirects within the origin. Raises `Failure`, also for a network error while the reply is read."""
        request = self._http.build_request(method, self._transport.url, headers=headers, content=content)
        try:
            for hops in range(MOST_REDIRECTS + 1):
                async with aclosing(await self._http.send(request, stream=True)) as response:
                    self._report_token(response.request.headers.get("authorization"))
                    onward = response.next_request
                    if onward is None:
                        yield response
                        return
                # Another origin must not get the credentials.
                is_same_origin = (onward.url.scheme, onward.url.netloc) == (request.url.scheme, request.url.netloc)
                if not is_same_origin or onward.method != method or hops == MOST_REDIRECTS:
                    raise http_failures.redirect_failure(response, onward.url, self._transport, can_follow=False)
                request = onward
        except httpx2.RequestError as error:
            raise http_failures.network_failure(error, self._endpoint) from None

    def _report_token(self, authorization: str | None) -> None:
        """Tells the recording of each new token, so that the token is masked in whatever is captured."""
        if authorization and authorization != self._authorization:
            self._authorization = authorization
            for token in [*all_issued(), *authorization.split()[-1:]]:
                self._copies.note("token", token)


def _write_to_client(line: bytes) -> None:
    # If the client has gone, its stdin closes too, and that ends the tap.
    with suppress(OSError):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


async def _relay_until_closed(transport: Http, copies: Copies) -> None:
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[bytes | None] = asyncio.Queue()

    def read_stdin() -> None:
        """This runs on a thread, since asyncio cannot read stdin on Windows."""
        with suppress(OSError, RuntimeError):
            for line in sys.stdin.buffer:
                copies.add("client", line)
                if line.strip():
                    loop.call_soon_threadsafe(lines.put_nowait, line.strip())
        copies.note("client_left", "stdin")
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(lines.put_nowait, None)

    async def pass_messages(http_relay: _HttpRelay) -> None:
        while (line := await lines.get()) is not None:
            await http_relay.send(line)
        await http_relay.wait_for_last_answers()

    http = httpx2.AsyncClient(auth=token_auth(transport), **client_options(transport))
    http_relay = _HttpRelay(transport, http, copies)
    passing = asyncio.create_task(pass_messages(http_relay))

    def stop(number: int, _frame: object) -> None:
        loop.call_soon_threadsafe(copies.note, "client_left", signal.Signals(number).name.lower())
        loop.call_soon_threadsafe(passing.cancel)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    threading.Thread(target=read_stdin, daemon=True).start()
    await asyncio.wait([passing])
    await http_relay.close()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def relay(transport: Http, copies: Copies) -> NoReturn:
    """Raises `CruxError` for a URL or a header that cannot be sent."""
    try:
        check_settings(transport)
    except Failure as failure:
        raise CruxError(f"the server cannot be reached: {failure.summary}. {failure.fix}") from None
    copies.start()
    asyncio.run(_relay_until_closed(transport, copies))
    copies.finish()
    # The thread that reads stdin may still be waiting, and would hold up an ordinary exit.
    os._exit(0)
