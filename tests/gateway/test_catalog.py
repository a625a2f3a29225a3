"""What the Catalog makes of a gateway."""

import json
import os
import subprocess

import pytest
from mcp.shared.exceptions import MCPError

from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio


async def test_a_call_to_a_removed_tool_counts_against_its_removal(project):
    crm = project.server("crm", 'prefix = "crm_"', tools=[tool("search"), tool("export")])
    async with project.spawned(env=dict(os.environ)) as session:
        await session.call("crm_export")
    crm.change(tools=[tool("search")])
    async with project.spawned(env=dict(os.environ)) as session:
        assert await session.names() == ["crm_search"]
        for name in ("crm_export", "crm_export", "crm_other"):
            with pytest.raises(MCPError):
                await session.call(name)
    ((removal,),) = [event.tools for event in project.drift()]
    assert (removal.impact.calls_before, removal.impact.failed_since) == (1, 2)

    shown = subprocess.run(project.command("catalog", "crm", "--json"), capture_output=True, check=True)
    assert [each["used_by"] for each in json.loads(shown.stdout)["tools"]] == [["crux.toml"]] * 2
