"""Keeps the runtime's spans in memory."""

import json

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Recorded:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    @property
    def spans(self):
        return sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time)

    @property
    def roots(self):
        return [span for span in self.spans if "crux.run.root_primitive" in span.attributes]

    def of(self, primitive):
        return [span for span in self.spans if span.attributes.get("crux.primitive.name") == primitive]

    def values(self, primitive, key):
        return [span.attributes.get(key) for span in self.of(primitive)]

    def diagnoses(self, primitive):
        return [json.loads(text) for text in self.values(primitive, "crux.diagnosis") if text]

    @property
    def text(self):
        """Everything that would leave the process."""
        return "".join(span.to_json() for span in self.spans)
