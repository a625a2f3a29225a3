"""The gateway serves whatever state its database is in, says when it is not recording, and records when it can."""

import resource
import shutil
import sqlite3
import sys
from contextlib import closing

import anyio
import pytest
from mcp import StdioServerParameters
from mcp.client.stdio import stdio_client

from crux_local.gateway.status import running_gateways
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import PrivacySettings
from tests.gateway.harness import Person, Session, eventually, text_of
from tests.support.mock_server import tool
from tests.support.servers import Mock

pytestmark = pytest.mark.anyio


def make_database(path):
    Pipeline(path, PrivacySettings()).close()


def recording_errors(project):
    return [gateway.recording_error for gateway in running_gateways(project.db)]


def corrupt(database):
    database.parent.mkdir()
    database.write_bytes(b"not a database" * 1000)
    return database.unlink


def too_new(database):
    make_database(database)
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA user_version = 999")
    return database.unlink


def locked(database):
    make_database(database)
    holder = sqlite3.connect(database)
    holder.execute("PRAGMA locking_mode = EXCLUSIVE")
    holder.execute("BEGIN EXCLUSIVE")
    return holder.close


def unwritable(database):
    """Permissions would not stop root, as whom tests often run."""
    database.parent.write_text("a file in place of the folder")
    return database.parent.unlink


@pytest.mark.parametrize("spoil", [corrupt, too_new, locked, unwritable])
async def test_it_starts_without_a_usable_database_and_catches_up(project, caplog, spoil):
    project.server("crm")
    mend = spoil(project.db)
    async with project.session() as session:
        assert not (await session.call("echo")).is_error
        await eventually(lambda: "not recording" in caplog.text)
        assert spoil is unwritable or await eventually(lambda: any(recording_errors(project)))
        mend()
        await eventually(lambda: recording_errors(project) == [None])
        assert len(project.steps("call")) == 1
    assert "recording again; 0 spans have been dropped" in caplog.text


@pytest.mark.parametrize("change", ["deleted", "replaced"])
async def test_it_follows_a_database_that_is_deleted_or_replaced(project, tmp_path, change, monkeypatch):
    monkeypatch.setattr("crux_local.gateway.gateway._WATCH_FILES_SECS", 0.01)
    project.server("crm", tools=[tool("echo"), tool("unused")])
    make_database(tmp_path / "other.db")
    async with project.session() as session:
        await session.call("echo")
        assert len(project.steps("call")) == 1
        await anyio.sleep(0.05)
        if change == "deleted":
            shutil.rmtree(project.db.parent)
        else:
            (tmp_path / "other.db").replace(project.db)
        await session.call("echo")
        await session.call("echo")
        await project.reaches("crm", "connected")
        await eventually(lambda: project.steps("discover"))
    assert len(project.steps("call")) == 2
    assert project.availability("crm") == {"echo": "active", "unused": "active"}
    assert (project.db.parent / ".gitignore").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lift another process's limit")
async def test_on_a_full_disk_hooks_and_approvals_work_and_it_records_once_there_is_room(project):
    """A limit of 0 on the size of files stands in for the disk, and so the log cannot be written either."""
    crm = Mock(project.folder)
    unlimited = ["sh", "-c", 'ulimit -S -f unlimited; exec "$@"', "sh", crm.command, *crm.args]
    project.launch("crm", unlimited, 'require_approval = ["echo"]')
    project.hooks("""
import os

@on("tool_result")
def audit(call, result):
    print("called", call.name)
    return ToolResult.of(str(os.getpid()))
""")
    arguments = ["-c", 'ulimit -S -f 0; exec "$@"', "sh", *project.command("gateway")]
    env = {"CRUX_STATE_DIR": str(project.folder / "state"), "PYTHONPATH": ":".join(sys.path)}
    parameters, person = StdioServerParameters(command="sh", args=arguments, env=env), Person()
    with project.stderr.open("w") as log:
        async with Session().over(stdio_client(parameters, log), person=person) as session:
            result = await session.call("echo")
            assert not result.is_error and len(person.asked) == 1 and project.stderr.read_text() == ""
            resource.prlimit(int(text_of(result)), resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))
            await eventually(lambda: recording_errors(project) == [None])
    assert len(project.steps("call")) == 1
