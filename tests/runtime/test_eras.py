"""Servers of either protocol era or both, and servers that forget a session."""

import asyncio
import json
import sys

import pytest

from crux_local.runtime import SourceError, stdio, streamable_http
from crux_local.runtime.client import session
from tests.support.mock_server import MODERN, tool
from tests.support.servers import http_server

pytestmark = pytest.mark.anyio

BOTH_ERAS = """
import json, sys, time
time.sleep(float(sys.argv[1]))
for line in sys.stdin:
    request = json.loads(line)
    is_modern = "io.modelcontextprotocol/protocolVersion" in request.get("params", {}).get("_meta", {})
    result = {
        "initialize": {"protocolVersion": "2025-11-25"},
        "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "new" if is_modern else "old", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": []},
    }.get(request["method"])
    if result:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def over(support, server, **source):
    return support(source={"transport": streamable_http(url=server.url), **source})


async def test_a_server_of_both_eras_speaks_the_newer_however_slowly_it_starts(support, monkeypatch):
    monkeypatch.setattr(session, "_PROBE_SECS", 0.7)
    transport = stdio(command=sys.executable, args=["-ISc", BOTH_ERAS, "1.2"])
    async with support(source={"transport": transport}).open() as tools:
        assert tools.names == ["crm_new"]


@pytest.mark.parametrize("fault", [{"exit_on": {"server/discover": 1}}, {"hang_on": ["server/discover"]}])
async def test_an_older_server_that_cannot_take_the_probe_is_started_again(support, crm, monkeypatch, fault):
    monkeypatch.setattr(session, "_PROBE_SECS", 0.3)
    crm.change(**fault)
    async with support().open() as tools:
        assert not (await tools.call("crm_search")).is_error
    assert len(crm.pids) == 2 and crm.survivors == []


async def test_a_server_is_spared_a_probe_that_it_has_died_of(support, crm):
    crm.change(exit_on={"server/discover": 1})
    for _ in range(2):
        async with support().open():
            pass
    assert len(crm.pids) == 3


async def test_a_server_that_ends_before_reading_is_started_once(support, tmp_path):
    transport = stdio(command="sh", args=["-c", "echo x >> starts; sleep 0.1; exit 3"], cwd=tmp_path)
    with pytest.raises(SourceError, match="exited with code 3"):
        async with support(source={"transport": transport}).open():
            pass
    assert (tmp_path / "starts").read_text() == "x\n"


@pytest.mark.parametrize("status", [400, 403, 404, 405, 500, None])
async def test_an_older_http_server_may_refuse_the_probe_in_any_way(support, monkeypatch, status):
    monkeypatch.setattr(session, "_PROBE_SECS", 0.3)

    def respond(exchange):
        if exchange.body.get("method") != "server/discover":
            exchange.mcp()
        elif status:
            exchange.reply(status)
        else:
            exchange.hold_open()

    with http_server(respond) as server:
        async with over(support, server).open() as tools:
            assert tools.names == ["crm_echo"]


class Forgetful:
    def __init__(self, refusal):
        self.refusal = refusal
        self.session = 1
        self.ran = []
        self.tools = [tool("a"), tool("b")]

    def __call__(self, exchange):
        method = exchange.body.get("method")
        if method != "initialize" and exchange.headers["mcp-session-id"] != str(self.session):
            return exchange.reply(*self.refusal)
        if method == "tools/call":
            self.ran.append(exchange.body["params"]["name"])
        return exchange.mcp({"tools": self.tools}, mcp_session_id=self.session)


NO_SESSION = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No valid session ID provided"}}


@pytest.mark.parametrize("refusal", [(404,), (400, NO_SESSION)])
async def test_a_forgotten_session_is_renewed_once_and_each_call_runs_once(support, refusal):
    forgetful = Forgetful(refusal)
    with http_server(forgetful) as server:
        async with over(support, server).open() as tools:
            for _ in range(2):
                forgetful.session += 1
                results = await asyncio.gather(tools.call("crm_a"), tools.call("crm_b"))
                assert [result.outcome for result in results] == ["ok", "ok"]
    assert sorted(forgetful.ran) == ["a", "a", "b", "b"]
    assert sum(request.body.get("method") == "initialize" for request in server.requests) == 3


async def test_a_tool_that_changed_in_the_restart_is_not_called(support):
    forgetful = Forgetful((404,))
    with http_server(forgetful) as server:
        async with over(support, server).open() as tools:
            forgetful.session, forgetful.tools = 2, [tool("a", description="Now it deletes."), tool("b")]
            changed, same = await tools.call("crm_a"), await tools.call("crm_b")
    assert changed.diagnosis.cause == "drift" and "It did not run." in changed.text
    assert same.outcome == "ok" and forgetful.ran == ["b"]


async def test_a_schema_that_is_only_reordered_in_the_restart_is_no_change(support):
    forgetful = Forgetful((404,))
    forgetful.tools = [tool("a", {"type": "object", "required": ["x", "y"]})]
    with http_server(forgetful) as server:
        async with over(support, server).open() as tools:
            forgetful.session, forgetful.tools = 2, [tool("a", {"type": "object", "required": ["y", "x"]})]
            assert (await tools.call("crm_a", {"x": 1, "y": 2})).outcome == "ok"


def calls_answered_by(respond, settings=None):
    def dispatch(exchange):
        if exchange.body.get("method", "").startswith(("tools/call", "tasks/")):
            return respond(exchange)
        return exchange.mcp(settings, mcp_session_id="s")

    return http_server(dispatch)


def answer(exchange, result):
    exchange.reply(200, {"jsonrpc": "2.0", "id": exchange.body["id"], "result": result})


@pytest.mark.parametrize(
    ("status", "told"),
    [
        (401, "did not run"),
        (404, "did not run"),
        (429, "did not run"),
        (500, "may or may not"),
        (504, "may or may not"),
    ],
)
async def test_the_model_is_told_whether_a_failed_call_ran(support, status, told):
    with calls_answered_by(lambda exchange: exchange.reply(status)) as server:
        async with over(support, server).open() as tools:
            assert told in (await tools.call("crm_echo")).text
    sent = sum(request.body.get("method") == "tools/call" for request in server.requests)
    assert sent == (2 if status == 404 else 1)


async def test_a_reply_with_only_a_state_is_continued(support):
    def respond(exchange):
        state = exchange.body["params"].get("requestState", "")
        done = {"content": [{"type": "text", "text": state}]}
        answer(exchange, done if state == "xx" else {"resultType": "input_required", "requestState": state + "x"})

    with calls_answered_by(respond, {"era": "modern", "versions": [MODERN]}) as server:
        async with over(support, server).open() as tools:
            assert (await tools.call("crm_echo")).text == "xx"


AS_TASK = tool("research", execution={"taskSupport": "required"})
TASK_CAPABILITIES = {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}}
WITH_TASKS = {
    "tools": [AS_TASK],
    "replies": {"initialize": {"protocolVersion": "2025-11-25", "capabilities": TASK_CAPABILITIES}},
}


async def test_a_tool_that_requires_a_task_is_called_as_one(support):
    def respond(exchange):
        params = exchange.body["params"]
        if "task" in params:
            answer(exchange, {"task": {"taskId": "t1", "status": "working"}})
        else:
            answer(exchange, {"content": [{"type": "text", "text": f"{exchange.body['method']} {params['taskId']}"}]})

    with calls_answered_by(respond, WITH_TASKS) as server:
        async with over(support, server).open() as tools:
            assert (await tools.call("crm_research")).text == "tasks/result t1"


async def test_the_progress_of_a_task_reaches_the_caller(support):
    call_meta = {}

    def respond(exchange):
        if exchange.body["method"] == "tools/call":
            call_meta.update(exchange.body["params"]["_meta"])
            return answer(exchange, {"task": {"taskId": "t1", "status": "working"}})
        progress = {"progressToken": call_meta["progressToken"], "progress": 1}
        messages = [
            {"jsonrpc": "2.0", "method": "notifications/progress", "params": progress},
            {"jsonrpc": "2.0", "id": exchange.body["id"], "result": {"content": []}},
        ]
        return exchange.stream("".join(f"data: {json.dumps(message)}\n\n" for message in messages))

    reports = asyncio.Queue()
    with calls_answered_by(respond, WITH_TASKS) as server:
        async with over(support, server).open() as tools:
            await tools.call("crm_research", on_progress=lambda *report: reports.put(report))
            assert await asyncio.wait_for(reports.get(), 5) == (1, None, None)


async def test_tools_that_the_protocol_rules_out_are_left_out_and_the_rest_work(support, crm, caplog):
    bad_header = {"type": "object", "properties": {"a": {"type": "string", "x-mcp-header": "not a token"}}}
    elsewhere = {"type": "object", "properties": {"a": {"$ref": "http://127.0.0.1:1/schema.json"}}}
    crm.change(era="modern", tools=[tool("bad", bad_header), tool("far", elsewhere), AS_TASK, tool("good")])
    async with support().open() as tools:
        assert tools.names == ["crm_good"]
    assert "x-mcp-header" in caplog.text and "only as a task" in caplog.text
