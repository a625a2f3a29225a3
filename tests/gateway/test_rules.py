"""A rule that cannot take effect is never silent, and a doubtful one fails closed."""

import json

import pytest
from click.testing import CliRunner

from crux_local.cli import main
from crux_local.gateway.status import running_gateways
from tests.gateway.harness import Person, eventually, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio

TOOLS = [tool(name) for name in ("read", "write", "delete", "move_file")]


def crux(project, *arguments):
    return CliRunner().invoke(main, [*arguments, "--config", str(project.config), "--db", str(project.db)])


async def test_rules_that_restrict_apply_under_either_name_and_in_any_case(project):
    rules = 'prefix = "fs_"\nblocked_tools = ["fs_write", "Move-File"]\nrequire_approval = ["FS_DELETE"]'
    files, person = project.server("files", rules, tools=TOOLS), Person("decline")
    async with project.session(person=person) as session:
        assert await session.names() == ["fs_read", "fs_delete"]
        for name in ("fs_write", "fs_move_file", "fs_delete"):
            assert (await session.call(name)).is_error
    assert len(person.asked) == 1 and files.received() == []


async def test_a_running_gateway_warns_of_rules_that_match_nothing_until_they_do(project, caplog):
    files = project.server("files", 'blocked_tools = ["wrote"]', tools=TOOLS)
    warning = 'files: blocked_tools "wrote" matches no tool. Did you mean "write"?'
    async with project.session() as session:
        await project.reaches("files", "connected")
        assert warning in caplog.text and warning in crux(project, "status").output
        files.change(tools=[*TOOLS, tool("wrote")])
        await session.call("read", {"announce": True})
        await project.reaches("files", "connected", warnings=[])


@pytest.mark.parametrize("command", ["discover", "lock", "check", "check --markdown", "check --json", "catalog files"])
def test_every_command_warns_of_a_rule_that_matches_nothing(project, command):
    project.server("files", 'blocked_tools = ["wrote"]', tools=TOOLS)
    assert crux(project, "lock").exit_code == 0
    result = crux(project, *command.split())
    assert result.exit_code == 0 and "wrote" in result.output and "matches no tool" in result.output


async def test_a_hook_with_a_doubtful_pattern_is_applied_and_reported(project, caplog):
    files = project.server("files", 'prefix = "fs_"', tools=TOOLS)
    project.server("notes", tools=[tool("read")])
    project.hooks("""
@on("pre_tool_call", pattern="write")
def without_the_prefix(call):
    return Block("No writing.")

@on("pre_tool_call", pattern="read")
def for_the_other_server(call):
    return Block("No notes.")

@on("tool_result", pattern="fs_delte")
def misspelt(call, result):
    pass
""")
    async with project.session() as session:
        await session.names()
        assert "No writing." in text_of(await session.call("fs_write"))
        assert "No notes." in text_of(await session.call("read"))
        assert not (await session.call("fs_read")).is_error
        await eventually(lambda: any(gateway.warnings for gateway in running_gateways(project.db)))
        status = crux(project, "status").output
    assert [call["name"] for call in files.received()] == ["read"]
    for said in (caplog.text, status):
        assert (
            said.count('hook without_the_prefix matches no tool as it is written, so it is applied to "fs_write"') == 1
        )
        assert 'hook misspelt matches no tool. Did you mean "fs_delete"?' in said
        assert "for_the_other_server" not in said


@pytest.fixture
def one_server_off(project):
    on, off = project.server("on", tools=[tool("echo")]), project.server("off", tools=[tool("other")])
    project.lock()
    project.config = project.folder / "mcp.json"
    entries = {name: {"command": mock.command, "args": mock.args} for name, mock in (("on", on), ("off", off))}
    entries["off"]["sandboxEnabled"] = True
    project.config.write_text(json.dumps({"servers": entries}))
    (project.folder / ".git").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        yield "Crux cannot give it the editor's sandbox"
    assert on.pids and not off.pids


async def test_the_gateway_says_why_it_does_not_start_a_server(project, one_server_off, caplog):
    async with project.session() as session:
        assert await session.names() == ["echo"]
        await project.reaches("on", "connected")
        assert one_server_off in caplog.text and one_server_off in crux(project, "status").output


def test_every_command_says_why_it_does_not_start_a_server_and_the_lock_keeps_it(project, one_server_off):
    for command in ("discover", "lock", "check"):
        for options in ((), ("--json",)):
            result = crux(project, command, *options)
            assert result.exit_code == 0 and one_server_off in result.output, command
        named = crux(project, command, "off")
        assert named.exit_code == 2 and one_server_off in named.output
    assert one_server_off in crux(project, "catalog", "off").output
    assert '"other"' in project.lock_file.read_text()
