"""The official Python SDK, which traces its own requests."""

import os
from contextlib import nullcontext

import httpx2
from calls import CALLS
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult
from opentelemetry import trace
from tracing import start_tracing, use_each_target

SCENE = os.environ["SCENE"]
answers = [ElicitResult(action="accept", content={"is_sure": True}), ElicitResult(action="decline")]


async def answer(context, question):
    return answers.pop(0)


async def use(target):
    if "url" in target:
        transport = streamable_http_client(target["url"], http_client=httpx2.AsyncClient(headers=target["headers"]))
    else:
        transport = StdioServerParameters(**target)
    mode = "legacy" if SCENE == "http-handshake" else "auto"
    calls = [("discard_book", {"title": "Emma"})] * 2 if SCENE == "confirm" else CALLS
    # Without a span of the app's own, each request is a trace.
    has_own_span = SCENE in ("http", "confirm")
    with trace.get_tracer("app").start_as_current_span("help a reader") if has_own_span else nullcontext():
        async with Client(transport, mode=mode, elicitation_callback=answer) as client:
            await client.list_tools()
            for name, arguments in calls:
                await client.call_tool(name, arguments)


start_tracing()
use_each_target(use)
