"""An advised command runs as it is shown, also where the servers are spread over the configs of several clients."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from crux_local.cli import main
from crux_local.views.project import Project, make_completer
from tests.support.site import crux

SERVERS_BY_CONFIG = {
    ".mcp.json": ["notes"],
    ".cursor/mcp.json": ["crm", "two words"],
    "home/.claude.json": [],
    "home/.cursor/mcp.json": ["personal"],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("APPDATA", "XDG_CONFIG_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


def write_configs(names=SERVERS_BY_CONFIG):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        servers = {id: {"command": "no-such-program"} for id in SERVERS_BY_CONFIG[name]}
        Path(name).write_text(json.dumps({"mcpServers": servers}))


def split_commands(line):
    return [shlex.split(command)[1:] for command in line.split(" && ")[-1].split("; ")]


def complete(command, servers=()):
    """Each command that results, as its words before `--config` and the config's path within the project."""
    line = make_completer(Project.load(None), Path("/data/a.db"), servers).complete(command)
    return [(words[:-4], Path(words[-3]).relative_to(Path.cwd()).as_posix()) for words in split_commands(line)]


@pytest.mark.parametrize(
    ("command", "servers", "expected"),
    [
        ("crux login personal", (), [(["login", "personal"], "home/.cursor/mcp.json")]),
        ("crux call crm notes", (), [(["call", "crm", "notes"], ".cursor/mcp.json")]),
        ("crux discover", ("crm",), [(["discover"], ".cursor/mcp.json")]),
        ("crux check", ("personal",), [(["check"], "home/.cursor/mcp.json")]),
        ("crux lock", (), [(["lock"], ".mcp.json")]),
        (
            "crux lock crm notes 'two words'",
            (),
            [(["lock", "crm", "two words"], ".cursor/mcp.json"), (["lock", "notes"], ".mcp.json")],
        ),
    ],
)
def test_a_command_gets_the_config_that_has_its_server(command, servers, expected):
    write_configs()
    assert complete(command, servers) == expected


def test_check_gets_the_config_that_was_locked():
    write_configs()
    Path("crux.lock").write_text(json.dumps({"version": 1, "servers": {"crm": {"tools": {}}}}))
    assert complete("crux check") == [(["check"], ".cursor/mcp.json")]


@pytest.mark.parametrize("configs", [list(SERVERS_BY_CONFIG), ["home/.claude.json", "home/.cursor/mcp.json"]])
def test_the_advice_of_an_empty_project_discovers_every_server(configs):
    write_configs(configs)
    advice = re.search("`([^`]+)`", CliRunner().invoke(main, ["runs"]).stdout)[1]
    discovered = []
    for words in split_commands(advice):
        result = CliRunner().invoke(main, [*words, "--json"])
        discovered += [server["id"] for server in json.loads(result.stdout)["servers"]]
    assert discovered == [id for name in configs for id in SERVERS_BY_CONFIG[name]]


@pytest.mark.parametrize("command", ["runs", "catalog"])
def test_without_any_server_the_advice_brings_its_own(command):
    write_configs(["home/.claude.json"])
    assert "`crux discover --id time --db " in CliRunner().invoke(main, [command]).stdout


@pytest.mark.parametrize("command", ["call --from 5b8efff798038103", "local --watch 5m"])
def test_a_command_that_needs_a_config_names_those_that_there_are(command):
    write_configs()
    result = crux(*command.split(), cwd=Path.cwd(), timeout=60)
    assert result.returncode == 2
    assert f"--config {Path.cwd() / '.cursor/mcp.json'}" in result.stderr
