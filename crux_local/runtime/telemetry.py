"""Export to Crux Local, for an application that has no OpenTelemetry set-up of its own."""

from typing import TYPE_CHECKING

from opentelemetry import trace

from crux_local.errors import CruxError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# Bounds how stale a page can be.
_BATCH_MILLIS = 200


def export_to_crux_local(
    url: str = "http://127.0.0.1:4400", *, service_name: str | None = None, token: str | None = None
) -> "TracerProvider":
    """Send the global provider's spans to Crux Local, making that provider if there is none. Call it once.

    A background thread sends them, so a slow or absent receiver never delays a call.
    """
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from crux_local.runtime.exporter import LocalExporter

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        provider = TracerProvider(resource=Resource.create({"service.name": service_name} if service_name else {}))
        trace.set_tracer_provider(provider)
    if not isinstance(provider, TracerProvider):
        raise CruxError(f"the global tracer provider is not the SDK's: add an OTLP exporter for {url} to it")
    provider.add_span_processor(BatchSpanProcessor(LocalExporter(url, token), schedule_delay_millis=_BATCH_MILLIS))
    return provider
