"""`crux gateway` and `crux status` as processes."""

import json
import os
import pty
import resource
import signal
import subprocess

import httpx2
import mcp_types as types
import pytest
from click.testing import CliRunner
from mcp.client.streamable_http import streamable_http_client

from crux_local.cli import main
from crux_local.gateway.status import running_gateways
from tests.gateway.harness import ERAS, Person, Session, eventually, text_of
from tests.support.mock_server import tool
from tests.support.servers import wait_until

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "raw\x1b[2J", "version": "1"}}


def status(project, *options):
    return CliRunner().invoke(main, ["status", "--config", str(project.config), *options])


def request(id, method, params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode() + b"\n"


def states(project):
    return [server.state for gateway in running_gateways(project.db) for server in gateway.servers]


def test_status_shows_each_server_and_a_killed_gateway_is_not_running(project):
    crm = project.server("crm")
    project.server("silent", hang_on=["initialize"])
    project.launch("absent", ["no-such-program"])
    with project.process(stdin=subprocess.PIPE) as gateway:
        gateway.stdin.write(request(1, "initialize", HELLO) + request(2, "ping", {}))
        gateway.stdin.flush()
        wait_until(lambda: states(project) == ["connected", "pending", "failed"])
        wait_until(lambda: running_gateways(project.db)[0].client)
        shown, (data,) = status(project), json.loads(status(project, "--json").stdout)["gateways"]
        gateway.kill()
        gateway.wait()
    assert shown.exit_code == 1
    for expected in ("✓ connected", "! pending", "✕ failed", "[command_not_found]", 'client "raw⟨U+001B⟩[2J"'):
        assert expected in shown.stdout
    assert data["pid"] == gateway.pid
    assert [bool(server["next_retry_at"]) for server in data["servers"]] == [False, False, True]
    assert (status(project).exit_code, json.loads(status(project, "--json").stdout)) == (0, {"gateways": []})
    assert "No gateway is running" in status(project).stdout
    assert len(crm.pids) == 1
    wait_until(lambda: not any(mock.survivors for mock in project.mocks.values()))


def test_only_messages_reach_stdout_and_bad_ones_from_the_client_are_survived(project):
    project.server("crm", noise={"tools/call": "chatter\n"})
    project.hooks("""
import logging, os
logging.basicConfig(level=logging.DEBUG)
print("loading")

@on("pre_tool_call")
def chatty(call):
    os.write(1, b"calling\\n")
""")
    large = "a private remark " * 200_000
    with project.process(stdin=subprocess.PIPE) as gateway:

        def exchange(line):
            gateway.stdin.write(line)
            gateway.stdin.flush()
            return json.loads(gateway.stdout.readline())

        assert exchange(b"\n\xff not json\n" + request(1, "initialize", HELLO))["result"]["capabilities"]["tools"] == {
            "listChanged": True
        }
        assert (
            exchange(b'{"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": 7}\n')["error"]["code"] == -32600
        )
        assert exchange(request(3, "tools/call", {"name": "echo", "arguments": []}))["error"]["code"] == -32602
        assert exchange(request(4, "resources/list", {}))["error"]["code"] == -32601
        assert "limit of 64 MiB" in exchange(b" " * 65 * 2**20 + request(9, "ping", {}))["error"]["message"]
        reply = exchange(request(5, "tools/call", {"name": "echo", "arguments": {"text": large}}))
        assert json.loads(reply["result"]["content"][0]["text"]) == {"text": large}
        assert gateway.communicate()[0] == b""
    assert gateway.returncode == 0
    log = project.stderr.read_text()
    assert "loading" in log and "calling" in log and "private remark" not in log


@pytest.mark.parametrize("line_end", [b"\n", b""])
def test_a_handshake_that_is_piped_in_is_answered(project, line_end):
    project.server("crm")
    with project.process(stdin=subprocess.PIPE) as gateway:
        printed, _ = gateway.communicate(request(1, "initialize", HELLO).rstrip() + line_end)
    assert json.loads(printed)["result"]["protocolVersion"] == "2025-06-18"


@pytest.mark.parametrize("method", ["initialize", "server/discover"])
def test_a_gateway_on_stdio_starts_without_the_sdk(project, method):
    """Importing the SDK would double the time to the first listing."""
    project.server("crm")
    meta = {types.PROTOCOL_VERSION_META_KEY: "2026-07-28", types.CLIENT_CAPABILITIES_META_KEY: {}}
    hello = request(1, method, HELLO if method == "initialize" else {"_meta": meta})
    with project.process(stdin=subprocess.PIPE, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as gateway:
        assert "result" in json.loads(gateway.communicate(hello)[0])
    imported = {line.rpartition("|")[2].strip() for line in project.stderr.read_text().splitlines()}
    assert "crux_local.gateway.upstream" in imported
    assert imported & {"mcp", "mcp_types", "pydantic"} == set()


def test_a_signal_closes_every_child_even_at_a_terminal(project):
    crm = project.server("crm", grandchild=True)
    keyboard, terminal = pty.openpty()
    try:
        with project.process(stdin=terminal) as gateway:
            wait_until(lambda: states(project) == ["connected"])
            gateway.send_signal(signal.SIGINT)
            assert gateway.wait(20) == 0
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (len(crm.pids), crm.survivors) == (2, [])
    assert "Waiting for an MCP client" in project.stderr.read_text()
    assert list(project.db.with_name("local.db-gateways").iterdir()) == []


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limiting another process needs Linux")
@pytest.mark.anyio
async def test_a_database_that_cannot_grow_blocks_no_call_and_catches_up(project):
    project.server("crm")
    async with project.spawned() as session:
        await session.names()
        await eventually(project.runs)
        (gateway,) = running_gateways(project.db)
        unlimited = resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE, (4096, unlimited[1]))
        for _ in range(3):
            assert not (await session.call("echo")).is_error
        await eventually(lambda: "Not recording" in status(project).stdout)
        assert not (await session.call("echo")).is_error
        resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE, unlimited)
        await eventually(lambda: status(project).exit_code == 0)
    assert len(project.steps("call")) == 4


