"""A gateway may run for days, so each connection attempt and each call is a run of its own."""

from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.trace import TracerProvider

from crux_local.privacy.capture import Capture
from crux_local.runtime.tracing import Run


@dataclass(frozen=True)
class Runs:
    provider: TracerProvider
    capture: Capture

    def start(
        self, name: str, started: int | None = None, client: str | None = None, parent: Context | None = None
    ) -> Run:
        attributes = {"crux.gateway.client": client} if client else None
        return Run(name, self.provider, self.capture, attributes, started, parent)
