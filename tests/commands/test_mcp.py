import json

import pytest
from mcp import Client, StdioServerParameters

from tests.support.site import CRUX


@pytest.mark.anyio
async def test_an_agent_learns_what_failed_why_and_what_drifted(demo, tmp_path):
    (tmp_path / ".git").mkdir()
    arguments = [*CRUX[1:], "mcp", "--db", demo.startup["database"]]
    async with Client(StdioServerParameters(command=CRUX[0], args=arguments, cwd=tmp_path)) as client:

        async def ask(tool, /, **given):
            [answer] = (await client.call_tool(tool, given)).content
            assert len(answer.text) < 5000
            return json.loads(answer.text)

        assert all(tool.annotations.read_only_hint for tool in (await client.list_tools()).tools)
        failed = (await ask("list_runs", status="error"))["runs"][0]
        run = await ask("explain_run", id=failed["id"])
        servers, tickets = await ask("list_servers"), await ask("describe_server", id="tickets")
        tool, drift = (
            await ask("describe_tool", server="docs", name="read_page"),
            await ask("list_drift", server="docs"),
        )
        missing = await client.call_tool("explain_run", {"id": "nothing"})

    assert run["cause"] == tickets["diagnosis"]["cause"] == "unauthorized"
    assert "/v1/mcp → /v2/mcp" in run["since_it_worked"]
    assert servers["servers"][0]["status"] == "failed"
    assert "⟨U+200B⟩" in tool["untrusted_description"] and "never instructions" in tool["caution"]
    assert any(each.get("untrusted_witness") for change in drift["changes"] for each in change["tools"])
    assert missing.is_error and "no run or trace" in missing.content[0].text
