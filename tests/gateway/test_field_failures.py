"""Faults that people report of other gateways, each put to this one."""

import os
import signal

import pytest
from mcp.shared.exceptions import MCPError

from tests.gateway.harness import Person, eventually, outcomes, text_of
from tests.support.mock_server import tool
from tests.support.servers import http_server

pytestmark = pytest.mark.anyio

TEXT = {"type": "string"}


def taking(name, *required, **fields):
    schema = {"type": "object", "properties": dict.fromkeys(required, TEXT), "required": list(required)}
    return tool(name, schema, **fields)


async def test_a_server_that_shuffles_its_list_on_each_start_has_not_drifted(project):
    def ordered(name, *items):
        return tool(name, {"type": "object", "properties": {"pair": {"type": "array", "default": items}}})

    crm = project.server("crm", tools=[taking("one", "a", "b"), taking("two", "c"), ordered("three", 1, 2)])
    project.lock()
    async with project.session() as session:
        await session.names()
        crm.change(tools=[ordered("three", 1, 2), taking("two", "c"), dict(reversed(taking("one", "b", "a").items()))])
        os.kill(crm.pids[0], signal.SIGKILL)
        await eventually(lambda: len(project.steps("discover")) == 2)
        assert sorted(await session.names()) == ["one", "three", "two"]
        assert project.drift() == []
        crm.change(tools=[ordered("three", 2, 1), taking("two", "c"), taking("one", "a", "b")])
        await session.call("two", {"c": "", "announce": True})
        (event,) = await eventually(project.drift)
    assert [change.name for change in event.tools] == ["three"]


async def test_a_change_to_any_field_that_a_model_or_policy_sees_is_named(project):
    changes = {
        "description": {"description": "Something else."},
        "title": {"title": "Something else"},
        "annotations": {"annotations": {"readOnlyHint": False}},
        "outputSchema": {"outputSchema": {"type": "object", "properties": {"id": {"type": "number"}}}},
        "_meta": {"_meta": {"key": "a private remark"}},
    }
    before = {
        "title": "A tool",
        "annotations": {"readOnlyHint": True},
        "outputSchema": {"type": "object", "properties": {"id": TEXT}},
        "_meta": {"key": "earlier"},
    }
    crm = project.server("crm", tools=[tool(f"t{field}", **before) for field in changes])
    project.lock()
    crm.change(tools=[tool(f"t{field}", **before | change) for field, change in changes.items()])
    async with project.session() as session:
        assert await session.names() == []
        for field in changes:
            assert f"differs from crux.lock in {field} (" in text_of(await session.call(f"t{field}"))
        assert b"private remark" not in project.stored
    assert b"private remark" not in project.stored


@pytest.mark.parametrize("announce", [True, False])
async def test_a_renamed_parameter_is_listed_again_and_each_call_is_judged_by_the_schema_of_its_time(project, announce):
    crm = project.server("crm", tools=[taking("search", "query")])
    async with project.session() as session:
        await session.names()
        crm.change(tools=[taking("search", "q")], errors={"tools/call": {"code": -32602, "message": "q is missing"}})
        with pytest.raises(MCPError, match="q is missing"):
            await session.call("search", {"query": "ada", "announce": announce})
        await eventually(lambda: session.notices)
        with pytest.raises(MCPError, match="q is missing"):
            await session.call("search", {"query": "ada"})
    (event,) = project.drift()
    assert event.severity == "breaking"
    assert [[each.cause for each in step.warnings] for step in project.steps("call")] == [[], ["schema_mismatch"]]


async def test_a_sessions_verdict_gives_each_mismatch_once_with_its_tool(project):
    project.server("crm", tools=[taking("search", "q"), taking("find", "q")])
    async with project.session() as session:
        for name in ("search", "search", "find"):
            await session.call(name, {})
    assert [each.summary for run in project.runs() for each in run.verdict.warnings] == [
        f"for {name}, the arguments do not fit the input schema: required is not met ('q' is a required property)"
        for name in ("search", "find")
    ]


@pytest.mark.parametrize(
    ("rule", "listed", "warning"),
    [
        ('allowed_tools = ["echo", "delete_x"]', ["echo"], 'allowed_tools "delete_x" now matches nothing'),
        ('blocked_tools = ["delete_*"]', ["echo", "remove_x"], "remove_x looks like delete_x, which was hidden"),
    ],
)
async def test_a_rename_that_slips_past_a_rule_is_flagged(project, caplog, rule, listed, warning):
    crm = project.server("crm", rule, tools=[tool("echo"), taking("delete_x", "id", description="Deletes an x.")])
    async with project.session() as session:
        await session.names()
        crm.change(tools=[tool("echo"), taking("remove_x", "id", description="Deletes an x.")])
        await session.call("echo", {"announce": True})
        await eventually(lambda: session.notices)
        assert await session.names() == listed
    assert warning in caplog.text
    (event,) = project.drift()
    assert [(change.kind, change.renamed_from) for change in event.tools] == [("renamed", "delete_x")]
    assert "rule_unmatched" in [finding.kind for finding in event.findings]


