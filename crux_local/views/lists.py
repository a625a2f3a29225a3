"""Filters and paging for the lists of runs and of calls: checks of what was typed, time ranges, and cursors."""

import re
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from typing import Generic, TypeVar

from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.store.sql import END_OF_TIME
from crux_local.store.steps import Position, TimeRange
from crux_local.units import parse_duration

T = TypeVar("T")

PAGE = 50
LARGEST_PAGE = 1000
LONGEST_FILTER = 300
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# A cursor is the key of a row, in hex. It stands for the rows after that one or, with this prefix, those before it.
_NEWER = "newer-"
_CURSOR_PART = re.compile(r"[0-7]?[0-9a-f]{1,15}")
# In an address, the plus of a time zone turns into a space unless it is escaped.
_ZONE_WITHOUT_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d(?::?\d\d)?)$")


class BadFilter(CruxError):
    """Runs and Calls show this beside their filters, which stay as they were typed."""


def check_texts(**texts: str) -> None:
    for name, text in texts.items():
        if len(text) > LONGEST_FILTER or "\0" in text:
            raise BadFilter(f"{name} must be text of at most {LONGEST_FILTER} characters")


def check_choice(name: str, given: str, choices: Collection[str]) -> None:
    if given and given not in choices:
        raise BadFilter(f"{name} must be one of {', '.join(choices)}")


def _parse_time(name: str, text: str) -> int:
    """Returns Unix nanoseconds."""
    try:
        if text[-1].lower() in "smhdw":
            return max(time.time_ns() - parse_duration(text) // timedelta(microseconds=1) * 1000, 0)
        moment = datetime.fromisoformat(_ZONE_WITHOUT_PLUS.sub(r"\1+\2", text).upper())
        if moment.tzinfo is None:
            moment = moment.astimezone()
        microseconds = (moment - _EPOCH) // timedelta(microseconds=1)
    except (CruxError, ValueError, OverflowError, OSError):
        raise BadFilter(f"{name} must be an age such as 2h, or a time such as 2026-07-14T09:30") from None
    return min(max(microseconds * 1000, 0), END_OF_TIME)


def time_range(since: str, until: str) -> TimeRange:
    """Each is an age, or an ISO 8601 time, which without a zone is local."""
    check_texts(since=since, until=until)
    during = TimeRange(
        since=_parse_time("since", since) if since else 0,
        until=_parse_time("until", until) if until else END_OF_TIME,
    )
    if during.since > during.until:
        raise BadFilter("since must be earlier than until")
    return during


class ListPage(Struct, Generic[T]):
    rows: list[T]
    # The cursors of the older page and of the newer one.
    next: str | None
    previous: str | None


def _parse_cursor(cursor: str, key_length: int) -> Position:
    parts = cursor.removeprefix(_NEWER).split("-")
    if len(parts) != key_length or not all(map(_CURSOR_PART.fullmatch, parts)):
        raise CruxError("the cursor is not one that this list gave out")
    return Position(tuple(int(part, 16) for part in parts), newer=cursor.startswith(_NEWER))


def fetch_page(
    fetch: Callable[[Position | None, int], list[T]],
    key: Callable[[T], tuple[int, ...]],
    key_length: int,
    cursor: str,
    limit: int,
) -> ListPage[T]:
    """One page, newest first. `fetch` gives rows going away from a position, or else from the newest."""

    def cursor_at(row: T) -> str:
        return "-".join(f"{part:x}" for part in key(row))

    if limit < 1:
        raise CruxError("limit must be at least 1")
    limit = min(limit, LARGEST_PAGE)
    position = _parse_cursor(cursor, key_length) if cursor else None
    rows = fetch(position, limit + 1)
    if position and position.newer:
        if len(rows) <= limit:
            # Nothing is newer than this page, so the first page is given, which is always full.
            return fetch_page(fetch, key=key, key_length=key_length, cursor="", limit=limit)
        rows = rows[limit - 1 :: -1]
        return ListPage(rows, next=cursor_at(rows[-1]), previous=_NEWER + cursor_at(rows[0]))
    has_more = len(rows) > limit
    rows = rows[:limit]
    previous = None
    if position:
        previous = _NEWER + (cursor_at(rows[0]) if rows else cursor)
    return ListPage(rows, next=cursor_at(rows[-1]) if has_more else None, previous=previous)
