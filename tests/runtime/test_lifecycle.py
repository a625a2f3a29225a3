import asyncio
import pickle
import random

import anyio
import psutil
import pytest
from mcp.server.mcpserver import Context, MCPServer

from crux_local.errors import CruxError
from crux_local.runtime import SourceError, ToolCall, fixture, mcp_source, prompt, stdio, streamable_http, tool_policy
from crux_local.runtime.connection import Connection
from crux_local.runtime.tools import exposed_tools
from crux_local.runtime.tracing import TracedRun
from tests.support.mock_server import tool
from tests.support.servers import Mock, http_server

pytestmark = pytest.mark.anyio


async def test_a_source_is_inert_and_each_invocation_has_its_own_server(support, crm):
    chat = support()
    assert crm.pids == []
    for _ in range(2):
        async with chat.open() as tools:
            assert tools.names == ["crm_search", "crm_update"] and len(crm.survivors) == 1
    assert len(crm.pids) == 2 and crm.survivors == []
    with pytest.raises(CruxError, match="closed"):
        await tools.call("crm_search")


async def test_the_applications_own_error_comes_out_as_it_is(support, crm, recorded):
    with pytest.raises(KeyError):
        async with support().open():
            raise KeyError("private-detail")
    assert crm.survivors == []
    assert recorded.roots[0].status.description == "KeyError" and "private-detail" not in recorded.text


async def test_concurrent_tenants_never_share_a_credential(support, recorded):
    async def transport(tenant):
        await asyncio.sleep(0)
        return streamable_http(url=server.url, headers={"Authorization": f"Bearer token-of-{tenant}"})

    async def serve(tenant):
        async with chat.open(context=tenant) as tools:
            await tools.call("crm_echo", {"text": tenant})

    chat = support(source={"transport": transport})
    with http_server() as server:
        await asyncio.gather(*(serve(f"t{n}") for n in range(5)))
    calls = [each for each in server.requests if each.body.get("method") == "tools/call"]
    pairs = {(each.body["params"]["arguments"]["text"], each.headers["authorization"]) for each in calls}
    assert pairs == {(f"t{n}", f"Bearer token-of-t{n}") for n in range(5)}
    assert "token-of" not in recorded.text


async def test_sources_connect_concurrently(crm):
    everyone = asyncio.Barrier(3)

    async def transport(_):
        await everyone.wait()
        return crm.transport()

    sources = [mcp_source(id=name, transport=transport, prefix=name, timeout_secs=10) for name in "abc"]
    async with prompt(id="three", use=sources).open() as tools:
        assert len(tools) == 6


async def test_one_failed_source_fails_the_open_and_the_others_close(crm, recorded):
    sources = [mcp_source(id="crm", transport=crm.transport()), mcp_source(id="gone", transport=stdio(command="/gone"))]
    with pytest.raises(SourceError, match="gone could not connect") as raised:
        async with prompt(id="two", use=sources, tracer_provider=recorded.provider).open():
            pytest.fail("the body must not run")
    assert raised.value.diagnosis.cause == "command_not_found"
    assert crm.survivors == [] and recorded.values("mcp.cleanup", "crux.serverId") == ["crm"]
    assert not recorded.roots[0].status.is_ok


async def test_a_transport_function_that_raises_keeps_its_text_to_itself(support, recorded):
    with pytest.raises(SourceError, match="raised ValueError"):
        async with support(source={"transport": lambda _: int("vault-secret")}).open():
            pass
    assert "vault-secret" not in recorded.text
    assert recorded.values("mcp.connect", "crux.failurePhase") == ["transport-configuration"]


async def test_a_transport_function_that_hangs_is_not_blamed_on_the_server(support):
    with pytest.raises(SourceError, match=r"its transport function did not finish within 0\.05 s") as raised:
        await support(source={"transport": lambda _: asyncio.sleep(9), "timeout_secs": 0.05}).start(None, None)
    assert raised.value.diagnosis.cause == "timeout"


async def test_an_absent_allowlisted_tool_is_unavailable_and_a_hidden_one_cannot_be_called(support, crm):
    async with support(source={"allow": ["search", "upd*", "merge"]}).open() as tools:
        assert tools.names == ["crm_search"] and tools.unavailable == ("crm_upd*", "crm_merge")
        for name in ("crm_merge", "crm_update", "update", "search"):
            assert (await tools.call(name)).is_error
        await tools.call("crm_search")
    assert [call["name"] for call in crm.received()] == ["search"]


@pytest.mark.parametrize(("bad", "cause"), [(tool("a.b"), "invalid_name"), ({"name": "a"}, "invalid_schema")])
async def test_a_bad_tool_fails_the_open_only_if_it_is_selected(support, crm, bad, cause):
    crm.change(tools=[tool("search"), bad])
    with pytest.raises(SourceError) as raised:
        async with support().open():
            pass
    assert raised.value.diagnosis.cause == cause and crm.survivors == []
    async with support(source={"deny": [bad["name"]]}).open() as tools:
        assert tools.names == ["crm_search"]


