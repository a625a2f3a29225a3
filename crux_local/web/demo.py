"""Sends the sample runs through the real pipeline, as if the last of them had just ended."""

import re
import time
from functools import partial

from crux_local.ingest.formats import otlp_json
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import NO_CAPTURE, parse_capture
from crux_local.web import SAMPLE_RUNS

DEMO_LOCK = SAMPLE_RUNS / "crux.lock"
_TIME = re.compile(rb'(UnixNano": ?"?)([0-9]{19})')
_LAST_ENDED = 90 * 10**9


def load_demo(pipeline: Pipeline) -> None:
    bodies = {path.name: path.read_bytes() for path in sorted(SAMPLE_RUNS.glob("*.json"))}
    latest = max(int(at) for body in bodies.values() for _, at in _TIME.findall(body))
    offset = time.time_ns() - _LAST_ENDED - latest
    storing = []
    for name, body in bodies.items():
        moved = _TIME.sub(lambda match: b"%s%d" % (match[1], int(match[2]) + offset), body)
        # One story shows what capture gives. The others show what is kept without it.
        capture = parse_capture("errors,payloads") if "captured" in name else NO_CAPTURE
        storing.append(pipeline.reports(partial(otlp_json.decode, moved), len(moved), also=capture))
    for stored in storing:
        stored.result()
