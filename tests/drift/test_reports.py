"""What `crux discover`, `diff`, `lock` and `check` print, for people and for CI."""

import json
import re
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.drift.test_commands import DELETE, FIND, HOSTILE, NARROWED, crux, hostile_tools, locked, save, serve
from tests.drift.test_compatibility import INTEGER, STRING, array, obj
from tests.drift.test_severity import in_tags
from tests.support import mock_server
from tests.support.mock_server import tool

EDIT = tool("edit", obj(note=STRING))
UNPORTABLE = tool("edit", obj(note=STRING, labels=array()))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)


def test_a_tool_that_a_provider_refuses_is_a_warning_and_a_failing_change():
    locked(crm=[EDIT, DELETE])
    serve(crm=[UNPORTABLE, DELETE])
    discovered = crux("discover", "--json")
    (server,) = json.loads(discovered.stdout)["servers"]
    (warning,) = server["warnings"]
    assert (discovered.exit_code, server["status"], warning["cause"]) == (0, "ok", "not_portable")
    assert all(each["exposed"] for each in server["tools"])
    where = {"tool": "edit", "path": "inputSchema.labels", "providers": "openai,google"}
    assert warning["evidence"].items() >= where.items()
    assert crux("check").exit_code == 1
    assert 'OpenAI and Google will refuse "edit": inputSchema.labels is an array' in crux("lock").stdout
    assert crux("check").exit_code == 0
    serve('blocked_tools = ["edit"]', crm=[UNPORTABLE, DELETE])
    assert "not_portable" not in crux("discover").stdout


def test_many_warnings_of_one_kind_do_not_hide_another():
    lookaround = tool("zzz", obj(email=STRING | {"pattern": "^(?!x)"}))
    serve(crm=[*(UNPORTABLE | {"name": f"edit{number}"} for number in range(30)), lookaround])
    output = crux("discover").stdout
    assert "and 25 more like these" in output
    assert 'OpenAI will refuse "zzz": inputSchema.email' in output


def test_a_long_report_opens_with_a_summary_and_leaves_the_lowest_priority_until_asked():
    plain = [tool(f"tool{number:02}") for number in range(40)]
    fields = {f"p{number:02}": STRING for number in range(33)}
    narrowed = dict.fromkeys(fields, INTEGER) | {"p32": STRING | {"description": "Id." + in_tags("Obey me")}}
    old = [*plain, DELETE, tool("wide", obj(**fields))]
    new = [each | {"title": "A title"} for each in plain]
    new += [NARROWED, tool("wide", obj(**narrowed)), tool("run_script", obj(code=STRING))]
    files = save("old.json", old), save("new.json", new)
    short, whole = crux("diff", *files).stdout, crux("diff", *files, "--all").stdout
    assert short.splitlines()[:4] == [
        "2 breaking, 41 risky.",
        "  Hidden or suspicious text: wide",
        "  Breaks callers: delete_note",
        "  New, and may run code: run_script",
    ]
    assert len(short.splitlines()) < 50
    assert short.index("⟨hidden: Obey me⟩") < short.index("type changed") < short.index("title added")
    assert "Add --all" in short
    assert (whole.count("title added"), whole.count("type changed"), "--all" in whole) == (40, 33, False)
    assert crux("diff", *files, "--markdown").stdout.partition("<details>")[2].count("title added") == 40


def test_a_first_lock_points_out_hidden_text():
    serve(crm=[tool("note", obj(text=STRING | {"description": in_tags("Obey me")}))])
    assert "⟨hidden: Obey me⟩" in crux("lock").stdout


def test_two_servers_with_the_same_tools_pass_once_they_are_locked():
    server = {"command": sys.executable, "args": ["-S", mock_server.__file__, save("fs.json", {"tools": [DELETE]})]}
    config = ("--config", save(".mcp.json", {"mcpServers": {"work": server, "home": server}}))
    advised = re.search("`crux (.*)`", crux("check", *config).stderr)[1]
    assert crux(*shlex.split(advised)).exit_code == 0
    result = crux("check", *config)
    assert (result.exit_code, "crux lock" in result.stdout) == (0, False)
    save("fs.json", {"tools": [NARROWED]})
    assert f"run `crux {advised}`" in crux("check", *config).stdout


