"""Which run a span belongs to, and where in its tree."""

from dataclasses import replace
from random import Random

import pytest

from tests.support.crux_runs import CruxRun
from tests.support.spans import Span, sdk_request, served, shuffled_batches
from tests.support.traffic import deliver, mixed_traffic, session


def indented_names(run):
    return ["  " * span.depth + span.name for span in run.spans]


def test_children_are_listed_at_once_and_nest_when_their_parents_come(local):
    root = Span("root")
    middle = root.child("middle")
    local.send(middle.child("leaf"))
    assert (local.runs()[0].status, indented_names(local.run())) == ("incomplete", ["leaf"])
    local.send(root)
    assert indented_names(local.run()) == ["root", "leaf"]
    local.send(middle)
    assert (local.runs()[0].status, indented_names(local.run())) == ("ok", ["root", "  middle", "    leaf"])


def test_a_repeat_is_stored_once(local):
    root = Span()
    batch = [root.child(), root]
    local.send(*batch, *batch)
    local.send(*batch)
    assert local.totals() == (1, 2)


def test_a_span_that_is_its_own_parent_is_a_root(local):
    span = Span("alone")
    local.send(replace(span, parent=span.id), span.child("below"))
    assert (local.run().status, indented_names(local.run())) == ("ok", ["alone", "  below"])


@pytest.mark.parametrize("length", [2, 3, 50])
def test_every_span_of_a_cycle_shows_once(local, length):
    ring = [Span("0")]
    for n in range(1, length):
        ring.append(ring[-1].child(str(n)))
    ring[0].parent = ring[-1].id
    local.send(ring[-1].child("hanging", start=-5), *ring)
    assert sorted(span.name for span in local.run().spans) == sorted(["hanging", *map(str, range(length))])


@pytest.mark.parametrize("root_attributes", [{}, {"crux.run.id": "run_deep"}])
def test_a_chain_5000_deep_with_the_failure_at_the_bottom(local, root_attributes):
    chain = [Span("root", root_attributes)]
    for _ in range(4999):
        chain.append(chain[-1].child("link"))
    chain[-1].name, chain[-1].status = "bottom", "ERROR"
    for first in range(4500, -1, -500):
        local.send(*chain[first : first + 500])

    run = local.run()
    assert (run.span_count, run.status, run.selected.span.name, run.selected.span.depth) == (
        5000,
        "error",
        "bottom",
        4999,
    )
    assert local.totals() == (1, 5000)


def test_a_large_run_is_summarised_exactly_once_the_writer_is_idle(new_local):
    local, root = new_local(), Span("root")
    calls = [sdk_request("tools/call", n, n, tool="ping", under=root) for n in range(600)]
    calls[599].status = "ERROR"
    local.send(root, *calls[:500])
    for _ in range(2):
        for first in range(480, 600, 20):
            local.send(*calls[first : first + 20])
    assert local.runs()[0].status == "error"
    assert local.run().span_count == 601

    local.pipeline.close()
    assert (local.totals(), local.runs()[0].headline) == ((1, 601), "ping failed: the tool reported an error")


