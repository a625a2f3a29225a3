"""The verdict leads with what ended the run."""

import asyncio
import json
from contextlib import nullcontext, suppress

import openai
import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from crux_local.runs.vocabulary import GATEWAY_SERVICE, TAP_SERVICE
from crux_local.runtime import Block, SourceError, mcp_source, prompt, stdio, tool_middleware, tool_policy
from crux_local.runtime.client import stdio as stdio_channel
from crux_local.runtime.providers.pydantic_ai import PromptToolset
from crux_local.views import mcp_results, run_words
from crux_local.views.run_detail import shared_run
from crux_local.views.run_markdown import run_markdown
from tests.support.crux_runs import CruxRun
from tests.support.mock_server import tool
from tests.support.servers import http_server
from tests.support.spans import Span, sdk_request
from tests.verdicts.conftest import Delivering

pytestmark = pytest.mark.anyio

NO_WRITES = tool_policy(id="no-writes", match="update", action="block", reason="Writes are off.")
TOOL_ERROR = {"reply": {"content": [], "isError": True}}
BLOCKED = "update was blocked by no-writes: Writes are off"
FAILED = "search failed: the tool reported an error"
MODEL = {"gen_ai.request.model": "model-a"}
UNSUCCESSFUL_CALLS = [(("update", {}), BLOCKED), (("search", TOOL_ERROR), FAILED)]


class OutOfStock(Exception):
    pass


def story(local):
    verdict = local.run().verdict
    return [verdict.headline, *(problem.text for problem in verdict.other_problems)]


@pytest.mark.parametrize(("call", "second"), UNSUCCESSFUL_CALLS)
@pytest.mark.parametrize("raised", [OutOfStock("private timed out"), ExceptionGroup("tasks", [OutOfStock()])])
async def test_an_exception_in_the_app_outranks_what_it_had_handled(local, support, call, second, raised):
    with pytest.raises(type(raised)):
        async with support(NO_WRITES).open() as tools:
            await tools.call(*call)
            raise raised

    assert story(local) == ["The run ended with OutOfStock", second]
    assert (local.runs()[0].status, local.runs()[0].headline) == ("error", "The run ended with OutOfStock")
    assert b"private" not in local.stored_bytes()
    for told in (run_markdown(local.run()).replace("\\", ""), json.dumps(local.view(mcp_results.run, local.run().id))):
        assert told.index("OutOfStock") < told.index(second)


@pytest.mark.parametrize(("call", "second"), UNSUCCESSFUL_CALLS)
@pytest.mark.parametrize("is_traced", [True, False])
async def test_a_rate_limit_from_the_model_leads(local, support, tracer, call, second, is_traced):
    async def chat():
        async with openai.AsyncOpenAI(base_url=model.origin, api_key="none", max_retries=0) as client:
            await client.chat.completions.create(model="model-a", messages=[])

    with http_server(lambda exchange: exchange.reply(429, {"error": {}})) as model, suppress(openai.RateLimitError):
        async with support(NO_WRITES).open() as tools:
            await tools.call(*call)
            with tracer.start_as_current_span("chat", attributes=MODEL) if is_traced else nullcontext():
                await chat()

    subject = "chat failed" if is_traced else "The run ended"
    assert story(local) == [f"{subject} with RateLimitError (HTTP 429 Too Many Requests)", second]
    assert "rate limit" in local.run().verdict.fix


async def test_an_agent_framework_hands_over_what_ended_its_run(local, support):
    def model(messages, _):
        if len(messages) > 1:
            raise ModelHTTPError(429, "model-a")
        return ModelResponse([ToolCallPart("update", {})])

    with pytest.raises(ModelHTTPError):
        await Agent(FunctionModel(model), toolsets=[PromptToolset(support(NO_WRITES))]).run("Go.")
    assert story(local) == ["The run ended with ModelHTTPError (HTTP 429 Too Many Requests)", BLOCKED]


async def test_an_agent_that_runs_while_an_exception_is_handled_did_not_end_with_it(local, support):
    try:
        raise OutOfStock
    except OutOfStock:
        await Agent(TestModel(), toolsets=[PromptToolset(support())]).run("Go.")
    assert local.run().status == "ok"


