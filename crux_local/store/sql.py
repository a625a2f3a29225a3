"""Small pieces that the store's queries are built from."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from crux_local.store.database import Connection

# The largest integer that SQLite holds.
END_OF_TIME = 2**63 - 1
# SQLite limits how many values a query can have, so a list is passed as the one value `json_list(values)`.
IN_LIST = "IN (SELECT value FROM json_each(?))"

# The values of a query's named parameters. SQLite ignores those that the query does not use.
Parameters = Mapping[str, object]

encode = msgspec.json.Encoder().encode


def json_list(values: Iterable[Any]) -> str:
    return encode(list(values)).decode()


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(conditions) or "TRUE"


def has_more_rows_than(db: Connection, limit: int, query: str, parameters: Parameters) -> bool:
    """The database keeps no statistics, so we choose how to run a query by counting its rows up to a limit."""
    return db.execute(f"{query} LIMIT 1 OFFSET {limit:d}", parameters).fetchone() is not None
