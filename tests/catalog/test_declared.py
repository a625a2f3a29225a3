"""Who is offered what, and how a server stands with the config and the lock, as the files read now."""

import json
import time

import pytest
from click.testing import CliRunner

from crux_local.cli import main
from crux_local.runs.vocabulary import capabilities_attribute
from crux_local.views.catalog import catalog
from crux_local.views.drift import drift_feed
from crux_local.views.project import Project
from crux_local.views.reader import Reader
from crux_local.views.server import server_detail
from crux_local.views.tool import tool_detail
from tests.support import mock_server
from tests.support.crux_runs import tool
from tests.support.listings import by_devtools, by_runtime, deliver
from tests.support.servers import Mock
from tests.support.spans import BEGINNING

BEFORE = [tool(name, f"Does {name}.", q="string") for name in "abc"]
SOURCE = """
import { mcp, stdio } from '@use-crux/mcp'
import { prompt } from '@use-crux/core'
const reading = mcp({ id: 'crm', transport: stdio({ command: 'node' }), tools: { allow: ['a'], prefix: 'r_' } })
const writing = mcp({ id: 'crm', transport: stdio({ command: 'node' }), tools: { deny: ['a'] } })
export const support = prompt({ id: 'support', use: [reading] })
export const billing = prompt({ id: 'billing', use: [writing] })
"""


class Folder:
    """A project, with the commands run in this process and the views that its pages would show."""

    def __init__(self, path, name="crux.toml", text=""):
        self.path = path
        self.config = path / name
        self.config.write_text(text)
        self.project = Project.load(self.config)
        self.reader = Reader(path / ".crux/local.db", lambda: self.project.declared)

    def crux(self, *words):
        return CliRunner().invoke(main, [*words, "--config", str(self.config)], catch_exceptions=False)

    def view(self, function, *arguments, **options):
        self.project.read_again()
        self.project.index_source()
        with self.reader.snapshot():
            return function(self.reader, *arguments, **options)

    def statuses(self):
        return {server.id: server.status for server in self.view(catalog).servers}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.mark.parametrize("report", [by_runtime, by_devtools])
@pytest.mark.parametrize("after", [[tool("a", "Does a.", q="integer"), *BEFORE[1:]], BEFORE[1:]])
def test_a_break_names_only_the_prompt_that_selects_the_tool(local, report, after):
    prompts = [{"prompt": "support", "allow": "ab", "prefix": "s_"}, {"prompt": "billing", "allow": "bc"}]
    turns = [(listed, options) for listed in (BEFORE, after) for options in prompts]
    deliver(local, [report(listed, at, **options) for at, (listed, options) in enumerate(turns)])
    ((change,),) = [event.tools for event in local.drift()]
    assert (change.used_by, change.hidden_by) == (["support"], None)
    offers = {offer.consumer.id: (offer.state, offer.name) for offer in change.offers}
    assert offers == {"billing": ("hidden", "a"), "support": ("offered", "s_a")}
    used_by = {name: local.view(tool_detail, "crm", name).used_by for name in ("s_a", "b", "c")}
    assert used_by == {"s_a": ["support"], "b": ["billing", "support"], "c": ["billing"]}


def test_the_source_outranks_older_runs_and_survives_a_syntax_error(folder, local):
    folder.reader = Reader(local.path, lambda: folder.project.declared)
    deliver(local, [by_runtime(BEFORE, 0, prompt="support", allow="c")])
    (folder.path / "agent.ts").write_text(SOURCE)
    in_test = SOURCE.split("const writing")[0].replace("['a']", "['b', 'fake']")
    (folder.path / "a.test.ts").write_text(in_test + "prompt({ id: 'support', use: [reading] })")
    server = folder.view(server_detail, "crm")
    places = [(each.file, each.line) for each in server.declarations]
    assert places == [("agent.ts", 4), ("agent.ts", 5), ("a.test.ts", 4)]
    assert {each.name: each.used_by for each in server.tools} == {
        "r_a": ["support"],
        "b": ["billing"],
        "c": ["billing"],
    }

    (folder.path / "agent.ts").write_text(SOURCE.replace("const reading = mcp({", "const reading = {{ mcp({"))
    assert folder.view(server_detail, "crm") == server
    assert "last good reading" in " ".join(folder.view(catalog).index_notes)
    (folder.path / "agent.ts").write_text("")
    assert len(folder.view(server_detail, "crm").declarations) == 1
    (folder.path / "a.test.ts").unlink()
    (folder.path / "agent.ts").write_text("import { prompt } from '@use-crux/core'\nprompt({ id: 'support', use: [] })")
    assert folder.view(server_detail, "crm").declared == "no_longer"


