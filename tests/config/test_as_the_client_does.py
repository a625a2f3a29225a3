"""Each client's keys, defaults and environment mean here what they mean there."""

import asyncio
import json
import os

import pytest

from crux_local.project.config import headers_helper, load_config
from crux_local.project.discovery import discover
from crux_local.runtime.failure import Failure
from tests.support.recorded import Recorded
from tests.support.servers import Mock, http_server

URL = "http://127.0.0.1:1/mcp"
SECRET = "exported-value-1"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in ("MCP_TIMEOUT", "MCP_TOOL_TIMEOUT", "ABSENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CRM_KEY", SECRET)
    monkeypatch.setenv("LANG", "C.UTF-8")


@pytest.fixture
def entry(servers):
    def load(file, table, **beside):
        key = "servers" if ".vscode" in file else "mcpServers"
        return servers(file, json.dumps({key: {"a": table}, **beside}))["a"]

    return load


def resolved(server):
    return asyncio.run(server.source.resolve())


def discovered(server):
    recorded = Recorded()
    (result,) = asyncio.run(discover([server], recorded.provider, capture=frozenset({"errors"})))
    assert SECRET not in recorded.text + result.stderr + result.detail
    return result


@pytest.mark.parametrize(
    ("file", "inherits"),
    [
        (".mcp.json", True),
        (".cursor/mcp.json", True),
        (".vscode/mcp.json", True),
        ("claude_desktop_config.json", False),
    ],
)
def test_a_child_gets_the_environment_that_its_client_gives(entry, monkeypatch, file, inherits):
    monkeypatch.setenv("CRUX_INPUT_OTHER", "for another server")
    environment = resolved(entry(file, {"command": "x"})).environment()
    assert ("CRM_KEY" in environment) == inherits
    assert "PATH" in environment and "CRUX_INPUT_OTHER" not in environment


def test_an_inherited_secret_is_masked_in_stderr(entry, tmp_path):
    mock = Mock(tmp_path, stderr="bad {env[CRM_KEY]}", exit_on={"initialize": 1})
    assert discovered(entry(".mcp.json", {"command": mock.command, "args": mock.args})).stderr == "bad •••"


def test_codex_merges_entries_and_has_its_own_variables_and_keys(servers, write):
    write("home/.codex/config.toml", '[mcp_servers.a]\ncommand = "x"\nenv = { A = "1", B = "1" }')
    text = f"""
        [mcp_servers.a]
        env = {{ B = "2" }}
        startup_timeout_ms = 2500
        [mcp_servers.b]
        url = "{URL}"
        env_http_headers = {{ Key = "CRM_KEY", Optional = "ABSENT" }}
        scopes = ["read"]
        oauth_resource = "https://crm.example"
        oauth = {{ client_id = "app" }}
    """
    child, remote = servers(".codex/config.toml", text).values()
    environment = resolved(child).environment()
    assert (environment["A"], environment["B"], environment["LANG"]) == ("1", "2", "C.UTF-8")
    assert "CRM_KEY" not in environment and child.source.timeout_secs == 2.5
    transport = resolved(remote)
    assert transport.headers == {"Key": SECRET} and "ABSENT" in transport.caveats[0]
    oauth = transport.oauth
    assert (oauth.client_id, oauth.scopes, oauth.resource) == ("app", ("read",), "https://crm.example")


def test_claude_codes_timeouts_and_settings(entry, write, tmp_path):
    assert entry(".mcp.json", {"command": "x", "timeout": 5000}).source.call_timeout_secs == 5
    assert entry(".mcp.json", {"command": "x", "timeout": 60}).source.call_timeout_secs == 1800
    write("home/.claude/settings.json", json.dumps({"env": {"MCP_TIMEOUT": 90000, "REGION": "user"}}))
    write(".claude/settings.local.json", json.dumps({"env": {"REGION": "local", "EMPTY": ""}}))
    server = entry(".mcp.json", {"command": "x", "args": ["${REGION}", "${EMPTY:-default}"]})
    child = resolved(server)
    assert server.source.timeout_secs == 90 and child.args == ("local", "")
    assert (child.environment()["REGION"], child.environment()["CLAUDE_PROJECT_DIR"]) == ("local", str(tmp_path))


@pytest.mark.parametrize("reference", ["${ANTHROPIC_API_KEY}", "${env:ANTHROPIC_API_KEY}"])
def test_claude_codes_own_credential_is_never_sent(entry, monkeypatch, reference):
    monkeypatch.setenv("ANTHROPIC_API_KEY", SECRET)
    with pytest.raises(Failure, match="never sends"):
        resolved(entry(".mcp.json", {"url": URL, "headers": {"A": reference}}))


