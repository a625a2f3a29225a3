"""A call is made in the protocol era in which the server was discovered."""

import json
import sys

from click.testing import CliRunner

from crux_local.cli import main
from tests.runtime.test_eras import BOTH_ERAS


def test_a_tool_that_only_the_newer_era_lists_can_be_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = {"command": sys.executable, "args": ["-ISc", BOTH_ERAS, "0"]}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"crm": server}}))
    done = CliRunner().invoke(main, ["call", "crm", "new", "--config", ".mcp.json", "--json"])
    assert json.loads(done.stdout)["status"] == "ok"
