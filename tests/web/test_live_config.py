"""Editing the config under a running `crux local`."""

import json
import time
from contextlib import closing
from threading import Event
from types import SimpleNamespace

import pytest

from crux_local.ingest.pipeline import Pipeline
from crux_local.store import retention
from crux_local.store.database import open_for_reading
from crux_local.views.project import Project
from crux_local.web import background
from tests.support.mock_server import tool
from tests.support.servers import Mock, wait_until
from tests.support.site import crux
from tests.support.spans import Span, protobuf
from tests.web.test_advised_commands import paste, shown

RULE = '[retention]\nolder_than = "30d"\n'


def ids(site):
    return [server["id"] for server in site.api("/catalog")["servers"]]


def test_servers_follow_the_file_and_an_edit_starts_nothing(new_site, tmp_path):
    site, config = new_site(folder=tmp_path), tmp_path / "crux.toml"
    wrong, right = Mock(tmp_path, exit_on={"initialize": 3}), Mock(tmp_path, tools=[tool("read")])
    config.write_text(wrong.toml("notes") + right.toml("spare"))
    assert ids(site) == ["notes", "spare"] and wrong.pids == right.pids == []
    assert site.http.post("/api/rediscover?server=notes").json()["status"] == "failed"

    config.write_text(right.toml("notes"))
    assert site.http.post("/api/rediscover?server=notes").json()["status"] == "ok"
    assert site.http.post("/api/rediscover?server=spare").status_code == 404

    config.write_text(right.toml("notes") + "[[mcp.servers]]\nname = 'half'\nprefx = 'a'\n")
    (problem,) = site.api("/setup")["problems"]
    assert f"{config}:{config.read_text().count(chr(10))}:" in problem and "prefx" in site.page("/catalog")
    assert site.api("/catalog/notes")["declaration"]["file"] == "crux.toml"
    config.write_text(right.toml("notes"))
    assert site.api("/setup")["problems"] == [] and "config-problem" not in site.page("/catalog")


def test_a_file_that_the_config_includes_is_followed(new_site, tmp_path):
    (tmp_path / "servers").mkdir()
    (tmp_path / "crux.toml").write_text('mcp = "{dir:servers}"')
    site = new_site(folder=tmp_path)
    (tmp_path / "servers/a.toml").write_text('[[servers]]\nname = "a"\ntransport = { command = "none" }')
    wait_until(lambda: ids(site) == ["a"])


def test_watch_leaves_a_new_or_changed_command_alone_until_it_is_rediscovered(new_site, tmp_path):
    steady, old, changed, added = (Mock(tmp_path) for _ in range(4))
    config = tmp_path / "crux.toml"
    config.write_text(steady.toml("steady") + old.toml("notes"))
    site = new_site("--watch", "0.1s", folder=tmp_path)
    wait_until(lambda: old.pids)
    config.write_text(steady.toml("steady") + changed.toml("notes") + added.toml("added"))
    rounds = len(steady.pids)
    wait_until(lambda: len(steady.pids) > rounds + 2)
    assert changed.pids == added.pids == []
    site.http.post("/api/rediscover?server=notes")
    wait_until(lambda: len(changed.pids) > 1)
    assert added.pids == []


def test_rediscovering_a_corrected_entry_ends_the_attempt_that_hangs(new_site, tmp_path):
    hanging, right = Mock(tmp_path, hang_on=["tools/list"]), Mock(tmp_path)
    (tmp_path / "crux.toml").write_text(hanging.toml("notes"))
    site = new_site("--watch", "1h", folder=tmp_path)
    wait_until(lambda: hanging.pids)
    (tmp_path / "crux.toml").write_text(right.toml("notes"))
    assert site.http.post("/api/rediscover?server=notes").json()["status"] == "ok"
    wait_until(lambda: hanging.survivors == [] and len(site.runs()) == 2)
    assert site.api("/catalog/notes")["status"] == "ok"


def test_capture_follows_the_file_and_stops_while_it_is_broken(new_site, tmp_path):
    site, config = new_site("--capture", "errors", folder=tmp_path), tmp_path / "crux.toml"
    for text, kinds in [
        ('[privacy]\ncapture = ["payloads"]', ["errors", "payloads"]),
        ("[privacy]\ncapture = [", ["errors"]),
        ('[privacy]\ncapture = ["payloads"]', ["errors", "payloads"]),
        ("", ["errors"]),
    ]:
        config.write_text(text)
        assert site.api("/setup")["capture"] == kinds