def test_why_a_tool_is_missing_goes_by_the_present_rule(folder):
    mock = Mock(folder.path, tools=[mock_server.tool("read"), mock_server.tool("write")])
    folder.config.write_text(mock.toml("notes", 'blocked_tools = ["write"]'))
    folder.crux("discover")
    folder.config.write_text(mock.toml("notes", 'prefix = "n_"\nblocked_tools = ["re*", "nothing"]'))
    server = folder.view(server_detail, "notes")
    assert {each.name: each.why_missing for each in server.tools} == {
        "n_write": None,
        "n_read": 'The server lists it, but a rule hides it from crux.toml: blocked_tools "re*".',
    }
    assert [each.summary for each in server.warnings] == ['blocked_tools "nothing" matches no tool']


def test_a_prompt_s_rule_that_misses_is_named_until_the_source_is_corrected(folder, local):
    folder.reader = Reader(local.path, lambda: folder.project.declared)
    deliver(local, [by_runtime(BEFORE, 0, prompt="support", allow=["a", "gone"])])
    (folder.path / "agent.ts").write_text(SOURCE.replace("allow: ['a']", "allow: ['a', 'gone']"))
    (warning,) = folder.view(server_detail, "crm").warnings
    assert warning.summary == 'in the prompt support, allow "gone" matches no tool'
    (folder.path / "agent.ts").write_text(SOURCE)
    assert folder.view(server_detail, "crm").warnings == []


IN_PYTHON = """
from crux_local.runtime import mcp_source, prompt, stdio
billing = prompt(id="billing", use=[mcp_source(id="crm", transport=stdio(command="node"), deny=["A"])])
"""
IN_TYPESCRIPT = SOURCE.replace("deny: ['a']", "deny: ['A']")


@pytest.mark.parametrize(("file", "text", "is_offered"), [("a.py", IN_PYTHON, False), ("a.ts", IN_TYPESCRIPT, True)])
def test_a_misspelt_deny_hides_a_tool_only_where_the_app_s_runtime_would(folder, local, file, text, is_offered):
    folder.reader = Reader(local.path, lambda: folder.project.declared)
    deliver(local, [by_runtime(BEFORE, 0, prompt="other")])
    (folder.path / file).write_text(text)
    assert ("billing" in folder.view(tool_detail, "crm", "a").used_by) == is_offered
    (warning,) = folder.view(server_detail, "crm").warnings
    assert warning.summary.startswith('in the prompt billing, deny "A" matches no tool')


def test_a_clash_hides_no_refusal_and_ends_with_the_tool(folder):
    refused = tool("read", "Reads.", paths="array")
    one, two = Mock(folder.path, tools=[refused]), Mock(folder.path, tools=[tool("read", "Reads.")])
    folder.config.write_text(one.toml("one") + two.toml("two"))
    assert "[not_portable]" in folder.crux("discover").stdout
    assert [each.cause for each in folder.view(server_detail, "one").warnings] == ["not_portable"]
    assert "active, withheld" in folder.crux("catalog", "one").stdout

    one.change(tools=[tool("write", "Writes.")])
    folder.crux("discover", "one")
    folder.config.write_text("")
    assert {each.name: each.problem for each in folder.view(server_detail, "one").tools} == {
        "read": None,
        "write": None,
    }


def test_a_clash_marks_both_servers_and_no_one_off(folder):
    mock = Mock(folder.path, tools=[mock_server.tool("read")])
    folder.config.write_text(mock.toml("one") + mock.toml("two"))
    folder.crux("discover", "one")
    folder.crux("discover", "two")
    assert folder.view(server_detail, "one").shown_counts() == {"withheld": 1}
    one_off = ["discover", "--db", str(folder.reader.path), "--id", "other", "--", mock.command, *mock.args]
    assert CliRunner().invoke(main, one_off).exit_code == 0
    assert folder.statuses() == {"one": "degraded", "two": "degraded", "other": "ok"}
    folder.config.write_text(mock.toml("one") + mock.toml("two", 'prefix = "t_"'))
    assert set(folder.statuses().values()) == {"ok"}


