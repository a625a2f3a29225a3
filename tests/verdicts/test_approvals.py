"""Each request for approval has its own outcome and links."""

import re
import time
from random import Random
from types import SimpleNamespace

import pytest

from crux_local.runs.approvals import overall_state
from crux_local.runtime import ApprovalInvalid, ApprovalRequired, ToolCall, tool_policy
from crux_local.views import run_detail, run_words
from crux_local.views.run_detail import shared_run
from crux_local.views.run_markdown import run_markdown
from crux_local.web.rendering import render_standalone
from tests.support.crux_runs import CruxRun

pytestmark = pytest.mark.anyio

WRITES = tool_policy(id="writes", match="update", action="request_approval", when=lambda call: call.id != "free")
# The first call is to the same tool and needs no approval, so order alone would pair the rest wrongly.
TURN = [ToolCall("update", {}, id) for id in ("free", "a", "b", "c")]


@pytest.fixture
def ask(support):
    async def ask(calls):
        with pytest.raises(ApprovalRequired) as suspended:
            async with support(WRITES).open() as tools:
                await tools.call_all(calls)
        return suspended.value.requests

    return ask


@pytest.fixture
def resume(support):
    async def resume(calls, answers):
        async with support(WRITES).open() as tools:
            await tools.call_all(calls, answers)

    return resume


def details(local):
    return [local.run(summary.id) for summary in local.runs()]


def cells(run):
    [row] = run.phases
    return {
        cell.phase: (cell.step.state, run_words.phase_outcome(cell, row.phases, False))
        for cell in row.phases
        if cell.step
    }


async def test_three_requests_of_one_turn_each_have_their_outcome_and_call(local, ask, resume):
    a, b, c = await ask(TURN)
    assert (local.run().verdict.state, local.run().verdict.headline) == (
        "waiting",
        "3 calls asked for approval: 3 waiting",
    )
    await resume(TURN, [a.approve(), b.deny(), c.approve()])

    asking, resuming = details(local)
    assert (asking.status, asking.verdict.state) == ("suspended", "answered")
    assert asking.verdict.headline == "3 calls asked for approval: 2 approved, 1 denied"
    assert (resuming.status, resuming.verdict.headline) == (
        "blocked",
        "1 of 3 requests for approval was denied: update",
    )
    for run in (asking, resuming):
        assert cells(run)["approval"] == ("denied", "2 approved, 1 denied")
        shown = run.verdict.approvals
        assert [(each.call_id, each.outcome, [event.what for event in each.events]) for each in shown] == [
            ("a", "approved", ["asked", "approved", "called"]),
            ("b", "denied", ["asked", "denied"]),
            ("c", "approved", ["asked", "approved", "called"]),
        ]
        for approval in shown:
            assert [event.run.id for event in approval.events[:2]] == [asking.id, resuming.id]
            for event in approval.events:
                linked = local.view(run_detail.run_detail, event.run.id, event.span).selected
                assert linked.attributes["crux.tool.call_id"] == approval.call_id
        assert len(re.findall("Approval for update", run_markdown(run))) == 3
    page = render_standalone(local.view(shared_run, resuming.id))
    assert len(re.findall('<a href="#s-', re.search('id="approvals".*?</ul>', page, re.DOTALL)[0])) == 5


async def test_resuming_wrongly_and_then_rightly_shows_every_attempt(local, ask, resume):
    [request] = await ask(TURN[1:2])
    with pytest.raises(ApprovalInvalid):
        await resume([ToolCall("update", {"text": "other"}, "a")], [request.approve()])
    assert details(local)[0].verdict.state == "invalid"
    await resume(TURN[1:2], [request.approve()])
    with pytest.raises(ApprovalInvalid):  # a replay, which takes nothing back
        await resume(TURN[1:2], [request.approve()])

    asking, wrong, right, replay = runs = details(local)
    assert (asking.verdict.state, asking.verdict.headline) == (
        "approved",
        "update asked for approval, and was approved",
    )
    assert (cells(asking)["policy"][0], cells(asking)["approval"]) == ("ok", ("approved", "asked, then approved"))
    assert not {"waiting", "pending"} & {span.status for span in asking.spans}
    assert wrong.verdict.headline == "The approval for update was invalid: changed since the request: arguments"
    for run in runs:
        [approval] = run.verdict.approvals
        assert approval.outcome == "approved"
        assert [(event.what, event.run.id) for event in approval.events] == [
            ("asked", asking.id),
            ("invalid", wrong.id),
            ("approved", right.id),
            ("called", right.id),
            ("invalid", replay.id),
        ]


