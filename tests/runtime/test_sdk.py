"""What the runtime takes from the `mcp` package, and what it does without waiting for that to be imported."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import mcp_types
import pytest
from mcp.client import streamable_http
from mcp.shared import inbound, subscriptions
from mcp_types import version

import crux_local
from crux_local.runtime import connection, protocol, stdio

APPLICATION = """
import asyncio, json, sys
from crux_local.runtime import SourceError, mcp_source, prompt, stdio, streamable_http

async def outcome(transport):
    try:
        async with prompt(id="p", use=[mcp_source(id="s", transport=transport)]).open() as tools:
            return (await tools.call("search")).outcome
    except SourceError as error:
        return error.diagnosis.cause

transports = [
    stdio(command=sys.executable, args=sys.argv[2:]),
    stdio(command="no-such-server"),
    streamable_http(url=sys.argv[1]),
]
print(json.dumps([[asyncio.run(outcome(each)) for each in transports], "mcp_types" in sys.modules]))
"""

# Before each result it asks two questions, and it sends ids back as strings. Its result is the answers that it got.
ASKING_SERVER = """
import json, sys

def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

for line in sys.stdin:
    request = json.loads(line)
    results = {
        "initialize": {"protocolVersion": "2025-11-25"},
        "tools/list": {"tools": [{"name": "ask", "inputSchema": {"type": "object"}}]},
    }
    if request["method"] == "tools/call":
        send(method="notifications/progress", params={"progressToken": [], "progress": "much"})
        send(id="a", method="ping")
        send(id=0, method="roots/list")
        results["tools/call"] = {"structuredContent": {"answers": [json.loads(input()), json.loads(input())]}}
    if "id" in request:
        send(id=str(request["id"]), result=results.get(request["method"], {}))
"""


def test_our_constants_are_the_sdks():
    theirs = vars(mcp_types) | vars(version) | vars(inbound) | vars(subscriptions)
    theirs["MCP_SESSION_ID_HEADER"] = streamable_http.MCP_SESSION_ID
    ours = {name: value for name, value in vars(protocol).items() if name.isupper()}
    assert len(ours) > 10 and ours == {name: theirs[name] for name in ours}


def test_only_a_fixture_in_this_process_needs_a_private_module():
    sources = [path.read_text() for path in Path(crux_local.__file__).parent.rglob("*.py")]
    imported = {module for text in sources for module in re.findall(r"(?:from|import) (mcp[\w.]*)", text)}
    assert {module for module in imported if "._" in module} == {"mcp.client._memory"}


def test_stdio_and_a_closed_local_port_do_not_import_the_sdk(crm):
    crm.change(era="modern")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"
        done = subprocess.run([sys.executable, "-c", APPLICATION, url, *crm.args], capture_output=True, check=True)
    assert json.loads(done.stdout) == [["ok", "command_not_found", "connection_refused"], False]


@pytest.mark.anyio
async def test_the_connect_step_begins_once_the_sdk_is_loaded(support, recorded, monkeypatch):
    async def load_slowly(*_):
        await asyncio.sleep(0.3)

    monkeypatch.setattr(connection, "prepare_channel", load_slowly)
    async with support().open():
        pass
    (connect,) = recorded.of("mcp.connect")
    assert connect.start_time - recorded.roots[0].start_time >= 0.29e9


@pytest.mark.anyio
async def test_a_servers_ping_is_answered_and_its_other_requests_are_declined(support):
    transport = stdio(command=sys.executable, args=["-ISc", ASKING_SERVER])
    async with support(source={"transport": transport}).open() as tools:
        ping, roots = (await tools.call("crm_ask")).structured_content["answers"]
    assert ping == {"jsonrpc": "2.0", "id": "a", "result": {}}
    assert (roots["id"], roots["error"]["code"]) == (0, protocol.METHOD_NOT_FOUND)
