import asyncio

import task
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from llama_index.llms.openai import OpenAI
from llama_index.tools.mcp import BasicMCPClient, McpToolSpec
from openinference.instrumentation.llama_index import LlamaIndexInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
LlamaIndexInstrumentor().instrument()


async def send_reminder(ctx: Context, text: str) -> str:
    """Sends a reminder."""
    await ctx.wait_for_event(HumanResponseEvent, waiter_id="approval", waiter_event=InputRequiredEvent())
    return task.send_reminder(text)


async def main():
    tools = [task.add_days, send_reminder]
    for client in (BasicMCPClient(task.COMMAND, args=task.ARGUMENTS), BasicMCPClient(task.WEATHER_URL)):
        tools += await McpToolSpec(client).to_tool_list_async()
    # A streamed answer has no token counts unless they are asked for.
    model = OpenAI("gpt-4o", api_base=task.MODEL_URL, additional_kwargs={"stream_options": {"include_usage": True}})
    run = FunctionAgent(name="librarian", llm=model, tools=tools).run(task.PROMPT)
    async for event in run.stream_events():
        if isinstance(event, InputRequiredEvent):
            # An app saves the context here, and resumes from it when the person answers.
            await run.cancel_run()
            return
    await run


asyncio.run(main())
