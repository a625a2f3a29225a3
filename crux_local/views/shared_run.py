"""A run to hand to someone else: without whatever was captured."""

from msgspec import Struct

from crux_local.views.reader import Reader
from crux_local.views.run_detail import OpenSpan, RunDetail, open_spans, run_detail

SHARED_SPANS = 1000


class SharedRun(Struct):
    run: RunDetail
    spans: list[OpenSpan]


def shared_run(reader: Reader, run_id: str) -> SharedRun:
    """Of a larger run, the thousand spans around the one that the verdict names."""
    run = run_detail(reader, run_id, window=SHARED_SPANS, as_excerpt=True, with_captured=False)
    return SharedRun(run, open_spans(reader, run_id, [span.key for span in run.spans], with_captured=False))
