"""Measures what the tap adds to a call, beside FastMCP's proxy, what it adds to a start, and its memory."""

import statistics
from collections.abc import Iterator

import psutil

from benchmarks.bench import Bench
from benchmarks.stdio_client import (
    INSTANT_SERVER,
    SDK_SERVER,
    Command,
    StdioClient,
    added_milliseconds,
    connect,
    fastmcp_proxy,
    time_to_first_listing,
    wait_for_recorded_calls,
)
from benchmarks.tables import Row, milliseconds_row, row
from tests.support.site import CRUX


def measure(bench: Bench) -> Iterator[Row]:
    yield from _measure_calls(bench)
    yield _measure_start(bench)
    yield _measure_memory(bench)


def tapped(server: Command) -> Command:
    return [*CRUX, "tap", "--id", "tapped", "--", *server]


def _measure_calls(bench: Bench) -> Iterator[Row]:
    folder = bench.new_folder()
    with (
        connect(SDK_SERVER, folder) as direct,
        connect(fastmcp_proxy(SDK_SERVER), folder) as proxy,
        connect(tapped(SDK_SERVER), folder) as tap,
    ):
        cpu_at_start = {client: _cpu_milliseconds(client) for client in (proxy, tap)}
        by_proxy, by_tap = added_milliseconds(direct, [proxy, tap], turns=bench.scaled(6))
        cpu = {client: (_cpu_milliseconds(client) - cpu_at_start[client]) / client.calls for client in (proxy, tap)}
    wait_for_recorded_calls(folder, tap.calls)

    share = by_tap / by_proxy
    measured = f"{by_tap:.2f} ms, {share:.0%} of the {by_proxy:.2f} ms that FastMCP's proxy adds"
    yield row("Added to a call by the tap, recording", measured, "10% of it", is_met=share <= 0.1)
    measured = f"{cpu[tap]:.2f} ms, {cpu[tap] / cpu[proxy]:.0%} of the proxy's {cpu[proxy]:.2f} ms"
    yield row("CPU time of the tap's relay for a call", measured)


def _cpu_milliseconds(client: StdioClient) -> float:
    """The CPU time of the process that the client talks to, without its children."""
    times = psutil.Process(client.process.pid).cpu_times()
    return (times.user + times.system) * 1000


def _measure_start(bench: Bench) -> Row:
    folder = bench.new_folder()
    direct, through_tap = [], []
    for _ in range(bench.scaled(7)):
        direct.append(time_to_first_listing(INSTANT_SERVER, folder))
        through_tap.append(time_to_first_listing(tapped(INSTANT_SERVER), folder))
    added = statistics.median(through_tap) - statistics.median(direct)
    return milliseconds_row("Added to a server's start, until its first listing", added, target_ms=100)


def _measure_memory(bench: Bench) -> Row:
    folder = bench.new_folder()
    few, many = bench.scaled(20_000), bench.scaled(100_000)
    with connect(tapped(INSTANT_SERVER), folder) as client:
        relay = psutil.Process(client.process.pid)
        client.echo_until(few)
        [recorder] = [child for child in relay.children() if child.cmdline() != INSTANT_SERVER]
        early = (relay.memory_info().rss + recorder.memory_info().rss) / 1e6
        client.echo_until(many)
        late = (relay.memory_info().rss + recorder.memory_info().rss) / 1e6
        # What the relay does not hold alone is the interpreter's own code, which the recorder has too.
        shared_once = (relay.memory_full_info().uss + recorder.memory_info().rss) / 1e6
    wait_for_recorded_calls(folder, many)
    measured = f"{early:.0f} and {late:.0f} MB; {shared_once:.0f} MB with shared pages counted once"
    return row(f"Tap memory after {few:,} and {many:,} calls", measured, "50 MB", is_met=max(early, late) <= 50)
