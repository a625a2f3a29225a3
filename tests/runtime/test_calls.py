import asyncio
import base64
import json
import re
from dataclasses import replace

import pytest

from crux_local import limits
from crux_local.runtime import Block, Rewrite, ToolResult, streamable_http, tool_middleware, tool_policy
from tests.support.mock_server import tool
from tests.support.servers import http_server

pytestmark = pytest.mark.anyio

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


async def call(chat, arguments=None, name="crm_search", **options):
    async with chat.open(context="tenant") as tools:
        return await tools.call(name, arguments, **options)


@pytest.mark.parametrize("match", ["crm_update", "crm_u*", "crm_{update,delete}", re.compile("upd")])
async def test_a_block_matches_the_exposed_name_and_is_no_failure(support, crm, recorded, match):
    crm.change(tools=[tool("search"), tool("update", annotations={"readOnlyHint": True})])
    chat = support(
        tool_policy(id="open", action="allow"), tool_policy(id="no", match=match, action="block", reason="Read only.")
    )
    result = await call(chat, name="crm_update")
    assert (result.outcome, result.is_error) == ("blocked", True) and "Read only." in result.text
    assert crm.received() == recorded.of("tool.call") == []
    assert all(span.status.is_ok for span in recorded.spans)
    assert recorded.values("tool.policy", "crux.action") == ["allow", "block"]
    assert (await call(chat)).outcome == "ok"


async def test_a_policy_may_look_at_arguments_and_a_report_lets_the_call_through(support, crm, recorded):
    async def too_many(call):
        return call.arguments["n"] > 10 and call.context == "tenant"

    chat = support(tool_policy(id="watch", action="report"), tool_policy(id="cap", action="block", when=too_many))
    assert [(await call(chat, {"n": n})).outcome for n in (10, 11)] == ["ok", "blocked"]
    assert recorded.values("tool.policy", "crux.action") == ["warn", "warn", "block"] and len(crm.received()) == 1


@pytest.mark.parametrize(
    "rule",
    [
        tool_policy(id="broken", action="allow", when=lambda call: int("private-text")),
        tool_middleware(id="broken", before=lambda call: int("private-text")),
        tool_middleware(id="broken", before=lambda call: False),
        tool_middleware(id="broken", before=lambda call: Rewrite(["not an object"])),
        tool_middleware(id="refuses", before=lambda call: Block("private-text")),
    ],
)
async def test_a_hook_that_raises_or_refuses_denies_the_call(support, crm, recorded, rule):
    assert (await call(support(rule))).outcome == "blocked"
    assert crm.received() == [] and "private-text" not in recorded.text


async def test_rewrites_chain_and_are_what_gets_checked_and_sent(support, crm, recorded):
    def meddles(call):
        call.arguments["n"] = 99

    doubles = [tool_middleware(id=id, before=lambda call: Rewrite({"n": call.arguments["n"] * 2})) for id in "ab"]
    cap = tool_policy(id="cap", action="block", when=lambda call: call.arguments["n"] > 4)
    chat = support(cap, *doubles, tool_middleware(id="meddles", before=meddles))
    assert [(await call(chat, {"n": n})).outcome for n in (1, 2)] == ["ok", "blocked"]
    assert [each["arguments"] for each in crm.received()] == [{"n": 4}]
    assert recorded.values("tool.policy", "crux.action") == ["rewrite"] * 4 + ["block"]


async def test_a_hook_may_answer_and_another_patch_the_answer(support, crm, recorded):
    cache = tool_middleware(id="cache", before=lambda call: ToolResult.of("kept"))
    shout = tool_middleware(id="shout", after=lambda call, result: ToolResult.of(result.text.upper()))
    assert (await call(support(cache, shout))).text == "KEPT" and crm.received() == []
    assert recorded.values("tool.policy", "crux.action") == ["handle", "patch"]


async def test_a_result_is_withheld_when_an_after_hook_raises(support):
    result = await call(support(tool_middleware(id="redact", after=lambda call, result: 1 / 0)), {"text": "private"})
    assert result.is_error and "private" not in result.text and "The tool ran" in result.text


@pytest.mark.parametrize(
    ("schema", "arguments", "told"),
    [
        (COUNT, {"n": "private-text"}, "$.n: 'private-text' is not of type 'integer'"),
        (COUNT, {}, "'n' is a required property"),
        (COUNT, "{broken", "not a JSON object"),
        (COUNT, {"n": object()}, "not a JSON object"),
        (COUNT, json.loads('{"n":' * 200 + "1" + "}" * 200), "128 levels"),
        ({"type": "object", "properties": {"s": {"pattern": r"^\p{L}+$"}}}, {"s": "1"}, "does not match"),
        (
            {"type": "object", "properties": {"s": {"pattern": "^(a|a)+$"}}},
            {"s": "a" * 60 + "!"},
            "could not be applied",
        ),
        ({"type": "object", "properties": {"p": {"items": [{"type": "string"}]}}}, {"p": [1]}, "$.p[0]"),
        ({"type": "object", "$ref": "#"}, {}, "could not be applied"),
    ],
)
async def test_bad_arguments_go_back_to_the_model(support, crm, recorded, schema, arguments, told):
    crm.change(tools=[tool("search", schema)])
    result = await call(support(), arguments)
    assert result.outcome == "error" and told in result.text
    assert crm.received() == [] and "private-text" not in recorded.text