async def test_a_model_call_that_was_retried_does_not_lead(local, support, tracer):
    async with support().open() as tools:
        with suppress(OutOfStock), tracer.start_as_current_span("chat", attributes=MODEL):
            raise OutOfStock
        tracer.start_span("chat", attributes=MODEL).end()
        for _ in range(3):
            await tools.call("search", TOOL_ERROR)

    verdict = local.run().verdict
    assert [verdict.headline, *map(run_words.describe_other_problem, verdict.other_problems)] == [
        FAILED,
        "chat failed with OutOfStock. A later attempt succeeded.",
    ]
    # A failure that repeats is counted, and not listed again under its own headline.
    assert run_words.describe_ending(verdict) == "It happened 3 times."


async def test_an_earlier_exception_of_the_same_class_is_not_blamed(local, support, tracer):
    with pytest.raises(OutOfStock):
        async with support().open() as tools:
            with suppress(OutOfStock), tracer.start_as_current_span("reserve"):
                raise OutOfStock
            await tools.call("search")
            with tracer.start_as_current_span("order"), tracer.start_as_current_span("ship"):
                raise OutOfStock

    assert story(local) == ["ship failed with OutOfStock", "reserve failed with OutOfStock"]
    assert run_words.describe_ending(local.run().verdict) == "This ended the run."


async def test_a_deadline_in_the_app_leads_and_the_call_that_it_cut_off_follows(local, support, crm):
    crm.change(hang_on=["tools/call"])
    with pytest.raises(TimeoutError):
        async with support().open() as tools, asyncio.timeout(0.05):
            await tools.call("search")
    first, second = story(local)
    assert first.startswith("The run ended with TimeoutError") and "cancelled" in second


async def test_a_server_that_cannot_start_is_the_cause_and_not_the_exception_that_says_so(local, provider, crm):
    sources = [
        mcp_source(id="gone", transport=stdio(command="no-such-server")),
        mcp_source(id="crm", transport=crm.transport()),
    ]
    with pytest.raises(SourceError):
        async with prompt(id="support", use=sources, tracer_provider=provider).open():
            pass
    [headline] = story(local)
    assert headline.startswith("gone could not connect: ")
    assert run_words.describe_ending(local.run().verdict) == "This ended the run, with SourceError."


async def test_a_tool_that_cannot_be_used_is_named_though_no_step_failed(local, support, crm):
    crm.change(tools=[tool("bad name")])
    with pytest.raises(SourceError):
        async with support().open():
            pass
    [headline] = story(local)
    assert headline.startswith("crm offered a tool that cannot be used: ") and local.run().verdict.fix


async def test_the_app_s_own_message_is_kept_only_under_capture_and_masked(local, new_local, provider, crm):
    capturing = new_local("errors")
    local.post = capturing.post
    source = mcp_source(id="crm", transport=crm.transport(env={"KEY": "from-the-env"}))
    with pytest.raises(OutOfStock):
        async with prompt(id="support", use=[source], capture="errors", tracer_provider=provider).open():
            raise OutOfStock("none left for from-the-env")

    run = capturing.run()
    assert run.verdict.headline == "The run ended with OutOfStock"
    assert run.selected.attributes["exception.message"] == "none left for •••"


async def test_a_captured_reason_is_shown_but_is_in_no_headline_or_export(new_local, provider, support, local):
    capturing = new_local("payloads")
    local.post = capturing.post
    hook = tool_middleware(id="guard", match="*", before=lambda call: Block("Not for Ada Lovelace"))
    async with support(hook, capture="payloads").open() as tools:
        await tools.call("search")

    run = capturing.run()
    assert (run.verdict.headline, run.verdict.captured_reason) == (
        "search was blocked by guard",
        "Not for Ada Lovelace",
    )
    assert "Lovelace" not in run_markdown(run) + repr(capturing.view(shared_run, run.id).run.verdict)


