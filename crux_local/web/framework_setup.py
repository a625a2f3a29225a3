"""How to make each agent framework send spans. These are the lines that `tests/frameworks/recording` runs."""

from msgspec import Struct


class FrameworkSetup(Struct, frozen=True):
    id: str
    title: str
    install: str
    code: str
    # What its spans give, and what they lack.
    note: str


_OTEL = "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
_PROVIDER_IMPORTS = """\
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor"""
_PROVIDER = """\
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)"""


def _with_provider(import_line: str = "", last_line: str = "") -> str:
    return f"{import_line}\n{_PROVIDER_IMPORTS}\n\n{_PROVIDER}\n{last_line}".strip()


def _with_openinference(module: str, instrumentor: str) -> str:
    import_line = f"from openinference.instrumentation.{module} import {instrumentor}"
    return _with_provider(import_line, f"{instrumentor}().instrument()")


FRAMEWORKS = [
    FrameworkSetup(
        id="langgraph",
        title="LangGraph and LangChain",
        install=f"pip install openinference-instrumentation-langchain {_OTEL}",
        code=_with_openinference("langchain", "LangChainInstrumentor"),
        note="Gives calls, tokens and pauses. With langchain-mcp-adapters there is no span of a connect, "
        "so a server that is down at the start leaves no run.",
    ),
    FrameworkSetup(
        id="openai-agents",
        title="OpenAI Agents SDK",
        install=f"pip install openinference-instrumentation-openai-agents {_OTEL}",
        code=_with_openinference("openai_agents", "OpenAIAgentsInstrumentor"),
        note="Gives connects, lists, calls, tokens and pauses. It takes the place of the SDK's upload to OpenAI.",
    ),
    FrameworkSetup(
        id="vercel-ai",
        title="Vercel AI SDK",
        install="npm install @ai-sdk/otel @opentelemetry/sdk-node",
        code="""\
import { OpenTelemetry } from '@ai-sdk/otel'
import { NodeSDK } from '@opentelemetry/sdk-node'
import { registerTelemetry } from 'ai'

const sdk = new NodeSDK()
sdk.start()
registerTelemetry(new OpenTelemetry())

// Before the process ends:
await sdk.shutdown()""",
        note="Gives calls, tokens and pauses. There is no span of a connect, "
        "so a server that is down at the start leaves no run.",
    ),
    FrameworkSetup(
        id="google-adk",
        title="Google ADK",
        install=f"pip install {_OTEL}",
        code=_with_provider(),
        note="Gives connects, lists, calls and tokens. A pause, or a server that dies in a call, "
        "shows only with `ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN=1`.",
    ),
    FrameworkSetup(
        id="strands",
        title="Strands",
        install="pip install 'strands-agents[otel]'",
        code="from strands.telemetry import StrandsTelemetry\n\nStrandsTelemetry().setup_otlp_exporter()",
        note="Gives connects, lists, calls, tokens and pauses.",
    ),
    FrameworkSetup(
        id="llamaindex",
        title="LlamaIndex",
        install=f"pip install openinference-instrumentation-llama-index {_OTEL}",
        code=_with_openinference("llama_index", "LlamaIndexInstrumentor"),
        note="Gives connects, lists, calls, tokens and pauses. A streamed OpenAI answer has token counts only if "
        "`stream_options` asks for them.",
    ),
    FrameworkSetup(
        id="pydantic-ai",
        title="pydantic-ai",
        install=f"pip install {_OTEL}",
        code=_with_provider("from pydantic_ai import Agent", "Agent.instrument_all()"),
        note="Gives connects, lists, calls, tokens and pauses. A toolset's `id` names its server.",
    ),
]
