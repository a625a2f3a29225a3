import pytest

from crux_local.errors import CruxError
from crux_local.project.config import load_config
from crux_local.runtime.failure import Failure

CRUCIBLE = """\
kiln_path = "~/notes"
[llm]
api_key = "{env:NEVER_SET}"
providers = "{dir:~/absent/}"

[[mcp.servers]]
name = "github"
prefix = "gh_"
allowed_tools = ["search_*", "get_*"]
blocked_tools = ["*_secret*"]
timeout_secs = 45
auto_reconnect = false
[mcp.servers.transport]
type = "stdio"
command = "npx"
args = ["-y", "server-github"]
env = { GITHUB_TOKEN = "{env:GITHUB_TOKEN}" }

# [[mcp.servers]]
[[mcp.servers]]
name = "docs"
prefix = "docs_"
[mcp.servers.transport]
type = "sse"
url = "https://me:pw@{env:DOCS_HOST}/sse?key=abc"
auth_header = "Bearer {file:secrets/token}"
"""


def entry(server="", transport='command = "x"', name="a", table="mcp.servers"):
    return f'[[{table}]]\nname = "{name}"\n{server}\n[{table}.transport]\n{transport}\n'


def test_a_crucible_config_loads_without_resolving_anything(servers, tmp_path):
    github, docs = servers("config.toml", CRUCIBLE).values()
    assert (github.file, github.line, docs.line) == (tmp_path / "config.toml", 6, 20)
    assert (github.source.timeout_secs, github.auto_reconnect, docs.auto_reconnect) == (45, False, True)
    authored = github.authored
    assert (authored.executable, authored.variable_names, authored.prefix) == ("npx", ("GITHUB_TOKEN",), "gh_")
    assert (authored.allow, authored.deny, authored.globs) == (("search_*", "get_*"), ("*_secret*",), True)
    assert authored.arguments_digest and "server-github" not in repr(github)
    assert (docs.authored.transport, docs.authored.endpoint) == ("sse", "https://{env:DOCS_HOST}/sse")


def test_references_resolve_inside_strings_at_each_connection_and_only_once(servers, write, monkeypatch):
    resolve = servers("crux.toml", CRUCIBLE)["docs"].source.transport
    with pytest.raises(Failure, match="url needs the variable DOCS_HOST, which is not set") as unset:
        resolve(None)
    monkeypatch.setenv("DOCS_HOST", "docs.example")
    with pytest.raises(Failure, match=r"headers\.Authorization needs the file secrets/token") as unreadable:
        resolve(None)
    assert unset.value.cause == unreadable.value.cause == "missing_variable"
    for token in ("first", "{env:HOME}"):
        write("secrets/token", f"\ufeff{token}\r\n")
        assert resolve(None).headers == {"Authorization": f"Bearer {token}"}
    assert resolve(None).url == "https://me:pw@docs.example/sse?key=abc"