def test_servers_in_an_editors_config_may_have_the_same_tools_and_any_names(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    mock = Mock(tmp_path, tools=[mock_server.tool("read"), mock_server.tool("admin.users.list")])
    servers = {name: {"command": mock.command, "args": mock.args} for name in ("staging", "live")}
    folder = Folder(tmp_path, ".mcp.json", json.dumps({"mcpServers": servers}))
    assert folder.crux("discover").exit_code == 0
    assert folder.statuses() == {"staging": "ok", "live": "ok"}
    assert folder.view(server_detail, "live").shown_counts() == {"active": 2}


def test_a_server_that_is_no_longer_declared_sinks_and_can_be_forgotten(folder):
    gone = '[[mcp.servers]]\nname = "a-gone"\ntransport = { command = "no-such-command" }\n'
    kept = Mock(folder.path).toml("kept")
    folder.config.write_text(gone + kept)
    folder.crux("discover")
    refused = folder.crux("catalog", "a-gone", "--forget")
    assert refused.exit_code == 2 and "still declared at crux.toml:1" in refused.stderr
    folder.config.write_text(kept)
    assert [(each.id, each.declared) for each in folder.view(catalog).servers] == [
        ("kept", "yes"),
        ("a-gone", "no_longer"),
    ]
    assert folder.crux("catalog", "a-gone", "--forget").exit_code == 0
    assert list(folder.statuses()) == ["kept"]
    assert len(json.loads(folder.crux("runs", "--json").stdout)["runs"]) == 2


def listed(**changes):
    tools = {
        "read": tool("read", "Reads.", path="string") | {"title": "Read", "_meta": {"ui": "a"}},
        "secret": tool("secret", "Hidden.", path="string"),
    }
    for name, change in changes.items():
        tools[name] = change and tools.get(name, {}) | change
    return [each for each in tools.values() if each]


WIDER = {"type": "object", "properties": {"path": {"type": "string"}}}
EDITS = {
    "a description": listed(read={"description": "Reads more."}),
    "only _meta": listed(read={"_meta": {"ui": "b"}}),
    "a wider schema": listed(read={"inputSchema": WIDER}),
    "a hidden tool": listed(secret={"description": "Changed."}),
    "a hidden tool renamed": listed(secret=None, secrets=tool("secrets", "Hidden.", path="string")),
    "a removal": listed(read=None),
    "a name listed twice": [*listed(), tool("read", "Another.")],
    "nothing": listed(),
}


def test_the_page_and_the_check_never_disagree(folder):
    mock = Mock(folder.path, tools=listed())
    folder.config.write_text(mock.toml("notes", 'blocked_tools = ["secret"]'))
    folder.crux("discover")
    assert folder.view(server_detail, "notes").lock == "absent"
    folder.crux("lock")
    on_the_page, by_the_check = {}, {}
    for name, tools in EDITS.items():
        mock.change(tools=tools)
        by_the_check[name] = "differs" if folder.crux("check").exit_code else "matches"
        on_the_page[name] = folder.view(server_detail, "notes").lock
    assert on_the_page == by_the_check and len(set(by_the_check.values())) == 2


def test_a_tool_that_only_an_editor_is_listed_does_not_differ_from_the_lock(folder, local):
    def list_to_an_editor():
        run = by_runtime([*BEFORE, tool("x", "Samples.")], time.time() - BEGINNING.timestamp(), server="notes")
        run.spans[1].attributes |= capabilities_attribute(["sampling"])
        deliver(local, [run])

    folder.reader = Reader(local.path, lambda: folder.project.declared)
    folder.config.write_text(Mock(folder.path, tools=BEFORE).toml("notes"))
    folder.crux("lock", "--db", str(local.path))
    list_to_an_editor()
    assert folder.crux("check", "--db", str(local.path)).exit_code == 0
    list_to_an_editor()
    assert folder.view(tool_detail, "notes", "x").availability == "active"
    assert folder.view(server_detail, "notes").lock == "matches"


def test_a_changed_meta_differs_from_a_lock_that_was_made_elsewhere(folder):
    mock = Mock(folder.path, tools=listed())
    folder.config.write_text(mock.toml("notes"))
    folder.crux("lock", "--db", str(folder.path / "elsewhere.db"))
    assert folder.view(server_detail, "notes").lock is None
    mock.change(tools=EDITS["only _meta"])
    folder.crux("discover")
    assert folder.view(drift_feed).failing_check == {"notes": "differs"}


def test_locking_settles_the_cards_but_a_change_that_came_and_went_stays_open(folder):
    def open_cards():
        return [(event.lock, event.fails_check) for event in folder.view(drift_feed).changes]

    mock = Mock(folder.path, tools=listed())
    folder.config.write_text(mock.toml("notes"))
    folder.crux("lock")
    for edit in ("a description", "nothing"):
        mock.change(tools=EDITS[edit])
        folder.crux("discover")
    assert open_cards() == [("differs", False)]
    mock.change(tools=EDITS["a removal"])
    folder.crux("discover")
    assert ("differs", True) in open_cards()
    folder.crux("lock")
    assert open_cards() == [] and folder.view(drift_feed).reviewed_count == 3
    (folder.path / "crux.lock").unlink()
    assert open_cards() == [("absent", False)] * 3
