"""A server may take more than its schemas say, and give something else. By default that is only a warning."""

import pytest

from tests.gateway.harness import Person, RawClient, raw_call, text_of
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio

COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
NULL_COUNT = {"content": [{"type": "text", "text": "for ada"}], "structuredContent": {"count": None}}


def warnings(project):
    return [[each.summary for each in step.warnings] for step in project.steps("call")]


async def test_arguments_that_do_not_fit_are_sent_and_still_need_approval(project):
    crm = project.server("crm", 'require_approval = ["add"]', tools=[tool("add", COUNT)])
    person = Person()
    async with project.session(person=person) as session:
        for arguments in ({"count": "12"}, {}):
            assert not (await session.call("add", arguments)).is_error
        person.action = "decline"
        assert (await session.call("add", {"count": "13"})).is_error
    assert [call["arguments"] for call in crm.received()] == [{"count": "12"}, {}]
    assert warnings(project) == [
        [f"the arguments do not fit the input schema: {rule}"]
        for rule in ("properties/count/type is not met", "required is not met ('count' is a required property)")
    ]


@pytest.mark.parametrize("reply", [NULL_COUNT, {"content": []}, {"content": [{"type": "image"}, 7], "isError": True}])
async def test_an_invalid_result_is_delivered_as_it_is(project, reply):
    project.server("crm", tools=[tool("stock", outputSchema=COUNT)])
    async with project.serving() as manager:
        client = RawClient(manager)
        await client.start()
        assert await client.request("tools/call", name="stock", arguments={"reply": reply}) == reply
    ((warning,),) = warnings(project)
    assert warning.startswith("the server's result is invalid")


async def test_a_redacting_hook_is_not_blamed_for_the_servers_mismatch(project):
    project.server("crm", tools=[tool("stock", outputSchema=COUNT)])
    project.hooks('on("tool_result")(lambda _, result: result.map_text(str.upper))')
    async with project.session() as session:
        result = await raw_call(session, "stock", {"reply": NULL_COUNT})
    assert result == NULL_COUNT | {"content": [{"type": "text", "text": "FOR ADA"}]}


async def test_strict_schemas_makes_both_a_refusal(project):
    crm = project.server("crm", tools=[tool("add", COUNT, outputSchema=COUNT)])
    project.set(strict_schemas=True)
    async with project.session() as session:
        assert "is not of type 'integer'" in text_of(await session.call("add", {"count": "12"}))
        assert crm.received() == []
        assert "result is invalid" in text_of(await session.call("add", {"count": 1, "reply": NULL_COUNT}))
