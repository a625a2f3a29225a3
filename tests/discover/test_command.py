import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from crux_local.cli import main, slow_start
from tests.support import released
from tests.support.mock_server import tool
from tests.support.servers import Mock, http_server, wait_until

CRUX = [sys.executable, "-m", "crux_local", "discover"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def discover(*arguments):
    return CliRunner().invoke(main, ["discover", *arguments], catch_exceptions=False)


def test_json_and_exit_status(tmp_path):
    good, bad = Mock(tmp_path, tools=[tool("a"), tool("b")]), Mock(tmp_path, exit_on={"initialize": 3})
    (tmp_path / "crux.toml").write_text(good.toml("good", 'prefix = "g_"\nblocked_tools = ["b"]') + bad.toml("bad"))
    result = discover("--json")
    first, second = json.loads(result.stdout)["servers"]
    assert result.exit_code == 1
    assert (first["id"], first["status"], first["diagnosis"], first["warnings"]) == ("good", "ok", None, [])
    assert [(each["name"], each["remote_name"], each["exposed"]) for each in first["tools"]] == [
        ("g_a", "a", True),
        ("g_b", "b", False),
    ]
    assert (second["status"], second["diagnosis"]["cause"]) == ("failed", "process_exited")
    assert discover("good").exit_code == 0 and len(bad.pids) == 1
    typo = discover("god")
    assert typo.exit_code == 2 and "Did you mean good?" in typo.stderr


def test_a_long_error_says_that_it_is_cut_short(tmp_path):
    message = "".join(f"line {number}\n" for number in range(30))
    mock = Mock(tmp_path, errors={"tools/list": {"code": 1, "message": message}})
    (tmp_path / "crux.toml").write_text(mock.toml("crm"))
    assert "│ line 11\n  … and more" in discover().stdout
    assert "line 29" in discover("--json").stdout


def test_a_collision_stays_when_only_one_side_is_named(tmp_path):
    mock = Mock(tmp_path)
    (tmp_path / "crux.toml").write_text(mock.toml("one") + mock.toml("two"))
    discover()
    assert 'one and two both expose "echo"' in discover("one").stdout
    (tmp_path / "crux.toml").write_text(mock.toml("one") + mock.toml("two", 'prefix = "two_"'))
    assert discover("one").exit_code == 0


def test_a_tool_that_cannot_be_used_collides_with_nothing(tmp_path):
    good, bad = Mock(tmp_path), Mock(tmp_path, tools=[tool("echo", {"type": "array"})])
    (tmp_path / "crux.toml").write_text(good.toml("one") + bad.toml("two"))
    assert "invalid schema" in discover().stdout
    assert discover("one").exit_code == 0


def test_a_failure_says_what_changed_since_it_last_worked():
    with http_server(lambda exchange: exchange.mcp() if exchange.path == "/v1" else exchange.reply(401)) as server:
        worked, moved = (["--id", "crm", "--url", server.origin + path] for path in ("/v1", "/v2"))
        assert "Last worked" not in discover(*moved).stdout
        (success,) = json.loads(discover(*worked, "--json").stdout)["servers"]
        assert "Since then: endpoint path /v1 → /v2. 1 tool is now stale." in discover(*moved).stdout
        (failure,) = json.loads(discover(*moved, "--json").stdout)["servers"]
    assert failure["since_it_worked"]["run"]["id"] == success["run_id"] and success["since_it_worked"] is None
    assert "Nothing recorded has changed" in discover(*worked).stdout


def test_a_changed_launch_is_named_without_its_values(tmp_path):
    good, bad = Mock(tmp_path), Mock(tmp_path, exit_on={"initialize": 3})
    (tmp_path / "crux.toml").write_text(good.toml("crm", transport='env.OLD = "1"'))
    discover()
    (tmp_path / "crux.toml").write_text(bad.toml("crm", transport='env.NEW = "1"'))
    assert "the arguments changed; variable OLD was removed; variable NEW was added." in discover().stdout


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, arguments are always Unicode")
def test_an_argument_that_the_locale_cannot_encode_is_named(tmp_path):
    (tmp_path / "crux.toml").write_text(Mock(tmp_path).toml("crm", transport='env.CITY = "K\\u00f6ln"'))
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"that ascii cannot encode" in subprocess.run([*CRUX, "--json"], env=ascii_only, capture_output=True).stdout


def test_one_offs(tmp_path):
    mock = Mock(tmp_path)
    assert discover("--id", "local", "--", mock.command, *mock.args).exit_code == 0
    with http_server() as server:
        assert discover("--id", "remote", "--url", server.url).exit_code == 0
        for misuse in (["--url", server.url], ["--id", "x"], ["--id", "x", "--url", server.url, "--", "cat"]):
            assert discover(*misuse).exit_code == 2


def test_other_clients_files_are_named_and_not_started(tmp_path):
    mock = Mock(tmp_path)
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"a": {"command": mock.command, "args": mock.args}}}))
    result = discover()
    assert result.exit_code == 2 and f"--config {tmp_path / '.mcp.json'}" in result.stderr and mock.pids == []
    assert discover("--config", ".mcp.json").exit_code == 0


def test_an_unset_variable_fails_before_any_request_and_a_rejected_one_is_named(tmp_path, monkeypatch):
    with http_server(lambda exchange: exchange.reply(401)) as server:
        transport = f'{{ url = "{server.url}", headers = {{ Authorization = "Bearer {{env:CRM_TOKEN}}" }} }}'
        (tmp_path / "crux.toml").write_text(f'[[mcp.servers]]\nname = "crm"\ntransport = {transport}')
        assert "headers.Authorization needs the variable CRM_TOKEN" in discover().stdout
        assert server.requests == []
        monkeypatch.setenv("CRM_TOKEN", "expired")
        assert "Authorization header, which comes from CRM_TOKEN" in discover().stdout


