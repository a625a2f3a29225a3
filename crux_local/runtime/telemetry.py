"""Export to Crux Local, for an application that has no OpenTelemetry set-up of its own."""

from typing import TYPE_CHECKING

from opentelemetry import trace

from crux_local.errors import CruxError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# These bound how stale a page can be, and how long a receiver that is down can hold up the exit.
_BATCH_MILLIS = 200
_TIMEOUT_SECS = 1


def export_to_crux_local(
    url: str = "http://127.0.0.1:4400", *, service_name: str | None = None, token: str | None = None
) -> "TracerProvider":
    """Send the global provider's spans to Crux Local, making that provider if there is none. Call it once.

    A background thread sends them, so a slow or absent receiver never delays a call.
    """
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        provider = TracerProvider(resource=Resource.create({"service.name": service_name} if service_name else {}))
        trace.set_tracer_provider(provider)
    if not isinstance(provider, TracerProvider):
        raise CruxError(f"the global tracer provider is not the SDK's: add an OTLP exporter for {url} to it")
    exporter = OTLPSpanExporter(
        endpoint=url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces",
        headers={"Authorization": f"Bearer {token}"} if token else None,
        timeout=_TIMEOUT_SECS,
    )
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_BATCH_MILLIS))
    return provider
