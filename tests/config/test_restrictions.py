"""What an owner has turned off stays off, wherever their client keeps that."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from crux_local.errors import CruxError
from crux_local.project.config import load_config

ENTRIES = {"a": {"command": "x", "args": ["${ARGUMENT:-1}"]}, "b": {"url": "https://b.example.com/mcp"}}
NAMES = ["read", "write", "wipe"]


def skipped(path):
    config = load_config(path)
    assert not {each.id for each in config.skipped} & {each.id for each in config.servers}
    return {each.id: each.reason for each in config.skipped}


@pytest.mark.parametrize(
    "where",
    [
        ".claude/settings.json",
        ".claude/settings.local.json",
        "home/.claude/settings.json",
        "managed/managed-settings.json",
    ],
)
@pytest.mark.parametrize(
    ("settings", "off"),
    [
        ({"disabledMcpjsonServers": ["a"], "enableAllProjectMcpServers": True}, "a"),
        ({"disabledMcpServers": ["b"]}, "b"),
        ({"deniedMcpServers": [{"serverName": "a"}]}, "a"),
        ({"deniedMcpServers": [{"serverCommand": ["x", "1"]}, {"serverCommand": ["x"]}]}, "a"),
        ({"deniedMcpServers": [{"serverUrl": "https://*.example.com/*"}]}, "b"),
        ({"allowedMcpServers": [{"serverName": "a"}]}, "b"),
        ({"allowedMcpServers": [{"serverName": "a"}, {"serverName": "b"}, {"serverCommand": ["y"]}]}, "a"),
    ],
)
def test_claude_codes_settings(write, where, settings, off):
    config = write(".mcp.json", json.dumps({"mcpServers": ENTRIES}))
    path = write(where, "\ufeff" + json.dumps(settings, indent=1).replace("\n", "\r\n"))
    ((id, reason),) = skipped(config).items()
    assert id == off and next(iter(settings)) in reason and str(path) in reason


def test_claude_codes_own_file_counts_for_this_project_alone(write, tmp_path, monkeypatch):
    projects = {
        str(tmp_path): {"disabledMcpServers": ["a"], "disabledMcpjsonServers": ["b"]},
        "/elsewhere": {"disabledMcpServers": ["b", "c"]},
    }
    entries = ENTRIES | {"c": {"command": "x"}}
    personal = write("home/.claude.json", json.dumps({"mcpServers": entries, "projects": projects}))
    shared = write("packages/app/.mcp.json", json.dumps({"mcpServers": entries}))
    assert list(skipped(personal)) == ["a"]
    assert list(skipped(shared)) == ["a", "b"]
    assert skipped(write(".cursor/mcp.json", json.dumps({"mcpServers": entries}))) == {}
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "other"))
    write("other/.claude.json", json.dumps({"projects": {f"{tmp_path}/": {"disabledMcpServers": ["c"]}}}))
    assert list(skipped(shared)) == ["c"]


@pytest.mark.parametrize("text", ['{"disabledMcpjsonServers": ["a"', '{"disabledMcpjsonServers": "a"}'])
def test_settings_that_cannot_be_read_start_nothing(write, text):
    config = write(".mcp.json", json.dumps({"mcpServers": ENTRIES}))
    write(".claude/settings.json", "\n")
    assert skipped(config) == {}
    write(".claude/settings.json", text)
    with pytest.raises(CruxError, match=r"settings\.json:1"):
        load_config(config)


def test_claude_codes_permissions_block_and_ask(write, servers):
    permissions = {"deny": ["Bash(rm *)", "mcp__a__wi*", "mcp__b", "mcp__ab__read"], "ask": ["mcp__a__write"]}
    write(".claude/settings.json", json.dumps({"permissions": permissions}))
    a, b = (each.source.selection for each in servers(".mcp.json", json.dumps({"mcpServers": ENTRIES})).values())
    assert (a.exposed_names(NAMES), a.require_approval, a.unmatched_rules(NAMES)) == ({"read", "write"}, ("write",), [])
    assert a.hidden_by("wipe") == 'permissions.deny "wi*"' and b.exposed_names(NAMES) == set()


@pytest.mark.parametrize(
    "keys",
    [
        {"disabled": True},
        {"Disabled": True},
        {"enabled": False},
        {"sandboxEnabled": True},
        {"disabeld_tools": ["wipe"]},
    ],
)
def test_an_entry_that_turns_itself_off_is_refused_by_name_too(write, keys):
    path = write(".vscode/mcp.json", json.dumps({"servers": ENTRIES | {"a": ENTRIES["a"] | keys}}))
    (key,) = keys
    assert key in skipped(path)["a"]
    assert [server.id for server in load_config(path).select()] == ["b"]
    with pytest.raises(CruxError, match=f"a is not started: .*{key}"):
        load_config(path).select(["b", "a"])
    path.write_text(json.dumps({"servers": {"a": ENTRIES["a"] | keys}}))
    with pytest.raises(CruxError, match=f"can be started.\n  a is not started: .*{key}"):
        load_config(path).select()


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"disabledTools": ["wipe"], "blocked_tools": ["wr*"]}, {"read"}),
        ({"includeTools": ["read", "wipe"], "excludeTools": ["wipe"]}, {"read"}),
        ({"tools": ["read"]}, {"read"}),
        ({"tools": ["*"], "disabled": False, "sandboxEnabled": False, "autoApprove": [], "timeout": 5}, set(NAMES)),
    ],
)
def test_every_clients_spelling_of_a_filter_counts(servers, keys, offered):
    server = servers("mcp.json", json.dumps({"mcpServers": {"a": ENTRIES["a"] | keys}}))["a"]
    assert server.source.selection.exposed_names(NAMES) == offered


def test_codex(write, servers):
    write("home/.codex/config.toml", "[mcp_servers.off]\nenabled = false\n[mcp_servers.all]\nenabled = false")
    text = """
