"""Tools that would crowd the model's context are offered through three others."""

import json

import pytest

from crux_local.gateway.status import running_gateways
from tests.gateway.harness import Person, eventually, outcomes, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio

DEFERRAL_TOOLS = ["discover_tools", "get_tool_schema", "invoke_tool"]


@pytest.mark.parametrize(("budget", "listed"), [(100, ["abcd"]), (99, DEFERRAL_TOOLS)])
async def test_tools_are_deferred_only_above_fifteen_percent_of_the_budget(project, budget, listed):
    # A token for the name, nine for the description's 36 bytes, five for the schema.
    project.server("crm", tools=[tool("abcd", {"type": "object"}, description="é" * 18)])
    project.set(context_budget=budget)
    async with project.session() as session:
        assert await session.names() == listed


async def test_discover_tools_says_how_many_are_deferred_and_searches_them(project, era):
    project.server("zoo", 'prefix = "z_"', tools=[tool(f"feed_{n:02}") for n in reversed(range(60))])
    project.server("crm", tools=[tool("search", description="Find a Customer by name. " * 30)])
    async with project.session(era, context_budget=1000) as session:

        async def found(**arguments):
            result = json.loads(text_of(await session.call("discover_tools", arguments)))
            return result["count"], [(each["source"], each["name"]) for each in result["tools"]]

        tools = (await session.client.list_tools()).tools
        assert [each.name for each in tools] == DEFERRAL_TOOLS
        assert tools[0].description.startswith("61 tools are deferred to save context (zoo: 60, crm: 1)")
        assert await found(limit=2) == (61, [("crm", "search"), ("zoo", "z_feed_00")])
        assert len((await found(query=None, source=None, limit=None))[1]) == 50
        assert await found(query="customer FIND") == await found(source="crm") == (1, [("crm", "search")])
        assert "crm, zoo" in text_of(await session.call("discover_tools", {"source": "crn"}))
        schema = json.loads(text_of(await session.call("get_tool_schema", {"name": "search"})))
        assert (schema["input_schema"], len(schema["description"])) == (tool("search")["inputSchema"], 750)
        await eventually(lambda: running_gateways(project.db)[0].deferred == 61)


async def test_invoke_tool_is_unwrapped_before_hooks_approval_and_tracing(project, era):
    crm = project.server("crm", 'prefix = "crm_"\nrequire_approval = ["echo"]')
    project.hooks('@on("pre_tool_call", pattern="crm_*")\ndef sign(call):\n    return Rewrite({"text": call.name})')
    person = Person()
    async with project.session(era, person, context_budget=1) as session:
        result = await session.call("invoke_tool", {"name": "crm_echo", "args": {"text": "hello"}})
    assert text_of(result) == '{"text": "crm_echo"}'
    assert person.asked[0].startswith("Allow crm_echo")
    assert [call["name"] for call in crm.received()] == ["echo"]
    assert outcomes(project.steps(tool="crm_echo"))[-1] == ("call", "ok")
    assert project.steps(tool="invoke_tool") == []


async def test_a_misused_invoke_tool_says_what_is_wrong(project):
    crm = project.server("crm")
    mistakes = [
        ({}, "'name' is a required property"),
        ({"name": ""}, "$.name"),
        ({"name": "invoke_tool", "args": {"name": "echo"}}, "only deferred tools"),
        ({"name": "echo", "args": "{}"}, "$.args"),
        ({"name": "echo", "text": "misplaced"}, "It takes name, args"),
        ({"name": "nothing"}, "no tool of this name"),
    ]
    async with project.session(context_budget=1) as session:
        for arguments, complaint in mistakes:
            result = await session.call("invoke_tool", arguments)
            assert result.is_error and complaint in text_of(result)
    assert crm.received() == []


async def test_a_tool_that_the_client_must_ask_about_or_hide_is_never_behind_invoke_tool(project, era):
    marked = [
        tool("pay", _meta={"anthropic/requiresUserInteraction": True}),
        tool("wipe", annotations={"requiresConfirmation": True}),
        tool("confirm_in_page", _meta={"ui": {"visibility": ["app"]}}),
    ]
    unmarked = tool("read", _meta={"anthropic/requiresUserInteraction": False, "ui": {"visibility": ["model", "app"]}})
    crm = project.server("crm", tools=[*marked, unmarked])
    async with project.session(era, context_budget=1) as session:
        tools = (await session.client.list_tools()).tools
        assert [each.name for each in tools] == [*DEFERRAL_TOOLS, "pay", "wipe", "confirm_in_page"]
        assert tools[0].description.startswith("1 tool is deferred")
        assert tools[2].annotations.destructive_hint and tools[2].annotations.read_only_hint is False
        assert tools[3].meta == {"anthropic/requiresUserInteraction": True}
        assert json.loads(text_of(await session.call("discover_tools")))["count"] == 1
        for each in marked:
            result = await session.call("invoke_tool", {"name": each["name"]})
            assert result.is_error and f"Call {each['name']} directly" in text_of(result)
        await session.call("pay")
        await session.call("invoke_tool", {"name": "read"})

        crm.change(tools=[tool("read", _meta=marked[0]["_meta"])])
        await session.call("pay", {"announce": True})
        assert (await session.call("invoke_tool", {"name": "read"})).is_error
        assert await session.names() == ["read"]
    assert [call["name"] for call in crm.received()] == ["pay", "read", "pay"]
