"""The SDK's matching of requests with replies, under our trace, and with a way to relay what a server sends."""

from collections.abc import Callable, Mapping
from typing import Any

from mcp.shared._otel import SendSpan
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from opentelemetry.trace import INVALID_SPAN
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from crux_local.runtime.protocol import Json, Relay, RpcError


def _with_trace_context(params: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A server that is traced would otherwise start a trace, and so a run, for each message that it gets."""
    # Not the global propagator, which would also hand the application's baggage to the server.
    context: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(context)
    if not context:
        return params
    params = params or {}
    return {**params, "_meta": context | params.get("_meta", {})}


class Dispatcher(JSONRPCDispatcher[Any]):
    """The SDK's own spans repeat ours and carry a server's error text, so it is given a span that is not kept."""

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None, **more: Any
    ) -> dict[str, Any]:
        quiet: CallOptions = {**(opts or {}), "_span": SendSpan(INVALID_SPAN)}
        # Some servers of both eras take any `_meta` on the handshake for the newer era's, and refuse it.
        if method != "initialize":
            params = _with_trace_context(params)
        return await super().send_raw_request(method, params, quiet, **more)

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