def test_an_unreadable_lock_is_exit_2_and_starts_nothing(project):
    crm = project.server("crm")
    project.lock_file.write_text("{")
    with project.process(stdin=subprocess.DEVNULL) as gateway:
        assert (gateway.wait(), gateway.stdout.read()) == (2, b"")
    assert "crux.lock is not valid JSON" in project.stderr.read_text()
    assert crm.pids == []


@pytest.mark.anyio
async def test_a_gateway_pasted_into_the_config_that_it_serves_does_not_start_itself(project, caplog):
    crm = project.server("crm")
    project.launch("crux", project.command("gateway"))
    async with project.session() as session:
        await project.reaches("crux", "failed")
        assert await session.names() == ["echo"]
    assert "this entry starts Crux on the config that it is in" in caplog.text
    assert len(crm.pids) == 1


@pytest.mark.anyio
async def test_over_http_clients_of_both_eras_are_served_and_need_the_token(project):
    crm = project.server("crm", 'require_approval = ["pay"]', tools=[tool("echo"), tool("pay")])
    with project.listening() as (gateway, entry):
        url, token = entry["url"], entry["headers"]
        async with httpx2.AsyncClient(trust_env=False) as anyone:
            refused = {
                401: [{}, {"Authorization": "Bearer not-the-token-at-all"}],
                403: [token | {"Origin": "http://localhost:1"}, token | {"Host": "rebound.example"}],
            }
            for code, attempts in refused.items():
                for headers in attempts:
                    assert (await anyone.post(url, headers=headers, json={})).status_code == code

        async with httpx2.AsyncClient(headers=token, trust_env=False, timeout=60) as http:
            older, newer = (
                Session().over(streamable_http_client(url, http_client=http), era, Person()) for era in ERAS
            )
            async with older as one, newer as two:
                for session in (one, two):
                    assert await session.names() == ["echo", "pay"]
                    assert text_of(await session.call("pay", {"text": "ü"})) == '{"text": "\\u00fc"}'
                crm.change(tools=[tool("echo")])
                for session in (one, two):
                    await session.call("echo", {"announce": True})
                await eventually(lambda: one.notices and two.notices)
        gateway.terminate()
        assert gateway.wait(20) == 0
    secret = token["Authorization"].split()[1]
    assert secret not in project.stderr.read_text() and secret.encode() not in project.stored
