"""Real exporters. Each is aimed only at a port that this test's own `crux local` says it holds."""

import os
import socket
import subprocess
import sys

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support.released import npm_packages
from tests.support.spans import Span, protobuf

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
PYTHON = """
from opentelemetry.exporter.otlp.proto.{0}.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
provider.get_tracer("app").start_span("python {0}").end()
"""
NODE = """
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { BatchSpanProcessor, TracerProvider } = require("@opentelemetry/sdk-trace");
const exporter = new OTLPTraceExporter();
const provider = new TracerProvider({ spanProcessors: [new BatchSpanProcessor({ exporter })] });
provider.getTracer("app").startSpan("node").end();
provider.shutdown();
"""


def test_exporters_with_default_settings_arrive(new_site):
    modules = npm_packages("otel", "@opentelemetry/sdk-trace@3.2.0", "@opentelemetry/exporter-trace-otlp-http@0.303.0")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", 4400))
        except OSError:
            pytest.skip("port 4400 is in use")
    site = new_site(port=None)
    if (
        site.startup["otlp_http"][1:] != ["http://localhost:4318"]
        or site.startup["otlp_grpc"] != "http://localhost:4317"
    ):
        pytest.skip("another program holds OpenTelemetry's ports")
    plain = {name: value for name, value in os.environ.items() if "OTEL_" not in name and "proxy" not in name.lower()}
    for protocol in ("http", "grpc"):
        subprocess.run([sys.executable, "-c", PYTHON.format(protocol)], env=plain, check=True)
    subprocess.run(["node", "-e", NODE], cwd=modules, env=plain, check=True)
    assert {run["name"] for run in site.runs()} == {"python http", "python grpc", "node"}


def test_grpc_has_the_same_rules_as_http(new_site):
    token = "a-token-of-some-length"
    site = new_site("--otlp-grpc-port", "0", "--allow-host", "box.test", env={"CRUX_TOKEN": token})
    site.http.headers["authorization"] = f"Bearer {token}"
    address = site.startup["otlp_grpc"].removeprefix("http://")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as line:

        def export(body, method=EXPORT, token=token, **options):
            try:
                metadata = [("authorization", f"Bearer {token}")]
                return line.unary_unary(method)(body, metadata=metadata, wait_for_ready=True, timeout=60, **options)
            except grpc.RpcError as error:
                return error.code().name

        assert export(protobuf([Span("large", {"text": "x" * 6_000_000})])) == b""
        assert export(protobuf([Span("zipped")]), compression=grpc.Compression.Gzip) == b""
        assert export(protobuf([Span("unwelcome")]), token="wrong") == "UNAUTHENTICATED"
        assert export(b"\xff\xff") == "INVALID_ARGUMENT"
        assert export(bytes(2**26 + 1), compression=grpc.Compression.Gzip) == "RESOURCE_EXHAUSTED"
        partial = ExportTraceServiceResponse.FromString(export(protobuf([Span(id="00" * 8)]))).partial_success
        assert export(b"", "/opentelemetry.proto.collector.logs.v1.LogsService/Export") == b""

    assert partial.rejected_spans == 1
    assert {run["name"] for run in site.runs()} == {"large", "zipped"}
    assert site.api("/setup")["not_stored"] == {"logs": 1}
    assert "UNAUTHENTICATED" in {refusal["answer"] for refusal in site.refusals()}
