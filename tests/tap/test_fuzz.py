"""Random and broken messages, in both directions, pass unchanged and never stop the recording of what follows."""

import json
import random
import subprocess
import sys
import threading

import pytest

from tests.support.mock_server import tool
from tests.support.servers import Exchange, http_server

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

LAST_CALL = b'{"jsonrpc": "2.0", "id": "z", "method": "tools/call", "params": {"name": "last"}}\n'
ODD_VALUES = [None, True, -1, 2**70, 1.5, float("nan"), "", "\ud800", "\0", "tools/call", [], [None], {}, {"$ref": 5}]
# Each is a method, its parameters and its result.
EXCHANGES = [
    ("initialize", {"capabilities": {"roots": {}}, "clientInfo": {"name": "x"}}, {"serverInfo": {"name": "x"}}),
    ("server/discover", {"_meta": {"io.modelcontextprotocol/protocolVersion": "x"}}, {"_meta": {}}),
    ("tools/list", {"cursor": None}, {"tools": [tool("echo", outputSchema={"type": "object"})], "nextCursor": None}),
    ("tools/call", {"name": "echo", "arguments": {"text": "x"}}, {"content": [{"type": "text", "text": "x"}]}),
    ("notifications/cancelled", {"requestId": 1, "reason": "x"}, {}),
]


class UnparsedExchange(Exchange):
    """The usual handler reads each body as JSON, which these are not."""

    def do_POST(self):
        del self.headers["content-type"]
        self.handle_any()


def with_odd_values(rng, value):
    if rng.random() < 0.04:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: with_odd_values(rng, each) for key, each in value.items() if rng.random() > 0.02}
    if isinstance(value, list):
        return [with_odd_values(rng, each) for each in value]
    return value


def broken_line(rng, message):
    line = json.dumps(with_odd_values(rng, {"jsonrpc": "2.0", **message})).encode()
    cut = rng.randrange(len(line))
    depth = rng.choice([90, 900, 5000])
    damaged = [
        line[:cut],
        line[:cut] + rng.randbytes(4) + line[cut:],
        line.replace(b'"x"', b"[" * depth + b"]" * depth),
        rng.randbytes(200),
    ]
    return (rng.choice(damaged) if rng.random() < 0.2 else line) + b"\n"


def broken_traffic(seed, exchanges):
    """The server in this test sends back what it gets, so each line is seen as the client's and as the server's."""
    rng = random.Random(seed)
    for number in range(exchanges):
        method, params, result = rng.choice(EXCHANGES)
        answer = {"result": result} if rng.random() < 0.8 else {"error": {"code": -32602, "message": "x"}}
        yield broken_line(rng, {"id": number, "method": method, "params": params})
        yield broken_line(rng, {"id": number, **answer})


def test_broken_traffic_to_a_url_is_sent_unchanged_and_the_call_after_it_is_answered(taps):
    lines = [line for each in broken_traffic(seed=2, exchanges=40) for line in each.split(b"\n") if line.strip()]
    replies = broken_traffic(seed=3, exchanges=80)
    one_at_a_time = threading.Lock()

    def respond(exchange):
        if b'"last"' in exchange.data:
            return exchange.reply(200, {"jsonrpc": "2.0", "id": "z", "result": {"content": []}})
        with one_at_a_time:
            reply = next(replies) if exchange.command == "POST" else b""
        return exchange.reply(200, reply, content_type="application/json")

    with http_server(respond) as server:
        server.RequestHandlerClass = UnparsedExchange
        done = subprocess.run(
            taps.command("--url", server.url), input=b"\n".join([*lines, LAST_CALL]), capture_output=True
        )
    assert done.returncode == 0 and b"Traceback" not in done.stderr
    assert {line.strip() for line in lines} <= {each.data for each in server.requests}
    taps.expect("SELECT status FROM steps WHERE tool = 'last'", [("ok",)])


def test_broken_traffic_passes_unchanged_and_the_call_after_it_is_recorded(taps):
    last_result = b'{"jsonrpc": "2.0", "id": "z", "result": {"content": []}}\n'
    traffic = b"".join([*broken_traffic(seed=1, exchanges=300), LAST_CALL, last_result])
    done = subprocess.run(taps.command("--capture", "errors,payloads", "--", "cat"), input=traffic, capture_output=True)
    assert (done.returncode, done.stderr, done.stdout == traffic) == (0, b"", True)
    taps.expect("SELECT status FROM steps WHERE tool = 'last'", [("ok",)])
    taps.expect("SELECT count(*) FROM runs WHERE status = 'running'", [(0,)])
