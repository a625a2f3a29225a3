"""No hook can end or starve the gateway."""

import json
import subprocess
import threading

import anyio
import pytest
from click.testing import CliRunner

from crux_local.cli import main
from crux_local.gateway import hook_runner
from crux_local.gateway.status import running_gateways
from tests.gateway.harness import eventually, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio


def stuck_hooks(project):
    return next((gateway.stuck_hooks for gateway in running_gateways(project.db)), None)


async def call_together(session, *names):
    results = {}

    async def call(index, name):
        results[index] = await session.call(name)

    async with anyio.create_task_group() as tasks:
        for index, name in enumerate(names):
            tasks.start_soon(call, index, name)
    return [results[index].is_error for index in range(len(names))]


async def test_whatever_a_hook_raises_blocks_that_call_alone(project, caplog):
    kinds = ["CancelledError", "SystemExit", "KeyboardInterrupt", "GeneratorExit", "StopIteration", "BaseException"]
    faults = [f"{way}_{kind}" for way in ("sync", "async") for kind in kinds] + ["lookup", "subtask", "everything"]
    crm = project.server("crm", tools=[tool(name) for name in (*faults, "fine")])
    project.hooks("""
import asyncio, builtins, sys

@on("pre_tool_call", pattern="sync_*")
def raises(call):
    kind = call.name.partition("_")[2]
    raise getattr(builtins, kind, asyncio.CancelledError)

@on("pre_tool_call", pattern="async_*")
async def raises_later(call):
    await asyncio.sleep(0)
    raises(call)

@on("pre_tool_call", pattern="lookup")
async def awaits_a_cancelled_task(call):
    lookup = asyncio.create_task(asyncio.sleep(9))
    lookup.cancel()
    await lookup

@on("pre_tool_call", pattern="subtask")
async def exits_in_a_task(call):
    async def leave():
        sys.exit(0)
    await asyncio.create_task(leave())

@on("pre_tool_call", pattern="everything")
async def cancels_everything(call):
    asyncio.get_running_loop().stop()
    for task in asyncio.all_tasks():
        task.cancel()
    await asyncio.sleep(1)

@on("pre_tool_call", pattern="fine")
async def healthy(call):
    await asyncio.sleep(0)
""")
    async with project.session() as session:
        for name in faults:
            assert "A check failed to run" in text_of(await session.call(name)), name
            assert not (await session.call("fine")).is_error
    assert {call["name"] for call in crm.received()} == {"fine"}
    assert "hooks.py:19: CancelledError" in caplog.text


async def test_hooks_that_hang_are_named_and_bounded_and_leave_the_rest_working(project, monkeypatch):
    monkeypatch.setattr(hook_runner, "MOST_RUNS_FOR_A_TOOL", 3)
    project.server("crm", tools=[tool(name) for name in ("hangs", "deaf", "releases")])
    project.hooks("""
import asyncio, threading
released = threading.Event()

@on("pre_tool_call")
def waits(call):
    if call.name == "hangs":
        released.wait(60)

@on("pre_tool_call", pattern="deaf")
async def ignores_cancellation(call):
    while not released.is_set():
        try:
            await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            pass

on("tool_result", pattern="releases")(lambda call, result: released.set())
""")
    project.set(hook_timeout_secs=0.5)
    async with project.session() as session:
        for _ in range(2):
            assert all(await call_together(session, *["hangs", "deaf"] * 10))
        await eventually(lambda: stuck_hooks(project) == {"waits": 3, "ignores_cancellation": 3})
        assert sum(thread.name == "crux-hook" for thread in threading.enumerate()) == 3
        status = CliRunner().invoke(main, ["status", "--db", str(project.db)])
        assert status.exit_code == 1 and "waits has not returned from 3 calls" in status.output

        assert not (await session.call("releases")).is_error
        await eventually(lambda: stuck_hooks(project) == {})
        assert await call_together(session, "hangs", "deaf") == [False, False]


async def test_an_async_hook_that_blocks_its_loop_holds_up_no_other(project):
    project.server("crm", tools=[tool(name) for name in ("blocks", "fine", "releases")])
    project.hooks("""
import asyncio, threading
released = threading.Event()

@on("pre_tool_call", pattern="blocks")
async def forgets_to_await(call):
    released.wait(60)

@on("pre_tool_call", pattern="fine")
async def healthy(call):
    pass

on("tool_result", pattern="releases")(lambda call, result: released.set())
""")
    project.set(hook_timeout_secs=1)
    async with project.session() as session:
        assert await call_together(session, "blocks", "fine", "fine") == [True, False, False]
        assert not (await session.call("fine")).is_error
        await eventually(lambda: stuck_hooks(project) == {"forgets_to_await": 1})
        await session.call("releases")
        await eventually(lambda: stuck_hooks(project) == {})


async def test_a_hook_that_spins_is_ended_and_async_hooks_share_a_loop(project):
    project.server("crm", tools=[tool(name) for name in ("spins", "spins_async", "fine")])
    project.hooks("""
import asyncio
loops = set()

@on("pre_tool_call", pattern="spins")
def spins(call):
    while True:
        try:
            pass
        except Exception:
            pass

@on("pre_tool_call", pattern="spins_async")
async def spins_async(call):
    spins(call)

@on("pre_tool_call", pattern="fine")
async def before(call):
    loops.add(asyncio.get_running_loop())

@on("tool_result")
async def after(call, result):
    return ToolResult.of(str(len(loops | {asyncio.get_running_loop()})))
""")
    project.set(hook_timeout_secs=0.4)
    async with project.session() as session:
        assert text_of(await session.call("fine")) == "1"
        assert await call_together(session, "spins", "spins_async") == [True, True]
        await eventually(lambda: not any(thread.name == "crux-hook" for thread in threading.enumerate()))
        assert text_of(await session.call("fine")) == "1"


def test_the_gateway_exits_when_its_client_leaves_whatever_hooks_still_run(project):
    names = ["sync", "pooled", "blocking"]
    project.server("crm", tools=[tool(name) for name in names])
    project.hooks("""
import asyncio, time
on("pre_tool_call", pattern="sync")(lambda call: time.sleep(600))
on("pre_tool_call", pattern="pooled")(lambda call: asyncio.to_thread(time.sleep, 600))

@on("pre_tool_call", pattern="blocking")
async def blocking(call):
    time.sleep(600)
""")
    project.set(hook_timeout_secs=0.2)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "editor", "version": "1"}}
    with project.process(stdin=subprocess.PIPE) as gateway:

        def request(method, params):
            gateway.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode())
            gateway.stdin.write(b"\n")
            gateway.stdin.flush()
            return json.loads(gateway.stdout.readline())["result"]

        request("initialize", hello)
        assert all(request("tools/call", {"name": name})["isError"] for name in names)
        gateway.stdin.close()
        assert gateway.wait(30) == 0
