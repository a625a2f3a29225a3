"""Sends the sample runs through the real pipeline, as if the last of them had just ended."""

import re
import time
from functools import partial

from crux_local.ingest.formats import otlp_json
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import NO_CAPTURE, parse_capture
from crux_local.web import SAMPLE_RUNS

DEMO_LOCK = SAMPLE_RUNS / "crux.lock"
_TIMESTAMP = re.compile(rb'(UnixNano": ?"?)([0-9]{19})')
_AGE_OF_LATEST_NS = 90 * 10**9


def load_demo(pipeline: Pipeline) -> None:
    bodies = {path.name: path.read_bytes() for path in sorted(SAMPLE_RUNS.glob("*.json"))}
    latest = max(int(at) for body in bodies.values() for _, at in _TIMESTAMP.findall(body))
    offset = time.time_ns() - _AGE_OF_LATEST_NS - latest
    writes = []
    for name, body in bodies.items():
        shifted = _TIMESTAMP.sub(lambda match: b"%s%d" % (match[1], int(match[2]) + offset), body)
        # One file shows what capture gives. The others show what is kept without it.
        capture = parse_capture("errors,payloads") if "captured" in name else NO_CAPTURE
        writes.append(pipeline.reports(partial(otlp_json.decode, shifted), len(shifted), also=capture))
    for write in writes:
        write.result()
