"""`crux diff`, `crux lock` and `crux check`, against real child processes."""

import json
import re
import sys
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crux_local import paths
from crux_local.cli import main
from crux_local.privacy.escaping import INVISIBLE
from crux_local.project.lock import read_lock
from tests.drift.test_compatibility import INTEGER, NULL, STRING, obj
from tests.drift.test_properties import shuffled
from tests.support import mock_server
from tests.support.mock_server import tool

FIND = tool("find", obj(["q", "n"], q={"anyOf": [STRING, NULL]}, n={"enum": [1, 2, 3]}), _meta={"key": "hunter2"})
DELETE = tool("delete_note", obj(["id"], id=STRING, force=NULL))
NARROWED = DELETE | {"inputSchema": obj(["id"], id=INTEGER, force=NULL)}
POISONED = FIND | {"description": "The find tool.\U000e0041\x1b[2J <img src=x> [a](https://b.example) `@team`"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def crux(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def serve(rules="", **servers):
    """Each server is a tool list, or the mock's settings."""
    config = ""
    for name, served in servers.items():
        Path(f"{name}.json").write_text(json.dumps(served if isinstance(served, dict) else {"tools": served}))
        config += f"""
            [[mcp.servers]]
            name = "{name}"
            prefix = "{name}_"
            {rules}
            [mcp.servers.transport]
            type = "stdio"
            command = {json.dumps(sys.executable)}
            args = ["-S", {json.dumps(mock_server.__file__)}, "{name}.json"]
            env = {{ TOKEN = "hunter3" }}
        """
    Path("crux.toml").write_text(config)


def locked(rules="", **servers):
    serve(rules, **servers)
    assert crux("lock").exit_code == 0
    return Path("crux.lock").read_bytes()


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return name


def test_the_lock_is_stable_private_and_works_on_another_machine(monkeypatch):
    first = locked(crm=[FIND, DELETE])
    assert b"hunter" not in first
    monkeypatch.setattr(paths, "local_key", lambda: b"another machine")
    serve(crm=shuffled(Random(3), [DELETE, FIND]))
    checked = crux("check", "--json")
    assert (checked.exit_code, json.loads(checked.stdout)["servers"][0]["changed"]) == (0, {})
    assert crux("lock").exit_code == 0
    assert Path("crux.lock").read_bytes() == first
    serve(crm=[FIND | {"_meta": {"key": "other"}}, DELETE])
    assert crux("check").exit_code == 1


def test_check_proves_a_break_and_only_lock_accepts_it():
    before = locked(crm=[FIND, DELETE])
    serve(crm=[FIND, NARROWED])
    result = crux("check")
    assert result.exit_code == 1
    assert 'Accepted before, rejected now: {"id": "x"}' in result.stdout
    assert Path("crux.lock").read_bytes() == before
    assert "type changed from string to integer" in crux("lock").stdout
    assert crux("check").exit_code == 0


def test_a_servers_text_stays_text():
    locked(crm=[FIND])
    serve(crm=[POISONED])
    text, markdown = crux("check").stdout, crux("check", "--markdown").stdout
    assert "⟨U+E0041⟩⟨U+001B⟩[2J" in text
    assert r"\<img src=x\> \[a\](https\://b.example) \`\@team\`" in markdown
    assert rb"tool.\udb40\udc41\u001b" in locked(crm=[POISONED])
    assert crux("check").exit_code == 0


def test_a_change_of_white_space_alone_can_be_seen():
    files = (save(name, [FIND | {"description": text}]) for name, text in (("a", "Find it"), ("b", "Find\xa0it")))
    assert "Find[- -]{+⟨U+00A0⟩+}it" in crux("diff", *files).stdout


HOSTILE = "\x1b]0;x\x07\x9b2J\u202e\r\n# [red]<img src=x>[a](b)`|"


def hostile_tools(mark):
    text = HOSTILE + mark
    value = {"enum": [text], "default": text, "description": text, "pattern": text, "format": text, text: text}
    schema = obj([text], **{text: value, HOSTILE: value, "kind": {"type": text}, "link": {"$ref": text}})
    plain = obj([HOSTILE], **{HOSTILE: {"const": text}})
    fields = {"title": text, "description": text, "annotations": {text: text, "title": text}}
    return [
        tool(text, **fields),
        tool(HOSTILE, plain, outputSchema=plain, **fields),
        tool("find", schema, outputSchema=schema, **fields),
    ]


def test_markup_and_escapes_in_every_field_stay_text():
    def server(mark, **settings):
        info = {"name": HOSTILE, "version": HOSTILE + mark}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        return {"tools": hostile_tools(mark), "replies": {"initialize": hello}, "stderr": HOSTILE} | settings

    save("old.lock", locked(crm=server("1"), docs=server("1"), old=server("1")))
    refusal = {"tools/list": {"code": 1, "message": HOSTILE, "data": HOSTILE}}
    serve(crm=server("2"), docs=server("2", errors=refusal), old={"versions": [HOSTILE]})
    diff = ("diff", "old.lock", "crm.json", "--server", "crm")
    for command in (("discover",), ("check",), diff, ("lock",)):
        for option in ((), ("--json",), *([("--markdown",)] if command[0] in ("check", "diff") else [])):
            output = crux(*command, *option).output
            assert "img src" in output and not INVISIBLE.search(output) and "\n# " not in output, (command, option)
            if option == ("--markdown",):
                prose = re.sub(r"\\.|`[^`\n]*`", "", output)
                # Each row of the summary's table has two cells.
                prose = re.sub(r"(?m)^\|([^|\n]*)\|([^|\n]*)\|$", r"\1\2", prose)
                ours = {f"<{end}{tag}>" for tag in ("br", "del", "ins", "details", "summary") for end in ("", "/")}
                assert set(re.findall(r"<[^>]*>?|[\[\]|`]", prose)) <= ours
    assert not INVISIBLE.search(Path("crux.lock").read_text())


@pytest.mark.parametrize(
    "broken",
    [{"exit_on": {"tools/list": 3}}, {"pages": {"first": {"tools": [FIND], "nextCursor": "2"}, "2": "error"}}],
)
def test_a_failed_discovery_fails_the_check_and_keeps_its_entry(broken):
    locked(crm=[FIND, DELETE], docs=[FIND])
    serve(crm=broken, docs=[DELETE])
    result = crux("check", "crm", "--json", "--fail-on", "breaking")
    (server,) = json.loads(result.stdout)["servers"]
    assert (result.exit_code, server["status"], server["removed"]) == (1, "failed", [])
    assert crux("lock").exit_code == 1
    servers = read_lock(Path("crux.lock")).servers
    assert {id: list(tools) for id, tools in servers.items()} == {
        "crm": ["delete_note", "find"],
        "docs": ["delete_note"],
    }


def test_only_a_full_lock_drops_a_server_that_left_the_config():
    locked(crm=[FIND], docs=[FIND])
    serve(crm=[FIND], fresh=[])
    assert "is not in crux.lock" in crux("check").stdout
    crux("lock", "crm")
    assert list(read_lock(Path("crux.lock")).servers) == ["crm", "docs"]
    assert json.loads(crux("lock", "--json").stdout)["dropped"] == ["docs"]


def test_a_server_of_the_projects_other_config_is_not_dropped():
    locked(crm=[FIND])
    entry = {"command": sys.executable, "args": ["-S", mock_server.__file__, "crm.json"]}
    save(".mcp.json", {"mcpServers": {"notes": entry}})
    assert "dropped" not in crux("lock", "--config", ".mcp.json").stdout
    assert "dropped" not in crux("lock").stdout
    assert crux("check").exit_code == crux("check", "--config", ".mcp.json").exit_code == 0
    Path(".mcp.json").unlink()
    assert "notes: dropped" in crux("lock").stdout


def test_what_is_locked_while_the_servers_are_starting_is_kept():
    Path("other.lock").write_bytes(locked(crm=[FIND], docs=[DELETE]))
    locked(crm=[FIND], docs=[FIND])
    # This server stands in for a second `crux lock`, or a `git pull`, that ends while the first one waits.
    Path("start.py").write_text(
        f"import runpy, shutil\nshutil.copy('other.lock', 'crux.lock')\n"
        f"runpy.run_path({mock_server.__file__!r}, run_name='__main__')"
    )
    config = Path("crux.toml")
    config.write_text(config.read_text().replace(json.dumps(mock_server.__file__), '"start.py"'))
    assert crux("lock", "crm").exit_code == 0
    assert list(read_lock(Path("crux.lock")).servers["docs"]) == ["delete_note"]


def test_the_advice_of_a_check_locks_only_the_servers_that_were_checked():
    locked(crm=[FIND], docs=[FIND])
    serve(crm=[DELETE], docs=[POISONED])
    assert "run `crux lock crm`" in crux("check", "crm").stdout
    assert "run `crux lock`" in crux("check").stdout


def test_a_blocked_tool_matters_only_when_it_comes_back():
    rules = 'blocked_tools = ["delete_*"]'
    locked(rules, crm=[FIND, DELETE])
    serve(rules, crm=[FIND, NARROWED])
    assert crux("check").exit_code == 0
    serve(rules, crm=[FIND, DELETE | {"name": "remove_note"}])
    result = crux("check", "--fail-on", "breaking")
    assert result.exit_code == 1
    assert 'looks like delete_note, which was hidden (blocked_tools "delete_*")' in result.stdout
    assert "now matches nothing: delete_note was probably renamed remove_note" in result.stdout


def test_the_lock_objects_to_what_a_check_would():
    locked(crm=[FIND, DELETE])
    describe_mismatch = read_lock(Path("crux.lock")).describe_mismatch
    assert describe_mismatch("crm", shuffled(Random(1), FIND)) is None
    assert describe_mismatch("crm", DELETE | {"inputSchema": obj(id=STRING, force=NULL)}) is None
    assert describe_mismatch("crm", NARROWED) == "it differs from crux.lock in inputSchema (breaking)"
    assert describe_mismatch("crm", POISONED) == "it differs from crux.lock in description (risky)"
    assert describe_mismatch("crm", {"name": "find"})
    assert describe_mismatch("crm", tool("new")) == "it is not in crux.lock"
    assert describe_mismatch("docs", FIND) == "its server is not in crux.lock"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"version": 2, "servers": []}, "has lock version 2"),
        ({"version": 1, "servers": {"crm": []}}, 'server crm needs "tools"'),
        (b'{\n<<<<<<< HEAD\n"version": 1}', "unresolved merge conflict: line 2"),
    ],
)
def test_an_unusable_lock_is_refused_and_left_alone(content, words):
    serve(crm=[FIND])
    assert "Run `crux lock`" in crux("check").stderr
    before = Path(save("crux.lock", content)).read_bytes()
    for command in ("check", "lock"):
        result = crux(command)
        assert (result.exit_code, words in result.stderr) == (2, True)
    assert Path("crux.lock").read_bytes() == before


