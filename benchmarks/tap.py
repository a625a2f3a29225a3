"""What the tap adds to a call and to a start, beside FastMCP's proxy; and its memory. Run: python -m benchmarks.tap"""

import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks.gateway import PROXY, UPSTREAM, Client, client_of

# It answers in microseconds, so the calls come faster than any real server would let them.
BARE_SERVER = """
import json, sys

TOOL = {"name": "echo", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "echo", "version": "1"}},
    "tools/list": {"tools": [TOOL]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = RESULTS.get(request["method"]) or {"content": [{"type": "text", **request["params"]["arguments"]}]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
ROUNDS, CALLS_A_ROUND = 10, 200
STARTS = 11
MANY_CALLS = 100_000

Row = tuple[str, str, str]


def tapped(server: Path, database: Path) -> list[str | Path]:
    return ["-m", "crux_local", "tap", "--id", "echo", "--db", database, "--", sys.executable, server]


def wait_for_calls(database: Path, count: int) -> None:
    """Also shows that the tap was recording, and lost nothing."""
    deadline = time.monotonic() + 900
    while time.monotonic() < deadline:
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as db:
            if db.execute("SELECT count(*) FROM steps WHERE phase = 'call' AND status = 'ok'").fetchone()[0] == count:
                return
        time.sleep(0.5)
    raise AssertionError(f"{database} does not have {count} calls")


def cpu_ms(client: Client) -> float:
    """Of the process that the client talks to, without its children."""
    times = psutil.Process(client.process.pid).cpu_times()
    return (times.user + times.system) * 1000


def latency(folder: Path) -> Iterator[Row]:
    server, database = folder / "upstream.py", folder / "latency.db"
    commands: dict[str, list[str | Path]] = {
        "direct": [server],
        "proxy": [folder / "proxy.py", server],
        "tap": tapped(server, database),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        clients = {name: stack.enter_context(client_of(*command)) for name, command in commands.items()}
        at_start = {name: cpu_ms(client) for name, client in clients.items()}
        for _ in range(ROUNDS + 1):  # interleaved, so that a busy machine slows them all alike
            for name, client in clients.items():
                times[name] += [client.call_ms() for _ in range(CALLS_A_ROUND)]
        cpu = {name: (cpu_ms(client) - at_start[name]) / len(times[name]) for name, client in clients.items()}
    wait_for_calls(database, (ROUNDS + 1) * CALLS_A_ROUND)
    medians = {name: statistics.median(each[CALLS_A_ROUND:]) for name, each in times.items()}  # one round warms up
    added, by_proxy = medians["tap"] - medians["direct"], medians["proxy"] - medians["direct"]
    measured = f"{added:.2f} ms, {added / by_proxy:.0%} of the {by_proxy:.2f} ms that FastMCP's proxy adds"
    yield "Added to a call by the tap, recording", measured, "at most 10%"
    measured = f"{cpu['tap']:.2f} ms, {cpu['tap'] / cpu['proxy']:.0%} of the {cpu['proxy']:.2f} ms of FastMCP's proxy"
    yield "CPU time of the tap's relay for a call", measured, "–"


def start(folder: Path) -> Row:
    server = folder / "bare.py"
    times: dict[str, list[float]] = {"direct": [], "tap": []}
    for _ in range(STARTS):
        for name, command in (("direct", [server]), ("tap", tapped(server, folder / "start.db"))):
            started = time.perf_counter()
            with client_of(*command):
                times[name].append(time.perf_counter() - started)
    added = statistics.median(times["tap"]) - statistics.median(times["direct"])
    return "Added by the tap to a server's start, until its first tool list", f"{added:.3f} s", "at most 0.1 s"


def megabytes(client: Client) -> tuple[float, float]:
    """Of the relay and the recording together: resident, and with the pages that they share counted once."""
    relay = psutil.Process(client.process.pid)
    (recording,) = [each for each in relay.children() if "crux_local.tap" in each.cmdline()]
    resident = relay.memory_info().rss + recording.memory_info().rss
    # What the relay does not hold alone is the interpreter's own code, which the recording has too.
    shared_once = relay.memory_full_info().uss + recording.memory_info().rss
    return resident / 1e6, shared_once / 1e6


def memory(folder: Path, server: str, what: str) -> Row:
    database = folder / f"{server}.db"
    sizes = []
    with client_of(*tapped(folder / server, database)) as client:
        for calls in (MANY_CALLS // 5, MANY_CALLS - MANY_CALLS // 5):
            for _ in range(calls):
                client.call_ms()
            sizes.append(megabytes(client))
    wait_for_calls(database, MANY_CALLS)
    (early, _), (late, shared_once) = sizes
    measured = f"{early:.0f} and {late:.0f} MB; {shared_once:.0f} MB with shared pages counted once"
    return f"Tap memory after {MANY_CALLS // 5:,} and {MANY_CALLS:,} calls to {what}", measured, "at most 50 MB, flat"


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {"upstream.py": UPSTREAM, "proxy.py": PROXY, "bare.py": BARE_SERVER}.items():
            (folder / file).write_text(text)
        yield from latency(folder)
        yield start(folder)
        yield memory(folder, "bare.py", "a server that answers at once")


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ", flush=True)
