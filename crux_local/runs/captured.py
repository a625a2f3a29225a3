"""Tells which values of a report are there only because of capture, and removes them to share or prune a run."""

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
    attributes, withheld = _withhold_captured(detail.attributes, detail.withheld, detail.captured)
    resource, resource_withheld = _withhold_captured(
        detail.origin.resource, detail.origin.withheld, detail.origin.captured
    )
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
    attributes, withheld = _withhold_captured(part.attributes, part.withheld, part.captured)
    return replace(part, attributes=attributes, withheld=withheld, captured=())


def _describe_removed(key: str, attributes: dict[str, Any]) -> WithheldValue:
    kept_shape = shape(parsed_if_json(attributes[key]))[:LONGEST_SHAPE] if key in attributes else None
    return WithheldValue("removed_error" if rule_for(key) == "error" else "removed_payload", kept_shape)


def _withhold_captured(
    attributes: dict[str, Any], withheld: dict[str, WithheldValue] | None, captured: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, WithheldValue] | None]:
    if not captured:
        return attributes, withheld
    removed = {key: _describe_removed(key, attributes) for key in captured}
    return {key: value for key, value in attributes.items() if key not in removed}, (withheld or {}) | removed


def mark_format_1(span: Span, detail: SpanDetail) -> None:
    """Database format 1 did not mark captured values, so this marks every value that is not kept by default today."""
    needs_capture = span_reason_needs_capture(detail.attributes)
    for fact in span.facts or ():
        if needs_capture and fact.at is None:
            set_reason_apart(fact)

    marked = _find_captured_keys(detail.attributes, reason_needs_capture=needs_capture)
    detail.captured = (*marked, STATUS_MESSAGE) if detail.message else marked
    for event in detail.events or ():
        event.captured = _find_captured_keys(event.attributes, reason_needs_capture=event_reason_needs_capture(event))
    for link in detail.links or ():
        link.captured = _find_captured_keys(link.attributes, reason_needs_capture=True)
    detail.origin.captured = _find_captured_keys(detail.origin.resource, reason_needs_capture=True)


def _find_captured_keys(attributes: dict[str, Any], *, reason_needs_capture: bool) -> tuple[str, ...]:
    def is_captured(key: str) -> bool:
        if key == vocabulary.REASON:
            return reason_needs_capture
        return not is_kept_by_default(key, attributes[key])

    return tuple(filter(is_captured, attributes))
