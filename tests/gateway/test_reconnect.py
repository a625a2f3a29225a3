import os
import signal
from datetime import UTC, datetime

import anyio
import pytest

from crux_local.gateway.upstream import Backoff
from tests.gateway.harness import eventually, outcomes, text_of
from tests.support.servers import http_server

pytestmark = pytest.mark.anyio


def test_the_waits_double_up_to_five_minutes_and_a_crash_loop_is_slowed_too():
    backoff = Backoff(30)
    assert [backoff.after_failure() for _ in range(6)] == [30, 60, 120, 240, 300, 300]
    assert (backoff.after_loss(3600), backoff.after_failure()) == (0, 30)
    assert [backoff.after_loss(1) for _ in range(6)] == [0, 0, 0, 30, 60, 120]
    assert backoff.after_loss(3600) == 0


async def test_a_call_in_flight_fails_clearly_and_is_not_repeated(project, era):
    crm = project.server("crm", 'prefix = "crm_"', hang_on=["tools/call"])
    other = project.server("other", 'prefix = "other_"')

    async def kill_mid_call():
        await eventually(crm.received)
        assert not (await session.call("other_echo")).is_error
        crm.change(hang_on=[])
        os.kill(crm.pids[0], signal.SIGKILL)

    async with project.session(era) as session, anyio.create_task_group() as tasks:
        await session.names()
        tasks.start_soon(kill_mid_call)
        told = text_of(await session.call("crm_echo", {"text": "once"}))
        assert "ended by SIGKILL" in told and "may or may not have run" in told
        assert not (await session.call("crm_echo", {"text": "later"})).is_error
        assert session.notices == 0  # The list of tools never changed.
    assert [call["arguments"]["text"] for call in crm.received()] == ["once", "later"]
    assert (len(crm.pids), len(other.pids)) == (2, 1)
    _, lost, _ = project.steps("connect", server="crm")
    assert lost.diagnosis.summary.startswith("the connection was lost: ") and lost.diagnosis.cause == "process_exited"
    assert outcomes(project.steps("cleanup", server="crm")) == [("cleanup", "ok")] * 2


async def test_a_server_that_is_down_says_when_it_will_be_tried_again(project, caplog):
    crm = project.server("crm", transport='env = { KEY = "a-configured-value" }', stderr="bad key {env[KEY]}")
    async with project.session() as session:
        await session.names()
        crm.change(exit_on={"initialize": 3})
        before = datetime.now(UTC)
        os.kill(crm.pids[0], signal.SIGKILL)
        status = await project.reaches("crm", "failed")
        assert 30 <= (status.next_retry_at - before).total_seconds() <= 30 + (datetime.now(UTC) - before).seconds + 1
        told = text_of(await session.call("echo"))
    assert "crm is not connected: the process exited with code 3" in told and "will try to connect again in" in told
    assert status.run_id == project.run().id
    assert "│ bad key •••" in caplog.text
    assert "a-configured-value" not in caplog.text and b"bad key" not in project.stored


async def test_stopping_during_an_attempt_says_nothing_against_the_server(project):
    crm = project.server("crm")
    async with project.session() as session:
        await session.names()
    crm.change(hang_on=["initialize"])
    project.set(startup_wait_secs=0)
    async with project.session():
        await eventually(lambda: len(project.steps("connect")) == 2)  # It is shown as running.
    assert (project.catalog("crm").status, project.availability("crm")) == ("ok", {"echo": "active"})
    assert outcomes(project.steps("cleanup")) == [("cleanup", "ok")] * 2


async def test_without_auto_reconnect_a_dead_server_stays_dead_and_its_tools_go(project):
    crm = project.server("crm", "auto_reconnect = false")
    project.set(retry_secs=0.01)
    async with project.session() as session:
        await session.names()
        os.kill(crm.pids[0], signal.SIGKILL)
        await project.reaches("crm", "failed", next_retry_at=None)
        await eventually(lambda: session.notices)
        assert await session.names() == []
        assert "not connected: crm" in text_of(await session.call("echo"))
    assert len(crm.pids) == 1


async def test_a_child_that_hangs_is_found_by_the_check_and_replaced(project):
    crm = project.server("crm", "timeout_secs = 1")
    project.set(check_secs=0.05, retry_secs=0.05)
    async with project.session() as session:
        await session.names()
        crm.change(hang_on=["tools/list"])
        await eventually(lambda: len(crm.pids) > 1)
        crm.change(hang_on=[])
        await project.reaches("crm", "connected")
        assert not (await session.call("echo")).is_error
    assert project.steps("discover")[1].diagnosis.cause == "timeout"


async def test_a_remote_server_recovers_and_a_failed_check_spares_the_call_in_flight(project):
    state = {"status": 200, "finish": False}

    def respond(exchange):
        while exchange.body.get("method") == "tools/call" and not state["finish"]:
            state["status"] = 503
            exchange.server.stopping.wait(0.01)
        return exchange.mcp() if state["status"] == 200 else exchange.reply(503)

    async def finish_after_the_failed_check():
        await eventually(lambda: state["status"] == 503)
        status = await project.reaches("crm", "pending")
        assert status.diagnosis.evidence["http_status"] == 503
        state.update(status=200, finish=True)

    with http_server(respond) as remote:
        project.add(f'[[mcp.servers]]\nname = "crm"\ntransport = {{ url = "{remote.url}" }}\n')
        project.set(check_secs=0.05, retry_secs=0.05)
        async with project.session() as session, anyio.create_task_group() as tasks:
            tasks.start_soon(finish_after_the_failed_check)
            assert not (await session.call("echo")).is_error
            assert not (await session.call("echo")).is_error
    assert [step.status for step in project.steps("connect")] == ["ok", "ok"]
