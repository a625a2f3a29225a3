import asyncio
import os
import sys

import pytest

from crux_local.project.config import Server
from crux_local.project.discovery import discover
from crux_local.runtime import mcp_source, stdio
from crux_local.runtime.client import stdio as stdio_channel
from tests.support.servers import Mock

TOKEN = "hunter2-dummy-value"


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(stdio_channel, "GRACE_SECS", 0.3)


def script(path, text, mode=0o755):
    path.write_bytes(text.encode())
    path.chmod(mode)
    return path


def test_a_command_off_the_path_names_the_folders_searched(discover_one, tmp_path, monkeypatch, recorded):
    script(tmp_path / "crm-server", "#!/bin/sh\n")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    diagnosis = discover_one(stdio(command="crm-server")).diagnosis
    assert (diagnosis.phase, diagnosis.cause) == ("connect", "command_not_found")
    assert "/usr/bin, /bin" in diagnosis.fix and "absolute path" in diagnosis.fix
    assert recorded.of("mcp.cleanup") == recorded.of("mcp.discover") == []


def test_a_command_line_given_as_the_command_is_explained_and_not_kept(discover_one, recorded):
    diagnosis = discover_one(stdio(command=f"npx crm --key a/{TOKEN}")).diagnosis
    assert diagnosis.cause == "command_not_found" and "no shell" in diagnosis.fix
    assert TOKEN not in recorded.text


def test_a_missing_working_directory(discover_one, tmp_path):
    assert discover_one(Mock(tmp_path).transport(cwd=tmp_path / "gone")).diagnosis.cause == "cwd_not_found"


@pytest.mark.parametrize(
    ("text", "mode", "expected"),
    [
        ("#!/gone/python\n", 0o755, "its interpreter /gone/python does not"),
        ("#!/bin/sh\r\n", 0o755, "Windows line ending"),
        ("#!/bin/sh\n", 0o644, "is not executable"),
        ("print(1)\n", 0o755, "not a program"),
    ],
)
def test_a_file_that_cannot_be_run(discover_one, tmp_path, text, mode, expected):
    diagnosis = discover_one(stdio(command=script(tmp_path / "server", text, mode))).diagnosis
    assert diagnosis.cause == "not_executable" and expected in diagnosis.summary


