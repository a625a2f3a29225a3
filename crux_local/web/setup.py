"""The Setup page: where to send data, and what went wrong with what was sent."""

import json
import sys

from msgspec import Struct
from starlette.datastructures import URL

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.guards.sockets import format_url
from crux_local.project.settings import Retention
from crux_local.store import run_queries
from crux_local.store.database import size_on_disk
from crux_local.views.project import read_client_configs
from crux_local.views.reader import Reader
from crux_local.web.notices import Notice
from crux_local.web.receiver import TRACES
from crux_local.web.site import Site


class StoreTotals(Struct):
    spans: int
    runs: int
    servers: int
    db_bytes: int


class Snippet(Struct):
    id: str
    title: str
    note: str
    code: str


class FrameworkSetup(Struct, frozen=True):
    id: str
    title: str
    install: str
    code: str
    # What its spans give, and what they lack.
    note: str


class SetupView(Struct):
    endpoints: dict[str, str]
    needs_token: bool
    snippets: list[Snippet]
    frameworks: list[FrameworkSetup]
    refusals: list[Notice]
    # The number of requests that were dropped, by signal.
    not_stored: dict[str, int]
    database: str
    status: StoreTotals
    capture: list[str]
    retention: Retention | None
    config: str | None
    # Why the config or the lock cannot be read as it is now.
    problems: list[str]


def describe_setup(reader: Reader, site: Site, url: URL) -> SetupView:
    """`url` is the address at which the page was asked for, which a sender can reach too."""
    base = f"http://{url.netloc}"
    host = url.hostname or "localhost"
    settings = site.settings
    endpoints = {"OTLP/HTTP": base + TRACES}
    if settings.otlp_port not in (0, url.port):
        endpoints["OTLP/HTTP, default port"] = format_url(host, settings.otlp_port) + TRACES
    if settings.grpc_port:
        endpoints["OTLP/gRPC"] = format_url(host, settings.grpc_port)
    endpoints["Crux devtools"] = base
    project = site.project
    return SetupView(
        endpoints=endpoints,
        needs_token=settings.access.token is not None,
        snippets=_snippets(site, base),
        frameworks=FRAMEWORKS,
        refusals=site.notices.refusals(),
        not_stored=dict(site.notices.not_stored),
        database=str(site.path),
        status=count_stored(reader),
        capture=sorted(site.pipeline.privacy.capture),
        retention=project.retention,
        config=str(project.config_path) if project.config_path else None,
        problems=[problem for problem in (project.config_problem, project.lock_problem) if problem],
    )


def count_stored(reader: Reader) -> StoreTotals:
    runs, spans = run_queries.totals(reader.db)
    return StoreTotals(spans, runs, len(reader.servers()), size_on_disk(reader.path))


def _snippets(site: Site, base_url: str) -> list[Snippet]:
    needs_token = site.settings.access.token is not None
    snippets = [
        _editor_snippet(site),
        _discover_snippet(site),
        _opentelemetry_snippet(base_url, needs_token),
        _typescript_snippet(base_url, needs_token),
        _python_snippet(base_url, needs_token),
        _gateway_snippet(site),
    ]
    return [snippet for snippet in snippets if snippet]


def _editor_snippet(site: Site) -> Snippet:
    title = "An editor or desktop app"
    root = site.project.root
    if site.settings.demo or root is None:
        note = "Run this in your project, restart the editor, and then start Crux Local there, without the demo."
        return Snippet("editor", title, note, code="crux attach")
    command = ["crux", "attach"]
    if site.path != root / paths.DATA_FOLDER / paths.DATABASE_NAME:
        command += ["--db", str(site.path)]
    command += _capture_option(site)
    note = "Run this and restart the editor. It asks before it edits the config of Claude, Cursor, VS Code or Codex."
    return Snippet("editor", title, note, code=f"cd {shell_quoted([str(root)])} && {shell_quoted(command)}")


def _discover_snippet(site: Site) -> Snippet:
    """It has only commands that work in this project as it is."""
    commands = ["crux discover"] if site.project.servers else []
    commands += [
        f"crux discover --config {shell_quoted([str(path)])}" for path in list(read_client_configs(site.project))[:3]
    ]
    commands.append("crux discover --id time -- uvx mcp-server-time")
    return Snippet(
        id="discover",
        title="Check a server now",
        note="Connects, lists the tools and explains any failure. "
        "It reads Claude, Cursor, VS Code and Codex files too.",
        code="\n".join(site.commands.complete(command) for command in commands),
    )


def _opentelemetry_snippet(base_url: str, needs_token: bool) -> Snippet:
    lines = [
        # The variables for traces alone override the general ones, and would send the spans elsewhere.
        "unset OTEL_EXPORTER_OTLP_TRACES_ENDPOINT OTEL_EXPORTER_OTLP_TRACES_PROTOCOL",
        f"export OTEL_EXPORTER_OTLP_ENDPOINT={base_url}",
        "export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
    ]
    if needs_token:
        lines.append('export OTEL_EXPORTER_OTLP_HEADERS="authorization=Bearer%20$CRUX_TOKEN"')
    return Snippet(
        id="otel",
        title="Any OpenTelemetry app",
        note="For agent frameworks, the official MCP SDK, FastMCP, Logfire and Traceloop.",
        code="\n".join(lines),
    )


def _typescript_snippet(base_url: str, needs_token: bool) -> Snippet:
    server_url = f"`{base_url}/t/${{process.env.CRUX_TOKEN}}`" if needs_token else f"'{base_url}'"
    return Snippet(
        id="typescript",
        title="Crux for TypeScript",
        note="Sends runs, and the schemas that the Catalog shows.",
        code=f"import {{ config }} from '@use-crux/core'\n\nconfig({{ devtools: {{ serverUrl: {server_url} }} }})",
    )


def _python_snippet(base_url: str, needs_token: bool) -> Snippet:
    imports = "from crux_local.runtime import export_to_crux_local"
    arguments = f'"{base_url}"'
    if needs_token:
        imports = f"import os\n\n{imports}"
        arguments += ', token=os.environ["CRUX_TOKEN"]'
    return Snippet(
        id="python",
        title="The Python runtime",
        note="For an app that has no OpenTelemetry of its own.",
        code=f"{imports}\n\nexport_to_crux_local({arguments})",
    )


def _gateway_snippet(site: Site) -> Snippet | None:
    """It is only for the servers of a crux.toml. In a client's config, the gateway would find its own entry."""
    config = site.project.config
    if site.settings.demo or config is None or not (config.tables and config.servers):
        return None
    # A desktop app has neither our PATH nor our working folder.
    args = ["-m", "crux_local", "gateway", "--config", str(config.path), "--db", str(site.path), *_capture_option(site)]
    # The arguments are put in afterwards, so that they stay on one line.
    entry = json.dumps({"mcpServers": {"crux": {"command": sys.executable, "args": "ARGS"}}}, indent=2)
    return Snippet(
        id="gateway",
        title="The gateway",
        note="To filter or approve an editor's calls to this project's servers, put this in its config in their place.",
        code=entry.replace('"ARGS"', json.dumps(args)),
    )


def _capture_option(site: Site) -> list[str]:
    """What `crux local` was started with. The settings in crux.toml reach every command by themselves."""
    capture = site.settings.capture
    return ["--capture", ",".join(sorted(capture))] if capture else []


# How to make each agent framework send spans. These are the lines that `tests/frameworks/recording` runs.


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
