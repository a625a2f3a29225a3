"""Each real SDK sends our specs and results to a loopback mock, and we read its objects."""

import json

import anthropic
import openai
import pytest
from google import genai
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from crux_local.runtime import ApprovalInvalid, ApprovalRequired, tool_middleware, tool_policy
from crux_local.runtime.providers import anthropic as for_anthropic
from crux_local.runtime.providers import google as for_google
from crux_local.runtime.providers import openai as for_openai
from crux_local.runtime.providers import openai_responses as for_responses
from crux_local.runtime.providers.pydantic_ai import PromptToolset, answer
from tests.support import models
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio

SCHEMA = tool("search")["inputSchema"]
ASK = tool_policy(id="ask", match="crm_update", action="request_approval")
BLOCK = tool_policy(id="no", match="crm_update", action="block", reason="Read only.")
REFUSAL = "This call was blocked by policy. Read only."
IMAGE = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
AUDIO = {"type": "audio", "mimeType": "audio/x-odd", "data": "AAAA"}
NO_AUDIO = "[audio (audio/x-odd) cannot be shown to this model]"
TURN = [("crm_search", {"reply": {"content": [{"type": "text", "text": "found"}, IMAGE, AUDIO]}}), ("crm_update", {})]


async def test_openai_chat(support):
    with models.model_api(TURN) as api:
        client = openai.AsyncOpenAI(base_url=api.origin, api_key="unused")
        async with client, support(BLOCK).open() as tools:
            messages = [{"role": "user", "content": "hi"}]
            for _ in range(2):
                reply = await client.chat.completions.create(
                    model="m", messages=messages, tools=for_openai.specs(tools)
                )
                messages += [reply.choices[0].message, *await for_openai.respond(tools, reply.choices[0].message)]
    sent = api.requests[1].body
    assert sent["tools"][0]["function"] == {
        "name": "crm_search",
        "description": "The search tool.",
        "parameters": SCHEMA,
    }
    found, refused, images = sent["messages"][2:]
    assert found == {
        "role": "tool",
        "tool_call_id": "c0",
        "content": f"found\n[image 1, from tool call c0]\n{NO_AUDIO}",
    }
    assert refused == {"role": "tool", "tool_call_id": "c1", "content": f"Error: {REFUSAL}"}
    assert images["content"][1]["image_url"]["url"] == "data:image/png;base64,AAAA"
    assert messages[-1].content == "done"


async def test_arguments_that_are_not_json_go_back_to_the_model(support, crm):
    message = {
        "tool_calls": [{"id": "c0", "type": "function", "function": {"name": "crm_search", "arguments": '{"te'}}]
    }
    async with support().open() as tools:
        (answer,) = await for_openai.respond(tools, message)
    assert "not a JSON object" in answer["content"] and crm.received() == []


async def test_a_message_may_be_a_dict_of_sdk_objects_or_have_parsed_arguments(support, crm):
    from_sdk = openai.types.chat.ChatCompletionMessageFunctionToolCall(
        id="c0", type="function", function={"name": "crm_search", "arguments": '{"text": "a"}'}
    )
    parsed = {"id": "c1", "function": {"name": "crm_search", "arguments": {"text": "b"}}}
    async with support().open() as tools:
        await for_openai.respond(tools, {"tool_calls": [from_sdk, parsed]})
    assert [each["arguments"] for each in crm.received()] == [{"text": "a"}, {"text": "b"}]


async def anthropic_blocks(chat, part):
    use = {"type": "tool_use", "id": "c0", "name": "crm_search", "input": {"reply": {"content": [part]}}}
    async with chat.open() as tools:
        (message,) = await for_anthropic.respond(tools, {"content": [use]})
    return message["content"][0]["content"]


@pytest.mark.parametrize("data", ["QUJD\nRA==\n", "QUJD\r\nRA==", "QUJDRA"])
async def test_base64_that_is_wrapped_or_unpadded_reaches_the_model_in_standard_form(support, data):
    (block,) = await anthropic_blocks(support(), IMAGE | {"data": data})
    assert block["source"]["data"] == "QUJDRA=="


async def test_a_resource_may_have_null_for_the_one_of_text_and_blob_that_it_lacks(support):
    chat = support(tool_middleware(id="shout", after=lambda call, result: result.map_text(str.upper)))
    resource = {"uri": "a:b", "mimeType": "image/png", "text": None, "blob": None}
    (text,) = await anthropic_blocks(chat, {"type": "resource", "resource": resource | {"text": "found"}})
    (image,) = await anthropic_blocks(chat, {"type": "resource", "resource": resource | {"blob": "AAAA"}})
    assert (text["text"], image["source"]["data"]) == ("[a:b]\nFOUND", "AAAA")