def test_a_servers_text_cannot_act_on_the_terminal(tmp_path):
    escape = "\x1b]0;title\x07[bold]"
    mock = Mock(
        tmp_path,
        stderr=escape,
        noise={"initialize": escape + "\n"},
        pages={"first": {"tools": [tool(escape)], "nextCursor": "x"}, "x": "error"},
    )
    output = discover("--id", "a", "--", mock.command, *mock.args).output
    assert "\x1b" not in output and output.count("⟨U+001B⟩]0;title⟨U+0007⟩[bold]") == 3


@pytest.mark.parametrize("options", [[], ["--json", "--capture", "errors,payloads"]])
def test_no_secret_reaches_the_database_or_the_terminal(tmp_path, monkeypatch, options):
    secrets = {place: f"plum{place}jam" for place in ("header", "query", "user", "path", "argument", "flag", "env")}
    monkeypatch.setenv("PATH_PART", secrets["path"])
    child = Mock(tmp_path, exit_on={"initialize": 1}, stderr="starting {argv} {env[K]} Bearer fromstderr123")
    child.args += [secrets["argument"], f"--k={secrets['flag']}"]

    def echo(exchange):
        exchange.reply(500, f"{exchange.path} {exchange.headers} {secrets['user']}".encode())

    with http_server(echo) as server:
        url = server.origin.replace("//", f"//me:{secrets['user']}@") + f"/{{env:PATH_PART}}?k={secrets['query']}"
        remote = f'[[mcp.servers]]\nname = "web"\ntransport.url = "{url}"\n'
        remote += f'transport.headers.X = "Key {secrets["header"]}"\n'
        (tmp_path / "crux.toml").write_text(remote + child.toml("child", transport=f'env.K = "{secrets["env"]}"'))
        done = subprocess.run([*CRUX, *options], capture_output=True)
    kept = b"".join(path.read_bytes() for path in (tmp_path / ".crux").iterdir())
    assert b"starting" in done.stdout and b"process_exited" in kept and b"server_error" in kept
    for secret in [*secrets.values(), "fromstderr123"]:
        assert secret.encode() not in done.stdout + done.stderr + kept, secret


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_process(tmp_path, interruption):
    mock = Mock(tmp_path, hang_on=["initialize"], grandchild=True)
    command = [*CRUX, "--id", "a", "--", mock.command, *mock.args]
    # A test runner in the background ignores SIGINT, and its children would too. They do not inherit a handler.
    # `preexec_fn` is no way round that: it runs OpenTelemetry's fork hook, which can deadlock.
    earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    crux = subprocess.Popen(command)
    signal.signal(signal.SIGINT, earlier_handler)
    with crux:
        wait_until(lambda: len(mock.pids) == 2)
        crux.send_signal(interruption)
        crux.send_signal(interruption)
    assert crux.returncode == 130 and mock.survivors == []


def test_released_servers(tmp_path, monkeypatch):
    monkeypatch.undo()  # npm and pip read their settings from the real home folder
    commands = {
        "filesystem": [*released.npm_server("filesystem"), str(tmp_path)],
        "everything": released.npm_server("everything"),
        "time": released.time_server(),
    }
    entries = {name: {"command": line[0], "args": line[1:]} for name, line in commands.items()}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": entries}))
    result = discover("--config", str(tmp_path / ".mcp.json"), "--db", str(tmp_path / "db"), "--json")
    assert result.exit_code == 0, result.stdout
    names = [
        {each["name"] for each in server["tools"] if each["exposed"]} for server in json.loads(result.stdout)["servers"]
    ]
    assert "read_text_file" in names[0] and "echo" in names[1] and names[2] == {"get_current_time", "convert_time"}


@pytest.mark.parametrize("command", ["discover", "lock", "check"])
def test_what_is_needed_only_after_the_servers_is_not_imported_before_them(command):
    slow = {"rich", "jsonschema", "importlib.metadata", "crux_local.ingest.pipeline", "crux_local.catalog.solver"}
    code = f"import sys, crux_local.cli.{command}; print(*{slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_a_slow_server_has_its_progress_shown_on_a_terminal(tmp_path):
    mock = Mock(tmp_path, start_delay=1)
    as_a_terminal = os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
    command = [*CRUX, "--id", "slow", "--", mock.command, *mock.args]
    finished = subprocess.run(command, env=as_a_terminal, capture_output=True, text=True, check=True)
    assert "connecting" in finished.stderr and "Traceback" not in finished.stderr


def test_no_server_is_started_if_the_database_cannot_be_used(tmp_path):
    mock = Mock(tmp_path)
    (tmp_path / "file").write_text("")
    result = discover("--db", str(tmp_path / "file/local.db"), "--id", "a", "--", mock.command, *mock.args)
    assert result.exit_code == 2 and "cannot create the database" in result.stderr
    assert not mock.pids


@pytest.mark.parametrize("has_a_step_ended", [False, True])
def test_nothing_is_preloaded_once_a_step_has_ended(monkeypatch, has_a_step_ended):
    imported = []
    monkeypatch.setattr(slow_start, "import_module", imported.append)
    monkeypatch.setattr(slow_start, "SLOW_START_SECS", 0)

    async def connect():
        preloader = slow_start.Preloader(["slow"])
        preloader.on_start(None)
        if has_a_step_ended:
            preloader.on_end(None)
        await asyncio.sleep(0.01)

    asyncio.run(connect())
    assert imported == ([] if has_a_step_ended else ["slow"])


def test_what_only_a_calls_outcome_needs_is_not_imported_before_its_server():
    code = "import sys, crux_local.cli.call; sys.exit('crux_local.views.call_outcome' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
