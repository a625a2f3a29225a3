"""Apps on the real runtime and real child servers, whose spans go through the pipeline as OTLP."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from crux_local.runtime import mcp_source, prompt
from tests.support.local import local, new_local
from tests.support.mock_server import tool
from tests.support.servers import Mock

__all__ = ["local", "new_local"]


class Delivering(SpanExporter):
    def __init__(self, local):
        self.local = local

    def export(self, spans):
        self.local.post(encode_spans(spans).SerializeToString(), "protobuf")
        return SpanExportResult.SUCCESS


@pytest.fixture
def provider(local):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(Delivering(local)))
    return provider


@pytest.fixture
def tracer(provider):
    return provider.get_tracer("app")


@pytest.fixture
def crm(tmp_path):
    return Mock(tmp_path, tools=[tool("search"), tool("update")])


@pytest.fixture
def support(crm, provider):
    """Makes a prompt over `crm`, with these policies and middleware."""

    def make(*middleware, **options):
        source = mcp_source(id="crm", transport=crm.transport())
        return prompt(id="support", use=[source], middleware=middleware, tracer_provider=provider, **options)

    return make