async def test_a_run_waits_while_any_of_its_requests_does(local, ask, resume):
    a, _ = await ask(TURN[1:3])
    await resume(TURN[1:2], [a.approve()])
    asking = details(local)[0]
    assert (asking.verdict.state, cells(asking)["approval"]) == ("waiting", ("waiting", "1 waiting, 1 approved"))


async def test_a_request_that_can_no_longer_be_answered_does_not_wait(local, ask, resume, monkeypatch):
    [approved] = await ask(TURN[1:2])
    await resume(TURN[1:2], [approved.approve()])
    await ask(TURN[1:2])
    with monkeypatch.context() as patch:
        patch.setattr("crux_local.runtime.approval.time", SimpleNamespace(time=lambda: time.time() - 7200))
        await ask(TURN[1:2])

    listed = local.runs(status="suspended")
    assert [run.approval for run in listed] == ["approved", "waiting", "expired"]
    assert [(run.approval, run.headline) for run in listed] == [
        (verdict.state, verdict.headline) for verdict in (local.run(run.id).verdict for run in listed)
    ]
    assert [run.id for run in local.runs(status="waiting")] == [listed[1].id]


async def test_a_request_that_is_answered_in_its_own_run_counts_once(local, support):
    async with support(WRITES).open() as tools:
        with pytest.raises(ApprovalRequired) as suspended:
            await tools.call("update")
        failing = await tools.call("update", approval=suspended.value.request.deny())
    assert failing.outcome == "denied"
    run = local.run()
    assert (run.verdict.headline, cells(run)["approval"]) == ("update was denied approval", ("denied", "denied"))
    assert [[event.what for event in each.events] for each in run.verdict.approvals] == [["asked", "denied"]]


def test_an_answer_whose_request_is_unknown_is_still_shown(local):
    run = CruxRun()
    run.approval("update", "approved")
    local.send(*run.otel())
    assert [(each.outcome, len(each.events)) for each in local.run().verdict.approvals] == [("approved", 1)]


@pytest.mark.parametrize("seed", range(5))
def test_outcomes_and_the_filter_agree_with_a_replay_when_ids_repeat(local, seed):
    random, expected, open_requests, spans = Random(seed), {}, {}, []
    for n in range(30):
        run, is_asking = CruxRun(start=1000 * n), random.random() < 0.4
        for approval in random.sample(["c1", "c2", "c3"], random.choice((1, 2))):
            phase = "request" if is_asking else random.choice(("approved", "denied", "token-mismatch"))
            run.approval("update", phase, approval)
            if is_asking:
                open_requests[approval] = (outcomes := expected.setdefault(run.id, []), len(outcomes))
                outcomes.append("waiting")
            elif approval in open_requests:
                outcomes, place = open_requests[approval]
                if outcomes[place] in ("waiting", "invalid"):
                    outcomes[place] = "invalid" if phase == "token-mismatch" else phase
        spans += run.otel()
    random.shuffle(spans)
    local.send(*spans)

    assert {id: [each.outcome for each in local.run(id).verdict.approvals] for id in expected} == expected
    waiting = {run.id for run in local.runs(status="waiting")}
    assert waiting == {id for id, outcomes in expected.items() if overall_state(outcomes) == "waiting"}


async def test_a_run_that_asked_is_found_by_what_the_list_says_of_it_now(local, ask, resume):
    def found(query):
        return [run.approval for run in local.runs(status="suspended", q=query)]

    a, b, c = await ask(TURN)
    assert (found("waiting"), found("approved")) == (["waiting"], [])
    await resume(TURN, [a.approve(), b.deny(), c.approve()])
    [alone] = await ask(TURN[1:2])
    await resume(TURN[1:2], [alone.approve()])

    assert sorted(found("approved")) == ["answered", "approved"]
    assert (found("denied"), found("waiting"), found("expired")) == (["answered"], [], [])
    for run in local.runs(status="suspended"):
        assert run.approval in found(f"{run.approval} {run.headline}")
