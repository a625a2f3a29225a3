"""`crux local` beside a config and source files."""

import sys

import pytest

from tests.support.mock_server import tool
from tests.support.servers import Mock, wait_until
from tests.support.site import crux
from tests.support.spans import Span

SOURCE = """
import { mcp, stdio } from '@use-crux/mcp'
import { prompt } from '@use-crux/core'
const crm = mcp({ id: 'crm', transport: stdio({ command: 'node' }), tools: { allow: ['lookup'], prefix: chosen } })
export const support = prompt({ id: 'support', use: [crm] })
"""


def test_rediscover_shows_stderr_once_and_saves_none(new_site, tmp_path):
    mock = Mock(tmp_path)
    (tmp_path / "crux.toml").write_text(mock.toml("notes", transport='env = { KEY = "{env:NOTES_KEY}" }'))
    site = new_site(folder=tmp_path, env={"NOTES_KEY": "CANARY_env_value"})
    assert (site.api("/catalog/notes")["status"], mock.pids) == ("never_observed", [])
    assert site.http.post("/api/rediscover?server=notes").json()["status"] == "ok"

    mock.change(stderr="no such ledger for CANARY_env_value", exit_on={"initialize": 3})
    reply = site.http.post("/rediscover?server=notes").text
    assert "exited with code 3" in reply and "no such ledger" in reply and "CANARY" not in reply
    assert [each["availability"] for each in site.api("/catalog/notes")["tools"]] == ["stale"]
    assert b"ledger" not in site.stored_bytes() and b"CANARY" not in site.stored_bytes()
    assert mock.survivors == []


def test_a_request_never_supplies_a_command(new_site, tmp_path):
    mock = Mock(tmp_path)
    (tmp_path / "crux.toml").write_text(mock.toml("notes"))
    site = new_site(folder=tmp_path)
    assert site.http.post("/api/rediscover", params={"server": "other", "command": sys.executable}).status_code == 404
    assert site.runs() == []
    reply = site.http.post("/api/rediscover", params={"server": "notes", "command": "no-such-program"})
    assert reply.json()["status"] == "ok" and mock.pids


def test_watch_finds_drift_and_stopping_ends_the_child(new_site, tmp_path):
    mock = Mock(tmp_path, tools=[tool("read"), tool("write")])
    (tmp_path / "crux.toml").write_text(mock.toml("notes"))
    site = new_site("--watch", "0.2s", folder=tmp_path)
    wait_until(site.runs)
    mock.change(tools=[tool("read")])
    wait_until(lambda: site.api("/drift")["counts"] == {"breaking": 1})
    mock.change(hang_on=["tools/list"], stubborn=True)
    started = len(mock.pids)
    wait_until(lambda: len(mock.pids) > started)
    assert site.stop() == 0
    assert mock.survivors == []


def test_another_process_s_discovery_appears(new_site, tmp_path):
    site = new_site(folder=tmp_path)
    mock = Mock(tmp_path)
    assert crux("discover", "--id", "notes", "--", mock.command, *mock.args, cwd=tmp_path).returncode == 0
    assert [run["name"] for run in site.runs()] == ["discover notes"]


def test_the_catalog_follows_the_source(new_site, tmp_path):
    (tmp_path / "agent.ts").write_text(SOURCE)
    site = new_site(folder=tmp_path)
    wait_until(lambda: site.api("/catalog")["servers"])
    crm = site.api("/catalog/crm")
    assert (crm["status"], crm["declaration"]["file"], crm["declaration"]["line"]) == ("never_observed", "agent.ts", 4)
    assert [(each["remote_name"], each["availability"]) for each in crm["tools"]] == [("lookup", "expected")]
    assert [user["id"] for user in crm["used_by"]] == ["support"]
    assert ">dynamic<" in site.page("/catalog/crm")
    assert "No schema was reported" in site.page("/catalog/crm/tools/lookup")
    (tmp_path / "agent.ts").write_text(SOURCE.replace("'crm'", "'sales'"))
    wait_until(lambda: [each["id"] for each in site.api("/catalog")["servers"]] == ["sales"])


def test_runs_are_deleted_only_under_a_retention_setting(new_site, tmp_path):
    site = new_site(folder=tmp_path)
    site.send(Span("old", start=-(10**11)), Span("new", start=10**12))
    site.stop()
    site = new_site(folder=tmp_path)
    assert len(site.runs()) == 2
    site.stop()
    (tmp_path / "crux.toml").write_text('[retention]\nolder_than = "30d"\n')
    site = new_site(folder=tmp_path)
    wait_until(lambda: [run["name"] for run in site.runs()] == ["new"])
    assert "runs are deleted after 30d" in site.page("/setup")


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        ('[retention]\nolder_then = "30d"', [], "older_then"),
        ('[retention]\nmax_size = "lots"', [], "is not a size"),
        ("", ["--watch", "5m"], "--watch needs servers"),
        ("", ["--watch", "5"], "is not a duration"),
    ],
)
def test_a_mistake_stops_the_start(tmp_path, config, options, said):
    (tmp_path / "crux.toml").write_text(config)
    result = crux("local", "--no-open", "--port", 0, *options, cwd=tmp_path, timeout=60)
    assert result.returncode == 2 and said in result.stderr


def test_a_tool_that_no_listing_has_held_is_not_marked_as_offered(new_site, tmp_path):
    (tmp_path / "agent.ts").write_text(SOURCE + "export const billing = prompt({ id: 'billing', use: [crm] })\n")
    site = new_site(folder=tmp_path)
    wait_until(lambda: site.api("/catalog")["servers"])
    for path in ("/catalog/crm", "/catalog/crm/tools/lookup"):
        assert "expected: </span> <b>billing" in site.page(path) and "offered: " not in site.page(path)
