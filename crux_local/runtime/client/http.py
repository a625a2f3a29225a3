"""The HTTP transports. They are the SDK's, over an HTTP client that keeps the facts which the SDK discards."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import CONNECTION_CLOSED, ErrorData, JSONRPCError

from crux_local import limits
from crux_local.runs.advice import SESSION_END_UNCONFIRMED
from crux_local.runtime import protocol
from crux_local.runtime.client import http_failures, rpc_failures
from crux_local.runtime.client.http_settings import MOST_REDIRECTS, client_options, content_type, routing_headers
from crux_local.runtime.client.sdk_channels import SdkChannel
from crux_local.runtime.failure import Failure
from crux_local.runtime.oauth.refusals import look_for_metadata
from crux_local.runtime.oauth.tokens import token_auth
from crux_local.runtime.protocol import Json
from crux_local.runtime.transports import Http
from crux_local.surrogates import replace_lone_surrogates

_LEGACY_CHECK_SECS = 2
_LEGACY_CHECK_BYTES = 4096
# How long closing waits for the server to take our cancellations.
_LAST_CANCELLATIONS_SECS = 1
_EVENT_STREAM = "text/event-stream"
# A legacy SSE server begins its stream with this event.
_ENDPOINT_EVENT = re.compile(rb"(?m)^event: ?endpoint\r?$")


class HttpChannel(SdkChannel):
    def __init__(self, transport: Http, endpoint: str):
        super().__init__()
        self.transport = transport
        # The URL in a form that is safe to show.
        self.endpoint = endpoint
        self.can_be_probed = transport.kind != "sse"
        self._cancellations_to_post = 0

    @asynccontextmanager
    async def _sdk_transport(self) -> AsyncIterator[Any]:
        url = self.transport.url
        limit = limits.MCP_MESSAGE_BYTES
        if self.transport.kind == "sse":
            async with sse_client(url, httpx_client_factory=self._create_client, max_sse_event_size=limit) as streams:
                yield streams
        else:
            async with (
                self._create_client() as client,
                streamable_http_client(
                    url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams

    async def _send(self, message: Json, input_schema: Any = None) -> None:
        # In the newer era, the SDK cancels a request by closing its response, and posts nothing.
        if _is_cancellation(message) and self.protocol_version not in protocol.MODERN_PROTOCOL_VERSIONS:
            self._cancellations_to_post += 1
        await super()._send(message, input_schema)

    async def _stay_open(self) -> None:
        await super()._stay_open()
        # The SDK drops what it has yet to post when it closes, and the server would go on with a cancelled call.
        with anyio.move_on_after(_LAST_CANCELLATIONS_SECS):
            while self._cancellations_to_post:
                await anyio.sleep(0.005)

    def note_posted(self, body: bytes) -> None:
        if self._cancellations_to_post and _is_cancellation(json.loads(body)):
            self._cancellations_to_post -= 1

    def _create_client(self, headers: object = None, timeout: object = None, auth: object = None) -> httpx2.AsyncClient:
        """The arguments are the SDK's defaults, which are not wanted."""
        return _McpHttpClient(self)

    def _headers_for(self, message: Json, input_schema: Any) -> dict[str, str]:
        headers = routing_headers(message, input_schema)
        if self.protocol_version:
            headers.setdefault(protocol.MCP_PROTOCOL_VERSION_HEADER, self.protocol_version)
        return headers

    def _diagnose(self, error: BaseException) -> Failure:
        # The content type has been checked, so an error of the event stream is about its size limit.
        return rpc_failures.message_too_large() if isinstance(error, httpx2.SSEError) else super()._diagnose(error)

    def _receive_from_sdk(self, item: SessionMessage) -> None:
        if isinstance(item.message, JSONRPCError):
            pending = self._find_pending(item.message.id)
            failure = _diagnose_sdk_error(item.message.error, item.metadata, pending.method) if pending else None
            if failure:
                self.settle_request(item.message.id, failure)
                return
        super()._receive_from_sdk(item)

    def fail_post(self, message: Json, failure: Failure) -> None:
        """Tells those who wait that a message could not be sent. Nobody waits for a notification."""
        if "method" in message:
            self.settle_request(message.get("id"), failure)
        else:
            # It is our answer to the server's question, on which any request in flight may depend.
            self.fail_all_requests(rpc_failures.connection_closed())


def _is_cancellation(message: Json) -> bool:
    return message.get("method") == "notifications/cancelled"


