"""`crux attach` and `crux detach`, on the configs of five clients in a home folder of the test's own."""

import errno
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pyjson5
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from crux_local.cli import attach, main
from crux_local.errors import CruxError
from crux_local.project.attaching.plans import LAUNCHER, plan_attach, plan_detach, save
from crux_local.project.config import load_config
from tests.support.servers import Mock, http_server

VS_CODE = """\ufeff{
\t// "command": "in a comment"
\t"inputs": [{"id": "key", "type": "promptString", "password": true}],
\t"servers": {
\t\t"files": {
\t\t\t"args": [ /* first */ "-y",
\t\t\t\t"https://a//b", "${workspaceFolder}", 8080, ],
\t\t\t"command": "npx", // the usual
\t\t},
\t\t"bare": {"command": "${userHome}/bin/server"},
\t\t"empty": {"type": "stdio", "command": "server", "args": []},
\t\t"crm": {
\t\t\t"type": "http",
\t\t\t"url": "https://crm.invalid/mcp", /* } */
\t\t\t"headers": {"X-Api-Key": "${input:key}", "Accept-Language": "nb"}
\t\t},
\t},
}""".replace("\n", "\r\n")
CODEX = r"""# [mcp_servers.commented]
notes = '''
[mcp_servers.in_a_string]
command = "no"
'''
since = 1979-05-27 07:32:00Z
mcp_servers.dotted.command = 'C:\tools\server.exe' # stays
mcp_servers.inline = { command = "uvx", env = { A = "b" } }
mcp_servers."two words".args = [
  "--flag", # why
]
mcp_servers."two words".command = "node"
mcp_servers.crm.url = "https://crm.invalid/mcp"
mcp_servers.crm.bearer_token_env_var = "CRM_TOKEN"
mcp_servers.crm.http_headers.X-Team = "a"
mcp_servers.crm.http_headers.'X-Region' = "b"

[[profiles.list]]
name = "x"
"""
CODEX_TABLES = """[mcp_servers.time]\r
  command = "uvx"\r
[mcp_servers.desk]\r
url = "https://crm.invalid/mcp"\r
[ mcp_servers.desk.http_headers ]\r
Authorization = "Bearer opensesame"\r
[mcp_servers.last]\r
command = "server\""""
FILES = {"command": "npx", "args": ["-y", "server", "--token", "opensesame"], "env": {"KEY": "${KEY}"}}


@pytest.fixture(autouse=True)
def home(tmp_path, taps, monkeypatch):
    folder = tmp_path / "home"
    folder.mkdir()
    for name in ("APPDATA", "XDG_CONFIG_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    (taps.project / ".crux").mkdir()
    monkeypatch.chdir(taps.project)
    return folder


def write(path, content):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content, indent=2)).encode())
    return path


