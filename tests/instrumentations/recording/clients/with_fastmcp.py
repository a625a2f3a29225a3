from calls import CALLS
from fastmcp import Client
from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from tracing import start_tracing, use_each_target


async def use(target):
    transport = StreamableHttpTransport(**target) if "url" in target else StdioTransport(**target, keep_alive=False)
    async with Client(transport) as client:
        await client.list_tools()
        for name, arguments in CALLS:
            await client.call_tool(name, arguments, raise_on_error=False)


start_tracing()
use_each_target(use)