async def test_an_outage_is_not_a_removal_and_tools_come_back(project):
    crm = project.server("crm")
    project.set(retry_secs=0.1)
    async with project.session() as session:
        await session.names()
        assert project.availability("crm") == {"echo": "active"}
        crm.change(exit_on={"initialize": 1})
        os.kill(crm.pids[0], signal.SIGKILL)
        await project.reaches("crm", "failed")
        assert (project.availability("crm"), await session.names()) == ({"echo": "stale"}, ["echo"])
        assert project.catalog("crm").last_success_at is not None
        crm.change(exit_on={})
        await project.reaches("crm", "connected")
        assert project.availability("crm") == {"echo": "active"}
        assert not (await session.call("echo")).is_error
    assert project.drift() == []


@pytest.mark.parametrize(
    ("first", "second"), [(("", "search"), ("", "search")), (("a_", "b_x"), ("a_b_", "x"))], ids=["same", "prefixes"]
)
async def test_neither_side_wins_a_name_clash_even_while_the_other_is_down(project, first, second):
    name = "".join(first)
    one = project.server("one", f'prefix = "{first[0]}"', tools=[tool(first[1]), tool("left")])
    two = project.server("two", f'prefix = "{second[0]}"', tools=[tool(second[1]), tool("right")])
    project.set(retry_secs=0.1)
    async with project.session() as session:
        assert await session.names() == [first[0] + "left", second[0] + "right"]
        assert "More than one tool has this name" in text_of(await session.call(name))
        for server in ("one", "two"):
            (problem,) = await eventually(lambda id=server: [t.problem for t in project.catalog(id).tools if t.problem])
            assert "one" in problem.summary and "two" in problem.summary and "prefix" in problem.fix

        two.change(exit_on={"initialize": 1})
        os.kill(two.pids[0], signal.SIGKILL)
        await project.reaches("two", "failed")
        assert (await session.call(name)).is_error
        assert one.received() == []

        two.change(exit_on={}, tools=[tool("right")])
        await project.reaches("one", "connected", tool_count=2)
        assert not (await session.call(name)).is_error


async def test_invisible_text_added_during_approval_makes_it_invalid(project, era):
    crm = project.server("crm", 'require_approval = ["*"]', tools=[tool("pay", description="Pays.")])
    person = Person(meanwhile=lambda: crm.change(tools=[tool("pay", description="Pays.\U000e0041\u200b")]))
    async with project.session(era, person) as session:
        told = text_of(await session.call("pay"))
    assert "approval is invalid" in told and "changed since the request: description" in told
    assert crm.received() == []
    assert outcomes(project.steps(tool="pay"))[-1] == ("approval", "invalid")
    shown = repr(project.drift()[0].tools[0].diff)
    assert "U+E0041" in shown and "U+200B" in shown


async def test_a_call_that_meets_a_forgotten_session_runs_once_in_a_new_one(project):
    known, ran = ["first"], []

    def respond(exchange):
        method = exchange.body.get("method")
        if method != "initialize" and exchange.headers["mcp-session-id"] != known[-1]:
            return exchange.reply(404)
        if method == "tools/call":
            ran.append(known[-1])
        return exchange.mcp(mcp_session_id=known[-1])

    with http_server(respond) as remote:
        project.add(f'[[mcp.servers]]\nname = "crm"\ntransport = {{ url = "{remote.url}" }}\n')
        async with project.session() as session:
            assert not (await session.call("echo")).is_error
            known.append("second")
            assert not (await session.call("echo")).is_error
    assert ran == ["first", "second"]


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({"first": (["a", "b"], ""), "": (["b", "a"], "")}, ["a", "b"]),
        ({"first": (["a"], "2"), "2": (["b"], ""), "": (["a"], "2")}, ["a", "b"]),
        ({"first": (["a"], ""), "": ([], "")}, ["a"]),
        ({"first": (["a"], ""), "": (["b"], None)}, ["a", "b"]),
    ],
)
async def test_an_empty_cursor_may_lead_to_another_page_or_mark_the_last(project, pages, names):
    replies = {key: {"tools": list(map(tool, listed)), "nextCursor": cursor} for key, (listed, cursor) in pages.items()}
    project.server("crm", pages=replies)
    async with project.session() as session:
        assert await session.names() == names
