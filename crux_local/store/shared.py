"""JSON in queries."""

from collections.abc import Iterable
from typing import Any

import msgspec

encode = msgspec.json.Encoder().encode
# For `IN` with any number of values; pass `as_list(values)`.
IN_LIST = "IN (SELECT value FROM json_each(?))"


def as_list(values: Iterable[Any]) -> str:
    return encode(list(values)).decode()
