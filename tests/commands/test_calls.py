"""Calls and time ranges, through the API, the terminal and `crux mcp`."""

import json
import time

import pytest
from click.testing import CliRunner
from mcp import Client

from crux_local.cli import main
from crux_local.cli.mcp_server import make_server
from crux_local.views.project import Project
from tests.support.crux_runs import CruxRun, tool
from tests.support.site import Site
from tests.support.spans import nanoseconds

HOUR = 3_600_000
NOW = (time.time_ns() - nanoseconds(0)) // 10**6


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("calls")) as site:
        for name, hours, failure in (("old", 30, "timed out"), ("earlier", 3, None), ("recent", 1, "timed out")):
            run = CruxRun(name, start=NOW - hours * HOUR)
            run.discover("crm", [tool("search")], "crm_")
            run.call("crm", "search", **({"status": "error", "error": failure} if failure else {}))
            site.send(*run.otel())
        yield site


def terminal(app, *words):
    return CliRunner().invoke(main, [*words, "--db", app.startup["database"]])


def test_a_time_is_an_age_or_iso_8601(app):
    def names(query):
        return [run["name"] for run in app.http.get(f"/api/runs?{query}").json()["runs"]]

    started = app.runs(q="earlier")[0]["started_at"].removesuffix("Z")
    assert names("since=2h") == ["recent"]
    assert names("since=1d&until=90m") == ["earlier"]
    assert names(f"since={started}Z") == names(f"since={started}+00:00") == ["recent", "earlier"]
    assert names(f"until={started}Z") == names(f"until={started}%2B05:30") == ["old"]
    assert names("since=1900-01-01&until=9999-01-01T00:00Z") == ["recent", "earlier", "old"]
    for query in ("since=yesterday", "until=2M", "since=1h&until=2h", "since=2026-13-01"):
        for path in ("/api/runs", "/api/calls", "/api/calls/summary", "/", "/calls"):
            assert app.http.get(f"{path}?{query}").status_code == 400


def test_the_terminal_gives_what_the_api_gives(app):
    listed = app.api("/calls", status="error")
    assert json.loads(terminal(app, "calls", "--status", "error", "--json").stdout) == listed
    assert [(call["server"], call["tool"], call["cause"]) for call in listed["calls"]] == 2 * [
        ("crm", "crm_search", "timeout")
    ]
    assert terminal(app, "calls", "--since", "2h").stdout.split()[1:3] == ["✕", "failed"]
    summary = " ".join(terminal(app, "calls", "--summary", "--since", "1d").stdout.split())
    assert "search crm 2 1 50% 10 ms" in summary and "search crm timeout 1 1 h ago 1 h ago" in summary
    assert "call crm_search on crm: failed (timeout)" in terminal(app, "runs", "--tool", "search").stdout


@pytest.mark.anyio
async def test_a_coding_agent_can_ask_the_same(app):
    async with Client(make_server(app.folder / ".crux" / "local.db", Project())) as client:
        calls = json.loads((await client.call_tool("list_calls", {"since": "2h"})).content[0].text)
        summary = json.loads((await client.call_tool("summarize_calls", {})).content[0].text)
    assert [call["cause"] for call in calls["calls"]] == ["timeout"]
    assert (summary["tools"][0]["calls"], summary["failure_groups"][0]["count"]) == (3, 2)