def crux(*arguments, status=0, answer=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=answer, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def entries(path):
    text = path.read_text(encoding="utf-8-sig")
    data = tomllib.loads(text) if path.suffix == ".toml" else pyjson5.decode(text)
    return data.get("mcpServers") or data.get("servers") or data["mcp_servers"]


def servers(path):
    """What the other commands would connect to."""
    return {server.id: vars(server.source.transport.transport) for server in load_config(path).servers}


def test_every_client_is_attached_once_and_detached_to_the_same_bytes(home, taps):
    crm = {"type": "streamable-http", "url": "https://crm.invalid/mcp", "headers": {"Authorization": "Bearer ${T}"}}
    own = {str(taps.project): {"mcpServers": {"own": FILES}}, "/other": {"mcpServers": {"theirs": FILES}}}
    paths = [
        write(".mcp.json", {"mcpServers": {"files": FILES, "crm": crm}}),
        write(".cursor/mcp.json", json.dumps({"mcpServers": {"fïles 😀": FILES}}, separators=(",", ":"))),
        write(".vscode/mcp.json", VS_CODE),
        write(".codex/config.toml", CODEX),
        write(home / ".claude.json", {"mcpServers": {"files": FILES}, "projects": own}),
        write(home / ".codex/config.toml", CODEX_TABLES),
        write(home / ".config/Claude/claude_desktop_config.json", {"mcpServers": {"files": FILES}}),
    ]
    write(home / ".cursor/mcp.json", "")
    originals = [path.read_bytes() for path in paths]
    before = [servers(path) for path in paths]

    output = crux("attach", answer="y\n")
    assert "opensesame" not in output
    assert "Restart the editor, then run:\n  crux local\n" in output
    for path in paths:
        for name, entry in entries(path).items():
            assert [entry["command"], *entry["args"][:9]] == [*LAUNCHER, "--id", name, "--db", str(taps.database)]
            assert "url" not in entry
    projects = json.loads(paths[4].read_text())["projects"]
    assert [json.dumps(each).count("crux_local") for each in projects.values()] == [1, 0]
    assert entries(paths[0])["crm"]["env"] == {"CRUX_HEADER_Authorization": "Bearer ${T}"}
    assert paths[2].read_bytes().count(b"\n") == paths[2].read_bytes().count(b"\r\n")
    assert [servers(path) for path in paths] == before
    backups = [Path(line.partition("backup: ")[2]) for line in output.splitlines() if "backup: " in line]
    assert [backup.read_bytes() for backup in backups] == originals

    attached = [path.read_bytes() for path in paths]
    assert "Nothing to change" in crux("attach")
    assert [path.read_bytes() for path in paths] == attached
    crux("detach", "--yes")
    assert [path.read_bytes() for path in paths] == originals
    assert "no taps" in crux("detach")


def test_an_attached_entry_works_from_any_folder_and_records_where_crux_local_looks(home, taps, tmp_path):
    mock = Mock(tmp_path)
    # The folder and the variables are the server's. The tap must not import from them.
    write(tmp_path / "elsewhere/click.py", "raise SystemExit(9)")
    entry = {"command": mock.command, "args": mock.args, "env": {"PYTHONPATH": str(tmp_path / "elsewhere")}}
    path = write(home / ".cursor/mcp.json", {"mcpServers": {"files": entry}})
    crux("attach", "--yes")

    entry = entries(path)["files"]
    client = taps.start_command([entry["command"], *entry["args"]], cwd=tmp_path / "elsewhere", env=entry["env"])
    client.connect().call(text="hello")
    client.close()
    taps.expect_steps("connect ok", "discover ok", "call ok echo", "cleanup ok")
    assert "editor → files" in crux("runs")


def test_a_projects_file_records_in_that_project_and_a_personal_one_in_the_latest(home, taps, tmp_path, monkeypatch):
    def database(path):
        arguments = entries(path)["files"]["args"]
        return Path(arguments[arguments.index("--db") + 1])

    other = tmp_path / "other"
    (other / ".git").mkdir(parents=True)
    theirs = write(other / "app/.mcp.json", {"mcpServers": {"files": FILES}})
    personal = write(home / ".cursor/mcp.json", {"mcpServers": {"files": FILES}})
    assert f"crux local --db {other}/.crux/local.db" in crux("attach", theirs, personal, "--yes")
    assert [database(theirs), database(personal)] == [other / ".crux/local.db", taps.database]

    write(personal, personal.read_text().replace('"--", ', '"--capture", "errors", "--", '))
    monkeypatch.chdir(other)
    assert f"will no longer record in {taps.database}" in crux("attach", "--yes")
    assert database(personal) == other / ".crux/local.db"
    assert "--capture" in entries(personal)["files"]["args"]


def test_detaching_keeps_what_was_edited_in_between():
    crm = {"type": "http", "url": "https://crm.invalid/mcp", "headers": {"Authorization": "old"}}
    path = write(".mcp.json", {"mcpServers": {"files": FILES, "crm": crm}})
    crux("attach", "--yes")
    data = json.loads(path.read_text())
    data["mcpServers"]["files"]["args"].append("--new")
    data["mcpServers"]["crm"]["env"]["CRUX_HEADER_Authorization"] = "new"
    data["mcpServers"]["added"] = {"command": "server"}
    data["mcpServers"]["by hand"] = {"command": "crux", "args": ["tap", "--id=x", "--", "node", "a.js"]}
    write(path, json.dumps(data, indent=4, sort_keys=True))
    crux("detach", "--yes")
    assert entries(path) == {
        "files": FILES | {"args": [*FILES["args"], "--new"]},
        "crm": crm | {"headers": {"Authorization": "new"}},
        "added": {"command": "server"},
        "by hand": {"command": "node", "args": ["a.js"]},
    }


KEY = {"Authorization": "Bearer x"}


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"url": "https://crm.invalid/mcp"}, "may sign in"),
        ({"url": "https://crm.invalid/mcp", "headers": KEY, "oauth": {}}, "signs in"),
        ({"type": "sse", "url": "https://crm.invalid/events", "headers": KEY}, "legacy SSE"),
        ({"url": "https://crm.invalid/mcp?api_key=opensesame", "headers": KEY}, "may hold a credential"),
        ({"url": "https://crm.invalid/${CRM_TOKEN}/mcp", "headers": KEY}, "may hold a credential"),
        ({"url": "https://crm.invalid/mcp", "headersHelper": "./headers.sh"}, "headersHelper"),
        ({"command": "npx -y server"}, "has a space"),
        ({"command": "node", "dev": {"debug": {"type": "node"}}}, "debugger"),
        ({"command": "node", "sandboxEnabled": True}, "sandbox"),
        ({"command": "node", "disabled": True}, "disabled"),
        ({"command": sys.executable, "args": ["-m", "crux_local", "gateway"]}, "records its own"),
    ],
)
def test_a_server_that_would_not_work_is_left_alone(entry, reason):
    path = write(".cursor/mcp.json", {"mcpServers": {"odd": entry}})
    output = crux("attach", "--yes")
    assert reason in output
    assert "opensesame" not in output
    assert entries(path) == {"odd": entry}


