"""Records the captures beside this folder: `python -m tests.instrumentations.recording [INSTRUMENTATION...]`.

Each instrumentation traces a real MCP client and `server.py`, with its default settings. A capture is all that the
client exported in one scene, and beside it all that the server exported.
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
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import json_format
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.frameworks.recording.__main__ import NO_UPLOADS, OTEL
from tests.frameworks.recording.stand_ins import Handler, StandIns
from tests.instrumentations.recording.clients.calls import CALLS
from tests.support.recordings import CAPTURES
from tests.support.servers import http_server, wait_until

HERE = Path(__file__).parent
LOOPBACK_ONLY = HERE.parents[1] / "support" / "loopback_only.cjs"

# The packages of each environment. Logfire and Traceloop instrument only version 1 of `mcp`.
ENVIRONMENTS = {
    "mcp-2": "mcp==2.4.1 fastmcp==4.2.12 pydantic-ai-slim[openai,mcp]==2.85.0 logfire==6.3.0 openai-agents==0.30.0 "
    f"openinference-instrumentation-openai-agents==2.6.0 {OTEL}",
    "mcp-1": f"mcp==1.30.0 logfire==6.3.0 opentelemetry-instrumentation-mcp==0.62.4 {OTEL}",
    "node": "@modelcontextprotocol/sdk@1.32.3 @opentelemetry/sdk-node@0.223.3 @traceloop/instrumentation-mcp@0.27.0 "
    "@opentelemetry/instrumentation-undici@0.33.0 @opentelemetry/exporter-trace-otlp-http@0.223.3",
}


@dataclass
class Instrumentation:
    client: str
    environment: str
    scenes: tuple[str, ...] = ("stdio", "http", "failed-connects")


INSTRUMENTATIONS = {
    "sdk": Instrumentation("with_sdk.py", "mcp-2", ("stdio", "http", "http-handshake", "confirm", "failed-connects")),
    "fastmcp": Instrumentation("with_fastmcp.py", "mcp-2"),
    "logfire": Instrumentation("with_sdk_1.py", "mcp-1"),
    "traceloop": Instrumentation("with_sdk_1.py", "mcp-1"),
    "traceloop-node": Instrumentation("with_node.cjs", "node"),
    "openinference": Instrumentation("with_openai_agents.py", "mcp-2"),
    "pydantic-ai": Instrumentation("with_pydantic_ai.py", "mcp-2"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instrumentations", nargs="*", default=list(INSTRUMENTATIONS))
    parser.add_argument("--environments", type=Path, default=HERE.parents[2] / ".servers_cache" / "instrumentations")
    options = parser.parse_args()
    for name in options.instrumentations:
        for scene in INSTRUMENTATIONS[name].scenes:
            with tempfile.TemporaryDirectory() as home:
                record(name, scene, options.environments.resolve(), home)


def record(name, scene, environments, home):
    instrumentation = INSTRUMENTATIONS[name]
    client_environment = install(instrumentation.environment, environments)
    is_node = instrumentation.environment == "node"
    server_environment = install("mcp-2", environments) if is_node else client_environment
    server_command = [str(server_environment / "bin/python"), str(HERE / "server.py")]
    client_program = ["node", "--require", LOOPBACK_ONLY] if is_node else [client_environment / "bin/python"]

    with Receiver() as receiver:
        variables = NO_UPLOADS | {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "INSTRUMENTATION": name,
            "SCENE": scene,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        server_variables = variables | {
            "OTEL_SERVICE_NAME": "library-service",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{receiver.url}/server",
            "LIBRARY_KEY": "CANARY_environment",
        }
        with targets(scene, server_command, server_variables) as chosen:
            client_variables = variables | {
                "OTEL_SERVICE_NAME": "librarian",
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"{receiver.url}/client",
                "OPENAI_BASE_URL": f"{receiver.url}/v1",
                "OPENAI_API_KEY": "CANARY_key",
                "NODE_PATH": str(client_environment / "node_modules"),
                "TARGETS": json.dumps(chosen),
                "CALLS": json.dumps(CALLS),
            }
            client = [*client_program, HERE / "clients" / instrumentation.client]
            subprocess.run(client, env=client_variables, cwd=home, check=True, timeout=300)
        receiver.shutdown()

    paths = {client_environment: "/venv", server_environment: "/venv", sys.base_prefix: "/python", HERE: "/app"}
    folder = CAPTURES / name
    folder.mkdir(parents=True, exist_ok=True)
    for (side, format), resources in receiver.resources.items():
        text = without_this_machine(resources, paths | {home: "/home/example"})
        body = text.encode() if format == "json" else json_format.Parse(text, TracesData()).SerializeToString()
        (folder / f"{scene}.{side}.{format}.gz").write_bytes(gzip.compress(body, mtime=0))
    print(name, scene, *receiver.resources, flush=True)


def install(environment, environments):
    folder = environments / environment
    packages = ENVIRONMENTS[environment].split()
    if folder.exists():
        return folder
    if environment == "node":
        subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, *packages], check=True)
    else:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder


@contextmanager
def targets(scene, server_command, server_variables):
    """What the client connects to, one after another."""
    if scene == "failed-connects":
        # A port that is bound, and not listened on, refuses connections.
        with socket.socket() as closed, http_server(lambda exchange: exchange.reply(401)) as guarded:
            closed.bind(("127.0.0.1", 0))
            missing = {"command": "no-such-library-server", "args": [], "env": {}}
            yield [missing, http_target(closed.getsockname()[1]), http_target(guarded.server_port)]
    elif scene.startswith("http"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = subprocess.Popen([*server_command, str(port)], env=server_variables)
        try:
            wait_until(lambda: is_listening(port), 120)
            yield [http_target(port)]
        finally:
            server.terminate()
            server.wait()
    else:
        yield [{"command": server_command[0], "args": server_command[1:], "env": server_variables}]


def http_target(port):
    return {
        "url": f"http://127.0.0.1:{port}/mcp?token=CANARY_query",
        "headers": {"Authorization": "Bearer CANARY_header"},
    }


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def without_this_machine(resources, paths):
    """OTLP JSON with other paths, and without the resource attributes that describe the host and the user."""
    for resource in resources:
        attributes = resource["resource"]["attributes"]
        attributes[:] = [each for each in attributes if not re.match(r"host\.|os\.|process\.(owner|exec)", each["key"])]
    text = json.dumps({"resourceSpans": resources})
    for path, replacement in paths.items():
        text = text.replace(str(path), replacement)
    return re.sub(r'"/[^"]*/(node|loopback_only\.cjs)"', r'"/app/\1"', text)


class ExportHandler(Handler):
    def do_POST(self):
        side, _, path = self.path.removeprefix("/").partition("/")
        if side not in ("client", "server"):
            super().do_POST()
            return
        body = self.read_body()
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        is_json = "json" in self.headers["Content-Type"]
        if path == "v1/traces":
            document = json.loads(body) if is_json else json_format.MessageToDict(TracesData.FromString(body))
            self.server.resources.setdefault((side, "json" if is_json else "pb"), []).extend(document["resourceSpans"])
        self.reply(self.headers["Content-Type"], "{}" if is_json else "")


class Receiver(StandIns):
    """A scripted model that asks for one call a turn, and a receiver that keeps the two sides' exports apart."""

    def __init__(self):
        super().__init__([[call] for call in CALLS])
        self.RequestHandlerClass = ExportHandler
        self.resources = {}


if __name__ == "__main__":
    main()
