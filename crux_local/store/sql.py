"""JSON in queries."""

from collections.abc import Iterable
from typing import Any

import msgspec

from crux_local.store.database import Connection

END_OF_TIME = 2**63 - 1


# Part of a query, and the values for its marks.
Sql = tuple[str, list[object]]


def all_of(conditions: list[Sql]) -> Sql:
    return " AND ".join(text for text, _ in conditions) or "1", [value for _, values in conditions for value in values]


def are_few(db: Connection, rows: Sql, most: int) -> bool:
    """SQLite has no statistics here, so a query is planned by counting its rows up to a limit."""
    text, values = rows
    return db.execute(f"{text} LIMIT 1 OFFSET ?", [*values, most]).fetchone() is None


encode = msgspec.json.Encoder().encode
# For `IN` with any number of values; pass `as_list(values)`.
IN_LIST = "IN (SELECT value FROM json_each(?))"


def json_list(values: Iterable[Any]) -> str:
    return encode(list(values)).decode()