def _diagnose_sdk_error(error: ErrorData, metadata: object, method: str) -> Failure | None:
    """Returns None for an error that the server sent, and a failure for one that the SDK made up in its place.

    For a reply that it cannot read, the SDK gives nothing but the text to tell the two apart. If its wording changes,
    the tests of size, nesting and malformed replies in `tests/discover/test_http.py` fail.
    """
    if error.code == CONNECTION_CLOSED and metadata is not None:  # A server cannot set the metadata.
        return rpc_failures.connection_closed()
    if error.code == CONNECTION_CLOSED and error.message.startswith("SSE stream failed: "):
        return rpc_failures.message_too_large()
    is_unreadable = error.message.startswith(("Failed to parse JSON response: ", "Failed to parse SSE message: "))
    if error.code != protocol.PARSE_ERROR or not is_unreadable:
        return None
    if "recursion limit exceeded" in error.message:
        return rpc_failures.message_too_deep()
    return rpc_failures.malformed_reply(method, error.message)


class _McpHttpClient(httpx2.AsyncClient):
    """Follows redirects, and diagnoses each response before the SDK sees it."""

    def __init__(self, channel: HttpChannel):
        super().__init__(auth=token_auth(channel.transport), **client_options(channel.transport))
        self._channel = channel
        self._is_legacy = channel.transport.kind == "sse"
        self._has_succeeded = False

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        if request.method == "DELETE":
            await self._end_session(request)
            return httpx2.Response(204, request=request)
        # Streamable HTTP uses GET to resume a reply, and for messages outside any request. A server may refuse both.
        is_optional_stream = request.method == "GET" and not self._is_legacy
        try:
            response = await self._follow_redirects(request)
            if not is_optional_stream:
                return await self._check_response(response, request)
            return self._repair_events(response) if _is_event_stream(response) else response
        except httpx2.RequestError as error:
            failure = http_failures.network_failure(error, self._channel.endpoint)
        except Failure as error:
            failure = error
        finally:
            if request.method == "POST":
                self._channel.note_posted(request.content)
        if is_optional_stream:
            # After this kind of error, the SDK opens the stream again once a request with a token has succeeded.
            raise OAuthError(failure.summary)
        if request.method == "GET":
            raise failure
        # An exception would end the SDK's whole transport, so the failure goes straight to the request's caller.
        self._channel.fail_post(json.loads(request.content), failure)
        return httpx2.Response(202, request=request)

    async def _follow_redirects(self, request: httpx2.Request) -> httpx2.Response:
        transport = self._channel.transport
        for hops in range(MOST_REDIRECTS + 1):
            try:
                response = await super().send(request, stream=True, follow_redirects=False)
            except Failure as token_failure:
                raise token_failure.before_sending() from None
            onward = response.next_request
            if onward is None:
                break
            await response.aclose()
            leaves_https = request.url.scheme == "https" and onward.url.scheme != "https"
            is_unsafe = leaves_https or onward.method != request.method or hops == MOST_REDIRECTS
            if transport.redirect != "follow" or is_unsafe:
                raise http_failures.redirect_failure(response, onward.url, transport, can_follow=not is_unsafe)
            if (onward.url.scheme, onward.url.netloc) != (request.url.scheme, request.url.netloc):
                for name in (*transport.headers, "authorization", "cookie"):
                    onward.headers.pop(name, None)
            request = onward
        return response

    async def _check_response(self, response: httpx2.Response, original: httpx2.Request) -> httpx2.Response:
        """Returns the response for the SDK to read, or raises `Failure`. `original` is the request before redirects."""
        is_first = not self._has_succeeded
        self._has_succeeded |= response.is_success
        if _is_event_stream(response):
            return self._repair_events(response, may_be_legacy=is_first and not self._is_legacy)
        body = await _read_body(response)
        if response.is_success:
            self._check_success(response, original, is_first=is_first)
        else:
            await self._check_error(response, body, is_first=is_first)
        return _with_inflated_body(response, content=replace_lone_surrogates(body))

    def _repair_events(self, response: httpx2.Response, *, may_be_legacy: bool = False) -> httpx2.Response:
        return _with_inflated_body(response, stream=_EventStream(response, self._channel, may_be_legacy=may_be_legacy))

    def _check_success(self, response: httpx2.Response, original: httpx2.Request, *, is_first: bool) -> None:
        """For a response that is not an event stream."""
        kind = content_type(response)
        if self._is_legacy:
            if original.method == "GET":
                raise http_failures.not_mcp(kind, legacy=True)
            return
        has_body = response.status_code not in (202, 204)
        if has_body and kind.startswith("application/json"):
            return
        if has_body and is_first:
            raise http_failures.not_mcp(kind, legacy=False)
        message = json.loads(original.content)
        if "id" in message and "method" in message:
            detail = f"HTTP {response.status_code}, with the content type {kind or 'left out'}"
            raise rpc_failures.malformed_reply(message["method"], detail)

    async def _check_error(self, response: httpx2.Response, body: bytes, *, is_first: bool) -> None:
        """Only a JSON-RPC error, which the SDK hands to the request's caller, does not raise `Failure`."""
        status = response.status_code
        sent_headers = response.request.headers
        is_in_session = not is_first and (self._is_legacy or protocol.MCP_SESSION_ID_HEADER in sent_headers)
        if is_in_session and http_failures.is_session_forgotten(status, body):
            raise http_failures.session_forgotten(status)
        if not self._is_legacy and status in (400, 404) and _is_rpc_error(body):
            return
        # A refused probe is followed by the handshake, which is soon enough to look for the other transport.
        is_handshake = is_first and not self._is_legacy and protocol.MCP_METHOD_HEADER not in sent_headers
        if is_handshake and status in (400, 404, 405) and await self._serves_legacy_sse():
            raise http_failures.legacy_sse()
        await look_for_metadata(response, self._channel.transport)
        raise http_failures.status_failure(response, body, self._channel.transport, self._channel.endpoint)

    async def _serves_legacy_sse(self) -> bool:
        request = self.build_request("GET", self._channel.transport.url, headers={"accept": _EVENT_STREAM})
        with anyio.move_on_after(_LEGACY_CHECK_SECS), suppress(httpx2.RequestError, Failure):
            response = await self._follow_redirects(request)
            async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
                start = b""
                async for chunk in chunks:
                    start += chunk
                    if _ENDPOINT_EVENT.search(start):
                        return True
                    if len(start) > _LEGACY_CHECK_BYTES:
                        break
        return False

    async def _end_session(self, request: httpx2.Request) -> None:
        channel = self._channel
        channel.cleanup_step = "delete"
        # This failure stands if the request is cancelled for taking too long.
        channel.cleanup_failure = Failure.from_advice(SESSION_END_UNCONFIRMED)
        try:
            response = await self._follow_redirects(request)
        except httpx2.RequestError as error:
            channel.cleanup_failure = http_failures.network_failure(error, channel.endpoint)
            return
        except Failure as failure:
            channel.cleanup_failure = failure
            return
        await response.aclose()
        channel.cleanup_failure = None
        status = response.status_code
        # With 404 the session is gone already, and with 405 it is not for clients to end.
        if response.is_error and status not in (404, 405):
            summary = f"the server would not end the session (HTTP {status})"
            channel.cleanup_failure = Failure("server_error", summary, SESSION_END_UNCONFIRMED.fix, http_status=status)


