"""`crux tap -- COMMAND`: nothing changes for the client or the server, and the session is recorded."""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from crux_local.tap.messages import LONGEST_READ
from crux_local.tap.stdio_relay import batch_command_line
from crux_local.views.reader import Reader
from crux_local.views.run_detail import run_detail
from tests.support.mock_server import tool
from tests.support.servers import Mock, wait_until

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a POSIX shell")


@posix
def test_any_bytes_pass_both_ways_with_stderr_and_the_exit_code(taps):
    noise = random.Random(1).randbytes(3_000_000) + b'\r\n{"id":1,"method":"x"}\n' + b"[" * 100_000 + b"\nno newline"
    command = taps.command("--", "sh", "-c", r"cat; printf 'log \377' >&2; exit 7")
    done = subprocess.run(command, input=noise, capture_output=True)
    assert (done.returncode, done.stderr, done.stdout == noise) == (7, b"log \xff", True)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Python may add LC_CTYPE")
def test_the_server_gets_the_same_environment_folder_and_arguments(taps, tmp_path):
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "CRUX_STATE_DIR") if name in os.environ}
    env |= {"ODD-NAME": "a=b\n\udcff", "EMPTY": ""}
    script = "cat /proc/$$/environ /proc/$$/cmdline; pwd; grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /dev/fd"
    server = ["sh", "-c", script, "--db", "--", "", "-h", "two words"]
    direct, tapped = (
        subprocess.run(command, env=env, cwd=tmp_path, input=b"", capture_output=True).stdout
        for command in (server, taps.command("--", *server))
    )
    assert tapped == direct


def test_a_session_is_one_run_and_keeps_no_payload(taps, tmp_path):
    pages = {"first": {"tools": [tool("echo")], "nextCursor": "2"}, "2": {"tools": [tool("admin.users.list")]}}
    client = taps.of_mock(Mock(tmp_path, pages=pages, noise={"ping": "Listening on Kepler\n"})).connect()
    client.request("tools/list", cursor="2")
    client.call(text="Tycho")
    client.call("admin.users.list", reply={"content": [{"type": "text", "text": "Brahe"}], "isError": True})
    client.call("call Ptolemy now", reply={"content": [], "isError": True})
    assert client.request("resources/read", uri="file:///Halley")["error"]["code"] == -32601
    client.ask("ping")
    client.close()

    taps.expect_steps(
        "connect ok",
        "discover ok",
        "call ok echo",
        "call error admin.users.list tool_error",
        "call error ••• tool_error",
        "cleanup ok",
    )
    assert taps.rows("SELECT name, status FROM runs") == [("editor → files", "error")]
    assert taps.rows("SELECT count(*) FROM spans WHERE name = 'resources/read'") == [(1,)]
    stored = taps.stored_text()
    assert "{text: string(5)}" in stored
    assert "stdout_noise" in stored
    assert [word for word in ("tycho", "brahe", "ptolemy", "halley", "kepler") if word in stored.lower()] == []
    crux = [sys.executable, "-m", "crux_local", "catalog", "files", "--json"]
    catalog = subprocess.run(crux, cwd=taps.project, capture_output=True, check=True).stdout
    assert {each["name"] for each in json.loads(catalog)["tools"]} == {"echo", "admin.users.list"}


def only_run(taps):
    with closing(Reader(taps.database)) as reader, reader.snapshot():
        return run_detail(reader, taps.rows("SELECT id FROM runs")[0][0])


def test_a_refused_probe_is_no_failure_and_the_verdict_names_a_hung_call(taps, tmp_path):
    client = taps.of_mock(Mock(tmp_path, hang_on=["tools/call"]))
    assert client.request("server/discover")["error"]
    client.connect().ask("tools/call", name="echo")
    taps.expect_steps("connect ok", "discover ok", "call running echo")
    run = only_run(taps)
    assert (run.status, run.verdict.headline) == ("running", "echo has not answered yet")
    assert run.spans[0].duration_ms is None


