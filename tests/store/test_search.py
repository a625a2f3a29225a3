"""What is on a run's page is found."""

import sqlite3
import time
from contextlib import closing

import pytest

from crux_local.privacy.settings import PrivacySettings
from crux_local.store import search_index
from crux_local.store.call_queries import CallFilter
from crux_local.store.retention import prune
from crux_local.views.call_list import list_calls
from tests.support.crux_runs import CruxRun, tool
from tests.support.site import Site
from tests.support.spans import Span


def found(local, query):
    return [run.name for run in local.runs(q=query)]


@pytest.fixture
def shop(local):
    refused = CruxRun("refused")
    refused.connect("crm", error="HTTP 401 from the server")
    denied = CruxRun("asked", start=100)
    denied.discover("orders", [tool("process_refund")])
    denied.approval("process_refund", "denied")
    wide = Span("wide", {"http.response.status_code": 200, "gen_ai.request.model": "model-a-20250101"}, start=200)
    children = [wide.child(f"part{n}") for n in range(30)]
    children[-1].events = [("cacheMissed", 201, {"attempt": 3})]
    scripts = ("Bestellüberprüfung", "数据库连接失败", "ΣΟΦΌΣ Straße", "पुस्तकालय खोज", "İSTANBUL")
    local.send(*refused.otel(), *denied.otel(), wide, *children, *(Span(name, start=300) for name in scripts))
    return local


def test_words_of_the_verdict_the_steps_and_every_span(shop):
    expected = {
        "refused": ("failed", "401", "unauthorized", "could not connect", "CRM", "Authorization header"),
        "asked": ("denied", "process_refund", "refund", "approval orders"),
        "wide": ("part29", "missed", "model-a", "20250101", "http.response.status_code", "attempt=3"),
        "Bestellüberprüfung": ("überprüfung", "ÜBERPRÜFUNG", "uberprufung", "u\u0308berpru\u0308fung"),
        "数据库连接失败": ("连接", "败"),
        "ΣΟΦΌΣ Straße": ("σοφός", "STRASSE"),
        "पुस्तकालय खोज": ("पुस्तक",),
        "İSTANBUL": ("istanbul",),
    }
    results = {query: found(shop, query) for queries in expected.values() for query in queries}
    assert results == {query: [name] for name, queries in expected.items() for query in queries}


def test_every_word_must_be_there_and_no_text_is_syntax(shop):
    for query in ("refused part29", "40", '"', "%", "*", "a OR b", "NEAR(wide", "words:wide", "' OR 1 --", "=", "x="):
        assert found(shop, query) == [], query
    assert found(shop, '"wide" (part3) ·') == ["wide"]


def test_any_id_or_its_start(local):
    run = CruxRun()
    run.discover("crm", [tool("search")])
    call = run.call("crm", "search")
    local.send(*run.otel(), Span("other"))
    fingerprint = call.attributes["inputSchemaFingerprint"]
    ids = (run.id, run.id[:12], run.trace.upper(), call.otel_id, call.id[:8], call.attributes["toolCallId"])
    for query in (*ids, fingerprint, fingerprint[7:17], f"crux.span.id={call.id}"):
        assert found(local, query) == ["support"], query


@pytest.mark.parametrize("keep", [(), ("*",)])
def test_a_key_and_its_whole_value_whether_kept_or_withheld(local, keep):
    local.pipeline.privacy = PrivacySettings(keep=keep)
    local.send(
        Span("nine", {"order.id": "A-9", "tags": ["new", "gift wrap"], "paid": True}),
        Span("ninety", {"order.id": "A-90", "cart.id": "A-9"}, start=1, resource={"tenant": "acme"}),
    )
    assert found(local, "order.id=A-9") == found(local, 'tags="gift wrap"') == found(local, "paid=true") == ["nine"]
    assert found(local, "cart.id=A-9") == found(local, "tenant=acme order.id=A-90") == ["ninety"]
    assert found(local, "A-9") == ["nine", "ninety"]
    assert found(local, "order.id=A") == found(local, "paid=false") == []
    assert (b"A-90" in local.stored_bytes()) == bool(keep)


