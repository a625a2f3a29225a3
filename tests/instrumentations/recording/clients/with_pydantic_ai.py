from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset
from tracing import start_tracing, use_each_target


async def use(target):
    transport = StreamableHttpTransport(**target) if "url" in target else StdioTransport(**target, keep_alive=False)
    library = MCPToolset(transport, id="library", init_timeout=60)
    await Agent("openai:gpt-4o", name="librarian", toolsets=[library]).run("Plan for CANARY_prompt")


start_tracing()
use_each_target(use)
