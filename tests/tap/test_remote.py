"""`crux tap --url`: what a client on HTTP would do for itself, and what it is told when that fails."""

import json
import os
import threading

import pytest

from tests.support.mock_server import MODERN, tool
from tests.support.servers import http_server, wait_until
from tests.tap.conftest import HELLO


def test_messages_keep_their_bytes_and_headers_come_from_variables(taps):
    reply = b'{"id": 7,\r\n "result": {"big": 12345678901234567890123, "e": 1.0E2, "s": "\\ud83d"}, "jsonrpc": "2.0"}'

    def respond(exchange):
        if exchange.path == "/mcp":
            return exchange.reply(307, location="/mcp/")
        if exchange.body.get("id") == 7:
            return exchange.reply(200, reply, content_type="application/json")
        return exchange.mcp(mcp_session_id="first")

    request = b'{"method":"tools/call",  "id":7,"params":{"name":"echo","arguments":{"n":1.10}},"jsonrpc":"2.0"}'
    with http_server(respond) as server:
        env = os.environ | {"CRUX_HEADER_X-Api-Key": "opensesame", "TOKEN": "abracadabra"}
        client = taps.start("--url", server.url, "--bearer-from", "TOKEN", env=env).connect()
        client.process.stdin.write(request + b"\n")
        client.process.stdin.flush()
        assert client.process.stdout.readline() == reply.replace(b"\r\n", b"  ") + b"\n"
        assert client.close() == ""

    call = next(each for each in server.requests if each.path == "/mcp/" and each.data == request)
    names = ("x-api-key", "authorization", "mcp-session-id", "mcp-protocol-version")
    assert [call.headers[name] for name in names] == ["opensesame", "Bearer abracadabra", "first", "2025-06-18"]
    assert server.requests[-1].command == "DELETE"
    taps.expect_steps("connect ok", "discover ok", "call ok echo", "cleanup ok")
    assert [word for word in ("opensesame", "abracadabra") if word in taps.stored_text()] == []


def test_a_forgotten_session_is_renewed_and_a_broken_stream_is_resumed(taps):
    sessions = ["first"]

    def respond(exchange):
        if exchange.body.get("method") == "initialize":
            return exchange.mcp(mcp_session_id=sessions[-1])
        if exchange.headers["mcp-session-id"] != sessions[-1]:
            return exchange.reply(404)
        if exchange.body.get("method") == "tools/call":
            return exchange.stream("id: 41\nretry: 10\ndata:\n\n")
        if exchange.headers["last-event-id"] == "41":
            exchange.stream('id: 42\ndata: {"jsonrpc": "2.0", "id": 3,\ndata: "result": {"content": []}}\n\n')
            return exchange.hold_open()
        return exchange.mcp()

    with http_server(respond) as server:
        client = taps.start("--url", server.url).connect()
        sessions.append("second")
        assert client.call() == {"jsonrpc": "2.0", "id": 3, "result": {"content": []}}
        client.process.stdin.close()
        assert client.process.stdout.read() == b""
    taps.expect_steps("connect ok", "discover ok", "call ok echo", "cleanup ok")


def test_a_request_of_2026_gets_its_routing_headers_and_is_cancelled_by_hanging_up(taps):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    hung_up = []

    def respond(exchange):
        if exchange.body["params"].get("name") == "slow":
            return hung_up.append(exchange.rfile.read())
        return exchange.mcp({"era": "modern", "tools": [tool("query", schema), tool("slow")]})

    meta = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientInfo": {"name": "new"}}
    with http_server(respond) as server:
        client = taps.start("--url", server.url)
        client.request("tools/list", _meta=meta)
        assert client.request("tools/call", name="query", arguments={"region": "eu"}, _meta=meta)["result"]
        names = ("mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-region")
        assert [server.requests[-1].headers[name] for name in names] == [MODERN, "tools/call", "query", "eu"]

        client.ask("tools/call", name="slow", _meta=meta)
        wait_until(lambda: len(server.requests) == 3)
        client.send(method="notifications/cancelled", params={"requestId": client.last_id})
        wait_until(lambda: hung_up)
        client.close()
    taps.expect_steps("connect ok", "discover ok", "call ok query", "call error slow unknown", "cleanup ok")
    assert taps.rows("SELECT name FROM runs") == [("new → files",)]


@pytest.mark.parametrize("closes_stream", [True, False])
def test_no_answer_is_made_up_or_awaited_for_a_cancelled_request(taps, closes_stream):
    cancelled = threading.Event()

    def respond(exchange):
        if exchange.body.get("method") == "notifications/cancelled":
            cancelled.set()
        if exchange.body.get("method") != "tools/call":
            return exchange.mcp()
        exchange.stream(": working\n\n")
        return cancelled.wait(20) if closes_stream else exchange.hold_open()

    with http_server(respond) as server:
        client = taps.start("--url", server.url).connect()
        client.ask("tools/call", name="echo")
        client.send(method="notifications/cancelled", params={"requestId": client.last_id})
        assert client.request("tools/list")["id"] == client.last_id
        assert client.process.communicate(timeout=20) == (b"", b"")


@pytest.mark.parametrize(
    ("respond", "cause", "told"),
    [
        (
            lambda exchange: exchange.reply(401, www_authenticate='Bearer resource_metadata="/metadata"'),
            "unauthorized",
            "crux login files --url http://127.0.0.1",
        ),
        (lambda exchange: exchange.reply(200, b"<html>", content_type="text/html"), "not_mcp", "a web page"),
        (lambda exchange: exchange.stream(": nothing\n\n"), "server_error", "without an answer"),
    ],
)
def test_an_http_failure_is_an_error_answer_and_a_diagnosis(taps, respond, cause, told):
    with http_server(respond) as server:
        client = taps.start("--url", server.url)
        assert told in client.request("initialize", **HELLO)["error"]["message"]
        client.close()
    taps.expect_steps(f"connect error {cause}")


def test_another_origin_never_gets_the_headers(taps):
    with http_server() as other, http_server(lambda exchange: exchange.reply(307, location=other.url)) as server:
        client = taps.start("--url", server.url)
        assert "redirected" in client.request("initialize", **HELLO)["error"]["message"]
        client.close()
    assert other.requests == []


def test_the_servers_own_stream_is_opened_again_after_a_passing_failure(taps):
    notice = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
    statuses = [503]

    def respond(exchange):
        if exchange.command != "GET":
            return exchange.mcp()
        if statuses:
            return exchange.reply(statuses.pop())
        exchange.stream(f"data: {json.dumps(notice)}\n\n")
        return exchange.hold_open()

    with http_server(respond) as server:
        client = taps.start("--url", server.url).connect()
        wait_until(lambda: [each.command for each in server.requests].count("GET") == 2)
        assert client.read() == notice
