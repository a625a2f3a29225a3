"""Version 1 of the official Python SDK, traced by Logfire or Traceloop."""

from tracing import start_tracing, use_each_target

start_tracing()

from calls import CALLS  # noqa: E402
from mcp import ClientSession, StdioServerParameters  # noqa: E402
from mcp.client import stdio, streamable_http  # noqa: E402


async def use(target):
    if "url" in target:
        transport = streamable_http.streamablehttp_client(target["url"], headers=target["headers"])
    else:
        transport = stdio.stdio_client(StdioServerParameters(**target))
    async with transport as (reading, writing, *_), ClientSession(reading, writing) as session:
        await session.initialize()
        await session.list_tools()
        for name, arguments in CALLS:
            await session.call_tool(name, arguments)


use_each_target(use)
