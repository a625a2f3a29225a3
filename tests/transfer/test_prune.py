import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from random import Random

import pytest

from crux_local.privacy.settings import PrivacySettings
from crux_local.store.database import size_on_disk
from crux_local.store.retention import prune
from tests.support.crux_runs import CruxRun, tool
from tests.support.spans import Span, nanoseconds
from tests.support.traffic import deliver, mixed_traffic, session

NOW = (time.time_ns() - nanoseconds(0)) // 10**6
DAY = 86_400_000


def fill(local, runs=3000):
    local.pipeline.privacy = PrivacySettings(keep=("*",))
    attributes = {"note": "word " * 50, "more": "text " * 50}
    local.send(*(Span(f"run {n}", attributes, start=NOW - 2 * DAY + n) for n in range(runs)))


def test_by_age_a_run_goes_only_once_it_ended_long_enough_ago(crux, local):
    old, lasting = Span("old", start=NOW - 31 * DAY), Span("lasting", start=NOW - 40 * DAY, took=11 * DAY)
    local.send(old, old.child(), lasting, Span("new", start=NOW))

    done = crux(local, "prune", "--older-than", "30d")
    assert (done.exit_code, done.stdout.partition(".")[0]) == (0, "Deleted 1 run with 2 spans")
    assert ([run.name for run in local.runs()], local.totals()) == (["lasting", "new"], (2, 2))


def test_by_size_the_oldest_go_and_the_files_shrink_beside_a_running_writer(crux, local):
    fill(local)
    assert size_on_disk(local.path) > 2_000_000

    pruned = json.loads(crux(local, "prune", "--max-size", "1MB", "--json").stdout)
    assert 800_000 < size_on_disk(local.path) == pruned["bytes_after"] <= 1_000_000
    assert local.runs()[-1].name == "run 2999"
    assert local.totals() == (3000 - pruned["runs"], 3000 - pruned["spans"])
    assert b"run 0\n" not in local.stored_bytes()
    assert local.reader.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_within_its_limits_nothing_is_deleted(local):
    fill(local, 10)
    assert prune(local.pipeline.writer, older_than=timedelta(days=36_500), max_bytes=10**9).runs == 0
    assert prune(local.pipeline.writer, older_than=None, max_bytes=None).runs == 0
    assert local.totals() == (10, 10)


def test_the_catalog_keeps_its_history_and_nothing_else_is_left(crux, local):
    for format, items in mixed_traffic(Random(0)).items():
        deliver(local, format, items)
    asking = CruxRun()
    asking.discover("crm", [tool("a")])
    asking.approval("a", "request")
    local.send(*asking.otel())

    def history():
        servers = [local.server(server) for server in local.servers()]
        return [(s.status, s.tools, s.last_success_at) for s in servers], [change.id for change in local.drift()]

    before = history()
    done = crux(local, "prune", "--max-size", "1kB")
    assert (done.exit_code, "the Catalog is never pruned" in done.stderr) == (1, True)
    assert history() == before and before[1]
    tables = (
        "runs",
        "spans",
        "traces",
        "trace_summaries",
        "steps",
        "step_kinds",
        "approvals",
        "origins",
    )
    tables += ("reports", "merged_spans", "search_texts", "search_queue", "search_words")
    assert [table for table in tables if local.reader.db.execute(f"SELECT 1 FROM {table}").fetchone()] == []
    assert local.totals() == (0, 0)


def test_a_client_goes_on_after_its_earlier_requests_were_pruned(local):
    requests = session(0)
    local.send(*requests[:3])
    prune(local.pipeline.writer, older_than=None, max_bytes=1)
    local.send(replace(requests[3], start=50))
    assert local.steps() == ["call ok update"]


def test_ingest_goes_on_meanwhile(local):
    fill(local)
    sent = 0
    with ThreadPoolExecutor(1) as pool:
        pruning = pool.submit(prune, local.pipeline.writer, older_than=timedelta(days=1), max_bytes=None)
        while not pruning.done():
            sent += local.send(Span(start=NOW)).spans
    assert (pruning.result().runs, local.totals()) == (3000, (sent, sent))


@pytest.mark.parametrize(
    ("arguments", "words"), [([], "say what to delete"), (["--older-than", "30"], "'30' is not a duration")]
)
def test_without_a_clear_rule_nothing_is_deleted(crux, local, arguments, words):
    fill(local, 1)
    done = crux(local, "prune", *arguments)
    assert (done.exit_code, words in done.stderr, local.totals()) == (2, True, (1, 1))


def test_attribute_keys_go_with_the_last_span_that_had_them(local):
    local.send(*(Span(attributes={f"item.{n}.{part}": n for part in range(30)}, start=n) for n in range(2000)))
    prune(local.pipeline.writer, older_than=None, max_bytes=700_000)

    assert size_on_disk(local.path) <= 700_000
    assert local.run(local.runs()[-1].id).selected.attributes["item.1999.0"] == 1999