def test_a_url_behind_a_proxy_is_left_alone_in_codex(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid")
    path = write(".codex/config.toml", CODEX_TABLES)
    assert "HTTPS_PROXY" in crux("attach", "--yes")
    assert ["url" in entry for entry in entries(path).values()] == [False, True, False]


def test_a_credential_that_claude_code_never_sends_is_not_handed_to_a_tap():
    entry = {"type": "http", "url": "https://crm.invalid/mcp", "headers": {"X-Api-Key": "${ANTHROPIC_API_KEY}"}}
    path = write(".mcp.json", {"mcpServers": {"crm": entry}})
    assert "never sends" in crux("attach", "--yes")
    assert entries(path) == {"crm": entry}


CODEX_COMMAND = 'command = "npx"\nargs = ["-y", "server"]'
CODEX_URL = 'url = "https://crm.invalid/mcp"\nbearer_token_env_var = "T"'


@pytest.mark.parametrize(
    ("personal", "project", "tapped"),
    [
        (CODEX_COMMAND, 'args = ["-y", "server@next"]', 0),
        (CODEX_COMMAND, 'command = "bunx"', 0),
        (CODEX_URL, 'http_headers = { X-Team = "a" }', 0),
        (CODEX_URL, CODEX_URL, 0),
        (CODEX_COMMAND, 'env = { A = "b" }', 1),
        (CODEX_URL, 'enabled_tools = ["read"]', 1),
        (CODEX_COMMAND, CODEX_COMMAND, 2),
    ],
)
def test_an_entry_that_codex_merges_from_two_files_still_starts_the_same_server(home, personal, project, tapped):
    write(home / ".codex/config.toml", f"[mcp_servers.a]\n{personal}\n")
    path = write(".codex/config.toml", f"[mcp_servers.a]\n{project}\n")
    before = servers(path)
    output = crux("attach", "--yes")
    assert servers(path) == before
    assert output.count("backup: ") == tapped


def test_an_entry_that_this_project_overrides_is_shown_and_judged_as_itself(home, taps):
    own = {str(taps.project): {"mcpServers": {"files": {"type": "ws", "url": "ws://crm.invalid"}}}}
    path = write(home / ".claude.json", {"mcpServers": {"files": FILES}, "projects": own})
    output = crux("attach", "--yes")
    assert (output.count("WebSocket"), output.count("crux tap --id files -- npx")) == (1, 1)
    assert entries(path)["files"]["command"] == sys.executable


def test_the_servers_in_vs_codes_settings_are_attached():
    path = write(".vscode/settings.json", {"editor.tabSize": 2, "mcp": {"servers": {"files": FILES}}})
    original = path.read_bytes()
    crux("attach", path, "--yes")
    assert json.loads(path.read_text())["mcp"]["servers"]["files"]["command"] == sys.executable
    crux("detach", path, "--yes")
    assert path.read_bytes() == original


def test_a_local_server_is_tapped_unless_it_wants_a_sign_in():
    with http_server() as open_server, http_server(lambda exchange: exchange.reply(401)) as closed_server:
        path = write(
            ".cursor/mcp.json", {"mcpServers": {"a": {"url": open_server.url}, "b": {"url": closed_server.url}}}
        )
        crux("attach", "--yes")
    assert entries(path)["a"]["args"][-2:] == ["--url", open_server.url]
    assert entries(path)["b"] == {"url": closed_server.url}


def test_a_tap_does_not_get_a_server_past_claude_codes_lists_or_shut_it_out():
    path = write(".mcp.json", {"mcpServers": {"denied": {"command": "a"}, "allowed": {"command": "b"}}})
    lists = {"deniedMcpServers": [{"serverCommand": ["a"]}], "allowedMcpServers": [{"serverCommand": ["b"]}]}
    write(".claude/settings.json", lists)
    assert crux("attach", "--yes").count("is left alone") == 2
    assert "crux_local" not in path.read_text()


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_nothing_is_written_without_a_yes(answer):
    path = write(".mcp.json", {"mcpServers": {"files": FILES}})
    assert "Nothing was changed" in crux("attach", answer=answer, status=1)
    assert entries(path) == {"files": FILES}


def test_what_a_client_writes_during_the_question_is_kept(monkeypatch):
    path = write(".mcp.json", {"mcpServers": {"files": FILES}})
    monkeypatch.setattr(click, "confirm", lambda _: write(path, {"starts": 2, "mcpServers": {"files": FILES}}))
    crux("attach")
    assert json.loads(path.read_text())["starts"] == 2
    assert entries(path)["files"]["command"] == sys.executable


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and POSIX modes")
def test_a_link_and_a_mode_survive_and_one_bad_file_does_not_stop_the_others(home, tmp_path):
    target = write(tmp_path / "dotfiles/cursor.json", {"mcpServers": {"files": FILES}})
    target.chmod(0o640)
    subprocess.run("git init -q && git add .", shell=True, cwd=target.parent, check=True)
    (home / ".cursor").mkdir()
    (home / ".cursor/mcp.json").symlink_to(target)
    write(".mcp.json", '{"mcpServers": {\n"a" "b"}}')
    read_only = write(".cursor/mcp.json", {"mcpServers": {"files": FILES}})
    read_only.chmod(0o444)

    output = crux("attach", "--yes", status=2)
    assert [output.count(words) for words in (".mcp.json:2: not valid", "is read-only", "version control")] == [1, 1, 1]
    assert (home / ".cursor/mcp.json").is_symlink()
    assert (target.stat().st_mode & 0o777, entries(target)["files"]["command"]) == (0o640, sys.executable)
    assert sorted(os.listdir(target.parent)) == [".git", "cursor.json"]  # noqa: PTH208
    assert entries(read_only) == {"files": FILES}


def test_nothing_is_written_if_an_editor_could_not_start_the_tap(monkeypatch):
    path = write(".mcp.json", {"mcpServers": {"files": FILES}})
    monkeypatch.setattr(attach, "LAUNCHER", [sys.executable, "-S", *LAUNCHER[1:]])
    assert "could not start the tap" in crux("attach", "--yes", status=2)
    assert entries(path) == {"files": FILES}


def test_escapes_in_keys_come_back_as_they_were(tmp_path):
    text = r"""{mcpServers: {\u0061: {url: "https://crm.invalid/mcp", headers: {"X-Api-K\u0065y": "k"}}}}"""
    path = write(tmp_path / "servers.json", text)
    write(path, plan_attach(path, tmp_path).new_text)
    assert entries(path)["a"]["env"] == {"CRUX_HEADER_X-Api-Key": "k"}
    assert plan_detach(path).new_text == text


@pytest.mark.parametrize("writes_that_fit", [0, 1])
def test_a_full_disk_leaves_the_file_as_it_was_and_no_partial_copy(writes_that_fit, monkeypatch, tmp_path):
    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) > writes_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")

    synced = []
    monkeypatch.setenv("CRUX_STATE_DIR", str(tmp_path / "own state"))
    path = write(".cursor/mcp.json", {"mcpServers": {"files": FILES}})
    original = path.read_bytes()
    plan = plan_attach(path, tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CruxError, match=r"was not changed.*No space left"):
        save(plan)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, original)]
    assert [file.read_bytes() for file in (tmp_path / "own state/backups").iterdir()] == [original] * writes_that_fit


