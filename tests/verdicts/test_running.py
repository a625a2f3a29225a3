"""An invocation is one run, from its first step to its end."""

import subprocess
import sys
import time

import pytest

from crux_local.runs.run import SILENCE_NS
from crux_local.runs.verdict import WENT_SILENT
from crux_local.views import run_words
from tests.support.site import new_site, site
from tests.support.spans import Span, new_id

__all__ = ["new_site", "site"]
pytestmark = pytest.mark.anyio


async def test_an_invocation_under_way_is_running_under_its_name(local, support):
    async with support().open() as tools:
        await tools.call("search")
        run = local.run()
        [listed] = local.runs(status="running")
        assert (run.name, run.status) == (listed.name, listed.status) == ("support", "running")
        cells = run.phases[0].phases
        assert run_words.phase_outcome(cells[-1], cells, run.verdict.is_open) is None
    assert (local.run().name, local.run().status) == ("support", "ok")


async def test_a_run_that_goes_silent_stops_running_and_can_still_end(local, support, monkeypatch):
    async with support().open():
        assert local.run().status == "running"
        with monkeypatch.context() as patch:
            later = time.time_ns() + SILENCE_NS + 1
            patch.setattr(time, "time_ns", lambda: later)
            run, [listed] = local.run(), local.runs(status="incomplete")
            assert local.runs(q=f"incomplete {WENT_SILENT}") == [listed]
        assert local.runs(q="incomplete") == []
        assert listed.headline == WENT_SILENT
        assert (run.name, run.status, run.verdict.headline) == ("support", "incomplete", WENT_SILENT)
    assert local.run().status == "ok"


async def test_a_run_with_a_failure_says_that_it_has_not_ended(local, support):
    async with support().open() as tools:
        await tools.call("no_such_tool")
        assert (local.run().status, run_words.describe_ending(local.run().verdict)) == (
            "error",
            "The run has not ended yet.",
        )
    assert run_words.describe_ending(local.run().verdict) is None


def test_a_plain_span_whose_parent_may_never_come_is_not_running(local):
    local.send(Span(parent=new_id()))
    assert local.run().verdict.headline == "The root span has not arrived"


SERVER = """
import sys
from mcp.server.mcpserver import MCPServer
from crux_local.runtime import export_to_crux_local

def server(name):
    made = MCPServer(name)
    made.tool(name=f"{name}_find")(lambda: "found")
    return made

export_to_crux_local(sys.argv[1], service_name="shop")
"""
EVALS = f"""{SERVER}
import asyncio
from crux_local.runtime import fixture, mcp_source, prompt, stdio

sources = [mcp_source(id=name, transport=fixture(server(name), revision="1")) for name in ("crm", "docs")]
child = mcp_source(id="child", transport=stdio(command=sys.executable, args=["-c", sys.argv[2], sys.argv[1]]))

async def main():
    for used in [sources] * 20 + [[child]]:
        async with prompt(id="eval", use=used).open() as tools:
            for name in tools.names:
                assert (await tools.call(name)).text == "found"

asyncio.run(main())
"""


def test_servers_that_trace_their_side_add_no_runs_and_no_servers(site):
    child = f"{SERVER}server('child').run()"
    subprocess.run([sys.executable, "-c", EVALS, site.url, child], check=True, timeout=120)

    runs = site.runs(limit=1000)
    assert [(run["name"], run["status"]) for run in runs] == [("eval", "ok")] * 21
    assert [server["id"] for server in site.api("/catalog")["servers"]] == ["child", "crm", "docs"]
    for run, servers in ((runs[0], 1), (runs[1], 2)):
        shown = site.api(f"/runs/{run['id']}")
        assert sorted(step["phase"] for step in shown["steps"]) == sorted(
            ["connect", "discover", "call", "cleanup"] * servers
        )
        # These servers speak the newer era, so each is greeted once with `server/discover` and never with `initialize`.
        greetings = [span["name"] for span in shown["spans"] if span["name"] in ("initialize", "server/discover")]
        assert greetings == ["server/discover"] * servers
