import asyncio

import task
from google.adk.agents import LlmAgent
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams, StreamableHTTPConnectionParams
from mcp import StdioServerParameters
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)


async def main():
    command = StdioServerParameters(command=task.COMMAND, args=task.ARGUMENTS)
    agent = LlmAgent(
        name="librarian",
        model=Gemini(model="gemini-2.5-flash", base_url=task.MODEL_URL),
        tools=[
            McpToolset(connection_params=StdioConnectionParams(server_params=command, timeout=60)),
            McpToolset(connection_params=StreamableHTTPConnectionParams(url=task.WEATHER_URL)),
            task.add_days,
            FunctionTool(task.send_reminder, require_confirmation=True),
        ],
    )
    async with InMemoryRunner(agent) as runner:
        await runner.run_debug(task.PROMPT, quiet=True)


asyncio.run(main())
