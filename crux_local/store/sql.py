"""Small pieces that the store's queries are built from."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

from crux_local.store.database import Connection

# The largest integer that SQLite holds.
END_OF_TIME = 2**63 - 1
# SQLite limits how many values a query can have, so a list is passed as the one value `json_list(values)`.
IN_LIST = "IN (SELECT value FROM json_each(?))"

# The values of a query's named parameters. SQLite ignores those that the query does not use.
Parameters = Mapping[str, object]

_ROWS_IN_A_STATEMENT = 32

encode = msgspec.json.Encoder().encode


def json_list(values: Iterable[Any]) -> str:
    return encode(list(values)).decode()


def insert_rows(db: Connection, insert: str, values: str, rows: Sequence[Sequence[object]]) -> None:
    """Runs `insert VALUES values` for each row. Many rows share a statement, which is quicker than one for each."""
    # Each size of statement would have to be compiled, so the rows that are left over go one at a time.
    left_over = len(rows) % _ROWS_IN_A_STATEMENT
    db.executemany(f"{insert} VALUES {values}", rows[:left_over])
    statement = f"{insert} VALUES {', '.join([values] * _ROWS_IN_A_STATEMENT)}"
    for start in range(left_over, len(rows), _ROWS_IN_A_STATEMENT):
        parameters = list(chain.from_iterable(rows[start : start + _ROWS_IN_A_STATEMENT]))
        db.execute(statement, parameters)


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(conditions) or "TRUE"


def has_more_rows_than(db: Connection, limit: int, query: str, parameters: Parameters) -> bool:
    """The database keeps no statistics, so we choose how to run a query by counting its rows up to a limit."""
    return db.execute(f"{query} LIMIT 1 OFFSET {limit:d}", parameters).fetchone() is not None
