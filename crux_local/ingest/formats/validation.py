"""What makes a request or a span unusable, in the same words for every format: the errors, the limits and the times.

The limits are checked before a thing is built, since two bytes of a request can ask for an object of a hundred.
"""

import re
import time
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.limits import MIB, REJECTED_SPANS, TooDeep
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.spans import SpanDetail
from crux_local.runs.vocabulary import LISTING
from crux_local.surrogates import replace_lone_surrogates

T = TypeVar("T")

_SPAN_LIMITS = {
    "attributes": limits.SPAN_ATTRIBUTES,
    "events": limits.SPAN_EVENTS,
    "links": limits.SPAN_LINKS,
    "values": limits.SPAN_VALUES,
}
# Anything that is counted takes at least two bytes in any format, so a span of this size is within every limit.
SMALL_SPAN_BYTES = 2 * min(_SPAN_LIMITS.values())
# An event or a link is several objects, however few bytes asked for it.
_EVENT_WEIGHT = 32
# This is the largest integer that SQLite stores.
_LATEST_TIME = 2**63 - 1
_MOST_REASONS = 5
_LONGEST_REASON = 200


class BadRequest(CruxError):
    """The whole body is unusable."""


class BadSpan(CruxError):
    """One span is unusable. The rest of its request is kept."""


class SpanTooLarge(BadSpan):
    """The span might be within the limits without its long attributes."""


# All that decoding one span or record from JSON can raise.
JSON_SPAN_ERRORS = (BadSpan, TooDeep, ValueError, RecursionError)


class Receipt:
    """How many spans of a request were accepted, and how many were rejected for each reason."""

    def __init__(self) -> None:
        self.spans = 0
        self.rejected: Counter[str] = Counter()

    def reject(self, why: object, spans: int = 1) -> None:
        reason = str(why)[:_LONGEST_REASON]
        if len(self.rejected) >= _MOST_REASONS and reason not in self.rejected:
            reason = "other faults"
        self.rejected[reason] += spans
        if self.rejected.total() > REJECTED_SPANS:
            # Millions of unusable spans fit in one request, and would hold up every other sender.
            raise BadRequest(f"more than the limit of {REJECTED_SPANS:,} spans are unusable: {self.message()}")

    def message(self) -> str:
        return "; ".join(f"{count} rejected: {why}" for why, count in self.rejected.most_common())


@contextmanager
def as_bad_request(what: str) -> Iterator[None]:
    """Turns an error that would cost one span into one that costs the request, for a request that has no spans."""
    try:
        yield
    except (BadSpan, TooDeep) as error:
        raise BadRequest(f"{what} is unusable: {error}") from None


def checked_time(nanoseconds: float) -> int:
    if not 0 <= nanoseconds <= _LATEST_TIME:
        raise BadSpan("a time is out of range")
    return int(nanoseconds)


def checked_start_and_end(start: int, end: int) -> tuple[int, int]:
    """A span with no start is taken to start at its end, or else now. It never ends before it starts."""
    if 0 < start <= end <= _LATEST_TIME:
        return start, end
    start = checked_time(start) or checked_time(end) or time.time_ns()
    return start, max(start, checked_time(end))


def check_size(size: int, limit: int = limits.SPAN_BYTES) -> None:
    if size > limit:
        raise SpanTooLarge(f"it is larger than the limit of {limit // MIB} MiB")


def check_count(what: str, count: int) -> None:
    """`what` is a span's attributes, events, links or values."""
    if count > _SPAN_LIMITS[what]:
        error = SpanTooLarge if what == "values" else BadSpan
        raise error(f"it has more than the limit of {_SPAN_LIMITS[what]:,} {what}")


def check_request_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise BadRequest(f"the request has more than the limit of {limit:,} {what}")


def checked_weight(detail: SpanDetail, size: int) -> int:
    """The weight of a report that came as `size` bytes. Raises `BadSpan` if it has too many of something."""
    events = detail.events or ()
    links = detail.links or ()
    if size > SMALL_SPAN_BYTES:
        check_count("events", len(events))
        check_count("links", len(links))
        check_count("attributes", sum(len(each.attributes) for each in (detail, *events, *links)))
        _withhold_large_listing(detail)
    return size + _EVENT_WEIGHT * (len(events) + len(links))


def _withhold_large_listing(detail: SpanDetail) -> None:
    """This is not left to whatever reads the listing, since this process's own listings have higher limits."""
    listing = detail.attributes.get(LISTING)
    if isinstance(listing, str) and limits.has_too_many_values(listing):
        del detail.attributes[LISTING]
        detail.withheld = (detail.withheld or {}) | {LISTING: WithheldValue("too_large", f"string({len(listing)})")}


def decode_json(body: bytes, kind: type[T], what: str) -> T:
    """Decodes a whole body. `what` names the format, for the error."""
    json = memoryview(replace_lone_surrogates(body, rb"\ufffd"))
    if body.startswith(BOM_UTF8):
        json = json[len(BOM_UTF8) :]
    try:
        return msgspec.json.decode(json, type=kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not {what}: {describe_json_error(error)}") from None


def describe_json_error(error: Exception) -> str:
    """Says what is wrong and where, without quoting the input."""
    if isinstance(error, RecursionError):
        return str(TooDeep())
    # msgspec names places and types. It quotes a value only in these two messages.
    return re.sub(r"(Invalid (?:enum )?value) .*?(?= - at |$)", r"\1", str(error), flags=re.DOTALL)


def check_json_size(json: Raw | bytes, most_values: int = limits.SPAN_VALUES) -> None:
    """Raises `SpanTooLarge` unless this JSON can be parsed in bounded memory."""
    if len(json) > SMALL_SPAN_BYTES:
        check_size(len(json))
        if limits.has_too_many_values(memoryview(json), most_values):
            raise SpanTooLarge(f"it has more than the limit of {most_values:,} JSON values")


class ArrayLimit(NamedTuple):
    # The array's key, or None for a body that is itself the array.
    key: str | None
    # What the error calls its items.
    items: str
    limit: int


def check_array_lengths(body: bytes, what: str, path: Sequence[ArrayLimit]) -> None:
    """Refuses a body with too many items in the arrays along a path, which goes from the outermost inwards."""
    lowest_limit = min(each.limit for each in path)
    if len(body) <= 2 * lowest_limit or body.count(b",") < lowest_limit:
        return
    fields: list[Any] = []
    for key, items, limit in reversed(path):
        array = counted_array(partial(check_request_count, items, limit=limit), fields)
        fields = [(key, array, None)]
    decode_json(body, msgspec.defstruct("Body", fields) if key else array, what)


def counted_array(check: Callable[[int], None], fields: Sequence[Any] = ()) -> Any:
    """A type to decode an array of objects with, which calls `check` with their number so far after each.

    msgspec checks the length of an array only once it has built all of it. These items keep nothing but `fields`, and
    `check` can raise as soon as there are too many.
    """
    numbers = count(1)
    item: Any = msgspec.defstruct("Item", fields, namespace={"__post_init__": lambda _item: check(next(numbers))})
    return list[item] | None