def test_span_ids_need_only_be_unique_in_their_trace(local):
    local.send(*(Span(attributes={"crux.run.id": "run_1"}, id="01" * 8) for _ in range(2)))
    assert local.totals() == (1, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_an_apps_spans_follow_the_crux_run_above_them(local, order):
    run = CruxRun()
    run.chat()
    chat, root = run.otel()
    request = Span("GET /ask", trace=run.trace, id=root.parent, start=-5, took=100)
    fetch = chat.child("fetch")
    for span in [request, root, chat, fetch, fetch.child("dns"), request.child("render")][::order]:
        local.send(span)

    assert indented_names(local.run(run.id)) == ["support", "  chat model-a", "    fetch", "      dns"]
    assert indented_names(local.run(run.trace)) == ["GET /ask", "  render"]
    assert local.totals() == (2, 6)


def test_a_link_to_a_trace_still_works_after_its_spans_are_adopted(local):
    run = CruxRun()
    [root] = run.otel()
    local.send(root.child("early"))
    [listed] = local.runs()
    local.send(root)
    assert local.run(listed.id).id == run.id
    assert local.totals() == (1, 2)


SESSION = ["connect ok", "discover ok", "call ok search", "call ok update"]


def test_one_clients_requests_are_one_run_that_any_of_their_traces_finds(local):
    requests = session(0)
    for request in reversed(requests):
        local.send(request)
    assert (local.run().status, local.steps()) == ("ok", SESSION)
    assert {local.run(request.trace).id for request in requests} == {requests[0].trace}


def test_processes_are_never_merged(local):
    local.send(*session(0, "client-1"), *session(1, "client-2"))
    assert [local.steps(run.id) for run in local.runs()] == [SESSION, SESSION]


def test_requests_that_name_no_process_are_not_joined(local):
    local.send(*(replace(request, resource={"service.name": "shop"}) for request in session(0)))
    assert local.totals() == (4, 4)


def test_each_connection_is_a_run(local):
    local.send(*session(0), *session(1000))
    assert [local.steps(run.id) for run in local.runs()] == [SESSION, SESSION]


def test_a_long_lived_clients_runs_are_bounded(local):
    requests = session(0, tools=["ping"] * 248)
    for first in range(0, 250, 25):
        local.send(*requests[first : first + 25])
    local.send(sdk_request("tools/call", 251, 3_600_000, tool="ping"))
    assert [run.span_count for run in local.runs()] == [100, 100, 50, 1]


def test_the_runs_of_two_connections_that_take_turns_are_bounded(local):
    requests = session(0, tools=["ping"] * 148) + session(25, tools=["pong"] * 148)
    requests.sort(key=lambda request: request.start)
    for first in range(0, 300, 10):
        local.send(*requests[first : first + 10])
    assert sorted(run.span_count for run in local.runs()) == [50, 50, 100, 100]


def test_a_refused_probe_before_a_good_handshake_is_no_failure(local):
    probe = sdk_request("server/discover", 1, 0, status="ERROR", attributes={"error.type": "-32601"})
    local.send(probe, sdk_request("initialize", 2, 10), sdk_request("tools/list", 3, 20))
    assert (local.run().status, local.steps()) == ("ok", ["connect ok", "discover ok"])


def test_a_connect_with_no_sign_of_success_is_not_ok(local):
    local.send(connect := sdk_request("server/discover", 1, 0))
    assert (local.run().status, local.steps()) == ("incomplete", ["connect unknown"])
    local.send(served(connect))
    assert (local.run().status, local.steps()) == ("ok", ["connect ok stock-svc"])


@pytest.mark.parametrize("seed", range(25))
def test_runs_and_the_catalog_are_the_same_for_every_arrival_order(new_local, seed):
    random, in_order, in_disorder = Random(seed), new_local(), new_local()
    traffic = mixed_traffic(random)
    for format_name, items in traffic.items():
        deliver(in_order, format_name, items)
    batches = [
        (format_name, batch) for format_name, items in traffic.items() for batch in shuffled_batches(items, random)
    ]
    random.shuffle(batches)
    for format_name, batch in batches:
        deliver(in_disorder, format_name, batch)
    assert in_disorder.everything() == in_order.everything()


@pytest.mark.parametrize("seed", range(4))
def test_a_long_session_is_cut_in_the_same_places_for_every_arrival_order(local, seed):
    requests = session(0, tools=["ping"] * 428)
    for batch in shuffled_batches(requests, Random(seed)):
        local.send(*batch)
    assert [run.id for run in local.runs()] == [request.trace for request in requests[::100]]
    assert local.totals() == (5, 430)


def test_a_late_request_moves_no_cut_but_the_next(local):
    first, *rest = session(0, tools=["ping"] * 348)
    local.send(*rest)
    later = [run.id for run in local.runs()[1:]]
    local.send(first)
    assert [run.id for run in local.runs()] == [first.trace, *later]


def test_a_large_run_gains_and_loses_spans_that_came_before_their_parents(local):
    run = CruxRun()
    for _ in range(200):
        run.chat()
    *chats, root = run.otel()
    local.send(root, *chats[:-1], *(chats[-1].child("fetch") for _ in range(200)))
    local.send(chats[-1])
    assert local.run().span_count == 401

    local.pipeline.close()
    assert local.totals() == (1, 401)
