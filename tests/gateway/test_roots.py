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

from tests.gateway.harness import Session, text_of
from tests.support.released import npm_server

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")]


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
