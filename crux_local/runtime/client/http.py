"""The HTTP transports: the SDK's, over a client that keeps the facts which the SDK discards."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp.client._transport import TransportStreams
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.inbound import MCP_METHOD_HEADER
from mcp_types import JSONRPCError

from crux_local import limits
from crux_local.runs.advice import SESSION_END_UNCONFIRMED
from crux_local.runtime.client import http_failures as explain
from crux_local.runtime.client.channel import ServerChannel, message_too_large
from crux_local.runtime.client.http_settings import trusted_authorities
from crux_local.runtime.failure import Failure
from crux_local.runtime.oauth.refusals import look_for_metadata
from crux_local.runtime.oauth.tokens import token_auth
from crux_local.runtime.transports import LOOPBACK_MOUNTS, Http
from crux_local.surrogates import replace_lone_surrogates

_MOST_REDIRECTS = 5
_PROBE_SECS = 2
_ENDPOINT_EVENT = re.compile(rb"(?m)^event: ?endpoint\r?$")


class RequestFailed(PerRequestError):
    """Fails one request. The SDK hands it to that request's caller and stays connected."""

    def __init__(self, failure: Failure):
        super().__init__(failure.summary)
        self.failure = failure


class HttpChannel(ServerChannel):
    def __init__(self, transport: Http, endpoint: str):
        super().__init__()
        self.transport = transport
        # The URL in a form that is safe to show.
        self.endpoint = endpoint

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[TransportStreams]:
        explain.check_settings(self.transport)
        url, limit = self.transport.url, limits.MCP_MESSAGE_BYTES
        if self.transport.kind == "sse":
            factory: Any = lambda **_: _McpHttpClient(self)  # noqa: E731
            async with sse_client(url, httpx_client_factory=factory, max_sse_event_size=limit) as streams:
                yield streams
        else:
            async with (
                _McpHttpClient(self) as client,
                streamable_http_client(
                    url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams


class _McpHttpClient(httpx2.AsyncClient):
    def __init__(self, channel: HttpChannel):
        super().__init__(
            headers={name: value.strip() for name, value in channel.transport.headers.items()},
            timeout=None,  # each step has its own
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            mounts=LOOPBACK_MOUNTS,
            verify=trusted_authorities(),
            auth=token_auth(channel.transport),
        )
        self._channel = channel
        self._legacy = channel.transport.kind == "sse"
        self._answered = False

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        try:
            if request.method == "DELETE":
                return await self._end_session(request)
            response = await self._follow(request)
            if request.method == "GET" and not self._legacy:
                return response  # an optional stream of notices
            return await self._checked(response)
        except httpx2.RequestError as error:
            raise RequestFailed(explain.network_failure(error, self._channel.endpoint)) from None
        except Failure as failure:
            raise RequestFailed(failure) from None

    async def _follow(self, request: httpx2.Request) -> httpx2.Response:
        transport = self._channel.transport
        for hops in range(_MOST_REDIRECTS + 1):
            try:
                response = await super().send(request, stream=True, follow_redirects=False)
            except Failure as no_token:
                raise no_token.before_sending() from None
            if (onward := response.next_request) is None:
                break
            await response.aclose()
            downgrade = request.url.scheme == "https" and onward.url.scheme != "https"
            unsafe = downgrade or onward.method != request.method or hops == _MOST_REDIRECTS
            if transport.redirect != "follow" or unsafe:
                raise explain.redirect_failure(response, onward.url, transport, can_follow=not unsafe)
            if _origin(onward.url) != _origin(request.url):
                for name in (*transport.headers, "authorization", "cookie"):
                    onward.headers.pop(name, None)
            request = onward
        return response

    async def _checked(self, response: httpx2.Response) -> httpx2.Response:
        request, status = response.request, response.status_code
        first, self._answered = not self._answered, self._answered or response.is_success
        kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        if response.is_success and kind == "text/event-stream":
            return _decoded(response, stream=_Events(response, self._channel, first and not self._legacy))
        body = await _read(response)
        expects_reply = status not in (202, 204) if not self._legacy else request.method == "GET"
        is_in_session = not first and (self._legacy or MCP_SESSION_ID in request.headers)
        if response.is_success:
            if first and expects_reply and (self._legacy or kind != "application/json"):
                raise explain.not_mcp(kind, self._legacy)
        elif is_in_session and explain.is_session_forgotten(status, body):
            raise explain.session_forgotten(status)
        elif self._legacy or status not in (400, 404) or not _is_rpc_error(body):
            # A refused probe is followed by the handshake, which is soon enough to look for the other transport.
            is_handshake = first and not self._legacy and MCP_METHOD_HEADER not in request.headers
            if is_handshake and status in (400, 404, 405) and await self._serves_legacy_sse():
                raise explain.legacy_sse()
            await look_for_metadata(response, self._channel.transport)
            raise explain.status_failure(response, body, self._channel.transport, self._channel.endpoint)
        return _decoded(response, content=replace_lone_surrogates(body))

    async def _serves_legacy_sse(self) -> bool:
        probe = self.build_request("GET", self._channel.transport.url, headers={"accept": "text/event-stream"})
        with anyio.move_on_after(_PROBE_SECS), suppress(httpx2.RequestError, Failure):
            async with aclosing(await self._follow(probe)) as response, aclosing(response.aiter_bytes()) as chunks:
                start = b""
                async for chunk in chunks:
                    start += chunk
                    if (found := _ENDPOINT_EVENT.search(start)) or len(start) > 4096:
                        return found is not None
        return False

    async def _end_session(self, request: httpx2.Request) -> httpx2.Response:
        channel = self._channel
        channel.cleanup_step = "delete"
        channel.cleanup_failure = Failure.from_advice(SESSION_END_UNCONFIRMED)
        try:
            response = await self._follow(request)
        except httpx2.RequestError as error:
            channel.cleanup_failure = explain.network_failure(error, channel.endpoint)
            raise
        except Failure as failure:
            channel.cleanup_failure = failure
            raise
        await response.aclose()
        status = response.status_code
        summary = f"the server would not end the session (HTTP {status})"
        fix = SESSION_END_UNCONFIRMED.fix
        refused = response.is_error and status not in (404, 405)  # gone already; or not for clients to end
        channel.cleanup_failure = Failure("server_error", summary, fix, http_status=status) if refused else None
        return httpx2.Response(204, request=request)


class _Events(httpx2.AsyncByteStream):
    """An event stream in whole, mended lines."""

    def __init__(self, response: httpx2.Response, channel: ServerChannel, may_be_legacy: bool):
        self._response, self._channel, self._may_be_legacy = response, channel, may_be_legacy

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        async for chunk in self._response.aiter_bytes():
            pending += chunk
            if b"\n" in chunk or b"\r" in chunk or len(pending) > limits.MCP_MESSAGE_BYTES:
                # A line that is too long goes on unfinished, for the SDK to refuse.
                end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1 or len(pending)
                lines, pending = bytes(pending[:end]), pending[end:]
                # A legacy server answers a POST with this event, and then says nothing.
                if self._may_be_legacy and _ENDPOINT_EVENT.search(lines):
                    self._channel.fail(explain.legacy_sse())
                yield replace_lone_surrogates(lines)
        yield replace_lone_surrogates(bytes(pending))

    async def aclose(self) -> None:
        await self._response.aclose()


def _decoded(response: httpx2.Response, **body: Any) -> httpx2.Response:
    """The response with a body that has been inflated."""
    headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
    return httpx2.Response(response.status_code, headers=headers, request=response.request, **body)


async def _read(response: httpx2.Response) -> bytes:
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limits.MCP_MESSAGE_BYTES:
                raise message_too_large()
    return bytes(body)


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _is_rpc_error(body: bytes) -> bool:
    try:
        JSONRPCError.model_validate_json(body)
    except ValueError:
        return False
    return True
