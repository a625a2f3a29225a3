"""All that is not a tool call goes through too, between a client and servers of either era."""

import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager

import anyio
import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError

from tests.gateway.harness import ERAS, Person, RawClient, eventually, text_of
from tests.support.mock_server import tool
from tests.support.released import npm_server

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")]

FORM = {"mode": "form", "message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
ELICIT = {"question": {"method": "elicitation/create", "params": FORM}}
SAMPLE = {"question": {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}}


@pytest.fixture(params=ERAS)
def server_era(request):
    return request.param


async def seen_by(session, server, arguments=None, **options):
    return json.loads(text_of(await session.call(server, arguments, **options)))


async def sample(_context, _params):
    return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text="sampled"))


def notifications(session, kind):
    return [each.params for each in session.notifications if isinstance(each, kind)]


async def test_a_server_is_told_of_just_the_clients_capabilities_and_gets_its_meta(project, era, server_era):
    project.asking_server("a", server_era)
    async with project.session(era) as session:
        assert (await seen_by(session, "a"))["capabilities"] == {}
    async with project.session(era, Person()) as session:
        seen = await seen_by(session, "a", meta={"example.com/tenant": 7})
    assert list(seen["capabilities"]) == ["elicitation"]
    assert seen["meta"]["example.com/tenant"] == 7
    assert ("io.modelcontextprotocol/protocolVersion" in seen["meta"]) == (server_era == "modern")


async def test_questions_reach_the_client_after_one_approval_and_one_run_of_the_hooks(project, era, server_era):
    project.asking_server("a", server_era, 'require_approval = ["a"]')
    project.hooks('@on("pre_tool_call")\ndef mark(call):\n    return Rewrite(call.arguments | {"marked": True})')
    person = Person()
    async with project.session(era, person, {"sampling_callback": sample}) as session:
        assert (await seen_by(session, "a", ELICIT))["action"] == "accept"
        assert (await seen_by(session, "a", SAMPLE))["content"]["text"] == "sampled"
    assert [question.split()[0] for question in person.asked] == ["Allow", "Sure?", "Allow"]
    assert [step.status for step in project.steps("call")] == ["ok", "ok"]
    assert [step.details["action"] for step in project.steps("policy")].count("rewrite") == 2
    # The server's two questions are recorded, without their content. The gateway's own are the approval steps.
    questions = [(span.name, span.status) for span in project.run().spans if "/" in span.name]
    assert questions == [("elicitation/create", "ok"), ("sampling/createMessage", "ok")]
    assert b"Sure?" not in project.stored and b"sampled" not in project.stored


async def test_a_question_that_the_client_refuses_is_recorded_as_failed(project):
    async def refuse(_context, _params):
        return types.ErrorData(code=-1, message="not for ada")

    project.asking_server("a", "handshake")
    async with project.session(callbacks={"sampling_callback": refuse}) as session:
        assert (await seen_by(session, "a", SAMPLE))["code"] == -1
    assert [span.status for span in project.run().spans if span.name == "sampling/createMessage"] == ["error"]
    assert b"not for ada" not in project.stored


async def test_progress_and_a_slow_person_do_not_use_up_the_timeout(project, era):
    project.asking_server("a", "handshake", "timeout_secs = 1")
    heard = []

    async def slow(_context, _params):
        await anyio.sleep(1.2)
        return types.ElicitResult(action="decline")

    async def on_progress(progress, *_):
        heard.append(progress)

    async with project.session(era, slow) as session:
        assert not (await session.call("a", {"steps": 7}, progress_callback=on_progress)).is_error
        assert (await seen_by(session, "a", ELICIT))["action"] == "decline"
    assert heard == list(range(7))


async def test_prompts_resources_and_instructions_of_two_servers_are_told_apart(project, era):
    project.asking_server("a", "handshake")
    project.asking_server("b", "modern")
    project.asking_server("c", "handshake", 'prefix = "see_"')
    async with project.session(era) as session:
        client = session.client

        async def reader_of(uri):
            (content,) = (await client.read_resource(uri)).contents
            assert content.uri == uri
            return content.text

        async def completed(reference):
            return (await client.complete(reference, {"name": "id", "value": ""})).completion.values

        assert all(f"Use {name} with care." in client.instructions for name in "abc")
        assert "start with see_" in client.instructions

        # A client may use a name that it has kept, without listing first.
        assert (await client.get_prompt("b_review")).messages[0].content.text == "b review"
        names = [each.name for each in (await client.list_prompts()).prompts]
        assert names == ["a_review", "only_a", "b_review", "only_b", "see_review", "see_only_c"]
        assert await completed(types.PromptReference(name="see_review")) == ["c", "review"]
        with pytest.raises(MCPError, match="Unknown prompt"):
            await client.get_prompt("review")

        assert [await reader_of(uri) for uri in ("notes://b", "notes://c/12")] == ["b", "c"]
        uris = [each.uri for each in (await client.list_resources()).resources]
        assert [await reader_of(uri) for uri in uris] == list("aabbcc")
        assert uris[:2] == ["notes://a", "crux://a/notes://index"]
        assert await completed(types.ResourceTemplateReference(uri="notes://b/{id}")) == ["b", "notes://b/{id}"]
        with pytest.raises(MCPError, match="Use crux://a/notes://index or crux://b/"):
            await reader_of("notes://index")
        with pytest.raises(MCPError, match="Resource not found"):
            await reader_of("report://9")
        await session.call("b", {"link": "report://9"})
        assert await reader_of("report://9") == "b"
        await client.get_prompt("only_a", {"link": "report://10"})
        assert await reader_of("report://10") == "a"
    assert "resources/read" in [span.name for span in project.run().spans]