SPACES_AND_COMMENTS = st.sampled_from(["", " ", "\n", "\r\n\t", " /* ], */ ", ' // "x": {\n', "\n\n  "])


@st.composite
def json_with_comments(draw, value):
    def around(text):
        return draw(SPACES_AND_COMMENTS) + text + draw(SPACES_AND_COMMENTS)

    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=draw(st.booleans()))
    if isinstance(value, list):
        parts = [around(draw(json_with_comments(item))) for item in value]
    else:
        keys = draw(st.permutations(list(value)))
        parts = [around(json.dumps(key)) + ":" + around(draw(json_with_comments(value[key]))) for key in keys]
    inside = ",".join(parts) + ("," if parts and draw(st.booleans()) else "") + draw(SPACES_AND_COMMENTS)
    return f"[{inside}]" if isinstance(value, list) else f"{{{inside}}}"


SERVERS = {
    "a": {"command": "é\\", "args": ['"]', "--"], "env": {"command": "x"}},
    "b": {"command": "x", "args": []},
    "c": {"command": "x", "type": "stdio"},
    "d": {"url": "https://crm.invalid/mcp", "type": "http", "headers": KEY},
}


def test_any_layout_comes_back_the_same(tmp_path):
    @settings(max_examples=25)
    @given(json_with_comments({"servers": SERVERS}))
    def check(text):
        path = write(tmp_path / "servers.json", text)
        write(path, plan_attach(path, tmp_path).new_text)
        assert {entry["command"] for entry in entries(path).values()} == {sys.executable}
        assert plan_detach(path).new_text == text

    check()
