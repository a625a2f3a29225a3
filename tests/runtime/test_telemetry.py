import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry import baggage, context

from tests.support.servers import http_server

pytestmark = pytest.mark.anyio


async def test_a_run_joins_the_applications_trace_and_holds_its_model_calls(support, crm, recorded):
    tracer = recorded.provider.get_tracer("app")
    token = context.attach(baggage.set_baggage("user", "private-baggage"))
    with tracer.start_as_current_span("request") as request:
        async with support().open() as tools:
            tracer.start_span("chat").end()
            await tools.call("crm_search", {"text": "abc"}, call_id="c1")
    context.detach(token)

    (root,) = recorded.roots
    (call,) = recorded.of("tool.call")
    (discover,) = recorded.of("mcp.discover")
    assert root.parent.span_id == request.context.span_id and root.attributes["crux.prompt.id"] == "support"
    assert "crux.span.id" not in root.attributes
    children = [span.name for span in recorded.spans if span.parent and span.parent.span_id == root.context.span_id]
    assert children == ["crux.mcp.connect", "crux.mcp.discover", "chat", "execute_tool crm_search", "crux.mcp.cleanup"]
    assert (
        dict(call.attributes).items()
        >= {
            "crux.serverId": "crm",
            "crux.remoteName": "search",
            "crux.tool.name": "crm_search",
            "crux.tool.call_id": "c1",
            "crux.implementation": "crux-python",
            "crux.tool.arguments.shape": "{text: string(3)}",
            "crux.discoverSpanId": discover.attributes["crux.span.id"],
            "crux.toolListFingerprint": discover.attributes["crux.toolListFingerprint"],
        }.items()
    )
    assert json.loads(recorded.values("mcp.connect", "crux.mcp.authored")[0])["prefix"] == "crm_"
    (sent,) = crm.received()
    assert list(sent["_meta"]) == ["traceparent"] and f"{call.context.span_id:016x}" in sent["_meta"]["traceparent"]


async def test_captured_payloads_are_still_scrubbed(support, crm, recorded):
    image = {"type": "image", "mimeType": "image/png", "data": "QUJDRA=="}
    reply = {"content": [{"type": "text", "text": "hello from-the-env", "_meta": {"k": "private-meta"}}, image]}
    crm.change(replies={"tools/call": reply})
    source = {"transport": crm.transport(env={"K": "from-the-env"})}
    async with support(source=source, capture="payloads").open() as tools:
        await tools.call("crm_search", {"text": "ada", "password": "hunter2"})
    assert json.loads(recorded.values("tool.call", "gen_ai.tool.call.arguments")[0]) == {
        "text": "ada",
        "password": "•••",
    }
    assert "hello •••" in recorded.values("tool.call", "gen_ai.tool.call.result")[0]
    assert not any(private in recorded.text for private in ("hunter2", "from-the-env", "private-meta", "QUJDRA"))


APPLICATION = """
import asyncio, sys
from crux_local.runtime import *
provider = export_to_crux_local(sys.argv[1], service_name="shop", token="receiver-token")
crm = mcp_source(id="crm", transport=stdio(command=sys.executable, args=sys.argv[2:]))
async def main():
    async with prompt(id="support", use=[crm]).open() as tools:
        for _ in range(2):
            print((await tools.call("search", {"text": "private-argument"})).outcome)
            await asyncio.to_thread(provider.force_flush)
asyncio.run(main())
"""


def run_application(receiver, crm, **env):
    command = [sys.executable, "-c", APPLICATION, receiver.origin, *crm.args]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60, env=os.environ | env)


def test_one_call_exports_and_nothing_private_leaves(crm):
    crm.change(errors={"tools/call": {"code": -32603, "message": "private-error"}})
    with http_server(lambda exchange: exchange.reply(200)) as receiver, http_server() as proxy:
        assert run_application(receiver, crm, http_proxy=proxy.origin, no_proxy="").stderr == ""
    assert proxy.requests == []
    sent = b"".join(request.data for request in receiver.requests)
    assert {(each.path, each.headers["authorization"]) for each in receiver.requests} == {
        ("/v1/traces", "Bearer receiver-token")
    }
    assert b"shop" in sent and b"execute_tool search" in sent and b"crux.mcp.listing" in sent
    assert b"private-" not in sent and b"MCP send" not in sent


@pytest.mark.parametrize("is_for_vendor", [True, False])
def test_headers_that_are_set_for_another_endpoint_are_not_sent(crm, is_for_vendor):
    with http_server(lambda exchange: exchange.reply(200)) as receiver:
        # Nothing is sent to this endpoint, since the application has no exporter of its own.
        endpoint = "https://vendor.invalid" if is_for_vendor else receiver.origin
        run_application(receiver, crm, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_HEADERS="X-Key=secret")
    assert {(each.headers["x-key"], each.headers["authorization"]) for each in receiver.requests} == {
        (None if is_for_vendor else "secret", "Bearer receiver-token")
    }


def test_a_receiver_that_does_not_answer_fails_no_call_and_is_reported_once(crm):
    def respond(exchange):
        return exchange.hold_open() if exchange is receiver.requests[0] else exchange.reply(401)

    with http_server(respond) as receiver:
        done = run_application(receiver, crm)
    assert done.stdout.split() == ["ok"] * 2 and len(receiver.requests) > 1
    (warning,) = done.stderr.splitlines()
    assert receiver.origin in warning and "crux local" in warning


def test_the_example_tells_its_five_stories():
    code = "import asyncio, examples.support as example; asyncio.run(example.main())"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    told = [line.split()[:2] for line in done.stdout.splitlines()]
    assert dict(told) == {
        "allow": "ok:",
        "block": "blocked:",
        "approve": "ok:",
        "deny": "denied:",
        "invalid": "approval-invalid:",
    }, done.stderr
