"""`crux call` and `POST /api/call`."""

import json
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from crux_local.cli import main
from tests.support.mock_server import tool
from tests.support.servers import Mock, wait_until
from tests.support.site import CRUX, Site, crux
from tests.support.spans import Span

FAILURE = {"content": [{"type": "text", "text": "division by zero"}], "isError": True}
RULES = 'prefix = "crm_"\nblocked_tools = ["drop"]\nrequire_approval = ["update"]'
HOOKS = """
from crux_local.gateway.hooks import Block, Rewrite, on

print("loading the hooks")

@on("pre_tool_call", pattern="crm_search")
def no_secrets(call):
    return Block("Not that.") if call.arguments.get("text") == "forbidden" else None

@on("pre_tool_call", pattern="crm_search")
def to_cents(call):
    return Rewrite({"amount": call.arguments["amount"] * 100}) if "amount" in call.arguments else None
"""


def make_project(folder):
    (folder / ".git").mkdir()
    crm = Mock(folder, tools=[tool(name) for name in ("search", "update", "drop")])
    slow = Mock(folder, hang_on=["tools/call"])
    (folder / "hooks.py").write_text(HOOKS)
    config = '[gateway]\nhooks = "hooks.py"\n' + crm.toml("crm", RULES) + slow.toml("slow")
    (folder / "crux.toml").write_text(config)
    return crm, slow


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_project(tmp_path)


def run(*words):
    return CliRunner().invoke(main, list(words), catch_exceptions=False)


def call(*words):
    done = run("call", *words, "--json")
    outcome = json.loads(done.stdout)
    assert done.exit_code == (outcome["status"] != "ok")
    return outcome


def test_a_result_is_shown_whole_and_stored_only_as_capture_allows(project, tmp_path):
    crm, _ = project
    text = '{"text": "marigold", "n": 123456789012345678901234567890, "x": 1.0}'
    done = run("call", "crm", "search", "--args", text)
    assert (done.exit_code, done.stdout) == (0, text + "\n")
    assert b"marigold" not in b"".join(file.read_bytes() for file in tmp_path.glob(".crux/*"))
    assert call("crm", "crm_search")["status"] == "ok"
    assert [each["name"] for each in crm.received()] == ["search", "search"] and not crm.survivors


def test_filters_hooks_approval_and_the_lock_apply(project):
    crm, _ = project
    hidden = call("crm", "drop")
    assert hidden["status"] == "blocked" and 'blocked_tools "drop"' in hidden["result"]["content"][0]["text"]
    assert call("crm", "search", "--args", '{"text": "forbidden"}')["status"] == "blocked"
    assert "from a terminal" in json.dumps(call("crm", "update")["result"])
    assert "Did you mean search?" in call("crm", "serch")["diagnosis"]["fix"]
    assert run("lock").exit_code == 0
    crm.change(tools=[tool("search", {"type": "object", "required": ["query"]})])
    assert call("crm", "search")["diagnosis"]["cause"] == "drift"
    assert crm.received() == []


def test_the_command_exits_whatever_hooks_still_run(tmp_path):
    make_project(tmp_path)
    (tmp_path / "hooks.py").write_text(
        "import asyncio, time\nfrom crux_local.gateway.hooks import on\n"
        'on("pre_tool_call")(lambda call: asyncio.to_thread(time.sleep, 600))'
    )
    config = tmp_path / "crux.toml"
    config.write_text(config.read_text().replace("[gateway]", "[gateway]\nhook_timeout_secs = 0.2"))
    done = crux("call", "crm", "search", "--json", cwd=tmp_path, timeout=20)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "blocked")


def test_drift_in_another_tool_is_not_the_verdict_of_a_call(project, caplog):
    crm, _ = project
    assert run("lock", "crm").exit_code == 0
    crm.change(tools=[tool("first"), tool("second"), tool("search")])
    blocked = call("crm", "second")
    assert "crm_second is held back" in run("runs", blocked["run_id"]).stdout.splitlines()[2]
    passed = call("crm", "search")
    assert "✓ ok" in run("runs", passed["run_id"]).stdout.splitlines()[0]
    assert "crm_first" not in caplog.text


def test_a_config_with_only_settings_points_to_the_editors_file(project, tmp_path):
    (tmp_path / "crux.toml").write_text('[privacy]\ncapture = ["errors"]\n')
    (tmp_path / ".mcp.json").write_text("{}")
    assert f"--config {tmp_path / '.mcp.json'}" in run("call", "crm", "search").stderr


