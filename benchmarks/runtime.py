"""Times a call through the runtime, with rules and tracing, beside a call by the bare `mcp` client."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator

from mcp import Client, StdioServerParameters
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from benchmarks.bench import Bench
from benchmarks.tables import Row, row
from benchmarks.workloads import search_tools
from crux_local.runtime import mcp_source, prompt, tool_middleware, tool_policy
from tests.support.servers import Mock, http_server

_CALLS_PER_TURN = 100
_ARGUMENTS = {"query": "overdue invoices", "order": "newest", "filter": {"tags": ["billing"]}}
_RULES = [
    tool_policy(id="reads", match="search_*", action="allow"),
    tool_policy(id="no-deletes", match="delete_*", action="block"),
    tool_policy(id="large", action="request_approval", when=lambda call: call.arguments.get("limit", 0) > 50),
    tool_middleware(id="audit", before=lambda call: None, after=lambda call, result: None),
]


def measure(bench: Bench) -> Iterator[Row]:
    server = Mock(bench.new_folder(), tools=search_tools(1))
    with http_server(lambda exchange: exchange.reply(200)) as receiver:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{receiver.origin}/v1/traces")))
        bare, ours = asyncio.run(_median_milliseconds(server, provider, turns=bench.scaled(20)))
        provider.shutdown()
    assert receiver.requests, "no span was exported"
    added = ours - bare
    name = "Added to a call by validation, three policies, two hooks and tracing"
    yield row(name, f"{added:.2f} ms ({ours:.2f} ms against {bare:.2f} ms)", "0.6 ms", is_met=added <= 0.6)


async def _median_milliseconds(server: Mock, provider: TracerProvider, turns: int) -> tuple[float, float]:
    """The bare client and the runtime take turns, so that other load on the machine falls on both."""
    source = mcp_source(id="search", transport=server.transport())
    search = prompt(id="search", use=[source], middleware=_RULES, tracer_provider=provider)
    parameters = StdioServerParameters(command=server.command, args=server.args)
    bare, ours = [], []
    async with Client(parameters) as client, search.open() as tools:
        await client.list_tools()
        for _ in range(turns):
            bare += await _time_calls(client.call_tool)
            ours += await _time_calls(tools.call)
            provider.force_flush()  # Otherwise the bare client would pay for our export.
    return statistics.median(bare), statistics.median(ours)


async def _time_calls(call: Callable[[str, dict], Awaitable]) -> list[float]:
    milliseconds = []
    for _ in range(_CALLS_PER_TURN):
        began = time.perf_counter()
        result = await call("search_0", _ARGUMENTS)
        milliseconds.append((time.perf_counter() - began) * 1000)
        assert not result.is_error
    return milliseconds