@pytest.mark.parametrize("value", [object(), "half \ud83d", json.loads("[" * 600 + "]" * 600)], ids=type)
async def test_an_unknown_tool_is_told_to_the_model_whatever_its_arguments(support, value):
    result = await call(support(capture="payloads"), {"n": value}, name="crm_absent")
    assert result.diagnosis.cause == "unknown_tool"


async def test_a_result_comes_through_whole_and_in_order(support):
    reply = {
        "content": [
            {"type": "image", "data": "AAAA", "mimeType": "image/png"},
            {"type": "text", "text": "hello", "vendorField": 1},
            {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
            {"type": "resource", "resource": {"uri": "file:///a", "text": "a"}},
            {"type": "resource_link", "uri": "file:///b", "name": "b"},
        ],
        "structuredContent": {"n": None},
        "_meta": {"k": 1},
    }
    result = await call(support(), {"reply": reply})
    assert result.raw == reply and result.content == reply["content"]
    assert (result.text, result.structured_content, result.is_error) == ("hello", {"n": None}, False)


async def test_a_tool_error_is_a_failed_step_in_a_run_that_did_not_fail(support, crm, recorded):
    crm.change(tools=[tool("search", outputSchema=COUNT)])
    result = await call(support(), {"reply": {"content": [{"type": "text", "text": "private-text"}], "isError": True}})
    assert (result.outcome, result.text, result.diagnosis.cause) == ("error", "private-text", "tool_error")
    assert recorded.diagnoses("tool.call")[0]["cause"] == "tool_error" and not recorded.of("tool.call")[0].status.is_ok
    assert recorded.roots[0].status.is_ok and "private-text" not in recorded.text


@pytest.mark.parametrize(
    ("reply", "violation"),
    [
        ({"structuredContent": {"n": 1}}, None),
        ({"structuredContent": {"n": "1"}}, "properties/n/type is not met"),
        ({"content": []}, "no structured content"),
        ({"content": "text"}, "not a list"),
        ({"content": [{"type": "text"}]}, "content[0] has no text"),
        ({"content": [{"type": "image", "data": "no base64", "mimeType": "image/png"}]}, "not base64"),
        ({"resultType": "input_required"}, "more input"),
        ({"resultType": None, "structuredContent": {"n": 1}}, None),
        ({"task": None, "structuredContent": {"n": "1"}}, "properties/n/type is not met"),
    ],
)
async def test_results_are_checked(support, crm, reply, violation):
    crm.change(tools=[tool("search", outputSchema=COUNT)])
    result = await call(support(), {"reply": reply})
    assert violation in result.diagnosis.summary if violation else result.outcome == "ok"


@pytest.mark.parametrize(("extra", "cause"), [(0, None), (1, "message_too_large")])
async def test_binary_parts_are_limited(support, crm, extra, cause):
    blob = base64.b64encode(bytes(limits.BINARY_PART_BYTES + extra)).decode()
    crm.change(replies={"tools/call": {"content": [{"type": "resource", "resource": {"uri": "a:b", "blob": blob}}]}})
    result = await call(support())
    assert (result.diagnosis and result.diagnosis.cause) == cause


async def test_an_exit_or_noise_in_the_middle_of_a_call(support, crm, recorded):
    crm.change(noise={"tools/call": "working..."})
    assert (await call(support())).outcome == "ok"
    assert "stdout_noise" in recorded.values("tool.call", "crux.warnings")[0]
    crm.change(exit_on={"tools/call": 3})
    diagnosis = (await call(support(source={"timeout_secs": None}))).diagnosis
    assert (diagnosis.phase, diagnosis.cause, diagnosis.evidence) == ("call", "process_exited", {"exit_code": 3})


async def test_a_slow_call_times_out_and_the_server_is_told(support, crm):
    crm.change(hang_on=["tools/call"])
    chat = support()
    hasty = replace(chat, sources=(replace(chat.sources[0], call_timeout_secs=0.05),))
    assert (await call(hasty)).diagnosis.cause == "timeout"
    assert len(crm.received()) == len(crm.received("notifications/cancelled")) == 1


async def test_progress_reaches_the_caller(support):
    reports = asyncio.Queue()
    async with support().open() as tools:
        await tools.call("crm_search", on_progress=lambda *report: reports.put(report))
        assert await asyncio.wait_for(reports.get(), 10) == (1, 2, None)


async def test_an_http_failure_belongs_to_its_own_call(support):
    schema = {"type": "object", "properties": {"text": {"type": "string", "x-mcp-header": "Text"}}}

    def respond(exchange):
        status = exchange.headers["mcp-param-text"]
        if status in (None, "200"):
            return exchange.mcp({"era": "modern", "tools": [tool("search", schema)]})
        return exchange.reply(int(status))

    with http_server(respond) as server:
        async with support(source={"transport": streamable_http(url=server.url)}).open() as tools:
            results = await asyncio.gather(
                *(tools.call("crm_search", {"text": text}) for text in ("401", "200", "503"))
            )
    assert [result.diagnosis and result.diagnosis.cause for result in results] == ["unauthorized", None, "server_error"]
    assert [each.headers["mcp-name"] for each in server.requests if each.body][-1] == "search"
