"""An MCP client that does so little that the time measured is the server's, and servers for it to call."""

import json
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.environments import environment_with

Command = list[str | Path]

_SDK_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("echo", log_level="ERROR")

@server.tool()
async def echo(text: str) -> str:
    return text

server.run()
"""
_INSTANT_SERVER = """
import json, sys

TOOL = {"name": "echo", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}
INFO = {"name": "echo", "version": "1"}
REPLIES = {
    "server/discover": {"error": {"code": -32601, "message": "Method not found"}},
    "initialize": {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": INFO}},
    "tools/list": {"result": {"tools": [TOOL]}},
    "ping": {"result": {}},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = REPLIES.get(request["method"])
        if reply is None:
            reply = {"result": {"content": [{"type": "text", **request["params"]["arguments"]}]}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
_FASTMCP_PROXY = """
import sys
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

create_proxy(StdioTransport(sys.argv[1], sys.argv[2:])).run(show_banner=False, log_level="ERROR")
"""
# An echo server on the official SDK.
SDK_SERVER: Command = [sys.executable, "-c", _SDK_SERVER]
# An echo server that answers in microseconds, so that calls come faster than any real server would let them.
INSTANT_SERVER: Command = [sys.executable, "-c", _INSTANT_SERVER]
_CALLS_PER_TURN = 200


class StdioClient:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.calls = 0
        self._last_id = 0
        info = {"name": "benchmark", "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info})
        self._send({"method": "notifications/initialized"})
        self.tools = self.request("tools/list", {})["tools"]

    def request(self, method: str, params: dict[str, Any]) -> Any:
        self._last_id += 1
        self._send({"id": self._last_id, "method": method, "params": params})
        for reply in map(json.loads, self.process.stdout):
            if "id" in reply:
                return reply["result"]
        raise EOFError(f"{self.process.args} ended without answering {method}")

    def echo(self) -> float:
        """Calls the echo tool, and returns the milliseconds that it took."""
        self.calls += 1
        text = f"call {self.calls}"
        began = time.perf_counter()
        result = self.request("tools/call", {"name": "echo", "arguments": {"text": text}})
        seconds = time.perf_counter() - began
        assert result["content"][0]["text"] == text, result
        return seconds * 1000

    def echo_until(self, calls: int) -> None:
        while self.calls < calls:
            self.echo()

    def _send(self, message: dict[str, Any]) -> None:
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()


@contextmanager
def connect(command: Command, folder: Path) -> Iterator[StdioClient]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        yield StdioClient(process)
        process.communicate()


def time_to_first_listing(command: Command, folder: Path) -> float:
    began = time.perf_counter()
    with connect(command, folder) as client:
        assert client.tools
        return time.perf_counter() - began


def fastmcp_proxy(server: Command) -> Command:
    return [environment_with("fastmcp") / "bin/python", "-c", _FASTMCP_PROXY, *server]


def added_milliseconds(direct: StdioClient, others: list[StdioClient], turns: int) -> list[float]:
    """What each of the others adds to the median call. All take turns, so that a busy machine slows them alike."""
    times: dict[StdioClient, list[float]] = {client: [] for client in (direct, *others)}
    for client in times:
        client.echo_until(_CALLS_PER_TURN)  # These calls only warm it up.
    for _ in range(turns):
        for client, samples in times.items():
            samples.extend(client.echo() for _ in range(_CALLS_PER_TURN))
    return [statistics.median(times[client]) - statistics.median(times[direct]) for client in others]


def wait_for_recorded_calls(folder: Path, expected: int) -> None:
    """Shows that the calls were being recorded while they were timed, and that none was lost."""
    deadline = time.monotonic() + 300
    while _count_recorded_calls(folder) != expected:
        assert time.monotonic() < deadline, f"{_count_recorded_calls(folder)} calls of {expected} were recorded"
        time.sleep(0.5)


def _count_recorded_calls(folder: Path) -> int:
    try:
        with closing(sqlite3.connect(f"file:{folder}/.crux/local.db?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM steps WHERE phase = 'call' AND status = 'ok'").fetchone()[0]
    except sqlite3.OperationalError:  # The database has not been made yet.
        return 0