def test_a_model_s_failure_leads_though_the_sender_ends_its_root_as_ok(local):
    run = CruxRun()
    run.discover("crm", [tool("search")])
    run.call("crm", "search", {"modelOutputType": "error-text"})
    run.add("generation.call", "chat", {"model": "model-a"}, status="error", error="Request failed, status code 429")
    local.send(*run.otel())
    assert story(local) == ["chat failed with Error (HTTP 429 Too Many Requests)", FAILED]


def test_an_exception_is_found_inside_the_group_that_a_client_session_wraps_it_in(local, tracer):
    with suppress(ExceptionGroup), tracer.start_as_current_span("job") as job:
        context = job.get_span_context()
        root = Span(trace=f"{context.trace_id:032x}", id=f"{context.span_id:016x}")
        failed = {"error.type": "tool_error"}
        local.send(sdk_request("tools/call", 1, 0, tool="search", under=root, status="ERROR", attributes=failed))
        raise ExceptionGroup("unhandled errors in a TaskGroup", [ExceptionGroup("inner", [KeyError("timed out")])])
    assert story(local) == ["The run ended with KeyError", FAILED]


@pytest.mark.parametrize("has_worked", [True, False])
async def test_only_a_tool_that_has_worked_is_said_to_have(local, support, crm, has_worked):
    async with support().open() as tools:
        await tools.call("search", {} if has_worked else TOOL_ERROR)
    crm.change(tools=[tool("search", {"type": "object", "required": ["id"]}), tool("update")])
    async with support().open() as tools:
        await tools.call("search")

    verdict = local.run(local.runs()[-1].id).verdict
    assert verdict.changes and ("last worked" in run_words.changes_heading(verdict)) == has_worked


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, "closed"),
        ({"stubborn": True}, "killed by SIGKILL"),
        ({"grandchild": True}, "ended by SIGTERM"),
        ({"exit_on": {"tools/call": -9}}, "had already exited"),
    ],
)
async def test_cleanup_says_what_it_took_to_end_the_child(local, support, crm, monkeypatch, settings, outcome):
    crm.change(**settings)
    if "stubborn" in settings:
        monkeypatch.setattr(stdio_channel, "GRACE_SECS", 0.3)
    async with support().open() as tools:
        await tools.call("search")
    assert run_words.step_outcome(local.run().phases[0].phases[-1].step) == outcome


async def test_a_root_that_fails_without_saying_why_is_not_blamed_on_a_call_that_returned(local, support):
    async with support().open() as tools:
        await tools.call("search", TOOL_ERROR)
        tools.run.end("no class was recorded")
    assert story(local) == ["The run ended with an error", FAILED]


@pytest.mark.parametrize(
    ("raised", "status", "headline"),
    [
        (asyncio.CancelledError(), "error", "The run was cancelled"),
        (KeyboardInterrupt(), "error", "The run was cancelled"),
        (SystemExit(3), "error", "The run ended with SystemExit"),
        (BaseExceptionGroup("", [asyncio.CancelledError(), KeyError()]), "error", "The run ended with KeyError"),
        (SystemExit(0), "ok", "Nothing failed"),
        (GeneratorExit(), "ok", "Nothing failed"),
    ],
)
async def test_a_run_that_is_cut_short_between_calls_is_not_ok(local, support, raised, status, headline):
    with pytest.raises(type(raised)):
        async with support().open():
            raise raised
    assert (local.run().status, local.run().verdict.headline) == (status, headline)


@pytest.mark.parametrize(
    ("service", "rest"),
    [
        (TAP_SERVICE, ". 2 of the session's 3 calls succeeded"),
        (GATEWAY_SERVICE, ". 2 of the session's 3 calls succeeded"),
        ("shop", ""),
    ],
)
async def test_the_headline_of_a_session_says_how_much_of_it_went_well(local, crm, service, rest):
    provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(Delivering(local)))
    source = mcp_source(id="crm", transport=crm.transport())
    async with prompt(id="editor", use=[source], tracer_provider=provider).open() as tools:
        await tools.call("update")
        await tools.call("search", TOOL_ERROR)
        await tools.call("update")
    [run] = local.runs(status="error")
    assert run.headline == FAILED + rest
    assert run.state == local.run().verdict.state == ("partly_failed" if rest else "error")
