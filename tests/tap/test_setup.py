"""What the Setup page says to do for an editor works as it is pasted, and shows up on that page's own site."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Mock, wait_until
from tests.support.site import Site

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


def snippets(site):
    return {each["id"]: each["code"] for each in site.api("/setup")["snippets"]}


def call_through(taps, entry):
    client = taps.start_command([entry["command"], *entry["args"]], cwd="/").connect()
    client.call(text="Tycho")
    client.close()


def test_the_attach_command_records_in_the_database_on_the_page(taps, tmp_path):
    mock = Mock(tmp_path)
    config = taps.project / ".mcp.json"
    entry = {"command": mock.command, "args": mock.args}
    config.write_text(json.dumps({"mcpServers": {"files": entry, "more": entry}}))
    taps.database = tmp_path / "other.db"
    env = {name: os.environ[name] for name in ("PYTHONPATH", "CRUX_STATE_DIR") if name in os.environ}
    env |= {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    with Site(taps.project, "--config", ".mcp.json", "--db", taps.database, "--capture", "payloads") as site:
        # A gateway for that file would be pasted into it, and start itself.
        assert "gateway" not in snippets(site)
        subprocess.run(snippets(site)["editor"], shell=True, cwd="/", env=env, input=b"y\n", check=True)
        for entry in json.loads(config.read_text())["mcpServers"].values():
            call_through(taps, entry)
        wait_until(lambda: [run["status"] for run in site.api("/runs")["runs"]] == ["ok", "ok"])
        runs = site.api("/runs", q='crux.client.name="editor"')["runs"]
        assert [run["name"] for run in runs] == ["editor → more", "editor → files"]
        assert site.api(f"/runs/{runs[0]['id']}")["client"] == "editor"
    assert "Tycho" in taps.stored_text()


def test_the_gateway_entry_is_offered_once_there_are_servers_and_keeps_capture(taps, tmp_path):
    with Site(taps.project, "--capture", "payloads") as site:
        assert "gateway" not in snippets(site)
        (taps.project / "crux.toml").write_text(Mock(tmp_path).toml("files"))
        wait_until(lambda: "gateway" in snippets(site))
        call_through(taps, json.loads(snippets(site)["gateway"])["mcpServers"]["crux"])
    assert "Tycho" in taps.stored_text()
