"""Calls whose spans name no server, and the server that the Catalog knows to have their tool."""

import json
from collections import Counter
from functools import partial

import pytest

from crux_local.cli.mcp_server import make_server
from crux_local.runs import vocabulary
from crux_local.store import call_queries, inference, retention
from crux_local.views.project import Project
from tests.frameworks.recording.scenes import SCENES
from tests.frameworks.test_captures import FRAMEWORKS, replay
from tests.frameworks.test_conventions import FAILURE, agent, execute
from tests.support.crux_runs import CruxRun, index_update, tool
from tests.support.spans import sdk_request

LIBRARY = [tool(name) for name in ("find_book", "borrow_book", "last_incident", "rebuild_index")]
WEATHER = [tool("forecast"), tool("radar")]


def discover(local, server, tools, at=0):
    """As `crux discover` reports it: with the whole list."""
    listed = [
        {"definition": {"name": each["name"], "input_schema": each["inputSchema"]}, "exposed_name": each["name"]}
        for each in tools
    ]
    run = CruxRun("discover", start=at)
    run.discover(server, tools).attributes[vocabulary.LISTING] = json.dumps({"tools": listed, "scope": "whole"})
    local.send(*run.otel())


def call(local, name, result="done", at=5000):
    root = agent(start=at)
    local.send(root, execute(root, name, result))
    return root.trace


def stored_calls(local):
    query = "SELECT server, remote_name, status, is_inferred FROM steps WHERE phase = 'call' ORDER BY started"
    return local.reader.db.execute(query).fetchall()


@pytest.mark.parametrize("discovers_first", [True, False])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_call_goes_to_the_server_that_logged_it(local, framework, discovers_first):
    def discover_both():
        discover(local, "library", LIBRARY)
        discover(local, "weather", WEATHER)

    if discovers_first:
        discover_both()
    truth = replay(local, framework, "clean")
    if not discovers_first:
        discover_both()

    logged = {(each["server"], each["tool"]) for each in truth["calls"]}
    assert len(logged) == sum(map(len, SCENES["clean"]))
    [listed] = local.runs(server="weather", tool="forecast")
    run = local.run(listed.id)
    calls = [step for step in run.steps if step.phase == "call"]
    assert {(step.server, step.tool) for step in calls} == logged == {row[:2] for row in stored_calls(local)}
    assert {step.server_inferred for step in calls if step.server} == {framework != "pydantic-ai"}
    rows = {row.name for row in run.phases if any(cell.step and cell.phase == "call" for cell in row.phases)}
    assert rows == {"library", "weather", "not known to be MCP"}


@pytest.mark.parametrize("framework", ["langgraph", "openai-agents", "pydantic-ai", "strands", "vercel-ai"])
def test_calls_are_known_as_mcp_and_keep_their_status_when_their_servers_are_discovered(local, framework):
    truth = replay(local, framework, "tool-error")
    [listed] = local.runs()
    assert sum(step.is_mcp for step in local.run().steps if step.phase == "call") == 3
    discover(local, "library", LIBRARY)
    discover(local, "weather", WEATHER)

    calls = [(step.server, step.tool, step.status) for step in local.run(listed.id).steps if step.phase == "call"]
    assert Counter(calls) == Counter((call["server"], call["tool"], call["status"]) for call in truth["calls"])


def test_a_second_candidate_undoes_it_and_forgetting_that_restores_it(local):
    run_id = call(local, "count")
    assert local.run(run_id).phases[0].notes == [
        "No server in the Catalog has count. If an MCP server does, `crux discover` would settle which."
    ]
    discover(local, "stock", [tool("count")])
    assert stored_calls(local) == [("stock", "count", "ok", 1)]

    local.send_updates(index_update("billing", [tool("count")], 100))
    assert stored_calls(local) == [(None, "count", "ok", 0)]
    assert local.run(run_id).phases[0].notes[0].startswith("count could be on billing or stock. `crux discover` would")

    local.pipeline.writer.submit(partial(retention.forget_server, server="stock")).result()
    assert (stored_calls(local), local.steps(run_id)) == ([("billing", "count", "ok", 1)], ["call ok billing count"])


