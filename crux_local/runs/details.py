"""Folds the attributes and events of a span's several reports into one."""

from crux_local.runs.spans import Detail, Event, Span

# These tell one of Crux's events from another of the same name, on either wire.
_MARKS = (
    "crux.definition.id",
    "crux.artifact.kind",
    "crux.resultKind",
    "crux.policyId",
    "crux.serverId",
    "crux.edge.from",
    "crux.edge.to",
)


def _identity(event: Event) -> tuple[str, ...]:
    return (event.name, *(str(event.attributes.get(key)) for key in _MARKS))


def merged_detail(reports: list[tuple[Span, Detail]]) -> Detail:
    reports = sorted(reports, key=lambda report: (report[0].wire == "otlp", report[0].end or 0))
    merged = Detail(reports[-1][1].origin, {})
    by_wire: dict[str, list[Event]] = {}
    for span, detail in reports:
        merged.attributes |= detail.attributes
        merged.withheld = (merged.withheld or {}) | (detail.withheld or {}) or None
        merged.captured += detail.captured
        merged.kind, merged.message = detail.kind or merged.kind, detail.message or merged.message
        merged.links = detail.links or merged.links
        by_wire.setdefault(span.wire, []).extend(detail.events or ())

    # Records say the most; another wire adds only the kinds of event that those before it lacked.
    events: list[Event] = []
    for wire_events in by_wire.values():
        known = set(map(_identity, events))
        events += [event for event in wire_events if _identity(event) not in known]
    if any(key.startswith("crux.") for key in merged.attributes):
        # Crux reports one error twice, the second time more fully.
        fullest = max((e for e in events if e.name == "exception"), key=lambda e: len(e.attributes), default=None)
        events = [event for event in events if event.name != "exception" or event is fullest]
    merged.events = sorted(events, key=lambda event: event.at) or None
    return merged