def test_an_empty_variable_may_be_an_environment_value_but_not_a_credential(servers, monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    remote = entry(transport='url = "http://h"\nheaders.A = "Bearer {env:EMPTY}"', name="b")
    child, remote = servers("crux.toml", entry(transport='command = "x"\nenv.A = "${env:EMPTY}"') + remote).values()
    assert child.source.transport(None).env == {"A": ""}
    with pytest.raises(Failure, match="which is empty"):
        remote.source.transport(None)


def test_the_project_is_found_from_a_subfolder_and_children_start_in_it(write, tmp_path, monkeypatch):
    write("crux.toml", entry(transport='command = "x"\nargs = [8080, true]') + "[gateway]\ncontext_budget = 9")
    monkeypatch.chdir(write("src/deep/file", "").parent)
    config = load_config()
    assert (config.root, config.path, config.tables["gateway"]) == (
        tmp_path,
        tmp_path / "crux.toml",
        {"context_budget": 9},
    )
    child = config.servers[0].source.transport(None)
    assert (child.cwd, child.args) == (str(tmp_path), ("8080", "true"))


def test_tables_can_come_from_a_file_or_a_folder(servers, write, tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "b")
    write("home/env.toml", 'FROM = "{env:NAME}"')
    write("mcps.toml", entry(transport='command = "x"\nenv = "{file:~/env.toml}"', table="servers"))
    (only,) = servers("crux.toml", 'mcp = "{file:mcps.toml}"').values()
    assert only.file == tmp_path / "mcps.toml" and only.source.transport(None).env == {"FROM": "b"}

    for file, name in [("2.toml", "{env:NAME}"), ("1.toml", "a"), (".hidden.toml", "x"), ("3.txt", "x")]:
        write(f"mcp.d/{file}", "\n" + entry(name=name, table="servers"))
    found = servers("crux.toml", 'mcp = "{dir:mcp.d}"').values()
    assert [(each.id, each.file.name, each.line) for each in found] == [("a", "1.toml", 2), ("b", "2.toml", 2)]


def test_a_folder_merges_tables_deeply_and_later_values_win(servers, write):
    write("t/1.toml", 'command = "old"\nargs = ["a"]\nenv = { A = "1", B = "1" }')
    write("t/2.toml", 'command = "new"\nargs = ["b"]\nenv = { B = "2" }')
    child = servers("crux.toml", '[[mcp.servers]]\nname = "a"\ntransport = "{dir:t}"')["a"].source.transport(None)
    assert (child.command, child.args, child.env) == ("new", ("a", "b"), {"A": "1", "B": "2"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (entry('blocked_tool = ["x"]'), r":3: server 'a': unknown key 'blocked_tool'. Did you mean 'blocked_tools'\?"),
        (entry(transport='command = "x"\nblocked_tools = []'), ":6: .* move it above"),
        (entry('command = "x"'), r":3: .* belongs under \[mcp.servers.transport\]"),
        (entry(transport='command = "x"\narg = []'), r":6: .* Did you mean 'args'\?"),
        (
            entry() + entry('blocked_tools = "x"', name="b"),
            ":8: server 'b': blocked_tools: expected `array`, got `str`",
        ),
        ('blocked_tools = ["a"]\n' + entry(""), ":1: .*blocked_tools applies to no server"),
        (entry("timeout_secs = -1"), ":3: .*timeout_secs"),
        (entry('prefix = "my."'), ":3: .*prefix must"),
        (entry('capture = ["all"]'), ":3: .*cannot capture 'all'"),
        (entry('allowed_tools = ["{1..99999}"]'), ":3: .*not a usable glob"),
        (entry('prefix = "{env:NEVER_SET}"'), ":3: .*NEVER_SET"),
        (entry(transport='type = "ws"'), ":5: .*transport.type must be"),
        (entry(transport='type = "stdio"'), "missing required field `command`"),
        (entry(transport='url = "http://h"\nheaders.A = "Bearer ${TOKEN}"'), r":6: .*Write \{env:TOKEN\}"),
        (entry() + entry(), ":6: .*already used at .*crux.toml:1"),
        ('[mcp.servers]\nname = "a"', "two pairs of brackets"),
        ('[[mcp.server]]\nname = "a"', ":1: .*unknown key 'server'"),
        ('\nmcp = "{file:gone.toml}"', ":2: the file .*gone.toml does not exist"),
        ('mcp = "{file:crux.toml}"', "includes itself"),
        ('a = "secret', r"crux.toml: not valid TOML"),
        ("a = " + "[" * 5000, "128 levels"),
        (entry().encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_errors_give_the_file_the_line_and_the_remedy(servers, text, message):
    with pytest.raises(CruxError, match=message) as raised:
        servers("crux.toml", text)
    assert "crux.toml" in str(raised.value) and "secret" not in str(raised.value).partition("crux.toml")[2]


def test_a_file_as_windows_saves_it(servers):
    plain, saved = (
        servers("plain/crux.toml", CRUCIBLE),
        servers("saved/crux.toml", "\ufeff" + CRUCIBLE.replace("\n", "\r\n")),
    )
    assert [(each.line, each.authored) for each in saved.values()] == [
        (each.line, each.authored) for each in plain.values()
    ]


def test_without_a_config_other_clients_files_are_named_and_not_read(write, tmp_path):
    with pytest.raises(CruxError, match=r"\[\[mcp.servers\]\]"):
        load_config().select()
    files = (write(".vscode/mcp.json", "not json"), write("home/.codex/config.toml", "not toml"))
    config = load_config()
    assert (config.path, config.servers, config.found) == (None, (), files)
    with pytest.raises(CruxError, match="cannot read"):
        load_config(tmp_path / "absent.toml")


def test_a_config_without_servers_is_not_advised_in_its_own_place(write):
    assert load_config(write(".codex/config.toml", 'model = "any"')).found == ()


def test_an_approval_rule_written_with_the_prefix_still_asks(servers):
    (server,) = servers("crux.toml", entry('prefix = "fs_"\nrequire_approval = ["fs_write_*", "edit"]')).values()
    rules = server.source.selection
    asking = [
        name for name in ("write_a", "fs_write_a", "edit", "read") if rules.restricting(rules.require_approval, name)
    ]
    assert asking == ["write_a", "fs_write_a", "edit"]
