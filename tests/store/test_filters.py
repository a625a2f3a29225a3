"""Every combination of filters gives what a naive scan of the runs' own steps gives."""

from collections import Counter, defaultdict
from contextlib import closing
from datetime import timedelta
from itertools import combinations
from math import ceil
from random import Random

import pytest

from crux_local.store import call_queries, run_queries
from crux_local.store.call_queries import CallFilter
from crux_local.store.run_queries import RunFilter
from crux_local.views import run_list
from crux_local.views.call_list import list_calls, summarize_calls
from crux_local.views.run_list import list_runs
from tests.support.crux_runs import CruxRun, tool
from tests.support.local import Local
from tests.support.spans import BEGINNING

SERVERS = {"crm": "", "files": "fs_", "mail": ""}
TOOLS = ("search", "update", "send")
WRONG = {"error", "invalid", "denied", "blocked"}
NAMES = ("triage", "billing", "research")


def generated_run(random, n):
    # Runs overlap, and some start at the same moment.
    run = CruxRun(random.choice(NAMES), start=100 * (n // 2))
    servers = random.sample(sorted(SERVERS), random.randint(1, 3))
    for server in servers:
        run.discover(server, [tool(name) for name in TOOLS], SERVERS[server])
    if random.random() < 0.15:
        run.connect("offline", error="connect ECONNREFUSED")
    for number in range(random.randint(0, 5)):
        server, remote = random.choice(servers), random.choice(TOOLS)
        outcome = random.choices(("ok", "tool error", "timeout", "blocked", "approval"), (6, 1, 1, 1, 2))[0]
        if outcome == "approval":
            answer = random.choice(("approved", "denied", "token-mismatch"))
            for phase in ("request", answer):
                run.approval(SERVERS[server] + remote, phase, f"approval_{n}_{number}")
        elif outcome == "timeout":
            run.call(server, remote, status="error", error="timed out")
        else:
            call = run.call(server, remote, {"isError": outcome == "tool error"})
            call.decide("reads", "block" if outcome == "blocked" else "allow")
    return run


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The database, and the Run Detail of each run, newest first."""
    random = Random(12)
    with closing(Local(tmp_path_factory.mktemp("filters") / "local.db")) as local:
        spans = []
        for n in range(80):
            spans += generated_run(random, n).otel()
        for span in spans:
            span.took = random.randint(1, 9)
        local.send(*spans)
        yield local, [local.run(run.id) for run in local.view(list_runs, RunFilter(), limit=1000).runs]


@pytest.fixture(params=["few", "many steps", "many of both"])
def every_plan(request, monkeypatch):
    """A large database is queried in other ways than a small one."""
    if request.param != "few":
        monkeypatch.setattr(run_queries, "_FEW_STEPS", 0)
        monkeypatch.setattr(run_queries, "_FEW_FOUND_RUNS", 0)
        monkeypatch.setattr(call_queries, "_FEW_CALLS", 0)
        monkeypatch.setattr(call_queries, "_MOST_SPANS_READ", 0)
    if request.param == "many of both":
        monkeypatch.setattr(run_queries, "_FEW_RUNS", 0)
        monkeypatch.setattr(call_queries, "_FEW_FOUND_RUNS", 0)


def moment(milliseconds):
    return BEGINNING + timedelta(milliseconds=milliseconds)


def every_combination(choices, random, draws):
    for size in range(len(choices) + 1):
        for names in combinations(choices, size):
            for _ in range(draws):
                yield {name: random.choice(choices[name]) for name in names}


def as_typed(wanted):
    return {name: value.isoformat() if name in ("since", "until") else value for name, value in wanted.items()}


def in_range(started, wanted):
    return wanted.get("since", started) <= started < wanted.get("until", moment(10**9))


def step_matches(step, wanted):
    phase, _, failed = wanted.get("phase", step.phase).partition(":")
    outcome = wanted.get("outcome", step.status)
    return (
        wanted.get("server", step.server) == step.server
        and wanted.get("tool", step.tool) in (step.tool, step.remote_name)
        and phase == step.phase
        and (not failed or step.status in WRONG)
        and (step.status in WRONG if outcome == "wrong" else step.status == outcome)
    )


def all_pages(local, function, wanted, rows):
    pages = [local.view(function, wanted, limit=17)]
    while pages[-1].next:
        pages.append(local.view(function, wanted, pages[-1].next, 17))
    if len(pages) > 1:
        newer = local.view(function, wanted, pages[-1].previous, 17)
        assert getattr(newer, rows) == getattr(pages[-2], rows)
    return [row for page in pages for row in getattr(page, rows)], pages[0]


def test_runs(history, every_plan):
    local, runs = history
    choices = {
        "status": ("error", "blocked", "ok"),
        "server": (*SERVERS, "offline"),
        "tool": (*TOOLS, "fs_search"),
        "phase": ("call", "call", "call:failed", "approval", "approval:failed", "policy", "connect"),
        "outcome": ("ok", "ok", "wrong", "error", "denied"),
        "q": NAMES,
        "since": (moment(300), moment(1500)),
        "until": (moment(2000), moment(3600)),
    }
    found_some = 0
    for wanted in every_combination(choices, Random(1), draws=1):
        of_steps = wanted.keys() & {"server", "tool", "phase", "outcome"}
        matching = {run.id: [step for step in run.steps if step_matches(step, wanted)] for run in runs}
        expected = [
            run
            for run in runs
            if wanted.get("status", run.status) == run.status and wanted.get("q", run.name) == run.name
            if in_range(run.started_at, wanted) and (matching[run.id] or not of_steps)
        ]
        found, first_page = all_pages(local, list_runs, RunFilter(**as_typed(wanted)), "runs")
        assert [run.id for run in found] == [run.id for run in expected], wanted
        assert (first_page.chart.count if found else 0) == len(expected)
        for run in found if of_steps else ():
            steps = [(step.phase, step.status, step.server, step.tool) for step in matching[run.id]]
            assert (run.step.phase, run.step.status, run.step.server, run.step.tool) in steps
            assert run.step.others == len(steps) - 1
        found_some += bool(found)
    assert found_some > 100


def test_the_chart_of_a_search_covers_only_the_latest_runs(history, monkeypatch):
    local, runs = history
    monkeypatch.setattr(run_list, "CHARTED_RUNS", 5)
    found = local.view(list_runs, RunFilter(q="billing"), limit=5)
    expected = [run for run in runs if run.name == "billing"][:5]
    assert [run.id for run in found.runs] == [run.id for run in expected]
    assert found.chart_since == expected[-1].started_at


def test_calls_and_their_figures(history, every_plan):
    local, runs = history
    choices = {
        "server": tuple(SERVERS),
        "tool": (*TOOLS, "fs_search"),
        "status": ("ok", "error", "error", "blocked"),
        "cause": ("timeout", "tool_error"),
        "q": NAMES,
        "since": (moment(300), moment(1500)),
        "until": (moment(2000), moment(3600)),
    }
    for wanted in every_combination(choices, Random(2), draws=1):
        in_any_outcome = [
            (run.id, step)
            for run in runs
            for step in run.steps
            if step_matches(step, wanted | {"phase": "call"}) and in_range(step.started_at, wanted)
            if wanted.get("q", run.name) == run.name
        ]
        expected = [
            (run_id, step.started_at, step.status, step.duration_ms)
            for run_id, step in in_any_outcome
            if wanted.get("status", step.status) == step.status
            if "cause" not in wanted or (step.diagnosis and step.diagnosis.cause == wanted["cause"])
        ]
        found, _ = all_pages(local, list_calls, CallFilter(**as_typed(wanted)), "calls")
        assert sorted((c.run_id, c.started_at, c.status, c.duration_ms) for c in found) == sorted(expected), wanted
        assert [call.started_at for call in found] == sorted((call.started_at for call in found), reverse=True)

        summary = local.view(summarize_calls, CallFilter(**as_typed(wanted)), top=100)
        assert (summary.chart.count if summary.chart else 0) == len(expected)
        check_figures(summary, [step for _, step in in_any_outcome])


def check_figures(summary, steps):
    by_tool, by_failure = defaultdict(list), defaultdict(list)
    for step in steps:
        by_tool[step.server, step.remote_name].append(step)
        if step.status == "error":
            by_failure[step.server, step.remote_name, step.diagnosis.cause].append(step.started_at)

    def figures(calls):
        durations = sorted(call.duration_ms for call in calls if call.status in ("ok", "error"))
        failures = Counter(call.status for call in calls)["error"]
        return len(calls), failures / len(calls), durations[ceil(0.95 * len(durations)) - 1] if durations else None

    assert {(t.server, t.tool): (t.calls, t.failure_rate, t.p95_ms) for t in summary.tools} == {
        key: figures(calls) for key, calls in by_tool.items()
    }
    assert {
        (g.server, g.tool, g.cause): (g.count, g.first_seen_at, g.last_seen_at) for g in summary.failure_groups
    } == {key: (len(times), min(times), max(times)) for key, times in by_failure.items()}