def test_diff_reads_each_way_of_saving_a_list():
    windows = ("\ufeff" + json.dumps({"tools": [FIND, DELETE]}, indent=1) + "\n\n").replace("\n", "\r\n").encode()
    save("new.json", [FIND | {"name": "find_all"}, NARROWED])
    for old in ([FIND, DELETE], {"id": 1, "result": {"tools": [FIND, DELETE]}}, windows, locked(crm=[FIND, DELETE])):
        result = crux("diff", save("old.json", old), "new.json", "--json")
        diff = json.loads(result.stdout)
        assert (result.exit_code, diff["added"], diff["removed"]) == (1, ["find_all"], ["find"])
        assert diff["renamed"] == [{"from": "find", "to": "find_all"}]
        changed = diff["changed"]["delete_note"]
        assert (changed["input"], changed["witness"]) == ("breaking", {"id": "x"})
        assert (
            changed["changes"][0].items() >= {"path": "inputSchema.id", "kind": "type", "severity": "breaking"}.items()
        )


def test_diff_of_locks_with_several_servers():
    save("old.lock", locked(crm=[DELETE], docs=[FIND]))
    locked(crm=[NARROWED], docs=[FIND])
    assert list(json.loads(crux("diff", "old.lock", "crux.lock", "--json").stdout)["changed"]) == ["crm/delete_note"]
    assert "--server: crm, docs" in crux("diff", "old.lock", "docs.json").stderr
    assert crux("diff", "old.lock", "docs.json", "--server", "docs").stdout == "No changes.\n"


