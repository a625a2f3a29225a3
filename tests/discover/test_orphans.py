"""A server does not outlive the process that started it, even one that is killed."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil

from tests.support.servers import Mock, wait_until

APP = """
import asyncio, sys, threading
from crux_local.runtime import mcp_source, prompt, stdio

async def main():
    source = mcp_source(id="crm", transport=stdio(command="sh", args=["-c", sys.argv[1]]))
    async with prompt(id="app", use=[source]).open():
        await asyncio.sleep(60)

threading.Thread(target=asyncio.run, args=[main()]).start()
"""


def test_a_stubborn_server_and_its_children_end_when_their_owner_is_killed(tmp_path):
    mocks = [Mock(tmp_path, stubborn=True, grandchild=True, hang_on=["tools/list"]) for _ in range(3)]
    commands = []
    for name, mock in zip(("gateway", "discover"), mocks, strict=False):
        config = tmp_path / f"{name}.toml"
        config.write_text(mock.toml("crm"))
        commands.append(["-m", "crux_local", name, "--config", str(config), "--db", str(tmp_path / f"{name}.db")])
    # The `; exit` keeps the shell between the application and its server, as npx and uvx are.
    commands.append(["-c", APP, shlex.join([mocks[2].command, *mocks[2].args]) + "; exit"])

    with ExitStack() as stack:
        owners = []
        for command in commands:
            owner = subprocess.Popen([sys.executable, *command], stdin=subprocess.PIPE, start_new_session=True)
            owners.append(stack.enter_context(owner))
            stack.callback(owner.kill)
        wait_until(lambda: all(len(mock.survivors) == 2 for mock in mocks), 60)
        # Each has its server and the watchdog.
        wait_until(lambda: all(len(psutil.Process(owner.pid).children()) == 2 for owner in owners))
        for owner in owners:
            os.killpg(owner.pid, signal.SIGKILL)
    wait_until(lambda: not any(mock.survivors for mock in mocks))


def test_an_ordinary_close_leaves_no_process_and_no_open_file(tmp_path, discover_one):
    mock, this = Mock(tmp_path), psutil.Process()
    discover_one(mock.transport())
    children, open_files = this.children(), this.num_fds()
    assert discover_one(mock.transport()).status == "ok"
    assert set(this.children()) <= set(children) and this.num_fds() <= open_files