def test_a_repeat_is_linked_both_ways_and_compared(project):
    crm, _ = project
    crm.change(replies={"tools/call": FAILURE})
    failed = call("crm", "search", "--args", '{"text": "a", "password": "hunter22"}', "--capture", "payloads")
    refused = run("call", "--from", failed["span_id"])
    assert refused.exit_code == 2 and "password was masked" in refused.stderr and len(crm.received()) == 1

    again = ["--from", failed["span_id"], "--capture", "payloads", "--args"]
    still = call(*again, '{"password": "hunter22"}')
    assert still["comparison"]["headline"] == "It still fails, with the same message"
    assert crm.received()[1]["arguments"] == crm.received()[0]["arguments"]
    crm.change(replies={})
    passed = call(*again, '{"password": "hunter22", "text": "b"}')
    assert passed["comparison"]["headline"] == "It failed before, and passes now with different arguments"
    first = json.loads(run("runs", failed["run_id"], "--json").stdout)
    assert [each["id"] for each in first["values"]["call"]["repeats"]] == [passed["run_id"], still["run_id"]]

    crm.change(exit_on={"initialize": 3})
    assert "could not be reached" in call(*again, '{"password": "x"}')["comparison"]["headline"]
    assert "earlier repeats" not in run("runs", failed["run_id"]).stdout
    crm.change(exit_on={})
    for _ in range(2):
        call(*again, '{"password": "x"}')
    assert "earlier repeats" in run("runs", failed["run_id"]).stdout


def test_hooks_that_the_hooks_file_imports_apply_to_every_call_from_a_page(tmp_path):
    crm, _ = make_project(tmp_path)
    (tmp_path / "hooks.py").write_text(HOOKS + "from team_rules import searching")
    (tmp_path / "team_rules").mkdir()
    (tmp_path / "team_rules/searching.py").write_text(
        'from crux_local.gateway.hooks import Block, on\non("pre_tool_call")(lambda call: Block("Not today."))'
    )
    with Site(tmp_path) as site:
        body = {"server": "crm", "tool": "search", "arguments": {}}
        token = {"authorization": f"Bearer {site.startup['token']}"}
        statuses = [site.http.post("/api/call", json=body, headers=token).json()["status"] for _ in range(2)]
    assert (statuses, crm.received()) == (["blocked", "blocked"], [])


def test_a_repeat_does_not_take_arguments_through_a_hook_twice(project):
    crm, _ = project
    first = call("crm", "search", "--args", '{"amount": 5}', "--capture", "payloads")
    refused = run("call", "--from", first["span_id"])
    assert refused.exit_code == 2 and "a hook rewrote" in refused.stderr
    again = call("--from", first["span_id"], "--args", '{"amount": 5}', "--capture", "payloads")
    assert again["comparison"]["arguments"]["likeness"] == "same"
    assert [each["arguments"] for each in crm.received()] == [{"amount": 500}] * 2


def test_a_part_of_the_earlier_message_is_not_called_the_same_message(project):
    crm, _ = project
    crm.change(replies={"tools/call": FAILURE})
    first = call("crm", "search", "--capture", "errors,payloads")
    crm.change(replies={"tools/call": FAILURE | {"content": [{"type": "text", "text": "division"}]}})
    assert call("--from", first["span_id"], "--capture", "errors")["comparison"]["headline"] == "It still fails"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "Give either"),
        (("crm", "--from", "1"), "Give either"),
        (("crn", "search"), "Did you mean crm?"),
        (("crm", "search", "--args", "{text: 1}"), "--args must be JSON"),
        (("--from", "0123456789abcdef"), "no span with the id"),
    ],
)
def test_misuse_starts_nothing(project, words, said):
    done = run("call", *words)
    assert done.exit_code == 2 and said in done.stderr and project[0].pids == []


def test_a_terminal_is_asked_for_approval_and_ctrl_c_cancels(project):
    crm, slow = project
    typed, terminal = pty.openpty()
    os.write(typed, b"y\n")
    asked = subprocess.run([*CRUX, "call", "crm", "update"], stdin=terminal, capture_output=True, text=True)
    os.close(typed)
    os.close(terminal)
    assert asked.returncode == 0 and "Allow crm_update on crm" in asked.stderr and len(crm.received()) == 1

    with subprocess.Popen([*CRUX, "call", "slow", "echo"], stderr=subprocess.PIPE) as waiting:
        wait_until(slow.received)
        waiting.send_signal(signal.SIGTERM)
        waiting.communicate()
    assert waiting.returncode == 130 and slow.received("notifications/cancelled") and not slow.survivors
    assert "└ The run was cancelled" in run("runs", "--limit", "1").stdout


@pytest.mark.parametrize(("key", "times"), [("result", 1), ("content", 1), ("greeting", 2)])
def test_structured_content_that_only_wraps_the_text_is_not_printed(project, key, times):
    crm, _ = project
    reply = {"content": [{"type": "text", "text": "hello"}], "structuredContent": {key: "hello"}}
    crm.change(replies={"tools/call": reply})
    assert run("call", "crm", "search").stdout.count("hello") == times


