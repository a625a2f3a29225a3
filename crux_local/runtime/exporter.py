"""An OTLP exporter for a receiver that is often not running."""

import logging
from collections.abc import Sequence
from contextvars import ContextVar
from urllib.parse import urlsplit

import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from crux_local.privacy.secrets import safe_url

logger = logging.getLogger(__name__)

# Bounds how long a receiver that is down can hold up the exit.
_TIMEOUT_SECS = 1

# The SDK logs every failed batch. Its logger is shared with the application's exporters, which keep their say.
_exporting = ContextVar("exporting", default=False)
logging.getLogger(OTLPSpanExporter.__module__).addFilter(lambda _: not _exporting.get())


class LocalExporter(OTLPSpanExporter):
    """Warns once for each outage."""

    def __init__(self, url: str, token: str | None):
        self._url, self._is_failing = url.rstrip("/").removesuffix("/v1/traces"), False
        session = requests.Session()
        # A proxy from the environment cannot reach this machine, and would see the spans.
        session.trust_env = urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1")
        headers = {"Authorization": f"Bearer {token}"} if token else None
        super().__init__(f"{self._url}/v1/traces", headers=headers, timeout=_TIMEOUT_SECS, session=session)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        before = _exporting.set(True)
        try:
            result = super().export(spans)
        finally:
            _exporting.reset(before)
        was_failing, self._is_failing = self._is_failing, result is SpanExportResult.FAILURE
        if self._is_failing and not was_failing:
            advice = "Start `crux local`, or check url and token."
            logger.warning("Crux Local at %s is not taking spans, so they are dropped. %s", safe_url(self._url), advice)
        return result