def test_captured_text_finds_the_run_and_the_one_call(new_local):
    run = CruxRun()
    run.discover("crm", [tool("search")])
    run.call("crm", "search")
    failed = run.call("crm", "search", status="error", error="division by Zero")
    private, capturing = new_local(), new_local("errors")
    for local in (private, capturing):
        local.send(*run.otel())

    def calls(query):
        return [call.span_id for call in capturing.view(list_calls, CallFilter(q=query)).calls]

    assert (found(private, "division zero"), found(capturing, "division zero")) == ([], ["support"])
    assert calls("division zero") == calls("support failed") == [failed.otel_id]
    assert len(calls("support")) == 2


def test_a_word_with_a_long_number_is_found_by_its_name_its_parts_and_its_start(local):
    local.send(Span("order1234567"), Span("ticket-98765432-open", start=1), Span("other", start=2))
    assert found(local, "order") == found(local, "rde") == found(local, "order12") == ["order1234567"]
    assert found(local, "open") == found(local, "98765432") == found(local, "ticket-9") == ["ticket-98765432-open"]


def test_a_part_that_hundreds_of_words_have(local):
    local.send(*(Span(f"w{n}-lookup", start=n) for n in range(200)), Span("other"))
    assert len(found(local, "lookup")) == 200
    assert found(local, "lookup w199") == ["w199-lookup"]


def test_words_follow_the_run_as_it_changes(local):
    run = CruxRun()
    [root] = run.otel()
    local.send(root.child("early"))
    assert found(local, "incomplete") == ["early"]
    local.send(root)
    assert (found(local, "incomplete"), found(local, "early")) == ([], ["support"])


def test_no_word_of_a_pruned_run_stays_in_the_file(local):
    for n in range(20):
        local.send(Span(f"quokka{n}"))
        assert len(found(local, "uokka")) == n + 1
    prune(local.pipeline.writer, older_than=None, max_bytes=1)
    assert b"uokka" not in local.stored_bytes()


def test_crux_local_indexes_by_itself_between_requests(tmp_path):
    with Site(tmp_path) as site, closing(sqlite3.connect(site.startup["database"])) as db:
        site.send(Span("quokka"))
        deadline = time.monotonic() + 30
        while not db.execute("SELECT rowid FROM search('quokka')").fetchall():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert not search_index.is_behind(db)


def test_a_run_that_changes_while_it_is_indexed_is_indexed_again(local):
    root = Span("first")
    local.send(root)
    late = [root.child("second")]

    def send_once():
        if late:
            local.send(late.pop())
        return False

    search_index.catch_up(local.path, must_stop=send_once)
    assert found(local, "second") == ["first"]


def test_a_key_that_says_no_is_not_found_as_if_it_said_yes(local):
    local.send(
        Span("calm", {"deniedToolCount": 0, "crux.approved": False}),
        Span("eventful", {"deniedToolCount": 2, "crux.approved": True}, start=1),
    )
    assert found(local, "denied") == found(local, "approved") == ["eventful"]
    assert sorted(found(local, "deniedToolCount")) == sorted(found(local, "crux.approved")) == ["calm", "eventful"]
    assert found(local, "deniedToolCount=0") == ["calm"]


def test_a_captured_argument_is_found_as_a_key_and_value(new_local):
    local, root = new_local("payloads"), Span("agent")
    call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "book"}
    arguments = ('{"room": "A 7", "nights": 2}', '{"room": "B", "nights": 7}')
    local.send(root, *(root.child("book", {**call, "gen_ai.tool.call.arguments": each}) for each in arguments))

    def calls(query):
        return [call.span_id for call in local.view(list_calls, CallFilter(q=query)).calls]

    assert (len(calls('room="a 7"')), len(calls("nights=7")), calls("room=7")) == (1, 1, [])
    assert calls('room="a 7"') != calls("nights=7")


@pytest.mark.parametrize("spans_read", [2000, 0])
def test_a_call_that_went_well_is_not_found_by_the_outcome_of_its_run(local, monkeypatch, spans_read):
    monkeypatch.setattr("crux_local.store.call_queries._MOST_SPANS_READ", spans_read)
    run = CruxRun()
    run.discover("crm", [tool("search"), tool("update")])
    run.call("crm", "search")
    run.approval("update", "denied")
    local.send(*run.otel())
    assert found(local, "denied") == ["support"]
    assert [len(local.view(list_calls, CallFilter(q=query)).calls) for query in ("denied", "support")] == [0, 1]
