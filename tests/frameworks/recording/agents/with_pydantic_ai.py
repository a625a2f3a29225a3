import task
from fastmcp.client.transports import StdioTransport
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.mcp import MCPToolset

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
Agent.instrument_all()

agent = Agent(
    "openai:gpt-4o",
    name="librarian",
    toolsets=[
        MCPToolset(StdioTransport(task.COMMAND, task.ARGUMENTS), id="library", init_timeout=60),
        MCPToolset(task.WEATHER_URL, id="weather"),
    ],
    tools=[task.add_days, Tool(task.send_reminder, requires_approval=True)],
    output_type=[str, DeferredToolRequests],
)
agent.run_sync(task.PROMPT)
