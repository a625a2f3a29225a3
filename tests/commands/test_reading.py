"""`crux runs` and `crux catalog`."""

import json
import os
import re
import shutil

import pytest
from click.testing import CliRunner

from crux_local.cli import main
from crux_local.web.demo import DEMO_LOCK
from tests.support.hostile import SERVER, hostile_runs
from tests.support.site import crux


@pytest.fixture
def run(demo, tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    shutil.copy(DEMO_LOCK, tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, [*words, "--db", demo.startup["database"]])


def test_json_is_what_the_api_gives(run, demo):
    id = demo.run_with("401")["id"]
    assert json.loads(run("runs", "--status", "error", "--json").stdout)["runs"] == demo.runs(status="error")
    assert json.loads(run("runs", id, "--json").stdout) == demo.api(f"/runs/{id}")
    assert json.loads(run("catalog", "--json").stdout) == demo.api("/catalog")
    assert json.loads(run("catalog", "repo", "--json").stdout) == demo.api("/catalog/repo")


def test_a_failure_is_explained(run, demo):
    id = demo.run_with("401")["id"]
    assert re.match(rf"{id} .* draft-reply\n.*tickets could not connect", run("runs").stdout)
    for shown in (run("runs", id).stdout, run("catalog", "tickets").stdout, run("runs", id, "--markdown").stdout):
        assert "Fix: Check the Authorization header" in shown and "endpoint path /v1/mcp → /v2/mcp" in shown
    assert re.search(r"tickets +✕ failed +4 stale", run("catalog").stdout)


def test_what_is_not_there_is_misuse(run):
    assert [run(*words).exit_code for words in (("runs", "x"), ("catalog", "x"), ("runs", "--status", "x"))] == [2] * 3


def test_reading_makes_no_database(tmp_path):
    (tmp_path / ".git").mkdir()
    assert all("crux discover" in crux(command, cwd=tmp_path).stdout for command in ("runs", "catalog"))
    assert not (tmp_path / ".crux").exists()


def test_outside_text_cannot_act_on_the_terminal(site, monkeypatch):
    _, after = runs = hostile_runs()
    for each in runs:
        site.send_run(each)
    monkeypatch.chdir(site.folder)
    for words in (["runs"], ["runs", after.id], ["runs", after.id, "--markdown"], ["catalog"], ["catalog", SERVER]):
        for options in ([], ["--json"]):
            result = CliRunner().invoke(main, [*words, *options], color=True)
            assert result.exit_code == 0 and "<script>alert(1)" in result.stdout.replace("\\", "")
            assert not re.search("[\x1b\x07\u202e]", result.stdout)


def test_a_terminal_without_unicode_still_gets_the_answer(demo, tmp_path):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = crux("runs", "--db", demo.startup["database"], cwd=tmp_path, env=env, encoding="cp1252")
    assert result.returncode == 0 and "tickets could not connect" in result.stdout
