import asyncio

import task
from agents import Agent, Runner, function_tool
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
# This takes the place of the SDK's own processor, which uploads traces to OpenAI.
OpenAIAgentsInstrumentor().instrument()


async def main():
    command = {"command": task.COMMAND, "args": task.ARGUMENTS}
    async with (
        MCPServerStdio(command, name="library", client_session_timeout_seconds=60) as library,
        MCPServerStreamableHttp({"url": task.WEATHER_URL}, name="weather") as weather,
    ):
        tools = [function_tool(task.add_days), function_tool(task.send_reminder, needs_approval=True)]
        await Runner.run(Agent("librarian", model="gpt-4o", mcp_servers=[library, weather], tools=tools), task.PROMPT)


asyncio.run(main())
