"""Words that a run's page shows and its spans do not hold, so that they are not in the search index.

They change while the run stays the same: the Catalog gives a call its server, another run answers a request for
approval, or time passes. So they are looked up when someone searches.
"""

import time
from collections.abc import Iterator

from crux_local.runs.approvals import outcome_words
from crux_local.runs.run import SILENCE_NS
from crux_local.runs.verdict import WENT_SILENT
from crux_local.store import approvals
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list
from crux_local.store.step_queries import IS_INFERRED, Sql
from crux_local.store.words import cut

NOT_MCP = "not known to be MCP"
IS_NOT_MCP = "(NOT is_mcp AND server IS NULL)"


def _has(text: str, word: str) -> bool:
    """As in the index, a number or a single Latin letter must be whole."""
    if word.isascii() and (len(word) == 1 or word.isdigit()):
        return word in cut(text)
    return any(word in each for each in cut(text))


def runs_with(db: Connection, word: str) -> Iterator[Sql]:
    """Queries for the numbers of the runs that show this folded word. For most words there are none."""
    inferred = db.execute(f"SELECT server, json_group_array(id) FROM step_kinds WHERE {IS_INFERRED} GROUP BY server")
    for server, kinds in inferred.fetchall():
        if word == "inferred" or _has(server, word):
            yield f"SELECT run FROM run_steps WHERE kind {IN_LIST}", [kinds]

    if word in cut(NOT_MCP):
        yield f"SELECT run FROM run_steps WHERE kind IN (SELECT id FROM step_kinds WHERE {IS_NOT_MCP})", []

    outcomes = [outcome for outcome, text in outcome_words().items() if _has(text, word)]
    if outcomes:
        yield approvals.RUNS_WITH_OUTCOMES, [as_list(outcomes)]

    if _has(f"incomplete {WENT_SILENT}", word):
        yield "SELECT n FROM runs WHERE status = 'running' AND ended < ?", [time.time_ns() - SILENCE_NS]
