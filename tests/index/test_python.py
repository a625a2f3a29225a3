import msgspec
import pytest

from crux_local.runtime.sources import mcp_source
from crux_local.runtime.transports import stdio

IMPORTS = "from crux_local.runtime import mcp_source, prompt, stdio, streamable_http\n"
CRM = IMPORTS + "crm = mcp_source(id='crm', transport=lambda context: streamable_http(url=context.url))\n"


def test_the_index_tells_the_same_story_as_the_runtime_and_runs_nothing(indexed, tmp_path):
    snapshot = indexed(
        {
            "app.py": IMPORTS
            + f"""
open({str(tmp_path / "ran")!r}, "w")
NAME: str = "files"
READ = ("read", "list")
files = mcp_source(id=NAME, allow=[*READ] + ["stat"], prefix=f"{{NAME}}_",
                   transport=stdio(command="node", args=["--key=hunter2"], env=dict(KEY="hunter3")))
"""
        }
    )
    transport = stdio(command="node", args=["--key=hunter2"], env={"KEY": "hunter3"})
    live = mcp_source(id="files", allow=["read", "list", "stat"], prefix="files_", transport=transport)
    (found,) = snapshot.servers
    assert (found.id, found.line, found.dynamic, found.authored) == ("files", 6, (), live.authored)
    assert b"hunter" not in msgspec.json.encode(snapshot)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "source",
    [
        "mcp_source(id=os.environ['ID'])",
        "ID = 'a'\nif flag:\n    ID = 'b'\nmcp_source(id=ID)",
        "ID = 'a'\nID += 'b'\nmcp_source(id=ID)",
        "ID = 'a'\ndef make(ID):\n    return mcp_source(id=ID)",
        "ID = 'a'\n[mcp_source(id=ID) for ID in ids]",
        "ID = 'a'\ndef change():\n    global ID\n    ID = 'b'\nmcp_source(id=ID)",
        "ID, other = 'a', 'b'\nmcp_source(id=ID)",
        "settings = {'id': 'a'}\nsettings['id'] = 'b'\nmcp_source(**settings)",
        "mcp_source(**settings())",
        "ID = 'a'\nmcp_source(id=ID)\n@wrap(ID := 'b')\nclass Later:\n    pass\nID = 'c'",
        "ID = 'a'; x = 1; ID = 'b'\nmcp_source(id=ID)",
    ],
)
def test_what_is_not_a_literal_is_dynamic(indexed, source):
    (found,) = indexed({"a.py": IMPORTS + source}).servers
    assert found.id is None
    assert "id" in found.dynamic


@pytest.mark.parametrize(
    "source",
    [
        "ID = 'a'\rother = 1\r\nmcp_source(id=ID)",
        "@register(mcp_source(id='a'))\n\ndef decorated():\n    pass",
        "from crux_local.runtime import mcp_source as make\ndef build():\n    return make(id='a')",
        "größe = 'a'\nmcp_source(id=größe)",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_declaration_and_its_names_are_found_wherever_they_are_written(indexed, source, encoding):
    snapshot = indexed({"a.py": f"# coding: {encoding}\n{IMPORTS}{source}".encode(encoding)})
    assert [server.id for server in snapshot.servers] == ["a"]


def test_a_keyword_stands_beside_unknown_ones(indexed):
    (found,) = indexed({"a.py": IMPORTS + "mcp_source(id='a', **settings())"}).servers
    assert (found.id, set(found.dynamic)) == ("a", {"transport", "prefix", "allow", "deny"})


@pytest.mark.parametrize(
    ("statement", "entry"),
    [
        ("from .servers import crm", "crm"),
        ("from . import servers", "servers.crm"),
        ("from shop.servers import crm as c", "c"),
        ("from shop import reexported", "reexported"),
        ("import shop.servers", "shop.servers.crm"),
        ("import shop.servers as s", "s.crm"),
        ("from ..shop.servers import *", "crm"),
    ],
)
def test_imports_are_followed(indexed, statement, entry):
    snapshot = indexed(
        {
            "src/shop/__init__.py": "from .servers import crm as reexported\nfrom . import servers",
            "src/shop/servers.py": CRM,
            "src/shop/help.py": f"import crux_local.runtime as rt\n{statement}\n"
            f"async def main():\n    listed = [{entry}]\n    rt.prompt(id='help', use=listed)",
        }
    )
    (found,) = snapshot.prompts
    assert [use.id for use in found.uses] == ["crm"]
    assert (found.id, found.file, found.line, found.dynamic) == ("help", "src/shop/help.py", 5, ())
    assert snapshot.servers[0].authored.transport == "resolver"


def test_another_librarys_prompt_is_not_ours(indexed):
    assert not indexed({"a.py": "from click import prompt\nprompt(id='a', use=[])\nmcp.prompt(id='b')"}).prompts


def test_a_syntax_error_is_reported_without_its_text(indexed):
    snapshot = indexed({"a.py": IMPORTS + "token = 'hunter2", "b.py": CRM, "c.py": b"mcp_source\0"})
    assert [each.id for each in snapshot.servers] == ["crm"]
    assert [each.file for each in snapshot.skipped] == ["a.py", "c.py"]
    assert snapshot.skipped[0].reason == "has a syntax error on line 2"
