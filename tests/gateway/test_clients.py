"""The official Python and TypeScript clients, through `crux gateway`, to two released servers."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.gateway.harness import Person, text_of
from tests.support import released

TYPESCRIPT_CLIENT = "2.6.0"


@pytest.fixture
def pid_file(project):
    """Sets up the two servers. The file has the pid of the one to kill."""
    pid_file = project.folder / "everything.pid"
    noting_pid = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', str(pid_file)]
    project.launch("everything", [*noting_pid, *released.npm_server("everything")], 'prefix = "all_"')
    rules = 'prefix = "fs_"\nblocked_tools = ["move_*"]\nrequire_approval = ["write_*"]'
    project.launch("files", [*released.npm_server("filesystem"), str(project.folder)], rules)
    return pid_file


def check(project, seen):
    assert {"all_echo", "fs_write_file"} <= set(seen["names"]) and "fs_move_file" not in seen["names"]
    (question,) = seen["asked"]
    assert '"content": "hello"' in question
    assert "image" in seen["image"].split()
    assert "ended by SIGKILL" in seen["killed"]
    assert seen["meanwhile"] == {"content": "hello"}
    assert seen["recovered"] == "Echo: back"
    assert [step.server for step in project.steps("connect") if step.diagnosis] == ["everything"]


@pytest.mark.anyio
async def test_the_python_client(project, pid_file, era):
    person, path, seen = Person(), str(project.folder / "note.txt"), {}

    async def on_progress(*_):
        if "meanwhile" not in seen:
            seen["meanwhile"] = None
            seen["meanwhile"] = (await session.call("fs_read_text_file", {"path": path})).structured_content
            os.kill(int(pid_file.read_text()), signal.SIGKILL)

    async with project.spawned(era, person) as session:
        assert (session.client.protocol_version == "2026-07-28") == (era == "modern")
        seen["names"] = await session.names()
        await session.call("fs_write_file", {"path": path, "content": "hello"})
        seen["image"] = " ".join(part.type for part in (await session.call("all_get-tiny-image")).content)
        long = {"duration": 60, "steps": 600}
        result = await session.call("all_trigger-long-running-operation", long, progress_callback=on_progress)
        seen["killed"] = text_of(result)
        seen["recovered"] = text_of(await session.call("all_echo", {"message": "back"}))
    check(project, seen | {"asked": person.asked})


def modules_of(release):
    if release == 1:  # the released servers bring it
        return released.npm_servers() / "node_modules"
    package = f"@modelcontextprotocol/client@{TYPESCRIPT_CLIENT}"
    return released.npm_packages(f"client-{TYPESCRIPT_CLIENT}", package) / "node_modules"


@pytest.mark.parametrize(
    ("release", "era", "over"),
    [(1, "handshake", "stdio"), (2, "modern", "http")],
)
def test_the_typescript_client(project, pid_file, release, era, over):
    plan = {"modules": str(modules_of(release)), "release": release, "era": era}
    plan |= {"folder": str(project.folder), "pidFile": str(pid_file)}

    def drive(connection):
        script = Path(__file__).with_name("client.mjs")
        done = subprocess.run(["node", script, json.dumps(plan | connection)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    if over == "stdio":
        seen = drive({"command": project.command("gateway")})
    else:
        with project.listening() as (_, entry):
            seen = drive(entry)
    check(project, seen)
