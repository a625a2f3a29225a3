"""A command that a page shows acts on that page's database and config, wherever it is pasted."""

import html
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from crux_local import advised_commands
from crux_local.cli import COMMANDS, main
from crux_local.web import TEMPLATES
from tests.support.crux_runs import CruxRun, tool
from tests.support.servers import Mock
from tests.support.site import CRUX
from tests.support.spans import Span


def shown(page, name):
    return html.unescape(re.search(rf"[>\n]((?:cd [^<\n]*)?crux {name}\b[^<\n]*)", page)[1])


def paste(command, folder):
    script = f'crux() {{ {shlex.join(CRUX)} "$@"; }}\n{command}'
    return subprocess.run(["sh", "-c", script], cwd=folder, capture_output=True, text=True, check=True).stdout


def test_the_prune_command_leaves_the_project_s_database_alone(new_site, tmp_path):
    other = tmp_path / "it's $HOME `x`" / "other.db"
    own_site, other_site = new_site(folder=tmp_path), new_site("--db", str(other), folder=tmp_path)
    for site in (own_site, other_site):
        site.send(Span("old", start=-(10**11)))
    assert str(other) in paste(shown(other_site.page("/setup"), "prune"), tmp_path)
    assert (len(own_site.runs()), len(other_site.runs())) == (1, 0)


@pytest.mark.parametrize("name", ["crux.toml", "my servers.toml"])
def test_discover_and_lock_work_from_another_project(new_site, tmp_path, name):
    project, elsewhere = tmp_path / "a project", tmp_path / "elsewhere"
    (elsewhere / ".git").mkdir(parents=True)
    project.mkdir()
    (project / name).write_text(Mock(tmp_path).toml("notes"))
    site = new_site("--config", name, folder=project)
    paste(shown(site.page("/setup"), "discover"), elsewhere)
    assert site.api("/catalog/notes")["status"] == "ok"
    paste(shown(site.page("/drift"), "lock"), elsewhere)
    assert (project / "crux.lock").exists() and [each.name for each in elsewhere.iterdir()] == [".git"]


def test_a_call_that_cannot_be_run_again_names_the_config_that_has_its_server(new_site, tmp_path):
    for name, server in ((".mcp.json", "notes"), (".cursor/mcp.json", "crm")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"mcpServers": {server: {"command": "no-such-program"}}}))
    site = new_site(folder=tmp_path)
    run = CruxRun()
    run.discover("crm", [tool("search")])
    run.call("crm", "search")
    site.send_run(run)
    assert f"crux local --config {tmp_path / '.cursor/mcp.json'} " in shown(site.page(f"/runs/{run.id}"), "local")


def test_options_go_before_a_server_s_own_command():
    here = advised_commands.CommandCompleter(Path("/data/a.db"))
    assert here.complete("crux discover --id a -- run --db x") == "crux discover --id a --db /data/a.db -- run --db x"
    for other in ("crux local --demo", "crux diff a b", "crux.toml", "npx crux runs"):
        assert here.complete(other) == other


def test_every_command_that_takes_the_options_is_known():
    for option, known in (("--db", advised_commands.TAKE_DATABASE), ("--config", advised_commands.TAKE_CONFIG)):
        taking = {name for name in COMMANDS if any(option in each.opts for each in main.get_command(None, name).params)}
        # `crux diff` compares two files, and no page shows it. Setup completes `crux attach` in its own way.
        # `crux tap` parses its own options, so click does not know them.
        assert taking - {"diff", "attach"} == known - {"tap"}


def test_no_template_writes_a_command_out_as_it_is():
    bare = re.compile(r'<code[^>]*>crux (?!local --demo|local --config FILE)|ui\.code\("crux [^"]*",')
    assert [path.name for path in TEMPLATES.rglob("*.html") if bare.search(path.read_text())] == []
