"""Measures what the gateway adds to a call, beside FastMCP's proxy, and whether its memory grows."""

import json
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.bench import Bench
from benchmarks.environments import installed_version
from benchmarks.stdio_client import (
    INSTANT_SERVER,
    SDK_SERVER,
    Command,
    added_milliseconds,
    connect,
    fastmcp_proxy,
    wait_for_recorded_calls,
)
from benchmarks.tables import Row, row
from tests.support.site import CRUX

_GATEWAY = [*CRUX, "gateway"]
_HOOKS = """
from crux_local.gateway.hooks import on

@on("pre_tool_call")
def before(call):
    pass

@on("tool_result")
def after(call, result):
    pass
"""


def measure(bench: Bench) -> Iterator[Row]:
    yield from _measure_calls(bench)
    yield _measure_memory(bench)


def _measure_calls(bench: Bench) -> Iterator[Row]:
    plain_project = _new_project(bench, SDK_SERVER)
    hooked_project = _new_project(bench, SDK_SERVER, settings='[gateway]\nhooks = "hooks.py"')
    (hooked_project / "hooks.py").write_text(_HOOKS)
    with (
        connect(SDK_SERVER, plain_project) as direct,
        connect(fastmcp_proxy(SDK_SERVER), plain_project) as proxy,
        connect(_GATEWAY, plain_project) as plain,
        connect(_GATEWAY, hooked_project) as hooked,
    ):
        by_proxy, by_plain, by_hooked = added_milliseconds(direct, [proxy, plain, hooked], turns=bench.scaled(6))
    wait_for_recorded_calls(plain_project, plain.calls)
    wait_for_recorded_calls(hooked_project, hooked.calls)

    yield row(f"Added to a call by the proxy of FastMCP {installed_version('fastmcp')}", f"{by_proxy:.2f} ms")
    share = by_plain / by_proxy
    measured = f"{by_plain:.2f} ms, {share:.0%} of the proxy's"
    yield row("Added by the gateway, recording", measured, "33% of it", is_met=share <= 0.33)
    measured = f"{by_hooked:.2f} ms, {by_hooked / by_proxy:.0%} of the proxy's"
    yield row("Added by the gateway with two sync hooks, recording", measured)


def _measure_memory(bench: Bench) -> Row:
    project = _new_project(bench, INSTANT_SERVER)
    few, many = bench.scaled(10_000), bench.scaled(30_000)
    with connect(_GATEWAY, project) as client:
        gateway = psutil.Process(client.process.pid)
        client.echo_until(few)
        early = gateway.memory_info().rss / 1e6
        client.echo_until(many)
        late = gateway.memory_info().rss / 1e6
    wait_for_recorded_calls(project, many)
    name = f"Gateway memory after {few:,} and {many:,} calls"
    return row(name, f"{early:.0f} and {late:.0f} MB", "within 5%", is_met=late <= 1.05 * early)


def _new_project(bench: Bench, server: Command, settings: str = "") -> Path:
    folder = bench.new_folder()
    transport = f"command = {json.dumps(server[0])}\nargs = {json.dumps(server[1:])}"
    config = f'[[mcp.servers]]\nname = "echo"\n[mcp.servers.transport]\n{transport}\n{settings}\n'
    (folder / "crux.toml").write_text(config)
    return folder