async def test_a_collision_fails_the_open(crm):
    with pytest.raises(SourceError, match="a and b both expose"):
        async with prompt(id="p", use=[mcp_source(id=id, transport=crm.transport()) for id in "ab"]).open():
            pass


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: mcp_source(id="a", transport=stdio(command="x"), allow=["a"], deny=["b"]),
        lambda: mcp_source(id="a", transport=stdio(command="x"), deny="delete"),
        lambda: mcp_source(id="a", transport="http://127.0.0.1/mcp"),
        lambda: stdio(command="x", args="a b"),
        lambda: stdio(command="x", env={"TOKEN": None}),
        lambda: streamable_http(url="http://127.0.0.1", redirect="yes"),
        lambda: tool_policy(id="p", action="deny"),
        lambda: tool_policy(id="p", action="block", match=["a"]),
        lambda: prompt(id="p", use=[mcp_source(id="a", transport=stdio(command="x"))] * 2),
        lambda: prompt(id="p", middleware=[print]),
    ],
)
def test_mistakes_are_refused_where_they_are_written(mistake):
    with pytest.raises(CruxError):
        mistake()


async def test_nothing_is_left_after_200_invocations_cancelled_at_random_points(support, crm, recorded):
    chat = support()
    loop, chance = asyncio.get_running_loop(), random.Random(1)

    async def invoke():
        async with chat.open() as tools:
            for _ in range(5):
                await tools.call("crm_search", {"text": "a"})

    async def cancelled_after(delay, style):
        if style == "anyio":
            with anyio.move_on_after(delay) as scope:
                await invoke()
            return scope.cancelled_caught
        task = asyncio.create_task(invoke())
        await asyncio.wait([task], timeout=delay)
        task.cancel()
        while style == "repeatedly" and task.cancel():
            await asyncio.sleep(0.001)
        await asyncio.wait([task])
        return task.cancelled() or task.result()

    await invoke()
    started = loop.time()
    await invoke()
    whole = loop.time() - started
    process = psutil.Process()
    before = asyncio.all_tasks(), process.children(recursive=True), process.num_fds()
    styles = ["once", "repeatedly", "anyio"]
    cancelled = [await cancelled_after(chance.uniform(0, whole), styles[n % 3]) for n in range(200)]
    await asyncio.sleep(0.01)  # Pipes close on the next turn of the loop.
    assert sum(map(bool, cancelled)) > 20
    assert (asyncio.all_tasks(), process.children(recursive=True)) == before[:2] and process.num_fds() <= before[2]
    assert crm.survivors == []
    assert {span.attributes["crux.run.id"] for span in recorded.spans} == {
        root.attributes["crux.run.id"] for root in recorded.roots
    }


async def test_a_connection_outlives_its_run_and_reports_notices_and_death(crm, recorded):
    changed, run = asyncio.Event(), TracedRun("connect", recorded.provider)
    connection = Connection(mcp_source(id="crm", transport=crm.transport()), changed.set)
    try:
        await connection.connect(run)
        discovery = await connection.discover(run)
        discovery.record({})
        run.end()
        await exposed_tools(discovery)["search"].call(
            TracedRun("call", recorded.provider), ToolCall("search", {"announce": True}, "1")
        )
        await changed.wait()
        psutil.Process(crm.pids[0]).kill()
        assert (await connection.lost()).evidence == {"signal": "SIGKILL"}
    finally:
        await connection.close(run)
    assert recorded.values("tool.call", "crux.discoveryRunId") == [run.id]


async def test_the_newer_era_is_asked_for_change_notices(tmp_path):
    mock = Mock(tmp_path, era="modern", list_changed=True)
    changed = asyncio.Event()
    run = TracedRun("connect")
    connection = Connection(mcp_source(id="crm", transport=mock.transport()), changed.set)
    try:
        await connection.connect(run)
        await connection.session.call_tool(tool("echo"), {"arguments": {"announce": True}})
        await asyncio.wait_for(changed.wait(), 10)
    finally:
        await connection.close(run)


def crm_stand_in():
    server = MCPServer("stand-in", log_level="ERROR")

    @server.tool()
    async def search(text: str, context: Context) -> list[str]:
        await context.report_progress(1, 2)
        return [text]

    return server


async def test_fixtures_bind_the_same_prompt_and_give_it_an_identity(support, crm):
    live = support(tool_policy(id="p", action="report"))
    in_process = live.with_fixtures({"crm": fixture(crm_stand_in(), revision="v1")})
    spawned = live.with_fixtures({"crm": fixture(crm.transport(), revision="v2")})
    async with in_process.open() as tools:
        assert (await tools.call("crm_search", {"text": "a"})).structured_content == {"result": ["a"]}
    assert crm.pids == []
    async with spawned.open() as tools:
        assert (await tools.call("crm_search", {"text": "a"})).text == '{"text": "a"}'

    v1 = {"crm": fixture(crm_stand_in(), revision="v1")}
    assert live.identity is None and in_process.identity == live.with_fixtures(v1).identity
    others = [spawned, support().with_fixtures(v1), support(source={"deny": ["x"]}).with_fixtures(v1)]
    assert len({in_process.identity, *(other.identity for other in others)} - {None}) == 4
    half_live = prompt(id="p", use=[*in_process.sources, mcp_source(id="files", transport=crm.transport())])
    assert half_live.identity is None
    with pytest.raises(CruxError, match="no source 'cmr'"):
        live.with_fixtures({"cmr": v1["crm"]})


async def test_a_source_error_can_leave_a_worker_process(support):
    with pytest.raises(SourceError) as raised:
        await support(source={"transport": stdio(command="/nowhere/crm")}).start(None, None)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.diagnosis) == (str(raised.value), raised.value.diagnosis)
