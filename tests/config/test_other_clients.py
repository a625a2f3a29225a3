import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crux_local.errors import CruxError
from crux_local.project.config import load_config
from crux_local.runtime.failure import Failure


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", "t0")


def resolved(server):
    return server.source.transport(None)


def test_claude_code(servers, tmp_path):
    entries = {
        "local": {"command": "node", "args": ["--t=${TOKEN}", "${UNSET:-fallback}"], "alwaysAllow": []},
        "remote": {"type": "http", "url": "https://h/${UNSET:-default-secret}", "headers": {"A": "Bearer ${TOKEN}"}},
        "old": {"type": "sse", "url": "https://h/sse", "headers": {"A": "${UNSET}"}},
        "off": {"command": "x", "disabled": True},
    }
    local, remote, old = servers("app/.mcp.json", json.dumps({"mcpServers": entries}, indent=2)).values()
    assert (local.line, remote.line) == (3, 11)
    assert (resolved(local).args, resolved(local).cwd) == (("--t=t0", "fallback"), str(tmp_path / "app"))
    assert (resolved(remote).url, resolved(remote).headers) == ("https://h/default-secret", {"A": "Bearer t0"})
    assert (remote.authored.endpoint, old.authored.transport) == ("https://h/${UNSET}", "sse")
    with pytest.raises(Failure, match=r"headers\.A needs the variable UNSET"):
        resolved(old)
    assert load_config(tmp_path / "app/.mcp.json").root == tmp_path


def test_claude_codes_personal_file_gives_this_projects_entries_too(servers, tmp_path):
    projects = {
        str(tmp_path): {"mcpServers": {"a": {"command": "mine"}}},
        "/other": {"mcpServers": {"c": {"command": "x"}}},
    }
    found = servers(
        "home/.claude.json",
        json.dumps({"mcpServers": {"a": {"command": "x"}, "b": {"command": "x"}}, "projects": projects}),
    )
    assert list(found) == ["a", "b"] and resolved(found["a"]).command == "mine"
    assert resolved(found["b"]).cwd == str(tmp_path)


def test_claude_codes_entries_for_a_repository_apply_to_a_project_inside_it(servers, write, tmp_path, monkeypatch):
    monkeypatch.chdir(write("packages/app/crux.toml", "").parent)
    projects = {str(tmp_path): {"mcpServers": {"a": {"command": "x"}}}}
    assert list(servers("home/.claude.json", json.dumps({"mcpServers": {}, "projects": projects}))) == ["a"]


def test_a_project_may_have_the_name_of_a_clients_folder(servers, tmp_path):
    (server,) = servers("Claude/.mcp.json", json.dumps({"mcpServers": {"a": {"command": "./serve"}}})).values()
    assert resolved(server).cwd == str(tmp_path / "Claude")


def test_claude_desktop_expands_nothing(servers):
    text = json.dumps(
        {"mcpServers": {"a": {"command": "npx", "args": ["Authorization:${AUTH}"], "env": {"AUTH": "x"}}}}
    )
    assert resolved(servers("claude_desktop_config.json", text)["a"]).args == ("Authorization:${AUTH}",)


def test_cursor(servers, write, tmp_path):
    write("app/.env", "\ufeff# keys\r\nexport A='from file'\r\nB=overridden\r\n")
    arguments = ["${workspaceFolder}${/}x", "${workspaceFolderBasename}", "${userHome}", "${FOR_THE_SHELL}"]
    entries = {
        "a": {"command": "x", "args": arguments, "env": {"B": "${env:TOKEN}"}, "envFile": ".env"},
        "b": {"url": "https://h/mcp", "headers": {"A": "Bearer ${TOKEN}"}},
    }
    child, remote = servers("app/.cursor/mcp.json", json.dumps({"mcpServers": entries})).values()
    assert resolved(child).args == (f"{tmp_path}/app/x", "app", f"{tmp_path}/home", "${FOR_THE_SHELL}")
    assert resolved(child).env == {"A": "from file", "B": "t0"}
    with pytest.raises(Failure, match="cannot resolve"):
        resolved(remote)


