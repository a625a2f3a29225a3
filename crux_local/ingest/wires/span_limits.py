"""Applies the limits on one span, and on the number of things in a request, in the same words on every wire."""

from msgspec import Raw

from crux_local import limits
from crux_local.ingest.wires.common import BadRequest, BadSpan
from crux_local.limits import MIB
from crux_local.runs.spans import SpanDetail, WithheldValue
from crux_local.runs.vocabulary import LISTING

_COUNTS = {
    "attributes": limits.SPAN_ATTRIBUTES,
    "events": limits.SPAN_EVENTS,
    "links": limits.SPAN_LINKS,
    "values": limits.SPAN_VALUES,
}
# Anything that is counted takes at least two bytes on any wire, so a span of this size is within every limit.
SURELY_WITHIN_BYTES = 2 * min(_COUNTS.values())
# An OTLP span that is too large is kept without its attributes that are longer than this.
LONG_ATTRIBUTE_BYTES = 4096
LONGEST_KEY = 256
# An event or a link is several objects, however few bytes asked for it.
_EVENT_WEIGHT = 32
_EXPORT_PREFIX = "crux.local."


class TooLarge(BadSpan):
    """The span might be within the limits without its long attributes."""


def check_size(size: int, limit: int = limits.SPAN_BYTES) -> None:
    if size > limit:
        raise TooLarge(f"it is larger than the limit of {limit // MIB} MiB")


def check_count(what: str, count: int) -> None:
    if count > _COUNTS[what]:
        error = TooLarge if what == "values" else BadSpan
        raise error(f"it has more than the limit of {_COUNTS[what]:,} {what}")


def check_json(json: Raw | bytes, most_values: int = limits.SPAN_VALUES) -> None:
    """Raises `TooLarge` unless this JSON can be parsed in bounded memory."""
    if len(json) > SURELY_WITHIN_BYTES:
        check_size(len(json))
        if limits.has_too_many_values(memoryview(json), most_values):
            raise TooLarge(f"it has more than the limit of {most_values:,} JSON values")


def weigh(detail: SpanDetail, size: int) -> int:
    """The weight of a report that came as `size` bytes. Raises `BadSpan` if it has too many of something."""
    if size <= SURELY_WITHIN_BYTES and detail.events is None and detail.links is None:
        return size
    events = detail.events or ()
    links = detail.links or ()
    if size > SURELY_WITHIN_BYTES:
        check_count("events", len(events))
        check_count("links", len(links))
        check_count("attributes", sum(len(each.attributes) for each in (detail, *events, *links)))
        _check_listing(detail)
    return size + _EVENT_WEIGHT * (len(events) + len(links))


def _check_listing(detail: SpanDetail) -> None:
    """A tool list is held to the limit here, as the process's own lists come by no wire and have their own limits."""
    listing = detail.attributes.get(LISTING)
    if isinstance(listing, str) and limits.has_too_many_values(listing):
        del detail.attributes[LISTING]
        detail.withheld = (detail.withheld or {}) | {LISTING: WithheldValue("too_large", f"string({len(listing)})")}


def left_out(sizes: dict[str, int], why: TooLarge) -> dict[str, WithheldValue]:
    """What is kept of the long attributes of a span that is too large, given their sizes by key."""
    # Without what `crux export` wrote into it, an exported span would be read as a different one.
    if not sizes or any(key.startswith(_EXPORT_PREFIX) for key in sizes):
        raise why
    return {key: WithheldValue("too_large", f"bytes({size})") for key, size in sizes.items()}


def check_request_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise BadRequest(f"the request has more than the limit of {limit:,} {what}")


def check_repeated_resources(size: int) -> None:
    """Each scope gets its own copy of its resource. `size` is that of all the copies in a request."""
    if size > limits.REQUEST_BYTES:
        limit = limits.REQUEST_BYTES // MIB
        raise BadRequest(f"the resources, counted once for each of their scopes, pass the limit of {limit} MiB")