class _EventStream(httpx2.AsyncByteStream):
    """Passes on an event stream in whole lines, with any half of a surrogate pair replaced."""

    def __init__(self, response: httpx2.Response, channel: HttpChannel, *, may_be_legacy: bool):
        self._response = response
        self._channel = channel
        self._may_be_legacy = may_be_legacy

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        async for chunk in self._response.aiter_bytes():
            pending += chunk
            if b"\n" in chunk or b"\r" in chunk:
                end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            elif len(pending) > limits.MCP_MESSAGE_BYTES:
                end = len(pending)  # The line goes on unfinished, for the SDK to refuse.
            else:
                continue
            lines = bytes(pending[:end])
            pending = pending[end:]
            # A legacy server answers a POST with this event, and then says nothing.
            if self._may_be_legacy and _ENDPOINT_EVENT.search(lines):
                self._channel.fail(http_failures.legacy_sse())
            yield replace_lone_surrogates(lines)
        yield replace_lone_surrogates(bytes(pending))

    async def aclose(self) -> None:
        await self._response.aclose()


def _is_event_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.status_code != 202 and content_type(response) == _EVENT_STREAM


def _with_inflated_body(response: httpx2.Response, **body: Any) -> httpx2.Response:
    """The body has been decompressed already, so the header that would have that done again is dropped."""
    headers = [(name, value) for name, value in response.headers.raw if name.lower() != b"content-encoding"]
    return httpx2.Response(response.status_code, headers=headers, request=response.request, **body)


async def _read_body(response: httpx2.Response) -> bytes:
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limits.MCP_MESSAGE_BYTES:
                raise rpc_failures.message_too_large()
    return bytes(body)


def _is_rpc_error(body: bytes) -> bool:
    try:
        JSONRPCError.model_validate_json(body)
    except ValueError:
        return False
    return True