def test_a_plugin(servers, write, tmp_path):
    write("tools/.claude-plugin/plugin.json", '{"name": "kit"}')
    write(".claude/settings.json", json.dumps({"permissions": {"deny": ["mcp__plugin_kit_env__wipe"]}}))
    entries = {"$schema": "x", "env": {"command": "${CLAUDE_PLUGIN_ROOT}/serve", "args": ["${CLAUDE_PROJECT_DIR}"]}}
    (server,) = servers("tools/.mcp.json", json.dumps(entries)).values()
    assert (resolved(server).command, resolved(server).args) == (f"{tmp_path}/tools/serve", (str(tmp_path),))
    assert server.source.selection.exposed_names(["read", "wipe"]) == {"read"}


def test_an_entry_that_crux_cannot_use_does_not_hide_the_others(write):
    entries = {"a": {"type": "ws", "url": "ws://127.0.0.1:1"}, "b": {"type": "http", "url": ""}, "c": {"command": "x"}}
    config = load_config(write(".mcp.json", json.dumps({"mcpServers": entries | {"d": {"serverUrl": URL}}})))
    assert config.skipped[2].reason == "it has no command or url"
    assert [server.id for server in config.servers] == ["c"]
    assert "WebSocket" in config.skipped[0].reason and "empty" in config.skipped[1].reason


def test_vs_code(entry, servers, monkeypatch, tmp_path):
    table = {"command": "x", "args": ["${input:zone}", "~/a"], "env": {"PATH": "/more", "CRM_KEY": None}}
    server = entry(".vscode/mcp.json", table, inputs=[{"id": "zone", "default": "eu"}])
    child = resolved(server)
    assert child.args == ("eu", f"{tmp_path}/home/a")
    assert child.environment()["PATH"] == f"{os.environ['PATH']}:/more" and "CRM_KEY" not in child.environment()
    monkeypatch.setenv("CRUX_INPUT_ZONE", "us")
    assert resolved(server).args[0] == "us"
    # `--watch` compares these to see whether what it would start has changed.
    assert server.source.transport != entry(".vscode/mcp.json", table, inputs=[]).source.transport
    assert list(servers(".vscode/settings.json", json.dumps({"mcp": {"servers": {"a": table}}}))) == ["a"]


def test_oauth_keys(entry):
    keys = {"clientId": "app", "callbackPort": 8123, "scopes": "a b", "authServerMetadataUrl": "https://id.example"}
    claude = resolved(entry(".mcp.json", {"url": URL, "oauth": keys}))
    assert (claude.oauth.client_id, claude.oauth.scopes) == ("app", ["a", "b"])
    assert claude.oauth.redirect_uri == "http://localhost:8123/callback" and "does not honour" in claude.caveats[0]
    auth = {"CLIENT_ID": "app", "CLIENT_SECRET": "${env:CRM_KEY}"}
    assert resolved(entry(".cursor/mcp.json", {"url": URL, "auth": auth})).oauth.client_secret == SECRET


def test_an_editor_follows_a_redirect_and_tries_the_other_transport(entry):
    def respond(exchange):
        exchange.mcp() if exchange.path == "/mcp/" else exchange.reply(307, location="/mcp/")

    with http_server(respond) as server:
        assert discovered(entry(".vscode/mcp.json", {"type": "sse", "url": server.url})).status == "ok"


def guarded(exchange):
    if exchange.headers["authorization"] == f"Bearer {SECRET}":
        exchange.mcp()
    else:
        exchange.reply(401, SECRET[:3].encode())


def test_a_headers_helper_runs_at_each_connection_and_never_on_reading(entry, write, tmp_path):
    write("token", SECRET)
    helper = (
        """echo "$CLAUDE_CODE_MCP_SERVER_NAME $CRM_KEY" >> runs; printf '{"authorization": "Bearer %s"}' $(cat token)"""
    )
    with http_server(guarded) as remote:
        server = entry(".mcp.json", {"url": remote.url, "headers": {"Authorization": "old"}, "headersHelper": helper})
        assert not (tmp_path / "runs").exists()
        assert discovered(server).status == "ok"
        write("token", "expired")
        assert "comes from its headersHelper" in discovered(server).diagnosis.fix
    # A project's helper is not given the user's credentials.
    assert (tmp_path / "runs").read_text() == "a \na \n"


@pytest.mark.parametrize(
    ("helper", "told"), [("exit 4", "exited with code 4"), ("echo '[1]'", "JSON object"), ("sleep 30", "within")]
)
def test_a_headers_helper_that_fails_is_named_in_the_fix(entry, monkeypatch, helper, told):
    if "sleep" in helper:
        monkeypatch.setattr(headers_helper, "_TIMEOUT_SECS", 0.1)
    with http_server(guarded) as remote:
        assert told in discovered(entry(".mcp.json", {"url": remote.url, "headersHelper": helper})).diagnosis.fix
