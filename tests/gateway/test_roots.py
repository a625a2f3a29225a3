"""A client's roots narrow the released filesystem server. No client gets another's roots or questions."""

import json
import os
import signal
from contextlib import AsyncExitStack

import anyio
import httpx2
import mcp_types as types
import pytest
from mcp.client.streamable_http import streamable_http_client

from crux_local.gateway import server as gateway_server
from tests.gateway.harness import RawClient, Session, eventually, text_of
from tests.support.released import npm_server

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")]

NEWER_ERA = {types.PROTOCOL_VERSION_META_KEY: "2026-07-28", types.CLIENT_CAPABILITIES_META_KEY: {}}


class Editor:
    """It has one folder open, inside the one that the server is started with. It is slow to say so."""

    def __init__(self, project, name):
        self.name, self.asked = name, []
        self.folder = project.folder / name
        self.folder.mkdir()
        (self.folder / "note.txt").write_text(f"note of {name}")
        self.callbacks = {"list_roots_callback": self._roots}

    async def _roots(self, _context):
        await anyio.sleep(0.2)
        return types.ListRootsResult(roots=[types.Root(uri=self.folder.as_uri())])

    async def __call__(self, _context, params):
        self.asked.append(params.message)
        await anyio.sleep(0.05)
        return types.ElicitResult(action="accept", content={"from": self.name})


async def read(session, editor):
    return text_of(await session.call("read_text_file", {"path": str(editor.folder / "note.txt")}))


@pytest.fixture
def editors(project):
    noting_pid = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', str(project.folder / "pid")]
    project.launch("files", [*noting_pid, *npm_server("filesystem"), str(project.folder)])
    return Editor(project, "ada"), Editor(project, "bob")


async def test_roots_apply_from_the_first_call_after_a_start_a_restart_and_a_change(project, editors, era):
    ada, bob = editors
    async with project.session(era, callbacks=ada.callbacks) as session:
        assert "Access denied" in await read(session, bob)
        assert await read(session, ada) == "note of ada"

        os.kill(int((project.folder / "pid").read_text()), signal.SIGKILL)
        await project.reaches("files", "pending")
        assert "Access denied" in await read(session, bob)

        ada.folder = bob.folder
        if era == "handshake":
            await session.client.send_roots_list_changed()
        with anyio.fail_after(20):
            while await read(session, bob) != "note of bob":
                assert era == "handshake"  # There the server asks in its own time.


async def test_over_http_clients_that_look_the_same_keep_their_own_roots_and_questions(project, editors, era):
    project.asking_server("ask", "handshake")
    ada, bob = editors

    async def question(editor, number):
        form = {"message": f"for {editor.name} {number}", "requestedSchema": {"type": "object", "properties": {}}}
        result = await sessions[editor].call("ask", {"question": {"method": "elicitation/create", "params": form}})
        assert json.loads(text_of(result))["content"] == {"from": editor.name}

    async def reads(editor, other):
        assert await read(sessions[editor], editor) == f"note of {editor.name}"
        assert "Access denied" in await read(sessions[editor], other)

    with project.listening() as (_, entry):
        async with AsyncExitStack() as stack:
            http = httpx2.AsyncClient(headers=entry["headers"], trust_env=False, timeout=60)
            await stack.enter_async_context(http)
            sessions = {}
            for editor in editors:
                opening = Session(**editor.callbacks).over(
                    streamable_http_client(entry["url"], http_client=http), era, editor
                )
                sessions[editor] = await stack.enter_async_context(opening)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(reads, ada, bob)
                tasks.start_soon(reads, bob, ada)
                for number in range(3):
                    for editor in editors:
                        tasks.start_soon(question, editor, number)
    for editor in editors:
        assert sorted(editor.asked) == [f"for {editor.name} {number}" for number in range(3)]


async def test_the_servers_of_a_client_that_went_quiet_are_closed_and_come_back_with_it(project, monkeypatch):
    crm = project.server("crm")
    async with project.serving() as server:
        client = RawClient(server, is_remote=True)
        await client.start()
        await client.request("tools/list")
        monkeypatch.setattr(gateway_server, "IDLE_SECS", 0)
        await eventually(lambda: not crm.survivors)
        assert (await client.request("tools/call", name="echo"))["content"] == [{"type": "text", "text": "{}"}]
    assert len(crm.pids) == 2


async def test_a_client_that_came_and_went_at_once_still_delays_the_gateways_own_connection(project, monkeypatch):
    monkeypatch.setattr(gateway_server, "FIRST_CLIENT_SECS", 0)
    monkeypatch.setattr(gateway_server, "NEXT_CLIENT_SECS", 600)
    project.server("crm")
    project.set(startup_wait_secs=0)
    async with project.serving() as server:
        client = RawClient(server)
        await client.start()
        await client.connection.close()
        await anyio.sleep(0.6)  # The gateway looks at its sessions twice a second.
        assert server.connected == []


async def test_a_probe_that_the_client_gives_up_on_starts_no_second_copy_of_a_server(project, monkeypatch):
    monkeypatch.setattr(gateway_server, "FIRST_CLIENT_SECS", 0)
    crm = project.server("crm")
    async with project.serving() as server:
        # The probe has to wait until the gateway's own connection has closed, and the handshake comes meanwhile.
        await project.reaches("crm", "connected")
        client = RawClient(server)
        probe = {"jsonrpc": "2.0", "id": "probe", "method": "server/discover", "params": {"_meta": NEWER_ERA}}
        probing = client.connection.receive(probe)
        await client.start()
        await probing
        await client.request("tools/list")
        assert len(crm.survivors) == 1


async def test_a_client_that_returns_while_its_idle_session_closes_leaves_no_server_behind(project, monkeypatch):
    crm = project.server("crm", stubborn=True)
    async with project.serving() as server:
        client = RawClient(server, is_remote=True)
        await client.request("tools/list", _meta=NEWER_ERA)
        with monkeypatch.context() as patch:
            patch.setattr(gateway_server, "IDLE_SECS", 0)
            await eventually(lambda: not server.connected)
        crm.change(stubborn=False)
        assert "content" in await client.request("tools/call", name="echo", _meta=NEWER_ERA)
    assert crm.survivors == []
