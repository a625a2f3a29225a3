"""Sets up the instrumentation that is being recorded, and connects a client to each of its targets."""

import asyncio
import json
import os
import sys

INSTRUMENTATION = os.environ["INSTRUMENTATION"]


def start_tracing(is_server=False):
    sys.addaudithook(stay_on_loopback)
    if INSTRUMENTATION == "logfire" or (INSTRUMENTATION == "pydantic-ai" and not is_server):
        import logfire

        logfire.configure(send_to_logfire=False, console=False)
        if INSTRUMENTATION == "logfire":
            logfire.instrument_mcp()
        else:
            logfire.instrument_pydantic_ai()
        return

    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    if INSTRUMENTATION == "traceloop":
        from opentelemetry.instrumentation.mcp import McpInstrumentor

        McpInstrumentor().instrument()


def use_each_target(use):
    for target in json.loads(os.environ["TARGETS"]):
        try:
            asyncio.run(use(target))
        except (Exception, asyncio.CancelledError):
            if os.environ["SCENE"] != "failed-connects":
                raise


def stay_on_loopback(event, arguments):
    """Stops a library that would upload something in spite of the settings that forbid it."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"A recording may not reach {host}")
