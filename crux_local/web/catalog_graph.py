"""Lays out the Catalog's drawing of which consumer uses which server."""

from collections.abc import Hashable, Sequence

from msgspec import Struct

from crux_local.views.catalog import Catalog, ServerSummary
from crux_local.views.declarations import Consumer

MOST_ROWS = 14
# In pixels, as `.graph li` is in static/catalog.css.
ROW_HEIGHT = 32


class UsageGraph(Struct):
    consumers: list[Consumer]
    servers: list[ServerSummary]
    # For each use, the height of its consumer and the height of its server.
    lines: list[tuple[float, float]]
    height: int


def lay_out_graph(catalog: Catalog) -> UsageGraph | None:
    """Returns None where there are too many consumers or servers to draw."""
    uses = [(relation.user, server) for relation in catalog.relations for server in relation.servers]
    # With the consumers of one server together, fewer lines cross.
    uses.sort(key=lambda use: use[1])
    consumers = list(dict.fromkeys(consumer for consumer, _ in uses))
    server_ids = list(dict.fromkeys(server for _, server in uses))
    rows = max(len(consumers), len(server_ids))
    if rows > MOST_ROWS:
        return None

    summaries = {server.id: server for server in catalog.servers}
    return UsageGraph(
        consumers=consumers,
        servers=[summaries[id] for id in server_ids],
        lines=[(_middle(consumer, consumers, rows), _middle(server, server_ids, rows)) for consumer, server in uses],
        height=rows * ROW_HEIGHT,
    )


def _middle(box: Hashable, column: Sequence[Hashable], rows: int) -> float:
    """The height of the middle of a box. The shorter column is centred beside the longer."""
    rows_above = (rows - len(column)) / 2 + column.index(box)
    return (rows_above + 0.5) * ROW_HEIGHT
