"""Records the captures beside this folder: `python -m tests.frameworks.recording [FRAMEWORK...] [--scene NAME]`.

Each framework is installed in an environment of its own, and runs with default settings against real MCP servers.
Only the model is scripted. What really happened is taken from the logs of the servers and of the model.
"""

import argparse
import gzip
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from google.protobuf import json_format
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.frameworks.recording.scenes import SCENES
from tests.frameworks.recording.stand_ins import StandIns

HERE = Path(__file__).parent
CAPTURES = HERE.parent / "captures"
SERVERS = [sys.executable, str(HERE / "servers.py")]

OTEL = "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
AI_SDK = (
    "ai@7.0.185 @ai-sdk/mcp@1.0.102 @ai-sdk/otel@1.0.185 @ai-sdk/openai@3.0.141 zod@4 @opentelemetry/sdk-node@0.223.3"
)
# The agent's file, and the packages that it needs.
FRAMEWORKS = {
    "langgraph": (
        "with_langgraph.py",
        "langgraph==1.3.6 langchain==1.7.1 langchain-openai langchain-mcp-adapters==0.3.2 "
        f"openinference-instrumentation-langchain==0.1.90 {OTEL}",
    ),
    # LangChain's own MCP client, which is newer than langchain-mcp-adapters.
    "langchain-mcp": (
        "with_langgraph.py",
        "langgraph==1.3.6 langchain[mcp]==1.7.1 langchain-openai "
        f"openinference-instrumentation-langchain==0.1.90 {OTEL}",
    ),
    "openai-agents": (
        "with_openai_agents.py",
        f"openai-agents==0.30.0 openinference-instrumentation-openai-agents==2.6.0 {OTEL}",
    ),
    "vercel-ai": ("with_vercel_ai.mjs", AI_SDK),
    # The same SDK, writing the `ai.*` attributes that it wrote by default before version 7.
    "vercel-ai-legacy": ("with_vercel_ai.mjs", AI_SDK),
    "google-adk": ("with_google_adk.py", f"google-adk==2.17.1 mcp==2.4.1 {OTEL}"),
    # The same, writing the first version of its spans.
    "google-adk-legacy": ("with_google_adk.py", f"google-adk==2.17.1 mcp==2.4.1 {OTEL}"),
    "strands": ("with_strands.py", "strands-agents[openai,otel]==1.72.0"),
    "llamaindex": (
        "with_llamaindex.py",
        "llama-index-core==0.14.26 llama-index-llms-openai llama-index-tools-mcp==0.6.0 "
        f"openinference-instrumentation-llama-index==4.6.1 {OTEL}",
    ),
    "pydantic-ai": ("with_pydantic_ai.py", f"pydantic-ai-slim[openai,mcp]==2.85.0 {OTEL}"),
}

# Nothing may be sent to a framework's makers, or asked of a cloud's metadata service.
NO_UPLOADS = {
    "LANGSMITH_TRACING": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
    "DO_NOT_TRACK": "1",
}


def agent_command(framework, folder):
    """Installs the framework in `folder`, unless it is there already."""
    file, packages = FRAMEWORKS[framework]
    if file.endswith(".mjs"):
        if not folder.exists():
            subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, *packages.split()], check=True)
        # Node looks for packages beside the file that imports them.
        (folder / file).write_text((HERE / "agents" / file).read_text())
        return ["node", folder / file]
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages.split()], check=True)
    return [folder / "bin/python", HERE / "agents" / file]


@contextmanager
def weather_server(log):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    server = subprocess.Popen([*SERVERS, "weather", log, str(port)])
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield port
    finally:
        server.kill()
        server.wait()


def without_this_machine(traces, environment):
    """Replaces paths, which stack traces hold, and the names of the host and the user."""
    for resource in traces.resource_spans:
        for attribute in resource.resource.attributes:
            if attribute.key in ("host.name", "host.id", "process.owner"):
                attribute.value.string_value = "example"
    text = json_format.MessageToJson(traces)
    paths = {environment: "/venv", sys.prefix: "/venv", sys.base_prefix: "/python", HERE: "/app"}
    for path, replacement in paths.items():
        text = text.replace(str(path), replacement)
    text = re.sub(re.escape(tempfile.gettempdir()) + r"/[\w/-]+", "/scratch", text)
    return json_format.Parse(text, TracesData())


def record(framework, scene, environment, log, weather_port):
    log.write_text("")
    stand_ins = StandIns(SCENES[scene])
    # A port that is bound, and not listened on, refuses connections.
    with stand_ins, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1] if scene == "server-down" else weather_port
        variables = NO_UPLOADS | {
            "PATH": os.environ["PATH"],
            "HOME": str(log.parent),
            "OTEL_SERVICE_NAME": framework,
            "OTEL_EXPORTER_OTLP_ENDPOINT": stand_ins.url,
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
            "OPENAI_BASE_URL": f"{stand_ins.url}/v1",
            "OPENAI_API_KEY": "CANARY_key",
            "GOOGLE_API_KEY": "CANARY_key",
            "LIBRARY_COMMAND": json.dumps([*SERVERS, "library", str(log)]),
            "WEATHER_URL": f"http://127.0.0.1:{port}/mcp",
            "CALL_LOG": str(log),
        }
        if framework == "google-adk-legacy":
            variables["ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN"] = "1"
        command = agent_command(framework, environment)
        agent = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        stand_ins.shutdown()
    if agent.returncode:
        print(f"The agent of {framework} failed in {scene}:", *agent.stderr.splitlines()[-6:], sep="\n  ")
    body = without_this_machine(stand_ins.traces, environment).SerializeToString()
    calls = [json.loads(line) for line in log.read_text().splitlines()]
    truth = {"agent_failed": agent.returncode != 0, "tokens": stand_ins.tokens, "calls": calls}
    folder = CAPTURES / framework
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{scene}.pb.gz").write_bytes(gzip.compress(body, mtime=0))
    (folder / f"{scene}.json").write_text(json.dumps(truth) + "\n")
    print(framework, scene, json.dumps(truth), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=list(FRAMEWORKS))
    parser.add_argument("--scene", action="append", choices=SCENES)
    parser.add_argument("--environments", type=Path, default=HERE.parents[2] / ".servers_cache" / "frameworks")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch) / "calls.jsonl"
        with weather_server(log) as port:
            for framework in options.frameworks:
                environment = options.environments.resolve() / framework.removesuffix("-legacy")
                for scene in options.scene or SCENES:
                    record(framework, scene, environment, log, weather_port=port)


if __name__ == "__main__":
    main()
