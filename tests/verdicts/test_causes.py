"""Codes and types outrank the words of a message."""

import pytest
from mcp import Client
from mcp.server.lowlevel import Server
from mcp.shared import _otel
from mcp.shared.exceptions import MCPError

from crux_local.runs.causes import diagnose, read_error
from crux_local.runs.spans import ErrorInfo

pytestmark = pytest.mark.anyio
MESSAGE = "'timeout' must be positive, or the request timed out"


async def test_invalid_params_through_the_official_client_is_no_timeout(local, tracer, monkeypatch):
    async def refuse(*_):
        raise MCPError(-32602, MESSAGE)

    monkeypatch.setattr(_otel, "_tracer", tracer)
    with pytest.raises(ExceptionGroup), tracer.start_as_current_span("job"):
        async with Client(Server("jobs", on_call_tool=refuse), mode="legacy") as client:
            await client.call_tool("wait", {"timeout": -1})

    verdict = local.run().verdict
    assert verdict.headline == "wait failed: the server refused the tool's name or arguments (JSON-RPC -32602)"
    assert (verdict.step.diagnosis.cause, verdict.ended_with, verdict.other_problems) == ("tool_error", "MCPError", [])


async def test_invalid_params_through_our_runtime_is_no_timeout(local, support, crm):
    crm.change(errors={"tools/call": {"code": -32602, "message": MESSAGE}})
    async with support().open() as tools:
        await tools.call("search")
    assert "-32602" in local.run().verdict.headline and local.run().verdict.step.diagnosis.cause != "timeout"


@pytest.mark.parametrize(
    ("kind", "message", "codes", "cause"),
    [
        ("", MESSAGE, {"rpc_code": -32602}, "unknown"),
        ("-32602", MESSAGE, {}, "unknown"),
        ("McpError", f"MCP error -32602: {MESSAGE}", {}, "unknown"),
        ("", "upstream said HTTP 401 Unauthorized", {"rpc_code": -32603}, "unknown"),
        ("", "MCP error -32603: HTTP 503", {}, "unknown"),
        ("", 'Error POSTing to endpoint (HTTP 404): {"code":-32001}', {}, "not_found"),
        ("", "forbidden value", {"http_status": 400}, "unknown"),
        ("", "Unsupported protocol version", {"rpc_code": -32602}, "protocol_mismatch"),
        ("", "forbidden", {"rpc_code": -32001}, "timeout"),
        ("ValueError", "unauthorized user timed out", {}, "unknown"),
        ("", "KeyError: 'timed out'", {}, "unknown"),
        ("TypeError", "got an unexpected keyword argument 'timeout'", {}, "unknown"),
        ("Error", "timeout must be positive", {}, "unknown"),
        ("httpx.ReadTimeout", "forbidden", {}, "timeout"),
        ("TimeoutError", "", {}, "timeout"),
        ("Error", "timeout of 5000ms exceeded", {}, "timeout"),
        ("Error", "request to /timed out/forbidden failed: connect ECONNREFUSED", {}, "connection_refused"),
        ("McpError", "Timed out while waiting for response", {"rpc_code": 408}, "timeout"),
    ],
)
def test_the_cause_of_an_error(kind, message, codes, cause):
    assert read_error(kind, message, **codes).cause == cause


def test_a_code_on_one_layer_of_a_call_outranks_the_words_on_another():
    assert diagnose("call", ErrorInfo("timeout", {"rpc_code": -32602})).cause == "tool_error"
