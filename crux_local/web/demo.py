"""Sends the sample runs through the real pipeline, as if the last of them had just ended."""

import re
import time

from crux_local.ingest.pipeline import Pipeline
from crux_local.web.assets import SAMPLE_RUNS

DEMO_LOCK = SAMPLE_RUNS / "crux.lock"
_TIME = re.compile(rb'(UnixNano": ?"?)([0-9]{19})')
_LAST_ENDED = 90 * 10**9


def load_demo(pipeline: Pipeline) -> None:
    bodies = [path.read_bytes() for path in sorted(SAMPLE_RUNS.glob("*.json"))]
    latest = max(int(at) for body in bodies for _, at in _TIME.findall(body))
    offset = time.time_ns() - _LAST_ENDED - latest
    moved = (_TIME.sub(lambda match: b"%s%d" % (match[1], int(match[2]) + offset), body) for body in bodies)
    for stored in [pipeline.traces(body, "json") for body in moved]:
        stored.result()