def test_the_child_gets_no_shell_and_only_the_configured_environment(discover_one, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRELATED_SECRET", TOKEN)
    seen = tmp_path / "seen"
    code = f"import os, sys; open({str(seen)!r}, 'w').write(repr((sys.argv[1:], dict(os.environ))))"
    discover_one(stdio(command=sys.executable, args=["-c", code, "$HOME; a b"], env={"GIVEN": "1"}))
    arguments, environment = eval(seen.read_text())
    assert arguments == ["$HOME; a b"]
    assert environment["GIVEN"] == "1" and environment["PATH"] == os.environ["PATH"]
    assert "UNRELATED_SECRET" not in environment


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
@pytest.mark.parametrize("ending", ["\n", ""])
def test_stray_output_is_skipped_with_a_warning(discover_one, tmp_path, recorded, method, ending):
    mock = Mock(tmp_path, noise={method: f"Ready, using {TOKEN} {{ok}}{ending}"})
    result = discover_one(mock.transport(env={"K": TOKEN}))
    assert result.status == "ok" and len(result.listing.tools) == 1
    assert [warning.cause for warning in result.warnings] == ["stdout_noise"]
    assert result.stdout_sample == "Ready, using ••• {ok}"
    assert "stdout_noise" in recorded.text and "Ready" not in recorded.text


@pytest.mark.parametrize(("method", "phase"), [("initialize", "connect"), ("tools/list", "discover")])
def test_an_exit_is_reported_without_a_timeout_though_a_grandchild_holds_the_pipes(
    discover_one, tmp_path, recorded, method, phase
):
    mock = Mock(tmp_path, exit_on={method: 3}, stderr="bad key {env[K]}", grandchild=True)
    result = discover_one(mock.transport(env={"K": TOKEN}), timeout_secs=None)
    assert (result.diagnosis.phase, result.diagnosis.cause) == (phase, "process_exited")
    assert result.diagnosis.evidence == {"exit_code": 3}
    assert result.stderr == "bad key •••" and "bad key" not in recorded.text
    assert len(mock.pids) == 2 and mock.survivors == []


def test_a_signal_is_named(discover_one, tmp_path):
    result = discover_one(Mock(tmp_path, exit_on={"initialize": -9}).transport())
    assert result.diagnosis.evidence == {"signal": "SIGKILL"}


def test_captured_errors_keep_the_scrubbed_stderr(discover_one, tmp_path, recorded):
    mock = Mock(tmp_path, exit_on={"initialize": 1}, stderr="x" * 40_000 + "\nbad key {env[K]}")
    discover_one(mock.transport(env={"K": TOKEN}), capture="errors")
    assert recorded.values("mcp.connect", "crux.stderr") == ["bad key •••"]


@pytest.mark.parametrize(("method", "phase"), [("initialize", "connect"), ("tools/list", "discover")])
def test_a_silent_server_times_out_and_is_ended(discover_one, tmp_path, method, phase):
    mock = Mock(tmp_path, hang_on=[method])
    diagnosis = discover_one(mock.transport(), timeout_secs=1).diagnosis
    assert (diagnosis.phase, diagnosis.cause) == (phase, "timeout")
    assert mock.pids and mock.survivors == []


def test_a_program_that_is_no_mcp_server(discover_one):
    assert discover_one(stdio(command="cat")).diagnosis.cause == "not_mcp"


@pytest.mark.parametrize("launch", [{"command": "sh\0private"}, {"args": ["\0"]}, {"cwd": "\0"}, {"env": {"\0": ""}}])
def test_a_nul_is_named(discover_one, recorded, launch):
    assert "NUL" in discover_one(stdio(**{"command": "sh"} | launch)).diagnosis.summary
    assert "private" not in recorded.text


def test_a_secret_that_a_logger_wrapped_is_masked_in_pieces(discover_one, tmp_path):
    logged = "ERROR  refused '9f86d081884c7d659a2f   server.py:12\n       eaa0c55ad015' at once\nsent 9f86d0818…"
    mock = Mock(tmp_path, exit_on={"initialize": 1}, stderr=logged)
    result = discover_one(mock.transport(env={"K": "9f86d081884c7d659a2feaa0c55ad015"}))
    assert result.stderr == "ERROR  refused '•••   server.py:12\n       •••' at once\nsent •••…"


@pytest.mark.parametrize(
    ("settings", "spoken"),
    [
        ({"era": "modern"}, "2026-07-28"),
        ({"versions": ["2024-11-05"], "exit_on": {"server/discover": 1}}, "2024-11-05"),
        ({"versions": ["2024-10-07"], "hang_on": ["server/discover"]}, "2024-10-07"),
        ({"replies": {"initialize": {"protocolVersion": "2025-03-26"}}}, "2025-03-26"),
    ],
)
def test_both_eras_and_older_servers_connect(discover_one, tmp_path, recorded, settings, spoken):
    result = discover_one(Mock(tmp_path, **settings).transport())
    assert result.status == "ok" and len(result.listing.tools) == 1
    assert recorded.values("mcp.connect", "crux.protocolVersion") == [spoken]


@pytest.mark.parametrize("era", ["modern", "handshake"])
def test_a_version_mismatch_shows_both_sides(discover_one, tmp_path, era):
    diagnosis = discover_one(Mock(tmp_path, era=era, versions=["2031-01-01"]).transport()).diagnosis
    assert diagnosis.cause == "protocol_mismatch"
    assert "2031-01-01" in diagnosis.summary and "2026-07-28" in diagnosis.summary


def test_a_refused_handshake_keeps_its_code_and_not_its_text(discover_one, tmp_path, recorded):
    mock = Mock(tmp_path, errors={"initialize": {"code": -32603, "message": "database is down"}})
    result = discover_one(mock.transport())
    assert (result.diagnosis.cause, result.diagnosis.evidence) == ("server_error", {"rpc_code": -32603})
    assert result.detail == "database is down" and "database" not in recorded.text


@pytest.mark.parametrize(
    ("settings", "step"), [({}, "stdin"), ({"grandchild": True}, "sigterm"), ({"stubborn": True}, "sigkill")]
)
def test_cleanup_records_what_it_took(discover_one, tmp_path, recorded, request, settings, step):
    if step == "sigkill":
        request.getfixturevalue("short_grace")
    mock = Mock(tmp_path, **settings)
    assert discover_one(mock.transport()).status == "ok"
    assert recorded.values("mcp.cleanup", "crux.cleanupStep") == [step]
    assert recorded.values("mcp.cleanup", "crux.outcome") == ["ok"]
    assert mock.pids and mock.survivors == []


@pytest.mark.parametrize("ending", ["finish", "timeout", "cancel"])
def test_a_stubborn_server_behind_a_wrapper_leaves_nothing(tmp_path, recorded, short_grace, ending):
    mock = Mock(tmp_path, stubborn=True, hang_on=[] if ending == "finish" else ["tools/list"])
    wrapper = script(tmp_path / "wrapper", '#!/bin/sh\n"$@"\necho done >&2\n')
    transport = stdio(command=wrapper, args=[mock.command, *mock.args])
    source = mcp_source(id="crm", transport=transport, timeout_secs=1 if ending == "timeout" else None)

    async def run():
        def cancel_when_listing(server, stage):
            if ending == "cancel" and stage == "listing":
                task.cancel()

        task = asyncio.create_task(discover([Server(source)], recorded.provider, on_progress=cancel_when_listing))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(run()) == (ending == "cancel")
    assert mock.pids and mock.survivors == []
    assert recorded.values("mcp.cleanup", "crux.cleanupStep") == ["sigkill"]
    assert len(recorded.roots) == 1


def test_white_space_around_a_command_is_named(discover_one):
    assert "white space" in discover_one(stdio(command=f"{sys.executable} ")).diagnosis.fix
