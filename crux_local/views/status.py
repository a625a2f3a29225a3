"""How much is stored."""

from msgspec import Struct

from crux_local.store import run_queries
from crux_local.store.database import size_on_disk
from crux_local.views.reader import Reader


class Status(Struct):
    spans: int
    runs: int
    servers: int
    db_bytes: int


def status(reader: Reader) -> Status:
    runs, spans = run_queries.totals(reader.db)
    return Status(spans, runs, len(reader.servers()), size_on_disk(reader.path))
