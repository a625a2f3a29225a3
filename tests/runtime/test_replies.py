"""Unusual replies, and what becomes of a call that gets no reply."""

import asyncio
import json
import sys

import anyio
import pytest

from crux_local import limits
from crux_local.runtime import stdio, streamable_http
from crux_local.runtime.client.stdio import StdioChannel
from tests.support.mock_server import tool
from tests.support.servers import http_server, wait_until

pytestmark = pytest.mark.anyio

# Answers a call with its `line` argument, in which ID stands for the request's id.
SERVER = """
import json, sys
from tests.support import mock_server
for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == "tools/call":
        print(request["params"]["arguments"]["line"].replace('"ID"', str(request["id"])), flush=True)
    elif "method" in request and "id" in request:
        mock_server.send(mock_server.answer({}, request))
"""
REPLY = {"jsonrpc": "2.0", "id": "ID", "result": {"content": [{"type": "text", "text": "found"}]}}


@pytest.fixture
def call_answered_with(support, pytestconfig):
    async def call(*values):
        transport = stdio(command=sys.executable, args=["-S", "-c", SERVER], cwd=pytestconfig.rootpath)
        async with support(source={"transport": transport, "timeout_secs": 5}).open() as tools:
            return await tools.call("crm_echo", {"line": "\n".join(map(json.dumps, values))})

    return call


async def test_a_reply_in_a_batch_is_taken(call_answered_with):
    result = await call_answered_with([{"jsonrpc": "2.0", "method": "notifications/message"}, REPLY])
    assert (result.outcome, result.text) == ("ok", "found")


async def test_a_reply_in_a_batch_is_taken_beside_a_malformed_member(call_answered_with):
    result = await call_answered_with([{"jsonrpc": "2.0", "method": "notifications/message", "params": []}, REPLY])
    assert (result.outcome, result.text) == ("ok", "found")


@pytest.mark.parametrize("members", [{}, {"result": None}, {"result": []}, {"error": "no"}, {"error": {"code": 1}}])
async def test_a_malformed_reply_fails_its_call_without_a_timeout(call_answered_with, members):
    result = await call_answered_with({"jsonrpc": "2.0", "id": "ID"} | members)
    assert "the reply to tools/call is not valid MCP" in result.text


async def test_lines_that_only_resemble_the_reply_do_not_fail_the_call(call_answered_with):
    log_line = {"id": "ID", "result": "working"}
    malformed_request = {"jsonrpc": "2.0", "id": "ID", "method": "ping", "params": []}
    error_without_id = {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "Invalid request"}}
    result = await call_answered_with(log_line, malformed_request, error_without_id, [{"id": "ID"}], REPLY)
    assert (result.outcome, result.text) == ("ok", "found")


async def test_answers_do_not_pile_up_for_a_server_that_never_reads(monkeypatch):
    monkeypatch.setattr(limits, "MCP_MESSAGE_BYTES", 100_000)
    ping = json.dumps({"jsonrpc": "2.0", "id": "x" * 10_000, "method": "ping"})
    done = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {}})
    script = 'read -r request; yes "$1" | head -n 200; echo "$2"; sleep 0.5'
    channel = StdioChannel(stdio(command="sh", args=["-c", script, "sh", ping, done]), "sh")

    async def answer(method, params):
        return {}

    await channel.open(answer, lambda method, params: None)
    try:
        await channel.request("ping", {})
        assert 0 < channel._stdin.get_write_buffer_size() < 200_000
    finally:
        await channel.close()


async def test_a_cancellation_is_posted_though_the_connection_closes_at_once(support):
    settings = {"tools": [tool("search")], "hang_on": ["tools/call"]}

    def has_call(server):
        return any(request.body.get("method") == "tools/call" for request in server.requests)

    with http_server(lambda exchange: exchange.mcp(settings)) as server:
        chat = support(source={"transport": streamable_http(url=server.url)})
        async with chat.open() as tools, anyio.create_task_group() as calls:
            calls.start_soon(tools.call, "crm_search")
            await anyio.to_thread.run_sync(wait_until, lambda: has_call(server))
            calls.cancel_scope.cancel()
        call, cancellation = [request.body for request in server.requests if request.body][-2:]
    assert cancellation["method"] == "notifications/cancelled" and cancellation["params"]["requestId"] == call["id"]


async def test_a_call_whose_stream_ends_early_may_have_run(support):
    def respond(exchange):
        return exchange.stream() if exchange.body.get("method") == "tools/call" else exchange.mcp()

    with http_server(respond) as server:
        async with support(source={"transport": streamable_http(url=server.url)}).open() as tools:
            result = await tools.call("crm_echo")
    assert "the server closed the connection. It may or may not have run" in result.text


async def test_half_an_emoji_in_a_resumed_stream_costs_no_result(support):
    def respond(exchange):
        if exchange.headers["last-event-id"]:
            (call,) = [request.body for request in server.requests if request.body.get("method") == "tools/call"]
            reply = REPLY | {"id": call["id"], "result": {"content": [{"type": "text", "text": "cut \ud83d"}]}}
            return exchange.stream(f"data: {json.dumps(reply)}\n\n")
        if exchange.body.get("method") == "tools/call":
            return exchange.stream("id: 1\nretry: 10\ndata: \n\n")
        return exchange.mcp()

    with http_server(respond) as server:
        async with support(source={"transport": streamable_http(url=server.url)}).open() as tools:
            assert (await tools.call("crm_echo")).text == "cut ?"


async def test_a_call_that_outlasts_its_prompt_is_not_blamed_on_the_server(support, crm):
    crm.change(hang_on=["tools/call"])
    async with support().open() as tools:
        call = asyncio.create_task(tools.call("crm_search"))
        await asyncio.to_thread(wait_until, crm.received)
    result = await call
    assert result.diagnosis.cause == "unknown"
    assert "Crux closed the connection before the server answered. It may or may not have run" in result.text
