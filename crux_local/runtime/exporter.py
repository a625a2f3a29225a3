"""Exports spans to Crux Local, for an application that has no OpenTelemetry set-up of its own."""

import logging
import os
from collections.abc import Sequence
from contextvars import ContextVar
from urllib.parse import urlsplit

import requests
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.util.re import parse_env_headers

from crux_local.errors import CruxError
from crux_local.privacy.secrets import safe_url
from crux_local.runtime.transports import LOOPBACK_HOSTS

logger = logging.getLogger(__name__)

# This bounds how far a page can be behind the application.
_BATCH_MILLIS = 200
# This bounds how long a receiver that is down can hold up the application's exit.
_TIMEOUT_SECS = 1

# OpenTelemetry logs every failed batch. The application's own exporters share that logger, so only ours is silenced.
_is_exporting = ContextVar("is_exporting", default=False)
logging.getLogger(OTLPSpanExporter.__module__).addFilter(lambda _: not _is_exporting.get())


def export_to_crux_local(
    url: str = "http://127.0.0.1:4400", *, service_name: str | None = None, token: str | None = None
) -> TracerProvider:
    """Sends the global provider's spans to Crux Local, and makes that provider if there is none. Call it once.

    A background thread sends them, so a slow or absent receiver never delays a call.
    """
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        provider = TracerProvider(resource=Resource.create({"service.name": service_name} if service_name else {}))
        trace.set_tracer_provider(provider)
    if not isinstance(provider, TracerProvider):
        raise CruxError(f"the global tracer provider is not the SDK's: add an OTLP exporter for {url} to it")
    provider.add_span_processor(BatchSpanProcessor(LocalExporter(url, token), schedule_delay_millis=_BATCH_MILLIS))
    return provider


class LocalExporter(OTLPSpanExporter):
    """An OTLP exporter for a receiver that is often not running. It warns once for each outage."""

    def __init__(self, url: str, token: str | None):
        self._url = url.rstrip("/").removesuffix("/v1/traces")
        self._is_failing = False
        session = requests.Session()
        # A proxy from the environment cannot reach this machine, and would see the spans.
        session.trust_env = urlsplit(url).hostname not in LOOPBACK_HOSTS
        headers = {"Authorization": f"Bearer {token}"} if token else None
        foreign_names = _names_of_foreign_headers(url)

        def with_only_our_headers(request: requests.PreparedRequest) -> requests.PreparedRequest:
            for name in foreign_names:
                request.headers.pop(name, None)
            request.headers.update(headers or {})
            return request

        # The SDK adds the headers from the environment to those that it is given, so they are taken out at the last.
        if foreign_names:
            session.auth = with_only_our_headers
        super().__init__(f"{self._url}/v1/traces", headers=headers, timeout=_TIMEOUT_SECS, session=session)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        before = _is_exporting.set(True)
        try:
            result = super().export(spans)
        finally:
            _is_exporting.reset(before)
        has_failed = result is SpanExportResult.FAILURE
        if has_failed and not self._is_failing:
            advice = "Start `crux local`, or check url and token."
            logger.warning("Crux Local at %s is not taking spans, so they are dropped. %s", safe_url(self._url), advice)
        self._is_failing = has_failed
        return result


def _names_of_foreign_headers(url: str) -> list[str]:
    """The OTLP headers in the environment, if its endpoint is another receiver. They often hold a vendor's key."""
    endpoint = _otlp_setting("ENDPOINT")
    if not endpoint or _receiver_at(endpoint) == _receiver_at(url):
        return []
    return list(parse_env_headers(_otlp_setting("HEADERS"), liberal=True))


def _otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _receiver_at(url: str) -> str | None:
    """Crux Local listens on several ports, so it is known by its host alone."""
    host = urlsplit(url).hostname
    return "localhost" if host in LOOPBACK_HOSTS else host
