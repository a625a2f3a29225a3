"""Serves any number of clients over Streamable HTTP. The gateway lends out credentials, so all need the token."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from mcp.server.lowlevel.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from crux_local import limits
from crux_local.guards.access import Access
from crux_local.guards.http import Guard
from crux_local.guards.upgrades import Http11Protocol

PATH = "/mcp"


class _Listener(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The gateway handles them, since it has children to close."""
        yield


async def serve_http(server: Server[Any], sockets: list[socket.socket], access: Access) -> None:
    """Until cancelled."""
    # An editor may sit idle for hours, and few clients start a new session by themselves.
    sessions = StreamableHTTPSessionManager(
        server, max_request_body_size=limits.MCP_MESSAGE_BYTES, session_idle_timeout=24 * 3600
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].rstrip("/") == PATH:
            await sessions.handle_request(scope, receive, send)
        else:
            await PlainTextResponse(f"The MCP endpoint is {PATH}\n", 404)(scope, receive, send)

    config = uvicorn.Config(
        Guard(app, access),
        http=Http11Protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    async with sessions.run():
        await _Listener(config).serve(sockets)