[mcp_servers.off]
command = "x"
[mcp_servers.all]
command = "x"
enabled = true
default_tools_approval_mode = "prompt"
[mcp_servers.one]
command = "x"
enabled_tools = ["raed", "write"]
tools.write.approval_mode = "prompt"
tools.read.approval_mode = "approve"
"""
    every, one = (each.source.selection for each in servers(".codex/config.toml", text).values())
    assert (every.require_approval, one.require_approval) == (("*",), ("write",))
    assert [each.summary for each in one.unmatched_rules(NAMES)] == ['enabled_tools "raed" matches no tool']


@pytest.fixture
def editor_state(write, tmp_path):
    def store(editor, key, value, workspace=None):
        folder = f"home/.config/{editor}/User/" + (
            f"workspaceStorage/{workspace.name}" if workspace else "globalStorage"
        )
        if workspace:
            write(f"{folder}/workspace.json", json.dumps({"folder": workspace.as_uri()}))
        with closing(sqlite3.connect(write(f"{folder}/state.vscdb", ""))) as state, state:
            state.execute("CREATE TABLE ItemTable (key TEXT UNIQUE, value BLOB)")
            state.execute("INSERT INTO ItemTable VALUES (?, ?)", (key, json.dumps(value)))

    return store


def test_the_switches_in_vs_code(write, tmp_path, editor_state):
    config = write("my app/.vscode/mcp.json", json.dumps({"servers": ENTRIES}))
    personal = write("home/.config/Code/User/mcp.json", json.dumps({"servers": ENTRIES}))
    off = [["mcp.config.ws0.a", False], ["mcp.config.ws0.b", False], ["mcp.config.usrlocal.a", False]]
    editor_state("Code", "mcp.enablement", off)
    editor_state("Code", "mcp.enablement", [["mcp.config.ws0.a", True]], workspace=tmp_path / "my app")
    assert (list(skipped(config)), list(skipped(personal))) == (["b"], ["a"])


def test_the_switches_in_cursor(write, tmp_path, editor_state):
    config = write(".cursor/mcp.json", json.dumps({"mcpServers": ENTRIES}))
    personal = write("home/.cursor/mcp.json", json.dumps({"mcpServers": ENTRIES}))
    editor_state("Cursor", "cursor/disabledGlobalMcpServers", ["user-a"])
    editor_state("Cursor", "cursor/disabledMcpServers", [f"project-0-{tmp_path.name}-b"], workspace=tmp_path)
    assert (list(skipped(config)), list(skipped(personal))) == (["b"], ["a"])
    project = str(tmp_path.resolve()).strip("/").replace("/", "-").replace("_", "-")
    write(f"home/.cursor/projects/{project}/mcp-disabled.json", '["a"]')
    assert list(skipped(config)) == ["a", "b"]


@pytest.mark.parametrize("stray", ["[gateway]\nblocked_tools", "[privacy]\nrequire_approval", "[mcp]\nBlockedTools"])
def test_a_rule_outside_its_server_is_an_error(servers, stray):
    with pytest.raises(CruxError, match=r"crux.toml:5: .*\[\[mcp.servers\]\]"):
        servers("crux.toml", f'[[mcp.servers]]\nname = "a"\ntransport = {{ command = "x" }}\n{stray} = ["wipe"]')


@pytest.mark.parametrize(
    ("rule", "offered"),
    [
        ("*", set()),
        ("mcp__a*", set()),
        ("mcp__*__wipe", {"read", "admin.reset"}),
        ("*wi*", {"read", "admin.reset"}),
        ("mcp__*__absent", {"read", "wipe", "admin.reset"}),
        ("mcp__b*__wipe", {"read", "wipe", "admin.reset"}),
        ("Bash(git *)", {"read", "wipe", "admin.reset"}),
        ("mcp__a__admin_reset", {"read", "wipe"}),
    ],
)
def test_claude_codes_permissions_match_the_whole_name_as_it_spells_it(write, servers, rule, offered):
    names = ["read", "wipe", "admin.reset"]
    write(".claude/settings.json", json.dumps({"permissions": {"deny": [rule], "ask": [rule]}}))
    rules = servers(".mcp.json", json.dumps({"mcpServers": ENTRIES}))["a"].source.selection
    assert rules.exposed_names(names) == offered
    assert {name for name in names if not rules.restricting(rules.require_approval, name)} == offered
    assert rules.unmatched_rules(names) == []


def test_a_config_that_is_named_from_a_subfolder_is_the_same_config(write, tmp_path, monkeypatch, editor_state):
    write(".cursor/mcp.json", json.dumps({"mcpServers": ENTRIES}))
    editor_state("Cursor", "cursor/disabledMcpServers", [f"project-0-{tmp_path.name}-b"], workspace=tmp_path)
    monkeypatch.chdir(write("src/main.py", "").parent)
    assert list(skipped(Path("../.cursor/mcp.json"))) == ["b"]
