"""Each stated limit, in a process that has too little memory to take in what is past it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from crux_local.runtime import mcp_source, prompt, stdio
from crux_local.runtime.client import stdio as stdio_channel
from crux_local.runtime.client.stdio import StdioChannel

SERVER = str(Path(__file__).with_name("flooding_server.py"))
REFUSALS = {
    "message": ("message_too_large", "a message over the limit of 64 MiB"),
    "tools": ("message_too_large", "the limit of 10,000 tools"),
    "pages": ("pagination_loop", "the limit of 64 pages"),
    "large pages": ("message_too_large", "pages add up to over the limit of 64 MiB"),
    "nesting": ("message_too_large", "the limit of 128 levels"),
    "nested result": ("message_too_large", "the limit of 128 levels"),
    "binary": ("message_too_large", "the limit of 20 MiB"),
}
APPLICATION = """
import asyncio, json, resource, sys
from crux_local.runtime import *
from crux_local.runtime.client import stdio as stdio_channel

async def diagnosis(flood):
    source = mcp_source(id="s", transport=stdio(command=sys.executable, args=["-IS", sys.argv[1], flood]))
    try:
        async with prompt(id="p", use=[source]).open() as tools:
            return (await tools.call("t")).diagnosis
    except SourceError as error:
        return error.diagnosis

stdio_channel.GRACE_SECS = 0.1
resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
found = {flood: asyncio.run(diagnosis(flood)) for flood in sys.argv[2:]}
print(json.dumps({flood: [each.cause, each.summary] for flood, each in found.items()}))
"""


@pytest.fixture(scope="module")
def diagnoses():
    done = subprocess.run([sys.executable, "-c", APPLICATION, SERVER, *REFUSALS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("flood", REFUSALS)
def test_what_is_past_a_limit_is_refused_by_name(diagnoses, flood):
    (cause, summary), (expected_cause, words) = diagnoses[flood], REFUSALS[flood]
    assert cause == expected_cause and words in summary


@pytest.mark.anyio
async def test_a_flood_of_notices_waits_in_the_child_and_is_no_noise(monkeypatch, recorded):
    lines_read = []
    handled = []
    backlogs = []
    enough = asyncio.Event()
    read = StdioChannel.pipe_data_received
    receive = StdioChannel._receive

    def counting_read(channel, fd, data):
        read(channel, fd, data)
        lines_read.append(data.count(b"\n") if fd == 1 else 0)
        if not channel.ended.is_set():
            backlogs.append(sum(lines_read) - len(handled))
        if len(lines_read) == 12:
            enough.set()

    def counting_receive(channel, message):
        handled.append(message.method)
        receive(channel, message)

    monkeypatch.setattr(StdioChannel, "pipe_data_received", counting_read)
    monkeypatch.setattr(StdioChannel, "_receive", counting_receive)
    monkeypatch.setattr(stdio_channel, "GRACE_SECS", 0.1)
    source = mcp_source(id="s", transport=stdio(command=sys.executable, args=["-IS", SERVER, "notices"]))
    async with prompt(id="p", use=[source], tracer_provider=recorded.provider).open() as tools:
        call = asyncio.create_task(tools.call("t"))
        await enough.wait()
        call.cancel()
        await asyncio.wait([call])
    assert len(handled) > 12 and set(backlogs) == {0}
    assert "stdout_noise" not in recorded.text