def test_an_earlier_failure_does_not_hide_a_hung_call(taps, tmp_path):
    client = taps.of_mock(Mock(tmp_path, hang_on=["tools/call"])).connect()
    client.ask("tools/call", name="echo")
    client.send(method="notifications/cancelled", params={"requestId": client.last_id, "reason": "timed out"})
    client.ask("tools/call", name="echo")
    taps.expect_steps("connect ok", "discover ok", "call error echo timeout", "call running echo")
    run = only_run(taps)
    assert run.verdict.headline.startswith("echo failed")
    (waiting,) = run.verdict.waiting
    assert (waiting.text, waiting.span) == ("echo has not answered yet", run.spans[-1].key)
    assert waiting.since == run.steps[-1].started_at


def test_capture_stops_when_it_is_turned_off(taps, tmp_path):
    (taps.project / "crux.toml").write_text('[privacy]\ncapture = ["payloads"]')
    client = taps.of_mock(Mock(tmp_path)).connect()
    client.call(text="Tycho")
    taps.expect_steps("connect ok", "discover ok", "call ok echo")
    (taps.project / "crux.toml").write_text("[privacy")
    client.call(text="Brahe")
    client.close()
    stored = taps.stored_text()
    assert ("Tycho" in stored, "Brahe" in stored) == (True, False)


def test_capture_is_that_of_the_project_that_has_the_database(taps, tmp_path):
    (taps.project / "crux.toml").write_text('[privacy]\ncapture = ["errors", "payloads"]')
    mock = Mock(tmp_path, stderr="starting with {env[DB_LOGIN]}", exit_on={"ping": 3})
    client = taps.of_mock(mock, cwd="/", env=os.environ | {"DB_LOGIN": "opensesame"}).connect()
    client.call(text="Tycho says opensesame")
    client.ask("ping")
    assert client.process.wait() == 3
    assert client.close() == "starting with opensesame\n"

    taps.expect_steps("connect ok", "discover ok", "call ok echo", "connect error process_exited")
    stored = taps.stored_text()
    assert ("Tycho says" in stored, "starting with" in stored, "opensesame" in stored) == (True, True, False)


@posix
@pytest.mark.parametrize(
    ("script", "status", "cause", "advice"),
    [
        (None, 127, "command_not_found", "follows `--` in args"),
        ("", 126, "not_executable", "follows `--` in args"),
        ("kill -SEGV $$", -11, "process_exited", "the client has it as the server's log"),
    ],
)
def test_a_server_that_does_not_start_is_diagnosed(taps, tmp_path, script, status, cause, advice):
    program = tmp_path / "server"
    if script is not None:
        # It has no #! line, which editors put up with.
        program.write_text(script)
        program.chmod(0o755 if script else 0o644)
    assert taps.start("--", program, cwd=tmp_path).process.wait() == status
    taps.expect_steps(f"connect error {cause}")
    assert advice in only_run(taps).verdict.fix


@posix
def test_a_hung_call_shows_as_running_and_a_signal_reaches_the_server(taps, tmp_path):
    mock = Mock(tmp_path, hang_on=["tools/call"])
    client = taps.of_mock(mock).connect()
    client.ask("tools/call", name="echo")
    client.send(method="notifications/cancelled", params={"requestId": client.last_id, "reason": "Request timed out"})
    client.ask("tools/call", name="echo")
    taps.expect_steps("connect ok", "discover ok", "call error echo timeout", "call running echo")

    client.process.terminate()
    assert client.process.wait() == -signal.SIGTERM
    assert mock.survivors == []
    taps.expect_steps("connect ok", "discover ok", "call error echo timeout", "call error echo timeout", "cleanup ok")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the server only sees its stdin close")
