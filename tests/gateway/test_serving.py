"""What a client sees through the gateway, and what is recorded of it."""

import sqlite3
from contextlib import closing

import anyio
import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError

from crux_local.gateway.status import running_gateways
from crux_local.ingest import recorder
from crux_local.store import database
from tests.gateway.harness import eventually, outcomes, raw_call, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("upstream_era", ["handshake", "modern"])
async def test_results_pass_through_whole_between_any_two_eras(project, era, upstream_era):
    project.server("crm", 'prefix = "crm_"', era=upstream_era)
    reply = {
        "content": [
            {"type": "text", "text": "héllo", "annotations": {"audience": ["user"]}, "vendor": 1},
            {"type": "image", "data": "aGk=", "mimeType": "image/png"},
            {"type": "resource", "resource": {"uri": "file:///a", "blob": "aGk="}},
            {"type": "resource_link", "uri": "file:///b", "name": "b"},
        ],
        "structuredContent": {"big": 2**70, "nothing": None},
        "isError": True,
        "vendor": {"kept": True},
    }
    meta = {"example.com/page": 2, types.SERVER_INFO_META_KEY: {"name": "upstream", "version": "1"}}
    async with project.session(era) as session:
        result = await raw_call(session, "crm_echo", {"reply": reply | {"_meta": meta, "resultType": "complete"}})
    sent_meta = result.pop("_meta")
    assert result == (reply | {"resultType": "complete"} if era == "modern" else reply)
    assert sent_meta["example.com/page"] == 2
    assert sent_meta.get(types.SERVER_INFO_META_KEY, {}).get("name") == ("crux-gateway" if era == "modern" else None)


async def test_a_result_that_only_the_newer_era_allows_reaches_an_older_client_as_text(project, era):
    project.server("crm", era="modern", tools=[tool("ids", outputSchema={"type": "array"})])
    async with project.session(era) as session:
        assert await session.names() == ["ids"]
        result = await session.call("ids", {"reply": {"content": [], "structuredContent": [1, 2]}})
    assert (result.structured_content, text_of(result)) == (([1, 2], "") if era == "modern" else (None, "[1,2]"))


async def test_progress_and_cancellation_pass_through(project, era):
    crm = project.server("crm", hang_on=["tools/call"])
    heard = []

    async def on_progress(progress, total, message):
        heard.append((progress, total))
        scope.cancel()

    async with project.session(era) as session:
        with anyio.CancelScope() as scope:
            await session.call("echo", {}, progress_callback=on_progress)
        await eventually(lambda: crm.received("notifications/cancelled"))
    assert heard == [(1, 2)]
    assert "cancelled" in project.run().verdict.headline


async def test_a_session_is_one_run(project, era):
    crm = project.server("crm", 'prefix = "crm_"')
    own_trace = f"00-{'ab' * 16}-{'cd' * 8}-00"
    async with project.session(era) as session:
        await session.call("crm_echo", {"text": "a private remark"})
        await session.call("crm_echo", {"text": "again"}, meta={"traceparent": own_trace})
        assert len(project.steps("call")) == 2  # readable while the gateway runs
    run = project.run()
    assert (run.name, run.status) == ("editor → gateway", "ok")
    assert outcomes(run.steps) == [(phase, "ok") for phase in ("connect", "discover", "call", "call", "cleanup")]
    first, second = (call["_meta"]["traceparent"] for call in crm.received())
    assert run.spans[0].trace_id in first and second == own_trace
    assert len(crm.pids) == 1
    assert b"private remark" not in project.stored


async def test_a_slow_or_broken_server_holds_up_nothing_and_a_late_one_is_announced(project, era):
    project.server("quick", 'prefix = "quick_"')
    project.server("silent", 'prefix = "silent_"', hang_on=["initialize"])
    late = project.server("late", 'prefix = "late_"', exit_on={"initialize": 3})
    project.set(startup_wait_secs=0.1, retry_secs=0.1)
    async with project.session(era) as session:
        await project.reaches("quick", "connected")
        assert await session.names() == ["quick_echo"]
        assert not (await session.call("quick_echo")).is_error
        assert "not connected: silent)" in text_of(await session.call("silent_echo"))
        await project.reaches("silent", "pending")
        assert session.notices == 0
        late.change(exit_on={})
        await eventually(lambda: session.notices)
        assert await session.names() == ["quick_echo", "late_echo"]
    assert project.availability("late") == {"late_echo": "active"}


async def test_the_first_listing_waits_for_a_server_that_is_starting(project):
    project.server("crm", start_delay=0.3)
    async with project.session() as session:
        assert await session.names() == ["echo"]


