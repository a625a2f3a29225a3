"""The server of every capture, traced as its client is. It serves stdio, or HTTP on the port that it is given."""

import os
import signal
import sys
from typing import Annotated

from clients.tracing import INSTRUMENTATION, start_tracing

start_tracing(is_server=True)
PORT = int(sys.argv[1]) if sys.argv[1:] else None

if INSTRUMENTATION == "fastmcp":
    from fastmcp import FastMCP
    from fastmcp.exceptions import ToolError

    server = FastMCP("library")
    http_options = {"host": "127.0.0.1", "port": PORT}
elif INSTRUMENTATION in ("logfire", "traceloop"):
    from mcp.server.fastmcp import FastMCP
    from mcp.server.fastmcp.exceptions import ToolError

    server = FastMCP("library", log_level="CRITICAL", port=PORT or 0)
    http_options = {}
else:
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("library", log_level="CRITICAL")
    http_options = {"host": "127.0.0.1", "port": PORT}


@server.tool()
def find_book(title: str, password: str = "") -> str:
    """Finds a book."""
    return f"{title} is on shelf CANARY_result"


@server.tool()
def borrow_book(title: str, days: int) -> str:
    """Lends a book."""
    raise ToolError("No loan that long for CANARY_error")


@server.tool()
def list_loans(overdue: bool = False) -> list[str]:
    """Lists the books that are lent."""
    return []


if os.environ["SCENE"] == "confirm":
    from mcp.server.mcpserver.resolve import Elicit, Resolve
    from pydantic import BaseModel

    class Confirmation(BaseModel):
        is_sure: bool

    def ask() -> Elicit[Confirmation]:
        return Elicit("Discard the book?", Confirmation)

    @server.tool()
    def discard_book(title: str, confirmation: Annotated[Confirmation, Resolve(ask)]) -> str:
        """Discards a book."""
        return "Discarded"


# An ordinary exit lets the exporter send its last spans.
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
if PORT:
    server.run("streamable-http", **http_options)
else:
    server.run()
