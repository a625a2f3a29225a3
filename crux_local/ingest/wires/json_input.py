"""Decodes the body of a JSON request, without building more than the limits allow."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, TypeVar

import msgspec

from crux_local.ingest.wires.common import BadRequest
from crux_local.ingest.wires.span_limits import check_request_count
from crux_local.limits import TooDeep
from crux_local.surrogates import replace_lone_surrogates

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
