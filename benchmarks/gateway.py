"""What the gateway adds to a call, beside FastMCP's proxy; and its memory. Run: python -m benchmarks.gateway"""

import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

UPSTREAM = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("echo", log_level="ERROR")

@server.tool()
async def echo(text: str) -> str:
    return text

server.run()
"""
PROXY = """
import sys
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

create_proxy(StdioTransport(sys.executable, [sys.argv[1]])).run(show_banner=False, log_level="ERROR")
"""
HOOKS = """
from crux_local.gateway.hooks import on

@on("pre_tool_call")
def before(call):
    pass

@on("tool_result")
def after(call, result):
    pass
"""
ROUNDS, CALLS_A_ROUND = 10, 200
MANY_CALLS = 100_000


class Client:
    """As little as will do, so that the time is the server's."""

    def __init__(self, process: subprocess.Popen[bytes]):
        self.process, self._last_id = process, 0
        info = {"name": "benchmark", "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info})
        self._send({"method": "notifications/initialized"})
        self.request("tools/list", {})

    def _send(self, message: dict[str, Any]) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def request(self, method: str, params: dict[str, Any]) -> Any:
        assert self.process.stdout
        self._last_id += 1
        self._send({"id": self._last_id, "method": method, "params": params})
        return next(reply for reply in map(json.loads, self.process.stdout) if "id" in reply)["result"]

    def call_ms(self) -> float:
        text, started = f"call {self._last_id}", time.perf_counter()
        result = self.request("tools/call", {"name": "echo", "arguments": {"text": text}})
        took = time.perf_counter() - started
        assert result["content"][0]["text"] == text, result
        return took * 1000


@contextmanager
def client_of(*arguments: str | Path) -> Iterator[Client]:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        yield Client(process)
        process.communicate()


def gateway(folder: Path, settings: str = "") -> list[str | Path]:
    folder.mkdir()
    transport = f"command = {json.dumps(sys.executable)}, args = ['../upstream.py']"
    (folder / "crux.toml").write_text(f"[[mcp.servers]]\nname = 'echo'\ntransport = {{ {transport} }}\n{settings}")
    return ["-m", "crux_local", "gateway", "--config", folder / "crux.toml"]


def recorded_calls(folder: Path) -> int:
    with closing(sqlite3.connect(folder / ".crux/local.db")) as db:
        return int(db.execute("SELECT count(*) FROM steps WHERE phase = 'call'").fetchone()[0])


def latency(folder: Path) -> Iterator[tuple[str, str, str]]:
    commands: dict[str, list[str | Path]] = {
        "direct": [folder / "upstream.py"],
        "FastMCP proxy": [folder / "proxy.py", folder / "upstream.py"],
        "the gateway": gateway(folder / "plain"),
        "the gateway with two sync hooks": gateway(folder / "hooked", "[gateway]\nhooks = '../hooks.py'"),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        clients = {name: stack.enter_context(client_of(*command)) for name, command in commands.items()}
        for _ in range(ROUNDS + 1):  # interleaved, so that a busy machine slows them all alike
            for name, client in clients.items():
                times[name] += [client.call_ms() for _ in range(CALLS_A_ROUND)]
    times = {name: each[CALLS_A_ROUND:] for name, each in times.items()}  # the first round warms up
    added = {name: statistics.median(each) - statistics.median(times["direct"]) for name, each in times.items()}
    assert recorded_calls(folder / "plain") == (ROUNDS + 1) * CALLS_A_ROUND
    proxy = added["FastMCP proxy"]
    for name, target in zip(list(commands)[2:], ("at most 33%", "–"), strict=True):
        measured = f"{added[name]:.2f} ms, {added[name] / proxy:.0%} of the {proxy:.2f} ms that FastMCP's proxy adds"
        yield f"Added to a call by {name}, recording", measured, target


def memory(folder: Path) -> tuple[str, str, str]:
    sizes = []
    with client_of(*gateway(folder / "long")) as client:
        for calls in (MANY_CALLS // 5, MANY_CALLS - MANY_CALLS // 5):
            for _ in range(calls):
                client.call_ms()
            sizes.append(psutil.Process(client.process.pid).memory_info().rss / 1e6)
    assert recorded_calls(folder / "long") == MANY_CALLS
    return (
        f"Gateway memory after {MANY_CALLS // 5:,} and {MANY_CALLS:,} calls",
        "{:.0f} and {:.0f} MB".format(*sizes),
        "flat",
    )


def measure() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {"upstream.py": UPSTREAM, "proxy.py": PROXY, "hooks.py": HOOKS}.items():
            (folder / file).write_text(text)
        yield from latency(folder)
        yield memory(folder)


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ", flush=True)
