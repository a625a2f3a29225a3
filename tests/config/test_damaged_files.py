"""Seeded damage to the bytes of each kind of file: it is read, or refused by name."""

import json
import os
from pathlib import Path
from random import Random

import pytest

from crux_local.catalog.diff.tools import diff_lists
from crux_local.errors import CruxError
from crux_local.project.config import load_config
from crux_local.project.files import write_atomically
from crux_local.project.saved_listings import read_listings
from tests.drift.test_lock_format import PING, RELEASED, SEARCH

SERVERS = {
    "a": {"command": "npx", "args": ["-y", "${workspaceFolder}"], "env": {"K": "${env:K}"}},
    "b": {"type": "http", "url": "https://crm.example/mcp?k=${K:-1}", "headers": {"Authorization": "${input:key}"}},
}
CONFIGS = {
    "crux.toml": """
        [[mcp.servers]]
        name = "a"
        blocked_tools = ["*_{x,y}"]
        timeout_secs = 30
        transport = { command = "npx", args = ["-y", "{file:a.txt}"], env = { K = "{env:K}" } }
        [[mcp.servers]]
        name = "b"
        transport = { type = "http", url = "https://crm.example:8443/mcp", headers = { A = "Bearer {env:K}" } }
    """,
    ".codex/config.toml": '[mcp_servers.a]\nurl = "https://crm.example"\nbearer_token_env_var = "K"\nenabled = true',
    ".mcp.json": json.dumps({"mcpServers": SERVERS}),
    ".cursor/mcp.json": json.dumps({"mcpServers": SERVERS}),
    "claude_desktop_config.json": json.dumps({"mcpServers": SERVERS}),
    ".vscode/mcp.json": "// servers\n" + json.dumps({"servers": SERVERS}),
}
PIECES = [*(bytes([each]) for each in b'"{}[],:=\n\\\0\xff#'), b"\\u0000", b"\\ud800", b"1e999", b"9" * 5000, b"null"]


def damaged(content, count=150):
    random = Random(0)
    for _ in range(count):
        result = bytearray(content)
        for _ in range(random.randint(1, 2)):
            at, other = random.randrange(len(result)), random.randrange(len(result))
            result[at : at + random.choice([0, 0, 1, 8])] = random.choice([*PIECES, b"", result[other : other + 12]])
        yield bytes(result)


def read_or_refuse(path, content, read):
    outcomes = set()
    for each in damaged(content):
        path.write_bytes(each)
        try:
            read(path)
            outcomes.add("read")
        except CruxError as error:
            assert path.name in str(error), each
            outcomes.add("refused")
    return outcomes


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config(write, name):
    def read(path):
        return [server.authored for server in load_config(path).servers]

    assert read_or_refuse(write(name, ""), CONFIGS[name].encode(), read) == {"read", "refused"}


@pytest.mark.parametrize(
    "content", [RELEASED.read_bytes(), json.dumps({"tools": [SEARCH, PING]}).encode()], ids=["lock", "list"]
)
def test_a_lock_or_a_saved_list(write, content):
    whole = write("whole.json", content)

    def read(path):
        return diff_lists(*read_listings(whole, path, None))

    assert read_or_refuse(Path("damaged.json"), content, read) == {"read", "refused"}


def test_writing_a_file_removes_only_the_drafts_that_killed_writers_left(tmp_path):
    names = [".a.json.0.crux-draft", ".a.json.1.crux-draft", ".a.json.swp"]
    abandoned, in_use, of_an_editor = (tmp_path / name for name in names)
    for path in (abandoned, in_use, of_an_editor):
        path.write_text("{")
    for path in (abandoned, of_an_editor):
        os.utime(path, (0, 0))
    write_atomically(tmp_path / "a.json", "{}")
    assert sorted(tmp_path.glob("*a.json*")) == [in_use, of_an_editor, tmp_path / "a.json"]
