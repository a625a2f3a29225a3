"""What the gateway adds to a call, beside FastMCP's proxy; and its memory over many calls.

python benchmarks/gateway.py               needs `pip install fastmcp`
python benchmarks/gateway.py --memory 100000
"""

import argparse
import json
import os
import platform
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


def recorded_runs(folder: Path) -> int:
    with closing(sqlite3.connect(folder / ".crux/local.db")) as db:
        return int(db.execute("SELECT count(*) FROM runs").fetchone()[0])


def latency(folder: Path) -> None:
    commands: dict[str, list[str | Path]] = {
        "direct": [folder / "upstream.py"],
        "FastMCP proxy": [folder / "proxy.py", folder / "upstream.py"],
        "crux gateway": gateway(folder / "plain"),
        "with two sync hooks": gateway(folder / "hooked", "[gateway]\nhooks = '../hooks.py'"),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        clients = {name: stack.enter_context(client_of(*command)) for name, command in commands.items()}
        for _ in range(ROUNDS + 1):  # interleaved, so that a busy machine slows them all alike
            for name, client in clients.items():
                times[name] += [client.call_ms() for _ in range(CALLS_A_ROUND)]
    times = {name: each[CALLS_A_ROUND:] for name, each in times.items()}  # the first round warms up
    added = {name: statistics.median(each) - statistics.median(times["direct"]) for name, each in times.items()}
    print(f"{'ms a call':22}{'median':>8}{'mean':>8}{'p99':>8}{'added':>8}{'of FastMCP':>12}")
    for name, each in times.items():
        figures = (statistics.median(each), statistics.mean(each), statistics.quantiles(each, n=100)[-1], added[name])
        print(f"{name:22}{''.join(f'{ms:8.2f}' for ms in figures)}{added[name] / added['FastMCP proxy']:12.0%}")
    print(f"{recorded_runs(folder / 'plain'):,} runs recorded for {(ROUNDS + 1) * CALLS_A_ROUND:,} calls")


def memory(folder: Path, calls: int) -> None:
    with client_of(*gateway(folder / "plain")) as client:
        process, step = psutil.Process(client.process.pid), calls // 10
        for done in range(step, calls + 1, step):
            median = statistics.median(client.call_ms() for _ in range(step))
            print(f"{done:8,} calls {process.memory_info().rss / 2**20:7.1f} MiB {median:6.2f} ms a call", flush=True)
    size = (folder / "plain/.crux/local.db").stat().st_size
    print(f"{recorded_runs(folder / 'plain'):,} runs recorded, {size / calls:,.0f} bytes a call")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", type=int, metavar="CALLS")
    calls = parser.parse_args().memory
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {"upstream.py": UPSTREAM, "proxy.py": PROXY, "hooks.py": HOOKS}.items():
            (folder / file).write_text(text)
        memory(folder, calls) if calls else latency(folder)


if __name__ == "__main__":
    main()