def test_it_changes_nothing_in_the_catalog_and_still_counts_for_the_tool(local):
    discover(local, "stock", [tool("count"), tool("old")])
    discover(local, "stock", [tool("count")], at=1000)
    before = local.tools("stock"), [change.id for change in local.drift()]
    call(local, "old")
    call(local, "old", FAILURE, at=6000)
    assert (local.tools("stock"), [change.id for change in local.drift()]) == before
    assert [each.status for each in call_queries.calls_of_tool(local.reader.db, "stock", "old", 10)] == ["error", "ok"]


def test_a_tool_that_moved_goes_to_the_server_that_has_it_now(local):
    discover(local, "stock", [tool("count")])
    discover(local, "stock", [], at=1000)
    discover(local, "depot", [tool("count")], at=1000)
    assert local.steps(call(local, "count")) == ["call ok depot count"]


def test_a_prefix_tells_two_servers_with_one_tool_apart(local):
    discover(local, "stock", [tool("count")])
    local.send_updates(index_update("billing", [tool("count")], 0, prefix="b_"))
    call(local, "stock_count")
    call(local, "b_count", at=6000)
    assert stored_calls(local) == [("stock", "count", "ok", 1), ("billing", "count", "ok", 1)]


def test_a_local_function_with_a_servers_tool_name_is_left_alone(local):
    discover(local, "stock", [tool("count"), tool("add")])
    root = agent(start=5000)
    remote = execute(root, "count", "1")
    local.send(root, remote, sdk_request("tools/call", 1, 5002, tool="count", under=remote))
    local.send(execute(root, "add", "2", start=5100))
    assert local.steps(root.trace) == ["call ok stock count", "call ok add"]
    assert [row[0] for row in stored_calls(local)] == ["stock", None]


def test_a_search_finds_a_run_by_its_inferred_server_for_as_long_as_that_holds(local):
    run_id = call(local, "count")
    call(local, "other", at=6000)

    def found(query):
        return [run.id for run in local.runs(q=f"agent {query}")]

    assert found("count") == [run_id] and found("lager") == []
    discover(local, "Großlager", [tool("count")])
    assert found("GROSSLAGER") == found("lager count") == found("inferred") == [run_id]
    assert found("lager other") == found("count not known to be MCP") == []
    assert len(found("other not known to be MCP")) == 1
    discover(local, "billing", [tool("count")], at=100)
    assert found("lager") == found("inferred") == []


def test_a_connection_is_not_given_to_a_server_that_only_shares_a_tool_with_it(local):
    discover(local, "orders", [tool("get_order"), tool("refund"), tool("search")])
    discover(local, "wiki", [tool("search"), tool("read")], at=100)
    server_of = partial(inference.server_of_tools, local.reader.db)
    call(local, "refund")
    assert server_of(["order_meal", "get_order"]) is None
    assert server_of(["search"]) is None
    assert server_of(["get_order", "refund", "new_tool"]) == "orders"
    assert server_of(["search", "read"]) == "wiki"


@pytest.mark.anyio
async def test_a_coding_agent_is_told_what_is_inferred_and_can_ask_for_one_steps_outcome(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    discover(local, "stock", [tool("count")])
    failed = call(local, "count", FAILURE)
    call(local, "count", at=6000)
    call(local, "add", at=7000)
    server = make_server(local.path, Project.load(None))

    async def ask(name, **arguments):
        return json.loads((await server.call_tool(name, arguments)).content[0].text)

    labels = [(each["server_inferred"], each["is_mcp"]) for each in (await ask("list_calls"))["calls"]]
    assert labels == [(False, False), (True, True), (True, True)]
    assert [run["id"] for run in (await ask("list_runs", tool="count", outcome="error"))["runs"]] == [failed]
    assert (await ask("list_runs", status="waiting"))["runs"] == []
