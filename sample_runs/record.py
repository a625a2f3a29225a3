"""Records the sample runs that `crux local --demo` shows: `python -m sample_runs.record [FOLDER]`.

The real runtime talks to real servers. Only the model is scripted, and only the clock is moved.
Each file is one story, as an OTLP JSON request.
"""

import asyncio
import base64
import json
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

sys.path.insert(0, str(Path(__file__).parents[1]))

from crux_local.project.lock import LOCK_NAME, Lock, to_locked_tools
from sample_runs.company import company
from sample_runs.servers import TOOLS
from sample_runs.stories import Scene, day

_MINUTE = 60 * 10**9
# The SDK traces the servers that run in this process too.
_OUR_SCOPES = ("crux_local.runtime", "sample_runs")


def _spans_in(request: ExportTraceServiceRequest):
    return (span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans)


def _moves(spans: Sequence[ReadableSpan], start: int) -> dict[int, int]:
    """How far to move each trace of a scene. Its second run comes minutes later, when a person has answered."""
    began: dict[int, int] = {}
    for span in sorted(spans, key=lambda span: span.start_time):
        began.setdefault(span.context.trace_id, span.start_time)
    return {trace_id: start + turn * 7 * _MINUTE - at for turn, (trace_id, at) in enumerate(began.items())}


def _as_otlp_json(spans: Sequence[ReadableSpan], moves: dict[int, int]) -> str:
    request = encode_spans(spans)
    for span in _spans_in(request):
        move = moves[int.from_bytes(span.trace_id)]
        span.start_time_unix_nano += move
        span.end_time_unix_nano += move
        span.ClearField("flags")
    document = MessageToDict(request, use_integers_for_enums=True)
    for scope in document["resourceSpans"][0]["scopeSpans"]:
        for span in scope["spans"]:
            for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
                span[key] = base64.b64decode(span[key]).hex()
    # A span a line, so that a diff can be read.
    return json.dumps(document, separators=(",", ":")).replace('{"traceId"', '\n{"traceId"') + "\n"


async def record(scenes: Iterable[Scene], folder: Path) -> None:
    exporter, provider = InMemorySpanExporter(), TracerProvider(resource=Resource({"service.name": "acme-agents"}))
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    now, stories, moves = time.time_ns(), defaultdict(list), {}
    async with company() as acme:
        for scene in scenes:
            await scene.play(acme)
            spans = [span for span in exporter.get_finished_spans() if span.instrumentation_scope.name in _OUR_SCOPES]
            exporter.clear()
            stories[scene.story] += spans
            moves |= _moves(spans, now - int(scene.hours_ago * 60 * _MINUTE))
    for story, spans in stories.items():
        (folder / f"{story}.json").write_text(_as_otlp_json(spans, moves))


def lock_first_releases(folder: Path) -> None:
    """The lock as it was when the day began."""
    listed = {
        server: [tool.model_dump(by_alias=True, exclude_none=True) for tool in tools_of(1)]
        for server, tools_of in TOOLS.items()
    }
    Lock({server: to_locked_tools(tools) for server, tools in listed.items()}).write(folder / LOCK_NAME)


if __name__ == "__main__":
    random.seed(7)
    with tempfile.TemporaryDirectory() as state:
        os.environ["CRUX_STATE_DIR"] = state  # a throwaway key for digests, and a throwaway ledger
        folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
        asyncio.run(record(day(), folder))
        lock_first_releases(folder)