def call_in_a_process(*words, is_terminal):
    environment = os.environ | {"TTY_COMPATIBLE": str(int(is_terminal)), "TERM": "xterm"}
    return subprocess.run([*CRUX, "call", *words], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_slow_server_is_shown_connecting_on_a_terminal(project, is_terminal):
    crm, _ = project
    crm.change(start_delay=1)
    done = call_in_a_process("crm", "search", "--json", is_terminal=is_terminal)
    assert json.loads(done.stdout)["status"] == "ok" and ("connecting" in done.stderr) == is_terminal


def test_a_server_that_fails_is_explained_once(project):
    crm, _ = project
    crm.change(exit_on={"initialize": 3})
    fix = call("crm", "search")["diagnosis"]["fix"]
    assert call_in_a_process("crm", "search", is_terminal=False).stderr.count(fix.split("`")[0]) == 1


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_reason_for_a_refusal_is_repeated_only_where_stdout_is_redirected(project, is_terminal):
    done = call_in_a_process("crm", "serch", is_terminal=is_terminal)
    assert "lists no tool of this name" in done.stdout and "Did you mean search?" in done.stderr
    assert ("lists no tool of this name" in done.stderr) != is_terminal


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calling")
    mocks = make_project(folder)
    with Site(folder) as site:
        site.token = {"authorization": f"Bearer {site.startup['token']}"}
        yield site, *mocks


def test_without_the_token_or_from_another_origin_nothing_is_called(served):
    site, crm, _ = served
    body, started = {"server": "crm", "tool": "search", "arguments": {}}, len(crm.pids)
    for headers in ({}, {"authorization": "Bearer another-token-entirely"}):
        assert site.http.post("/api/call", json=body, headers=headers).status_code == 401
        assert site.http.post("/call", data=body | {"arguments": "{}"}, headers=headers).status_code == 401
    for origin in ({"origin": "http://localhost:5173"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert site.http.post("/api/call", json=body, headers=site.token | origin).status_code == 403
    assert site.http.get("/api/call?server=crm&tool=search", headers=site.token).status_code == 405
    assert "needs the launch token" in site.page("/call?server=crm&tool=search")
    assert site.http.get("/call?server=crm&tool=search&arguments={}", headers=site.token).status_code == 200
    for bad, status in (({"server": "other"}, 404), ({"command": "true"}, 400), ({"arguments": []}, 400)):
        assert site.http.post("/api/call", json=body | bad, headers=site.token).status_code == status
    assert len(crm.pids) == started


def test_a_request_that_comes_twice_calls_once(served):
    site, crm, _ = served
    body = {"server": "crm", "tool": "search", "arguments": {"text": "once"}, "id": "one-click"}
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda _: site.http.post("/api/call", json=body, headers=site.token), range(2)))
    answer = next(reply for reply in replies if reply.is_success).json()
    assert {"type": "text", "text": '{"text": "once"}'} in answer["result"]["content"]
    assert site.http.post("/api/call", json=body, headers=site.token).status_code == 400
    assert [each["arguments"] for each in crm.received()].count({"text": "once"}) == 1


def test_anyones_call_can_be_repeated_once_it_is_confirmed(served):
    site, crm, _ = served
    site.http.post("/api/rediscover?server=crm").raise_for_status()
    theirs = Span("execute_tool crm_search", {"gen_ai.tool.name": "crm_search"}, status="ERROR")
    site.send(theirs)
    assert f"/call?run={theirs.trace}&amp;span={theirs.id}" in site.page(f"/runs/{theirs.trace}")
    form = {"server": "crm", "tool": "search", "run": theirs.trace, "span": theirs.id, "arguments": '{"text": "z"}'}
    assert "Confirm that search on crm" in site.http.post("/call", data=form, headers=site.token).text
    assert {"text": "z"} not in [each["arguments"] for each in crm.received()]
    page = site.http.post("/call", data=form | {"confirmed": "yes"}, headers=site.token).text
    assert "It failed before, and passes now" in page and crm.received()[-1]["arguments"] == {"text": "z"}


def test_the_form_says_that_its_tool_is_hidden_or_withheld(tmp_path):
    crm, _ = make_project(tmp_path)
    crux("lock", "crm", cwd=tmp_path, check=True)
    crm.change(tools=[tool("search", {"type": "object", "required": ["query"]}), tool("update"), tool("drop")])
    crux("call", "crm", "search", cwd=tmp_path)
    with Site(tmp_path) as site:
        pages = {name: site.page(f"/call?server=crm&tool={name}") for name in ("search", "update", "drop")}
    assert "a rule hides it from crux.toml: blocked_tools" in pages["drop"]
    assert "crm_search is held back" in pages["search"]
    assert 'id="why-missing"' not in pages["update"]


def test_stopping_the_app_ends_a_call_that_is_under_way(tmp_path):
    _, slow = make_project(tmp_path)
    with Site(tmp_path) as site, ThreadPoolExecutor(1) as pool:
        token = {"authorization": f"Bearer {site.startup['token']}"}
        pool.submit(site.http.post, "/api/call", json={"server": "slow", "tool": "echo"}, headers=token)
        wait_until(slow.received)
        site.process.terminate()
        site.process.wait(20)
    assert slow.received("notifications/cancelled") and not slow.survivors