def test_a_rule_that_is_added_applies_once_it_has_stood_for_a_moment(new_site, tmp_path):
    site = new_site(folder=tmp_path)
    site.send(Span("old", start=-(10**11)), Span("new", start=10**12))
    (tmp_path / "crux.toml").write_text(RULE)
    saved = time.monotonic()
    assert site.api("/setup")["retention"]["older_than"] == "30d"
    wait_until(lambda: [run["name"] for run in site.runs()] == ["new"], 30)
    assert time.monotonic() - saved >= background.SETTLE_SECONDS - 0.5


EDITS = {
    "removed": lambda config: config.write_text(""),
    "lengthened": lambda config: config.write_text(RULE.replace("30d", "3000w")),
    "broken elsewhere": lambda config: config.write_text(RULE + "[[mcp"),
    "misspelt": lambda config: config.write_text(RULE.replace("than", "then")),
    "file deleted": lambda config: config.unlink(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_stops_a_pruning_that_is_under_way(tmp_path, monkeypatch, edit):
    config = tmp_path / "crux.toml"
    config.write_text(RULE)
    project = Project.load(config)
    delete_oldest = retention._delete_oldest_runs

    def delete_one_and_edit(db, ended_before, reports):
        deleted = delete_oldest(db, ended_before, 1)
        EDITS[edit](config)
        return deleted

    monkeypatch.setattr(retention, "_delete_oldest_runs", delete_one_and_edit)
    with closing(Pipeline(tmp_path / "local.db")) as pipeline:
        pipeline.traces(protobuf([Span(f"old {n}", start=-(10**11)) for n in range(5)]), "protobuf").result()
        background._prune(SimpleNamespace(project=project, pipeline=pipeline), project.retention, Event())
    with closing(open_for_reading(tmp_path / "local.db")) as db:
        assert db.execute("SELECT count(*) FROM runs").fetchone()[0] == 4


def client_config(mock):
    return json.dumps({"mcpServers": {"notes": {"command": mock.command, "args": mock.args}}})


def test_a_config_that_was_found_can_be_put_to_use(new_site, tmp_path):
    mock, config, unlisted = Mock(tmp_path), tmp_path / ".mcp.json", tmp_path / "servers.json"
    unlisted.write_text(client_config(mock))
    config.write_text("{")
    site = new_site(folder=tmp_path)
    token = {"authorization": f"Bearer {site.startup['token']}"}

    def use(path, headers):
        return site.http.post("/api/use-config", params={"path": str(path)}, headers=headers)

    assert ".mcp.json:1: not valid JSON" in use(config, token).json()["error"]
    config.write_text(client_config(mock))
    assert use(config, {}).status_code == 401
    assert "not among the configs" in use(unlisted, token).json()["error"]
    assert ids(site) == []
    assert use(config, token).status_code == 204
    assert ids(site) == ["notes"] and mock.pids == []
    config.write_text(client_config(mock).replace('"notes"', '"renamed"'))
    assert ids(site) == ["renamed"]


def test_the_lock_s_advice_works_beside_a_config_that_is_not_in_use(new_site, tmp_path):
    mock = Mock(tmp_path, tools=[tool("read"), tool("write")])
    (tmp_path / ".mcp.json").write_text(client_config(mock))
    site = new_site(folder=tmp_path)
    assert f"crux discover --config {tmp_path / '.mcp.json'}" in " ".join(crux("runs", cwd=tmp_path).stdout.split())
    crux("lock", "--config", ".mcp.json", cwd=tmp_path)
    mock.change(tools=[tool("read")])
    crux("discover", "--config", ".mcp.json", cwd=tmp_path)
    assert site.api("/catalog/notes")["lock"] == "differs"
    page = site.page("/catalog/notes")
    assert f"--config {tmp_path / '.mcp.json'}" in shown(page, "check")
    paste(shown(page, "lock"), tmp_path.parent)
    assert site.api("/catalog/notes")["lock"] == "matches"