VS_CODE = """\ufeff{\r
  // "docs": {\r
  "inputs": [{"type": "promptString", "id": "api-key", "password": true}],\r
  "servers": {\r
    /* no type */ "docs": {"url": "https://h//mcp", "headers": {"X-Key": "${input:api-key}"},},\r
    "db": {"type": "stdio", "command": "x", "env": {"PORT": 5432, "GONE": null}, "cwd": "sub", "dev": {}},\r
  },\r
}"""


def test_vs_code(servers, tmp_path, monkeypatch):
    docs, db = servers(".vscode/mcp.json", VS_CODE).values()
    assert (docs.line, db.line) == (5, 6)
    assert (resolved(db).env, resolved(db).cwd) == ({"PORT": "5432"}, str(tmp_path / "sub"))
    with pytest.raises(Failure, match="CRUX_INPUT_API_KEY"):
        resolved(docs)
    monkeypatch.setenv("CRUX_INPUT_API_KEY", "k")
    assert (resolved(docs).url, resolved(docs).headers) == ("https://h//mcp", {"X-Key": "k"})


CODEX = """\
model = "any"
[mcp_servers.local]
command = "x"
args = ["${TOKEN}"]
env_vars = ["TOKEN", { name = "UNSET", source = "local" }]
enabled_tools = ["read", "write", "w*"]
disabled_tools = ["write"]
startup_timeout_sec = 20
tool_timeout_sec = 90
[mcp_servers."re mote"]
url = "https://h/mcp"
bearer_token_env_var = "TOKEN"
http_headers = { A = "1" }
env_http_headers = { B = "TOKEN" }
[mcp_servers.off]
command = "x"
enabled = false
"""


def test_codex(servers):
    local, remote = servers(".codex/config.toml", CODEX).values()
    assert (local.line, remote.line) == (2, 10)
    assert (resolved(local).args, resolved(local).env) == (("${TOKEN}",), {"TOKEN": "t0"})
    assert local.source.selection.exposed_names(["read", "write", "wipe"]) == {"read"}
    assert (local.source.timeout_secs, local.source.call_timeout_secs) == (20, 90)
    assert resolved(remote).headers == {"A": "1", "B": "t0", "Authorization": "Bearer t0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"mcpServers": {\n"a": {"command": "secret" "args": []}}}', r"mcp.json:3: not valid JSON"),
        ('{"mcpServers": {\n"a": {\n"command": "x",\n"args": "secret"}}}', ":4: server 'a': args: expected `array`"),
        ('{"mcpServers": {"a": {}}}', "needs a command or a url"),
        ('{"mcpServers": []}', "must map each server's name"),
        ('{"name": "package"}', "found no MCP servers"),
        ("[]", "expected an object"),
        ("", "is empty"),
        ("[" * 5000, "128 levels"),
    ],
)
def test_errors(servers, text, message):
    with pytest.raises(CruxError, match=message) as raised:
        servers(".mcp.json", text)
    assert "secret" not in str(raised.value).partition(".mcp.json")[2]


KEYS = "name transport type command args env cwd url headers auth_header envFile env_vars prefix blocked_tools capture"
PIECES = [
    "{env:TOKEN}",
    "${env:",
    "${",
    "{file:",
    "{dir:",
    "}",
    ".toml",
    "~/",
    "\0",
    "http://",
    "@",
    "[",
    "sse",
    "x" * 300,
]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=3).map("".join)
VALUES = st.recursive(
    TEXT | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
FIELDS = st.dictionaries(st.sampled_from(KEYS.split()), TEXT | VALUES, max_size=2)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["command", "url"]), TEXT, FIELDS, FIELDS, st.integers(0, 400))
def test_any_file_loads_and_resolves_or_gives_a_clear_error(servers, key, text, transport, fields, cut):
    transport = {key: text} | transport
    files = {
        "crux.toml": "mcp = " + toml({"servers": [{"name": "a", "transport": transport} | fields]}),
        "codex.toml": "mcp_servers = " + toml({"a": transport}),
        ".mcp.json": json.dumps({"mcpServers": {"a": transport}}),
        ".vscode/mcp.json": json.dumps({"servers": {text: transport}})[:cut],
    }
    for name, content in files.items():
        with suppress(CruxError):
            for server in servers(name, content).values():
                assert server.authored.transport in ("stdio", "streamable-http", "sse") and server.line >= 1
                assert all(isinstance(value, str) for value in resolved(server).private_values())