@asynccontextmanager
async def subscribed(session, era, uri):
    if era == "modern":
        async with session.client.listen(resource_subscriptions=[uri]):
            yield
    else:
        await session.client.subscribe_resource(uri)
        yield
        await session.client.unsubscribe_resource(uri)


async def test_a_subscription_outlives_a_restart_of_its_server_and_then_ends(project, era, server_era):
    project.asking_server("a", server_era)

    async def until_server_has(uris):
        with anyio.fail_after(20):
            while True:
                result = await session.call("a")
                if not result.is_error and json.loads(text_of(result))["subscribed"] == uris:
                    return json.loads(text_of(result))["pid"]
                await anyio.sleep(0.02)

    async with project.session(era) as session:
        async with subscribed(session, era, "notes://a"):
            os.kill(await until_server_has(["notes://a"]), signal.SIGKILL)
            await eventually(lambda: len(project.steps("discover")) == 2)
            await until_server_has(["notes://a"])
            await session.call("a", {"touch": "notes://a"})
            (update,) = await eventually(lambda: notifications(session, types.ResourceUpdatedNotification))
        assert update.uri == "notes://a"
        await until_server_has([])


async def test_a_subscription_that_is_ended_before_it_is_answered_does_end(project):
    project.asking_server("a", "handshake")
    async with project.serving() as manager:
        client = RawClient(manager)
        await client.start()
        messages = [
            {"jsonrpc": "2.0", "id": method, "method": method, "params": {"uri": "notes://a"}}
            for method in ("resources/subscribe", "resources/unsubscribe")
        ]
        await asyncio.gather(*map(client.connection.receive, messages))
        result = await client.request("tools/call", name="a")
    assert json.loads(result["content"][0]["text"])["subscribed"] == []


async def test_an_update_does_not_come_under_a_uri_that_the_client_has_unsubscribed_from(project):
    project.asking_server("a", "handshake")
    async with project.serving() as manager:
        client = RawClient(manager)
        await client.start()
        await client.request("resources/subscribe", uri="crux://a/notes://a")
        await client.request("resources/unsubscribe", uri="crux://a/notes://a")
        await client.request("resources/subscribe", uri="notes://a")
        await client.request("tools/call", name="a", arguments={"touch": "notes://a"})
    updates = [each for each in client.received if each.get("method") == "notifications/resources/updated"]
    assert [each["params"]["uri"] for each in updates] == ["notes://a"]


async def test_a_server_whose_list_fails_is_left_out_and_logged_without_its_secrets(project, caplog):
    project.asking_server("a", "handshake")
    project.server(
        "crm",
        transport='env = { KEY = "a-configured-value" }',
        replies={"initialize": {"protocolVersion": "2025-06-18", "capabilities": {"prompts": {}}, "serverInfo": {}}},
        errors={"prompts/list": {"code": -32603, "message": "bad key a-configured-value"}},
    )
    async with project.session() as session:
        assert [each.name for each in (await session.client.list_prompts()).prompts] == ["review", "only_a"]
    assert "crm is left out of prompts/list: bad key •••" in caplog.text


async def test_the_log_is_passed_on_from_the_level_that_the_client_asks_for(project, era, server_era):
    project.asking_server("a", server_era)
    async with project.session(era) as session:
        for level in ("error", "info"):
            if era == "handshake":
                await session.client.set_logging_level(level)
            meta = {types.LOG_LEVEL_META_KEY: level} if era == "modern" else None
            await session.call("a", {"log": f"asked for {level}"}, meta=meta)
        logged = await eventually(lambda: notifications(session, types.LoggingMessageNotification))
    assert [each.data for each in logged] == ["asked for info"]
    assert b"asked for" not in project.stored


@pytest.mark.parametrize("why", ["tools_only", "not in the lock"])
async def test_nothing_else_is_passed_on_where_the_user_says_so(project, why):
    project.server("crm", tools=[tool("echo")])
    if why == "tools_only":
        project.set(tools_only=True)
    else:
        project.lock()
    project.asking_server("a", "handshake")
    async with project.session() as session:
        assert session.client.instructions is None and session.client.server_capabilities.resources is None
        with pytest.raises(MCPError, match="Method not found"):
            await session.client.read_resource("notes://a")