def test_killing_the_tap_kills_the_server(taps, tmp_path):
    mock = Mock(tmp_path, stubborn=True)
    client = taps.of_mock(mock).connect()
    taps.expect_steps("connect ok", "discover ok")
    client.process.kill()
    wait_until(lambda: not mock.survivors)
    taps.expect("SELECT attributes ->> '$.\"crux.cleanupStep\"' FROM spans WHERE name LIKE '%cleanup'", [("sigkill",)])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_a_full_disk_holds_up_no_call_and_what_is_lost_is_not_understated(taps, tmp_path):
    mock = Mock(tmp_path)
    client = taps.of_mock(mock).connect()
    taps.expect_steps("connect ok", "discover ok")
    (recording,) = [each for each in psutil.Process(client.process.pid).children() if each.pid not in mock.pids]
    recording.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
    for number in range(100):
        assert client.call(text=str(number))["result"]
    assert b"the recording is waiting" in next(line for line in client.process.stderr if line.strip())
    assert "the rest of this connection was not recorded" in client.close()
    assert client.process.returncode == 0


def test_calls_go_on_while_the_database_is_locked_and_are_recorded_later(taps, tmp_path):
    client = taps.of_mock(Mock(tmp_path)).connect()
    taps.expect_steps("connect ok", "discover ok")
    with closing(sqlite3.connect(taps.database, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        for number in range(600):
            assert client.call(text=str(number))["result"]
        client.close()
    query = "SELECT runs.status, count(*) FROM runs JOIN steps ON run_id = id AND phase = 'call' GROUP BY id ORDER BY 2"
    taps.expect(query, [("ok", 100), ("ok", 500)])


def test_calls_go_on_without_a_database_or_a_recording(taps, tmp_path):
    taps.database.mkdir(parents=True)
    mock = Mock(tmp_path)
    client = taps.of_mock(mock).connect()
    lines = iter(client.process.stderr.readline, b"")
    assert str(taps.database).encode() in next(line for line in lines if line.strip())
    (recording,) = [each for each in psutil.Process(client.process.pid).children() if each.pid not in mock.pids]
    recording.kill()
    assert client.call(text="still here")["result"]
    client.close()
    assert client.process.returncode == 0


def test_a_huge_message_passes_and_the_next_call_is_recorded(taps, tmp_path):
    client = taps.of_mock(Mock(tmp_path)).connect()
    text = "x" * (LONGEST_READ + 100_000)
    assert json.loads(client.call(text=text)["result"]["content"][0]["text"]) == {"text": text}
    client.call(text="small")
    client.close()
    taps.expect_steps("connect ok", "discover ok", "call unknown echo", "call ok echo", "cleanup ok")


def test_the_output_ends_although_a_process_that_was_left_behind_holds_it(taps, tmp_path):
    mock = Mock(tmp_path, grandchild=True, exit_on={"tools/call": 4})
    client = taps.of_mock(mock).connect()
    try:
        client.ask("tools/call", name="echo")
        assert client.process.wait(timeout=30) == 4
        taps.expect_steps("connect ok", "discover ok", "call error echo process_exited", "connect error process_exited")
    finally:
        os.kill(mock.pids[1], signal.SIGKILL)


def test_arguments_of_a_windows_script_are_quoted_for_cmd():
    line = batch_command_line(r"C:\Program Files\npx.cmd", ["a&b", "C:\\dir\\", 'say "hi"', "%PATH%", ""])
    words = r'"C:\Program Files\npx.cmd" "a&b" "C:\dir\\" "say ""hi""" "%%cd:~,%PATH%%cd:~,%" ""'
    assert line == f'cmd.exe /d /e:on /v:off /s /c "{words}"'


def test_signals_in_quick_succession_do_not_hang_the_tap(taps):
    server = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); print('{}', flush=True); sys.stdin.read()"
    )
    client = taps.start("--", sys.executable, "-c", server)
    client.read()
    for _ in range(20_000):
        os.kill(client.process.pid, signal.SIGINT)
    client.process.stdin.close()
    assert client.process.wait(30) == 0
