import asyncio
import os

import task
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
LangChainInstrumentor().instrument()


async def tools_from_adapters():
    from langchain_mcp_adapters.client import MultiServerMCPClient

    servers = {
        "library": {"transport": "stdio", "command": task.COMMAND, "args": task.ARGUMENTS},
        "weather": {"transport": "http", "url": task.WEATHER_URL},
    }
    return await MultiServerMCPClient(servers).get_tools()


async def tools_from_langchain():
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    library, weather = MCPAdapter(StdioTransport(task.COMMAND, task.ARGUMENTS)), MCPAdapter(task.WEATHER_URL)
    return [*await library.list_tools(), *await weather.list_tools()]


async def main():
    is_built_in = os.environ["OTEL_SERVICE_NAME"] == "langchain-mcp"
    tools = await (tools_from_langchain() if is_built_in else tools_from_adapters())
    agent = create_agent(
        "openai:gpt-4o",
        tools=[*tools, task.add_days, task.send_reminder],
        middleware=[HumanInTheLoopMiddleware({"send_reminder": True})],
        checkpointer=InMemorySaver(),
    )
    await agent.ainvoke({"messages": [task.PROMPT]}, {"configurable": {"thread_id": "1"}})


asyncio.run(main())
