"""Each part is a module whose `measure(bench)` yields the rows of one table in docs/performance.md."""

PARTS = (
    "ingest",
    "peers",
    "million",
    "pages",
    "commands",
    "discovery",
    "drift",
    "project_index",
    "history",
    "browser",
    "runtime",
    "gateway",
    "tap",
    "memory",
    "kills",
)
