"""What in a report is captured text, and the report without it."""

from typing import Any, TypeVar

from msgspec.structs import replace

from crux_local.privacy.attributes import is_kept_by_default
from crux_local.privacy.keys import rule_for
from crux_local.privacy.shapes import LONGEST_SHAPE, shape
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs import vocabulary
from crux_local.runs.call_values import parsed_if_json
from crux_local.runs.spans import STATUS_MESSAGE, Event, Fact, Link, Span, SpanDetail

EventOrLink = TypeVar("EventOrLink", Event, Link)


def span_reason_needs_capture(attributes: dict[str, Any]) -> bool:
    """A policy's reason is written before any call. What a hook or a person says about a call may quote it."""
    if attributes.get(vocabulary.REASON_IS_AUTHORED) is True:
        return False
    if attributes.get("crux.phase") in ("approved", "denied"):
        return True
    # Our runtime sends a hook's reason only while it captures payloads.
    return "payloads" in str(attributes.get(vocabulary.CAPTURE))


def event_reason_needs_capture(event: Event) -> bool:
    """Crux reports a policy's decision as an event. Its other events with a reason are a person's answers."""
    return event.attributes.get("crux.artifact.kind") != "security.report"


def set_reason_apart(fact: Fact) -> None:
    """Moves the reason out of the details, from which headlines and exports are made."""
    if fact.details and "reason" in fact.details:
        fact.captured_reason = fact.details.pop("reason")


def without_captured(detail: SpanDetail) -> SpanDetail:
    """A copy in which each captured value is withheld."""
    attributes, withheld = _withholding(detail.attributes, detail.withheld, detail.captured)
    resource, resource_withheld = _withholding(detail.origin.resource, detail.origin.withheld, detail.origin.captured)
    origin = replace(detail.origin, resource=resource, withheld=resource_withheld, captured=())
    return replace(
        detail,
        origin=origin,
        attributes=attributes,
        message="",
        events=[_part_without_captured(event) for event in detail.events or ()] or None,
        links=[_part_without_captured(link) for link in detail.links or ()] or None,
        withheld=withheld,
        captured=(),
    )


def _part_without_captured(part: EventOrLink) -> EventOrLink:
    attributes, withheld = _withholding(part.attributes, part.withheld, part.captured)
    return replace(part, attributes=attributes, withheld=withheld, captured=())


def _withheld(key: str, attributes: dict[str, Any]) -> WithheldValue:
    kept_shape = shape(parsed_if_json(attributes[key]))[:LONGEST_SHAPE] if key in attributes else None
    return WithheldValue("error" if rule_for(key) == "error" else "payload", kept_shape)


def _withholding(
    attributes: dict[str, Any], withheld: dict[str, WithheldValue] | None, captured: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, WithheldValue] | None]:
    if not captured:
        return attributes, withheld
    more = {key: _withheld(key, attributes) for key in captured}
    return {key: value for key, value in attributes.items() if key not in more}, (withheld or {}) | more


def mark_format_1(span: Span, detail: SpanDetail) -> None:
    """Marks what a report from database format 1 holds beyond today's default, since that format had no marks."""
    needs_capture = span_reason_needs_capture(detail.attributes)
    for fact in span.facts or ():
        if needs_capture and fact.at is None:
            set_reason_apart(fact)

    marked = _beyond_default(detail.attributes, reason_needs_capture=needs_capture)
    detail.captured = (*marked, STATUS_MESSAGE) if detail.message else marked
    for event in detail.events or ():
        event.captured = _beyond_default(event.attributes, reason_needs_capture=event_reason_needs_capture(event))
    for link in detail.links or ():
        link.captured = _beyond_default(link.attributes, reason_needs_capture=True)
    detail.origin.captured = _beyond_default(detail.origin.resource, reason_needs_capture=True)


def _beyond_default(attributes: dict[str, Any], *, reason_needs_capture: bool) -> tuple[str, ...]:
    return tuple(
        key
        for key, value in attributes.items()
        if (reason_needs_capture if key == vocabulary.REASON else not is_kept_by_default(key, value))
    )
