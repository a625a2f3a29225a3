"""A run to hand to someone else: without whatever `--capture` kept."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from crux_local.privacy.attributes import Redactor
from crux_local.privacy.capture import NO_CAPTURE
from crux_local.runs.spans import Withheld
from crux_local.views.reader import Reader
from crux_local.views.run_detail import OpenSpan, RunDetail, WithheldView, open_spans, run_detail, withheld_views

SHARED_SPANS = 1000


class SharedRun(Struct):
    run: RunDetail
    spans: list[OpenSpan]


def _redacted(span: OpenSpan, redactor: Redactor) -> OpenSpan:
    def again(given: dict[str, Any], withheld: list[WithheldView]) -> tuple[dict[str, Any], list[WithheldView]]:
        kept, more = redactor.attributes(given)
        return kept, withheld + withheld_views({key: Withheld(*why) for key, why in (more or {}).items()})

    span = replace(span, message="")
    span.attributes, span.withheld = again(span.attributes, span.withheld)
    span.resource, span.resource_withheld = again(span.resource, span.resource_withheld)
    for event in span.events:
        event.attributes, event.withheld = again(event.attributes, event.withheld)
    return span


def shared_run(reader: Reader, run_id: str) -> SharedRun:
    """Of a larger run, the thousand spans around the one that the verdict names."""
    run, redactor = run_detail(reader, run_id, window=SHARED_SPANS), Redactor(NO_CAPTURE)
    run.selected = _redacted(run.selected, redactor)
    run.verdict.captured_reason = None
    return SharedRun(
        run, [_redacted(each, redactor) for each in open_spans(reader, run_id, [s.key for s in run.spans])]
    )
