"""Decodes the body of a JSON request, without building more than the limits allow."""

import re
import time
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar
from zlib import crc32

import msgspec
from msgspec import Raw

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.limits import MIB, REJECTED_SPANS, TooDeep
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.spans import Span, SpanDetail, SpanFormat, SpanStatus
from crux_local.runs.vocabulary import LISTING
from crux_local.surrogates import replace_lone_surrogates

# What the wire formats share: ids, times and errors.

_LATEST_TIME = 2**63 - 1


class BadRequest(CruxError):
    """The whole body is unusable."""


class BadSpan(CruxError):
    """One span is unusable. The rest of its batch is kept."""


class Receipt:
    """What could not be kept of a request."""

    def __init__(self) -> None:
        self.spans = 0
        self.rejected: Counter[str] = Counter()

    def reject(self, why: object, spans: int = 1) -> None:
        reason = str(why)[:200]
        self.rejected[reason if len(self.rejected) < 5 or reason in self.rejected else "other faults"] += spans
        if self.rejected.total() > REJECTED_SPANS:
            # Millions of them fit in one request, and would hold up every other sender.
            raise BadRequest(f"more than the limit of {REJECTED_SPANS:,} spans are unusable: {self.message()}")

    def message(self) -> str:
        return "; ".join(f"{count} rejected: {why}" for why, count in self.rejected.most_common())


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """A fault that would cost one span costs the request, where it is in something that all of them need."""
    try:
        yield
    except (BadSpan, TooDeep) as error:
        raise BadRequest(f"{what} is unusable: {error}") from None


def checked_time(nanoseconds: float) -> int:
    if not 0 <= nanoseconds <= _LATEST_TIME:
        raise BadSpan("a time is out of range")
    return int(nanoseconds)


def new_span(
    trace_id: str,
    span_id: str,
    parent_id: str | None,
    name: str,
    start: int,
    end: int,
    status: SpanStatus,
    wire: SpanFormat = "otlp",
) -> Span:
    if not 0 < start <= end <= _LATEST_TIME:
        start = checked_time(start) or checked_time(end) or time.time_ns()
        end = max(start, checked_time(end))
    return Span(trace_id, span_id, parent_id, name, start, end, status, wire=wire)


def own_key(span: Span) -> str:
    """For a span with no Crux id. Span ids need only be unique within a trace, and a run can hold several."""
    return f"{span.span_id}-{crc32(span.trace_id.encode()):x}"


# Applies the limits on one span, and on the number of things in a request, in the same words on every wire.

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


T = TypeVar("T")

# An array's key (None for a body that is itself the array), what its items are called, and their limit.
ArrayLimit = tuple[str | None, str, int]


def json_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return str(TooDeep())
    # msgspec names places and types. It quotes a value only in these two messages.
    return re.sub(r"(Invalid (?:enum )?value) .*?(?= - at |$)", r"\1", str(error), flags=re.DOTALL)


def decode_json(body: bytes, kind: type[T], what: str) -> T:
    json = memoryview(replace_lone_surrogates(body, rb"\ufffd"))
    if body.startswith(BOM_UTF8):
        json = json[len(BOM_UTF8) :]
    try:
        return msgspec.json.decode(json, type=kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not {what}: {json_error(error)}") from None


def counted_array(check: Callable[[int], None], fields: Sequence[Any] = ()) -> Any:
    """A type to decode an array of objects with, which calls `check` with their number so far after each.

    msgspec checks the length of an array only once it has built all of it. These items keep nothing but `fields`, and
    `check` can raise as soon as there are too many.
    """
    numbers = count(1)
    item: Any = msgspec.defstruct("Item", fields, namespace={"__post_init__": lambda _item: check(next(numbers))})
    return list[item] | None


def check_array_lengths(body: bytes, what: str, path: Sequence[ArrayLimit]) -> None:
    """Refuses a body with too many items in the arrays along a path, which goes from the outermost inwards."""
    lowest_limit = min(limit for _, _, limit in path)
    if len(body) <= 2 * lowest_limit or body.count(b",") < lowest_limit:
        return
    fields: list[Any] = []
    for key, items, limit in reversed(path):
        array = counted_array(partial(check_request_count, items, limit=limit), fields)
        fields = [(key, array, None)]
    decode_json(body, msgspec.defstruct("Body", fields) if key else array, what)
