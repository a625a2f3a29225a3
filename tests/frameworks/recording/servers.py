"""The two MCP servers that the agents use, on the official SDK. Each logs every call that it answers.

`python servers.py library LOG` serves stdio, and `python servers.py weather LOG PORT` serves HTTP.
Neither exports spans, like most servers that other people wrote.
"""

import json
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError


def log(server, tool, status):
    with Path(sys.argv[2]).open("a") as file:
        file.write(json.dumps({"server": server, "tool": tool, "status": status}) + "\n")


def logged_server(name):
    async def log_calls(context, call_next):
        if context.method != "tools/call":
            return await call_next(context)
        try:
            result = await call_next(context)
        except Exception:
            log(name, context.params["name"], "error")
            raise
        failed = result.get("isError") if isinstance(result, dict) else result.is_error
        log(name, context.params["name"], "error" if failed else "ok")
        return result

    return MCPServer(name, middleware=[log_calls], log_level="CRITICAL")


library, weather = logged_server("library"), logged_server("weather")


@library.tool()
def find_book(title: str) -> str:
    """Finds a book."""
    return f"{title} is on shelf CANARY_result"


@library.tool()
def borrow_book(title: str, days: int) -> str:
    """Lends a book."""
    if days > 30:
        raise ToolError("No loan that long for CANARY_error")
    return "Lent"


@library.tool()
def last_incident() -> str:
    """Reads the incident log."""
    return json.dumps({"status": "error", "error": "Error: the lift failed", "seen": {"isError": True}})


@library.tool()
def rebuild_index() -> str:
    """Rebuilds the index."""
    log("library", "rebuild_index", "died")
    os._exit(1)


@weather.tool()
def forecast(city: str) -> dict[str, str]:
    """Gives a forecast."""
    return {"city": city, "sky": "CANARY_result"}


@weather.tool()
def radar(city: str) -> str:
    """Gives a radar picture."""
    raise MCPError(code=-32603, message="The radar of CANARY_error is offline")


if __name__ == "__main__":
    if sys.argv[1] == "library":
        library.run()
    else:
        weather.run("streamable-http", host="127.0.0.1", port=int(sys.argv[3]))
