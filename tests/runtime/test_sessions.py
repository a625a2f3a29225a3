"""A client's session as runs, in a real database."""

import sqlite3
import time
from contextlib import closing

import pytest

from crux_local.ingest.recorder import recorder
from crux_local.privacy.settings import PrivacySettings
from crux_local.runtime.failure import Failure
from crux_local.runtime.session_runs import CALLS_A_RUN, IDLE_NS, SessionRuns
from crux_local.runtime.tracing import StepPrivacy

CALL = {"crux.serverId": "files", "crux.tool.name": "read", "crux.remoteName": "read"}


@pytest.fixture
def session(tmp_path):
    with recorder(tmp_path / "local.db", PrivacySettings()) as recording:
        runs = SessionRuns("files", recording.provider)

        def rows(query):
            recording.force_flush()
            with closing(sqlite3.connect(tmp_path / "local.db")) as db:
                return db.execute(query).fetchall()

        yield runs, rows


def call(runs, at=None):
    run = runs.hold(is_call=True, at=at)
    run.step("call", CALL, StepPrivacy(), started=at).end(at=at)
    runs.release(run, at)


def eventually(read, expected):
    deadline = time.monotonic() + 20
    while read() != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert read() == expected


def test_a_run_rolls_over_and_waits_for_its_slow_call(session):
    runs, rows = session
    runs.name_client("cursor")
    with runs.use(is_call=True) as first, first.step("call", CALL, StepPrivacy()):
        for _ in range(CALLS_A_RUN + 1):
            call(runs)
        assert first.root.is_recording()
    assert not first.root.is_recording()
    runs.close()
    query = "SELECT name, runs.status, count(*) FROM runs JOIN steps ON run_id = id GROUP BY id ORDER BY runs.started"
    eventually(lambda: rows(query), [("cursor → files", "ok", CALLS_A_RUN), ("cursor → files", "ok", 2)])


def test_an_idle_run_ends_when_it_was_last_used(session):
    runs, rows = session
    start = time.time_ns() - 3 * IDLE_NS
    call(runs, start)
    call(runs, start + IDLE_NS - 1)
    call(runs, start + 2 * IDLE_NS - 1)
    runs.end_if_idle()
    assert rows("SELECT status, ended - started FROM runs ORDER BY started") == [("ok", IDLE_NS - 1), ("ok", 0)]


def test_a_call_in_flight_is_running_until_it_ends(session):
    runs, rows = session
    query = "SELECT name, runs.status, steps.status, tool FROM runs JOIN steps ON run_id = id"
    with runs.use(is_call=True) as run, run.step("call", CALL, StepPrivacy()):
        runs.end_if_idle(time.time_ns() + 2 * IDLE_NS)
        eventually(lambda: rows(query), [("files", "running", "running", "read")])
    runs.name_client("zed")
    eventually(lambda: rows(query), [("zed → files", "running", "ok", "read")])
    runs.close()
    assert rows(query) == [("zed → files", "ok", "ok", "read")]
    assert rows("SELECT count(*) FROM spans") == [(2,)]


def test_another_request_is_a_span_and_no_step(session):
    runs, rows = session
    with runs.use() as run:
        run.request("resources/read", {}, StepPrivacy()).end(
            Failure("server_error", "it failed", "Fix it.", rpc_code=-1)
        )
    runs.close()
    assert rows("SELECT name FROM spans WHERE parent_id IS NOT NULL") == [("resources/read",)]
    assert rows("SELECT status, (SELECT count(*) FROM steps) FROM runs") == [("error", 0)]
