import json
import sqlite3
from contextlib import closing
from random import Random

import anyio
from click.testing import CliRunner

from crux_local.cli import main
from crux_local.runs.arguments import RepeatableArguments
from crux_local.store import retention
from tests.privacy.test_captured import refusals
from tests.support.crux_runs import CruxRun
from tests.support.mock_server import tool
from tests.support.site import crux
from tests.support.spans import Span

WORD = "marigold"


def private_spans(random):
    """Captured text in each place that can hold some, from a few bytes to several pages."""
    text = f"{WORD}{random.randrange(10**4)} " * random.choice((1, 3, 40, 900))
    resource = {"service.name": f"the shop of {WORD} that is open on every day of the week", "owner": WORD}
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "refund",
        "gen_ai.tool.call.arguments": json.dumps({"order_id": text}),
        "customer.note": WORD,
    }
    thrown = ("exception", 1, {"exception.type": "ValueError", "exception.message": text})
    root = Span("agent", resource=random.choice((resource, {"service.name": "shop"})))
    return [root, root.child("execute_tool refund", attributes, status="ERROR", message=text, events=[thrown])]


def prune(path):
    return CliRunner().invoke(main, ["prune", "--captured", "--json", "--db", str(path)], catch_exceptions=False)


def test_no_captured_byte_stays_and_every_run_does(new_local, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_REPORTS_AT_ONCE", 37)
    monkeypatch.setenv("CRUX_CAPTURE", "payloads")
    local, random = new_local("errors,payloads"), Random(5)
    for _ in range(12):
        local.send(*(span for _ in range(5) for span in private_spans(random)))
    local.send(Span("plain", {"http.request.method": "GET"}))
    local.post(anyio.run(refusals, tmp_path), "protobuf")
    twice = CruxRun()
    twice.connect("crm")
    twice.discover("crm", [tool("search")])
    twice.call("crm", "search", {"note": WORD}).artifacts.append(("tool.args", {}, {"query": WORD}))
    local.send_records(twice.records())
    local.send(*twice.otel())
    before = local.runs()
    assert len(local.runs(q=WORD)) == 61 and b"tulip" in local.stored_bytes()

    done = prune(local.path)
    assert (done.exit_code, json.loads(done.stdout)["uncaptured_runs"]) == (0, 63)
    assert WORD.encode() not in local.stored_bytes() and b"tulip" not in local.stored_bytes()
    assert local.runs() == before
    assert (local.runs(q=WORD), len(local.runs(q="refund"))) == ([], 60)
    assert WORD not in json.dumps(local.everything())
    call = local.run(local.runs(q="refund")[0].id).values.call
    [advice] = local.run(call.run.id).values.advice
    assert advice.startswith("`crux prune --captured` removed the message and arguments.")
    assert RepeatableArguments.from_recorded(call.arguments).to_type == [("order_id",)]
    with closing(sqlite3.connect(local.path)) as db:
        assert db.execute("SELECT count(*) FROM spans").fetchone()[0] == sum(run.span_count for run in before)
    assert json.loads(prune(local.path).stdout)["uncaptured_runs"] == 0


def test_an_open_page_loses_the_values_too(new_site):
    site = new_site("--capture", "errors,payloads")
    root, call = private_spans(Random(1))
    site.send(root, call)
    assert WORD in site.page(f"/runs/{root.trace}") and site.runs(q=WORD)
    done = crux("prune", "--captured", cwd=site.folder)
    assert done.returncode == 0 and "Removed the captured values of 1 run." in done.stdout
    assert WORD not in site.page(f"/runs/{root.trace}") and WORD.encode() not in site.stored_bytes()


def test_it_says_so_when_a_reader_holds_the_old_pages(new_local, monkeypatch):
    monkeypatch.setattr(retention, "_WAL_SECONDS", 0.2)
    local = new_local("errors,payloads")
    local.send(*private_spans(Random(1)))
    with closing(sqlite3.connect(local.path, isolation_level=None)) as other:
        other.execute("BEGIN")
        other.execute("SELECT * FROM runs").fetchall()
        held = prune(local.path)
    assert held.exit_code == 1 and "run this again" in held.stderr
    assert prune(local.path).exit_code == 0 and WORD.encode() not in local.stored_bytes()