async def test_a_servers_error_arrives_whole_unless_a_hook_changes_it(project, era):
    error = {"code": -32042, "message": "no room for ada", "data": {"guest": "ada", "free": 0}}
    project.server("crm", tools=[tool("book"), tool("masked")], errors={"tools/call": error})
    project.hooks(
        'on("tool_result", pattern="masked")(lambda _, result: result.map_text(lambda t: t.replace("ada", "x")))'
    )
    masked = {"code": -32042, "message": "no room for x", "data": {"guest": "x", "free": 0}}
    async with project.session(era) as session:
        for name, expected in (("book", error), ("masked", masked)):
            with pytest.raises(MCPError) as raised:
                await session.call(name)
            assert raised.value.error.model_dump() == expected
    assert [step.diagnosis.evidence for step in project.steps("call")] == [{"rpc_code": -32042}] * 2
    assert b"no room" not in project.stored


async def test_a_tool_that_vanished_is_not_blamed_on_another_server(project):
    crm = project.server("crm", tools=[tool("echo"), tool("old")])
    project.launch("absent", ["no-such-program"])
    async with project.session() as session:
        await session.names()
        crm.change(tools=[tool("echo")])
        await session.call("echo", {"announce": True})
        for name, reason in (("old", "crm no longer lists it"), ("never", "no tool of this name")):
            with pytest.raises(MCPError, match=reason) as raised:
                await session.call(name)
            assert raised.value.code == -32602 and "absent" not in raised.value.message
    assert [step.diagnosis.cause for step in project.steps("call")[1:]] == ["unknown_tool"] * 2


async def test_an_editors_file_means_what_it_does_in_the_editor(project):
    work = project.server("work", tools=[tool("search"), tool("admin.users.list")])
    home = project.server("home", tools=[tool("search")])
    entries = {"work": work, "my home": home}
    project.config = project.folder / "mcp.json"
    servers = {name: {"command": mock.command, "args": mock.args} for name, mock in entries.items()}
    project.config.write_text(json.dumps({"mcpServers": servers}))
    async with project.session() as session:
        assert await session.names() == ["work_search", "admin.users.list", "my_home_search"]
        for name in await session.names():
            assert not (await session.call(name, {"text": name})).is_error
    assert [call["name"] for call in work.received()] == ["search", "admin.users.list"]
    assert [call["arguments"]["text"] for call in home.received()] == ["my_home_search"]
    assert project.catalog("work").status == "ok"


async def test_hooks_get_the_session_and_how_long_the_call_took(project):
    project.server("crm")
    project.hooks('on("tool_result")(lambda call, result: ToolResult.of(f"{call.session_id} {result.duration_ms}"))')
    told = []
    for _ in range(2):
        async with project.session() as session:
            told += [text_of(await session.call("echo")).split() for _ in range(2)]
    first, again, second, _ = (session_id for session_id, _ in told)
    assert first == again != second
    assert all(float(duration) > 0 for _, duration in told)


async def test_an_unknown_method_goes_to_the_only_server_but_nothing_gets_round_the_rules(project):
    replies = {"vendor/hello": {"hello": True}, "Tools/Call": {}, "greet Ada Lovelace": {}}
    crm = project.server("crm", 'blocked_tools = ["wipe"]', tools=[tool("echo"), tool("wipe")], replies=replies)
    async with project.serving() as manager:
        client = RawClient(manager)
        await client.start()
        assert await client.request("vendor/hello") == {"hello": True}
        assert await client.request("greet Ada Lovelace") == {}
        assert (await client.request("Tools/Call", name="wipe"))["code"] == -32601
        await client.request("tools/call", name="echo", Name="wipe", ARGUMENTS={"all": True}, vendor=1)
    (sent,) = crm.received()
    assert sent.keys() == {"method", "name", "arguments", "vendor", "_meta"}
    assert {"vendor/hello", "request"} <= {span.name for span in project.run().spans}
    assert b"Lovelace" not in project.stored


@pytest.mark.parametrize("has_result_hook", [False, True])
async def test_a_task_goes_to_its_server_unless_a_hook_would_miss_the_result(project, has_result_hook):
    project.server("crm")
    project.launch("everything", npm_server("everything"), 'prefix = "all_"')
    if has_result_hook:
        project.hooks('on("tool_result")(lambda call, result: None)')
    async with project.serving() as manager:
        client = RawClient(manager)
        assert ("tasks" in (await client.start())["capabilities"]) != has_result_hook
        call = {"name": "all_simulate-research-query", "arguments": {"topic": "tides"}, "task": {"ttl": 60_000}}
        started = await client.request("tools/call", **call)
        if has_result_hook:
            assert "task" not in started
        else:
            assert (await client.request("tasks/get", taskId=started["task"]["taskId"]))["status"] == "working"
