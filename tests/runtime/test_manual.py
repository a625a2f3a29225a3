"""The manual is true: its code runs, its configs load, and it covers every cause."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

from crux_local.project.config import load_config
from crux_local.project.lock import read_lock
from crux_local.runs.diagnosis import Cause
from tests.support.models import model_api
from tests.support.servers import http_server

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page(name))


def test_the_runtime_page_runs_from_top_to_bottom():
    search = [("crm_search_customer", {"query": "ada"})]
    update = [("crm_update_customer", {"customer_id": "c-17", "plan": "team"})]
    with model_api(search, [], update) as api, http_server(lambda exchange: exchange.reply(200)) as receiver:
        code = "\n".join(blocks("runtime.md", "python")).replace("http://127.0.0.1:4400", receiver.origin)
        env = os.environ | {"OPENAI_BASE_URL": api.origin, "OPENAI_API_KEY": "unused"}
        done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["done", "done"]), done.stderr
    found, updated = (api.requests[turn].body["messages"][-1]["content"] for turn in (1, 3))
    assert "starter" in found and "team" in updated
    assert any(b"execute_tool crm_update_customer" in request.data for request in receiver.requests)


def test_the_example_config_and_lock_can_be_read(tmp_path):
    (tmp_path / "crux.toml").write_text(blocks("configuration.md", "toml")[0])
    (tmp_path / "crux.lock").write_text(blocks("drift.md", "json")[0])
    assert [server.id for server in load_config(tmp_path / "crux.toml").servers] == ["github", "crm"]
    assert list(read_lock(tmp_path / "crux.lock").servers["crm"]) == ["search_customer"]


def test_every_cause_has_a_row():
    assert [cause for cause in get_args(Cause) if f"\n| `{cause}` |" not in page("failures.md")] == []
