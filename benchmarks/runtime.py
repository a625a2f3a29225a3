"""Times a governed, traced call beside one by the bare `mcp` client. Run: python -m benchmarks.runtime"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator

from mcp import Client, StdioServerParameters
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from benchmarks.drift import tool
from crux_local.runtime import mcp_source, prompt, tool_middleware, tool_policy
from tests.support.servers import Mock, http_server

ROUNDS, CALLS = 20, 100
NAME, ARGUMENTS = "search_0", {"query": "overdue invoices", "order": "newest", "filter": {"tags": ["billing"]}}
RULES = [
    tool_policy(id="reads", match="search_*", action="allow"),
    tool_policy(id="no-deletes", match="delete_*", action="block"),
    tool_policy(id="large", action="request_approval", when=lambda call: call.arguments.get("limit", 0) > 50),
    tool_middleware(id="audit", before=lambda call: None, after=lambda call, result: None),
]


async def timed(call: Callable[[str, dict], Awaitable]) -> list[float]:
    times = []
    for _ in range(CALLS):
        started = time.perf_counter()
        result = await call(NAME, ARGUMENTS)
        times.append((time.perf_counter() - started) * 1000)
        assert not result.is_error
    return times


async def medians(mock: Mock, provider: TracerProvider) -> tuple[float, float]:
    """In milliseconds. The two take turns, so that other load on the machine falls on both."""
    search = prompt(
        id="search", use=[mcp_source(id="s", transport=mock.transport())], middleware=RULES, tracer_provider=provider
    )
    bare, governed = [], []
    async with Client(StdioServerParameters(command=mock.command, args=mock.args)) as client, search.open() as tools:
        await client.list_tools()
        for _ in range(ROUNDS):
            bare += await timed(client.call_tool)
            governed += await timed(tools.call)
            provider.force_flush()  # or the bare client would pay for our export
    return statistics.median(bare), statistics.median(governed)


def measure() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder, http_server(lambda exchange: exchange.reply(200)) as receiver:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{receiver.origin}/v1/traces")))
        bare, governed = asyncio.run(medians(Mock(folder, tools=[tool(0)]), provider))
        provider.shutdown()
    measured = f"{governed - bare:+.2f} ms ({governed:.2f} ms against {bare:.2f} ms)"
    yield "Added to a call by validation, three policies, two hooks and tracing", measured, "at most 0.6 ms"


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