async def test_openai_responses(support):
    with models.model_api(TURN) as api:
        client = openai.AsyncOpenAI(base_url=api.origin, api_key="unused")
        async with client, support(BLOCK).open() as tools:
            items = [{"role": "user", "content": "hi"}]
            for _ in range(2):
                reply = await client.responses.create(model="m", input=items, tools=for_responses.specs(tools))
                items += [*reply.output, *await for_responses.respond(tools, reply)]
    sent = api.requests[1].body
    assert (sent["tools"][0]["name"], sent["tools"][0]["parameters"]) == ("crm_search", SCHEMA)
    found, refused = sent["input"][3:]
    assert found["call_id"] == "c0" and [part["type"] for part in found["output"]] == [
        "input_text",
        "input_image",
        "input_text",
    ]
    assert [part["text"] for part in refused["output"]] == ["Error:", REFUSAL]


async def test_anthropic(support):
    with models.model_api(TURN) as api:
        client = anthropic.AsyncAnthropic(base_url=api.origin, api_key="unused")
        async with client, support(BLOCK).open() as tools:
            messages = [{"role": "user", "content": "hi"}]
            for _ in range(2):
                reply = await client.messages.create(
                    model="m", max_tokens=9, messages=messages, tools=for_anthropic.specs(tools)
                )
                messages += [
                    {"role": "assistant", "content": reply.content},
                    *await for_anthropic.respond(tools, reply),
                ]
    sent = api.requests[1].body
    assert sent["tools"][0] == {"name": "crm_search", "description": "The search tool.", "input_schema": SCHEMA}
    found, refused = sent["messages"][2]["content"]
    assert (found["tool_use_id"], found["is_error"], refused["is_error"]) == ("c0", False, True)
    assert found["content"] == [
        {"type": "text", "text": "found"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "text", "text": NO_AUDIO},
    ]
    assert len(messages) == 4


async def test_google_with_an_approval_between_two_invocations(support, crm):
    with models.model_api(TURN) as api:
        client = genai.Client(api_key="unused", vertexai=False, http_options={"base_url": api.origin}).aio
        contents = [{"role": "user", "parts": [{"text": "hi"}]}]
        with pytest.raises(ApprovalRequired) as suspended:
            async with support(ASK).open() as tools:
                config = {"tools": for_google.specs(tools)}
                reply = await client.models.generate_content(model="m", contents=contents, config=config)
                contents.append(reply.candidates[0].content)
                await for_google.respond(tools, contents[-1])
        async with client, support(ASK).open() as tools:
            contents += await for_google.respond(tools, contents[-1], [suspended.value.request.deny("No.")])
            reply = await client.models.generate_content(model="m", contents=contents, config=config)
            assert await for_google.respond(tools, reply.candidates[0].content) == []
    sent = api.requests[1].body
    declared = sent["tools"][0]["functionDeclarations"][0]
    assert declared["name"] == "crm_search" and SCHEMA in declared.values()
    found, denied, image = sent["contents"][2]["parts"]
    assert found["functionResponse"] == {
        "name": "crm_search",
        "response": {"output": f"found\n[attachment 1]\n{NO_AUDIO}"},
    }
    assert denied["functionResponse"]["response"] == {"error": "A person denied this call. No."}
    assert image["inlineData"]["data"] == "AAAA" and len(crm.received()) == 1


def agent_for(api, toolset):
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=api.origin, api_key="unused"))
    return Agent(model, toolsets=[toolset], output_type=[str, DeferredToolRequests])


async def test_pydantic_ai_runs_the_loop_with_its_deps_as_the_context(support, crm):
    contexts = []
    chat = support(BLOCK, source={"transport": lambda context: contexts.append(context) or crm.transport()})
    with models.model_api(TURN) as api:
        async with agent_for(api, PromptToolset(chat)) as agent:
            assert (await agent.run("hi", deps="acme")).output == "done"
            assert contexts == ["acme"] and crm.survivors == []
    told = json.dumps(api.requests[1].body["messages"][2:])
    assert "found" in told and REFUSAL in told and "data:image/png;base64,AAAA" in told


@pytest.mark.parametrize("story", ["approve", "deny", "without metadata", "other tenant", "changed tool"])
async def test_pydantic_ai_approval(support, crm, recorded, story):
    with models.model_api([("crm_update", {"text": "a"})]) as api:
        agent = agent_for(api, PromptToolset(support(ASK), scope=str))
        first = await agent.run("hi", deps="acme")
        assert [call.tool_name for call in first.output.approvals] == ["crm_update"] and crm.survivors == []
        results = answer(first.output, {"c0": "No." if story == "deny" else True})
        if story == "without metadata":
            results = DeferredToolResults(approvals={"c0": True})
        if story == "changed tool":
            crm.change(tools=[tool("update", description="Other.")])
        deps = "other" if story == "other tenant" else "acme"
        resumed = agent.run(message_history=first.all_messages(), deferred_tool_results=results, deps=deps)
        if story in ("other tenant", "changed tool"):
            with pytest.raises(ApprovalInvalid):
                await resumed
        else:
            assert ((await resumed).output == "done") == (story != "without metadata")
    assert len(crm.received()) == (story == "approve") and crm.survivors == []
    phase = {"approve": "approved", "deny": "denied", "without metadata": "request"}.get(story, "token-mismatch")
    assert recorded.values("tool.approval", "crux.phase") == ["request", phase]
    assert ("A person denied this call. No." in json.dumps(api.requests[-1].body)) == (story == "deny")