@pytest.mark.parametrize("upstream_era", ["handshake", "modern"])
async def test_an_announced_change_is_listed_again_and_announced_in_turn(project, era, upstream_era):
    crm = project.server("crm", era=upstream_era, list_changed=True, tools=[tool("echo"), tool("old")])
    async with project.session(era) as session:
        await session.names()
        crm.change(tools=[tool("echo"), tool("new", {"type": "object"}, description="Something else.")])
        await session.call("echo", {"announce": True})
        await eventually(lambda: session.notices)
        assert await session.names() == ["echo", "new"]
    assert project.availability("crm") == {"echo": "active", "new": "active", "old": "removed"}


async def test_filtered_tools_are_neither_listed_nor_callable(project):
    rules = 'prefix = "gh_"\nallowed_tools = ["{get,list}_*"]\nblocked_tools = ["*_secret*"]'
    github = project.server("github", rules, tools=[tool(name) for name in ("get_issue", "get_secrets", "delete")])
    async with project.session() as session:
        assert await session.names() == ["gh_get_issue"]
        for name in ("gh_get_secrets", "gh_delete"):
            assert (await session.call(name)).is_error
        for name in ("get_issue", "GH_GET_ISSUE"):
            with pytest.raises(MCPError, match="Unknown tool"):
                await session.call(name)
        for name in ("gh_get_secrets", "gh_delete", "get_issue", "GH_GET_ISSUE"):
            assert (await session.call("invoke_tool", {"name": name})).is_error
            assert (await session.call("get_tool_schema", {"name": name})).is_error
        assert "secrets" not in text_of(await session.call("discover_tools"))
    assert github.received() == []
    blocked = project.steps(tool="gh_get_secrets")[0]
    assert blocked.status == "blocked"
    assert 'blocked_tools "*_secret*"' in blocked.details.values()


async def test_a_bad_tool_is_withheld_and_explained_and_the_rest_work(project, era):
    bad = {
        "no_schema": {"name": "no_schema"},
        "bad_hint": tool("bad_hint", annotations={"readOnlyHint": "sometimes"}),
        "invoke_tool": tool("invoke_tool"),
    }
    sloppy = tool("good", {"type": "object", "properties": {"any": True}}, title=None, annotations={"title": None})
    project.server("crm", tools=[*bad.values(), sloppy])
    async with project.session(era) as session:
        assert await session.names() == ["good"]
        assert not (await session.call("good")).is_error
        assert "definition is invalid" in text_of(await session.call("bad_hint"))
        status = await project.reaches("crm", "connected", tool_count=1)
    assert status.withheld.keys() == bad.keys()
    assert "$.annotations.readOnlyHint" in status.withheld["bad_hint"]
    assert project.catalog("crm").status == "degraded"


@pytest.mark.parametrize("budget", [10, 128_000])
async def test_plan_mode_lists_and_calls_nothing_whatever_the_annotations(project, era, budget):
    crm = project.server("crm", tools=[tool("read", annotations={"readOnlyHint": True})])
    project.hooks('@on("pre_tool_call")\ndef answer(call):\n    return ToolResult.of("from a hook")')
    async with project.session(era, plan=True, context_budget=budget) as session:
        await project.reaches("crm", "connected", tool_count=0)
        assert await session.names() == []
        for result in (await session.call("read"), await session.call("invoke_tool", {"name": "read"})):
            assert result.is_error and "plan mode" in text_of(result)
        assert text_of(await session.call("discover_tools")) == '{"count":0,"tools":[]}'
        assert (await session.call("get_tool_schema", {"name": "read"})).is_error
    assert crm.received() == []
    assert [(step.status, step.server) for step in project.steps(tool="read")] == [("blocked", "crm")] * 2


async def test_a_locked_database_blocks_no_call_and_dropped_spans_are_counted(project, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "BUFFERED_SPANS", 10)
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.05)
    project.server("crm")
    async with project.session() as session:
        await session.names()
        await eventually(project.runs)
        with closing(sqlite3.connect(project.db, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            for _ in range(20):
                assert not (await session.call("echo")).is_error
            (status,) = await eventually(
                lambda: [
                    each for each in running_gateways(project.db) if each.recording_error and each.dropped_spans >= 10
                ]
            )
            assert "locked" in status.recording_error
        await eventually(lambda: not running_gateways(project.db)[0].recording_error)
    assert 8 <= len(project.steps("call")) <= 10
    assert f"{status.dropped_spans} spans have been dropped" in caplog.text