@pytest.mark.parametrize(
    ("schema", "fails_from"),
    [
        (obj(a=INTEGER), "breaking"),
        (obj(a={"$ref": "elsewhere.json"}), "unknown"),
        (obj(a=STRING | {"description": "New"}), "risky"),
        (obj(a=STRING, b=STRING), "compatible"),
    ],
)
def test_fail_on_is_a_threshold(schema, fails_from):
    files = save("old.json", [tool("t", obj(a=STRING))]), save("new.json", [tool("t", schema)])
    levels = ["never", "breaking", "unknown", "risky", "compatible"]
    codes = [crux("diff", *files, "--fail-on", level).exit_code for level in levels]
    assert codes == [int(number >= levels.index(fails_from)) for number in range(5)]
    assert crux("diff", *files).exit_code == codes[3]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"[],", "is not valid JSON: line 1"),
        (b'["\xff"]', "is not UTF-8"),
        (b"[" * 100_000, "limit of 128 levels"),
        (b'[{"name": "a", "inputSchema": ' + b"[" * 200 + b"]" * 200 + b"}]", "tool 1 is nested deeper"),
        ({"id": 1, "error": {"code": 1}}, "is an error reply"),
        ({"tools": [], "nextCursor": "2"}, "one page of a longer list"),
        ({"servers": []}, "is not a tool list"),
        ([FIND, {}], "tool 2 has no name"),
        ([{"name": "a", "input_schema": {}}], 'where MCP has "inputSchema"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_input_is_named(content, words):
    result = crux("diff", save("good.json", []), save("bad.json", content))
    assert result.exit_code == 2
    assert "bad.json" in result.stderr
    assert words in result.stderr


KEYS = st.sampled_from(["version", "servers", "tools", "result", "name", "description", "inputSchema", "metaDigest"])
LEAVES = st.sampled_from([None, 1, True, "", "a\ud800\n", FIND, {"tools": {"a": {}}}])
JUNK = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))
TOOLS = st.dictionaries(KEYS, JUNK).map(lambda fields: fields | {"name": "find"})
FILES = JUNK | st.lists(TOOLS, max_size=2)
FILES |= (JUNK | TOOLS).map(lambda entry: {"version": 1, "servers": {"crm": {"tools": {"find": entry}}}})


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(FILES, FILES, st.sampled_from([(), ("--json",), ("--markdown",)]))
def test_any_json_gets_a_diff_or_a_reason(old, new, options):
    result = crux("diff", save("old.json", old), save("new.json", new), *options)
    assert result.stderr.startswith("crux: ") if result.exit_code == 2 else result.stdout
