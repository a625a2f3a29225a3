"""`runs`, `spans` and `steps`, as someone with plain SQL meets them."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
import sqlite_utils

from crux_local.views.run_detail import open_spans
from tests.support.spans import shuffled_batches
from tests.support.traffic import deliver, mixed_traffic

MANUAL = Path(__file__).parents[2] / "docs" / "database.md"


@pytest.fixture(params=range(6))
def filled(local, request):
    random = Random(request.param)
    for format, items in mixed_traffic(random).items():
        for batch in shuffled_batches(items, random):
            deliver(local, format, batch)
    return local


def test_there_is_a_row_for_each_span_and_each_step_that_run_detail_shows(filled):
    with closing(sqlite_utils.Database(filled.path)) as db:
        assert {row["id"]: row["status"] for row in db["runs"].rows} == {run.id: run.status for run in filled.runs()}
        for run in (filled.run(each.id) for each in filled.runs()):
            rows = db["spans"].rows_where("run_id = ?", [run.id])
            opened = filled.view(open_spans, run.id, [span.key for span in run.spans])
            assert {row["span_id"]: (row["parent_id"], row["name"], json.loads(row["attributes"])) for row in rows} == {
                each.span.span_id: (each.span.parent_id, each.span.name, each.attributes) for each in opened
            }
            steps = db.query("SELECT * FROM steps JOIN spans USING (run_id, span_id) WHERE run_id = ?", [run.id])
            assert sorted(f"{row['phase']} {row['server']} {row['tool']} {row['cause']}" for row in steps) == sorted(
                f"{step.phase} {step.server} {step.tool} {step.diagnosis and step.diagnosis.cause}"
                for step in run.steps
            )
        assert db["spans"].count == filled.totals()[1]


def test_the_manuals_queries_each_find_something(local):
    for seed in range(3):
        for format, items in mixed_traffic(Random(seed)).items():
            deliver(local, format, items)
    queries = re.findall(r"```sql\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    with closing(sqlite3.connect(local.path)) as db:
        assert [bool(db.execute(query).fetchall()) for query in queries] == [True] * 4


def test_a_tool_that_counts_every_table_can(filled):
    """Datasette and `sqlite-utils tables --counts` do, and the search index is a table to them."""
    filled.runs(q="anything")
    with closing(sqlite_utils.Database(filled.path)) as db:
        counts = {table.name: table.count for table in db.tables}
    assert counts["search"] == counts["runs"] > 0
