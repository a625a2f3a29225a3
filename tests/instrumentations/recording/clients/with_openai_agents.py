from contextlib import suppress

from agents import Agent, ModelBehaviorError, Runner
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from tracing import start_tracing, use_each_target


async def use(target):
    connect = MCPServerStreamableHttp if "url" in target else MCPServerStdio
    async with connect(target, name="library", client_session_timeout_seconds=60) as library:
        # The framework itself refuses the tool that does not exist.
        with suppress(ModelBehaviorError):
            await Runner.run(Agent("librarian", model="gpt-4o", mcp_servers=[library]), "Plan for CANARY_prompt")


start_tracing()
# This takes the place of the SDK's own processor, which uploads traces to OpenAI.
OpenAIAgentsInstrumentor().instrument()
use_each_target(use)
