import task
from mcp import StdioServerParameters, stdio_client
from strands import Agent, tool
from strands.hooks import BeforeToolCallEvent
from strands.models.openai import OpenAIModel
from strands.telemetry import StrandsTelemetry
from strands.tools.mcp import MCPClient

StrandsTelemetry().setup_otlp_exporter()


def ask_first(event: BeforeToolCallEvent):
    if event.tool_use["name"] == "send_reminder":
        event.interrupt("approval", reason="Send it?")


library = MCPClient(lambda: stdio_client(StdioServerParameters(command=task.COMMAND, args=task.ARGUMENTS)))
weather = MCPClient(url=task.WEATHER_URL)
agent = Agent(
    OpenAIModel(model_id="gpt-4o"),
    name="librarian",
    tools=[library, weather, tool(task.add_days), tool(task.send_reminder)],
)
agent.hooks.add_callback(BeforeToolCallEvent, ask_first)
agent(task.PROMPT)
agent.cleanup()
