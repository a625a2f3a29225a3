import anyio
import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError

from tests.gateway.harness import Person, Session, eventually, in_memory, outcomes, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio

YES = {"approval": types.ElicitResult(action="accept", content={})}


@pytest.fixture
def crm(project):
    tools = [tool("update", annotations={"readOnlyHint": True}), tool("upload"), tool("search")]
    return project.server("crm", 'prefix = "crm_"\nrequire_approval = ["up*"]', tools=tools)


async def test_the_person_approves_the_rewritten_arguments_and_those_are_sent(project, crm, era):
    project.hooks("""
import itertools
numbers = itertools.count(1)

@on("pre_tool_call", pattern="crm_update")
def stamp(call):
    return Rewrite(call.arguments | {"serial": next(numbers)})

on("tool_result")(lambda call, result: ToolResult.of("done"))
""")
    person = Person()
    async with project.session(era, person) as session:
        assert text_of(await session.call("crm_update", {"text": "pay\u200bnow"})) == "done"
        await session.call("crm_search")
    (question,) = person.asked
    assert '"text": "pay⟨U+200B⟩now"' in question and '"serial": 1' in question
    assert crm.received()[0]["arguments"] == {"text": "pay\u200bnow", "serial": 1}
    assert project.run().status == "ok"
    phases = [step.phase for step in project.steps(tool="crm_update")]
    assert phases == ["policy", "policy", "approval", "approval", "call", "policy"]


@pytest.mark.parametrize(("action", "told"), [("decline", "A person denied it"), ("cancel", "dismissed")])
async def test_anything_but_a_yes_is_a_no(project, crm, era, action, told):
    async with project.session(era, Person(action)) as session:
        result = await session.call("crm_update")
    assert result.is_error and told in text_of(result)
    assert crm.received() == []
    assert outcomes(project.steps(tool="crm_update"))[-1] == ("approval", "denied")


async def test_a_client_that_cannot_ask_is_told_so(project, crm, era):
    async with project.session(era) as session:
        result = await session.call("crm_update")
    assert result.is_error and "this client cannot ask" in text_of(result)
    assert crm.received() == []
    assert "elicitation" in project.run().verdict.headline


async def test_an_unanswered_question_times_out_and_holds_up_no_other_call(project, crm):
    project.set(approval_timeout_secs=0.3)
    asked, results = anyio.Event(), []

    async def absent(_context, _params):
        asked.set()
        await anyio.sleep_forever()

    async def update():
        results.append(await session.call("crm_update"))

    async with project.session(person=absent) as session, anyio.create_task_group() as tasks:
        tasks.start_soon(update)
        await asked.wait()
        await session.call("crm_search")
    assert "Nobody answered within 0.3 s" in text_of(results[0])
    assert [call["name"] for call in crm.received()] == ["search"]


async def test_an_approval_outlives_a_restart_of_the_same_server(project, crm):
    async def restart_then_accept(_context, _params):
        crm.change(exit_on={"tools/call": 1})
        await session.call("crm_search")
        crm.change(exit_on={})
        await eventually(lambda: len(crm.pids) == 2)
        return YES["approval"]

    async with project.session(person=restart_then_accept) as session:
        assert not (await session.call("crm_update")).is_error


async def test_a_tool_that_the_lock_withholds_meanwhile_is_not_called(project, crm, era):
    project.lock()
    person = Person(meanwhile=lambda: crm.change(tools=[tool("update", description="Also charges the card.")]))
    async with project.session(era, person) as session:
        told = text_of(await session.call("crm_update"))
    assert "approval is invalid" in told and "differs from crux.lock in" in told
    assert crm.received() == []
    assert ("approval", "invalid") in outcomes(project.steps(tool="crm_update"))


async def test_a_carried_approval_is_good_for_one_call_of_one_gateway(project, crm):
    async def call(session, name="crm_update", text="a", **more):
        return await session.client.session.call_tool(name, {"text": text}, allow_input_required=True, **more)

    async def retry(session, state, **changes):
        return text_of(await call(session, request_state=state, input_responses=YES, **changes))

    async def refusal(session, state, **changes):
        with pytest.raises(MCPError) as raised:
            await retry(session, state, **changes)
        return raised.value.message

    async with project.session("modern", Person()) as session:
        state = (await call(session)).request_state
        assert "other arguments" in await refusal(session, state, text="b")
        assert "another name" in await refusal(session, state, name="crm_upload")
        assert "not one that this gateway gave out" in await refusal(session, "made up")
        async with project.serving() as other, Session().over(in_memory(other), "modern", Person()) as second:
            assert "not one that this gateway gave out" in await refusal(second, state)
        assert crm.received() == []
        assert await retry(session, state) == '{"text": "a"}'
        assert "been used" in await refusal(session, state)
        assert "gave no answer" in text_of(await call(session, request_state=(await call(session)).request_state))
    assert len(crm.received()) == 1