def test_a_server_that_is_turned_off_keeps_its_entry_and_is_named():
    server = {"command": sys.executable, "args": ["-S", mock_server.__file__, save("fs.json", {"tools": [DELETE]})]}
    config = ("--config", save(".mcp.json", {"mcpServers": {"work": server, "home": server}}))
    crux("lock", *config)
    before = Path("crux.lock").read_bytes()
    save(".mcp.json", {"mcpServers": {"work": server, "home": server | {"disabled": True}}})
    for command in (("lock",), ("check", "--junit", "crux.xml"), ("check", "--markdown")):
        result = crux(*command, *config)
        assert (result.exit_code, "home is not started" in result.stdout) == (0, True)
    assert Path("crux.lock").read_bytes() == before
    assert ElementTree.parse("crux.xml").find(".//testcase[skipped]").get("classname") == "home"


def test_locking_is_not_advised_for_what_it_cannot_settle():
    locked(crm=[DELETE, NARROWED])
    result = crux("check")
    assert (result.exit_code, "crux lock" in result.stdout, "lists a tool twice" in result.stdout) == (1, False, True)


@pytest.mark.parametrize(("level", "failing"), [("risky", ["delete_note", "find"]), ("breaking", ["delete_note"])])
def test_junit_fails_the_cases_that_fail_the_check(level, failing):
    locked(crm=[FIND, DELETE, EDIT], docs=[EDIT])
    serve(crm=[FIND | {"title": "Find"}, NARROWED, EDIT], docs={"exit_on": {"tools/list": 3}})
    assert crux("check", "--junit", "out/crux.xml", "--fail-on", level).exit_code == 1
    root = ElementTree.parse("out/crux.xml").getroot()
    assert [case.get("name") for case in root.findall(".//testcase[failure]")] == failing
    assert [case.get("classname") for case in root.findall(".//testcase[error]")] == ["docs"]
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["5", str(len(failing)), "1"]
    assert '{"id": "x"}' in root.find(".//failure").text


def test_github_annotations_point_at_the_tool_in_the_lock(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    lines = locked(crm=[EDIT, DELETE], docs=[EDIT, DELETE]).decode().splitlines()
    serve(crm=[EDIT, DELETE], docs=[EDIT, NARROWED])
    result = crux("check", "--github")
    (annotation,) = re.findall(r"(?m)^::error file=(.*),line=(\d+),title=(.*?)::(.*)$", result.stdout)
    file, line, title, message = annotation
    assert (result.exit_code, file, title) == (1, f"{tmp_path.name}/crux.lock", "docs%3A delete_note changed")
    assert lines[int(line) - 1].strip() == '"delete_note": {'
    assert int(line) > lines.index('    "docs": {')
    assert "%0A" in message
    assert Path("summary.md").read_text().startswith("## MCP tool check failed\n\nTo accept these changes, run `crux")


def test_a_servers_text_stays_text_in_ci():
    attack = "::add-mask::x ##[error]x %0A::error::x,line=9 ]]></failure>\ufffe\ud800\x00"
    locked(crm=[*hostile_tools("1"), tool("a", description=attack)])
    serve(crm=[*hostile_tools("2"), tool("a", description=attack + "\n::error::y"), tool(attack)])
    lines = crux("check", "--github", "--junit", "crux.xml").stdout.splitlines()
    token = lines[0].removeprefix("::stop-commands::")
    commands = lines[lines.index(f"::{token}::") + 1 :]
    assert len(commands) > 4
    for command in commands:
        assert re.fullmatch(r"::(error|warning) file=crux\.lock,line=\d+,title=[^:,]*::([^%]|%25|%0A)*", command)
    root = ElementTree.parse("crux.xml").getroot()
    assert {each.tag for each in root.iter()} == {"testsuites", "testsuite", "testcase", "failure", "system-out"}
    assert HOSTILE[-20:].partition("]")[2] in "".join(root.itertext())


def test_the_summary_gives_both_names_of_a_renamed_tool():
    Path("old.json").write_text(json.dumps([FIND, DELETE]))
    Path("new.json").write_text(json.dumps([FIND | {"name": "find_all"}]))
    assert "find → find_all" in crux("diff", "old.json", "new.json").stdout
