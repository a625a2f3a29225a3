"""A project with a gateway in it: real children, a real database, and the official client in either era."""

import json
import math
import os
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import anyio
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.shared.message import SessionMessage
from pydantic import ConfigDict

from crux_local.gateway.client_connection import ClientConnection
from crux_local.gateway.gateway import Gateway
from crux_local.gateway.status import running_gateways
from crux_local.ingest.recorder import recorder
from crux_local.privacy.settings import DEFAULT_PRIVACY, NO_CAPTURE
from crux_local.project.config import load_config
from crux_local.project.lock import Lock, to_locked_tools
from crux_local.store.run_queries import RunFilter
from crux_local.views import drift, run_detail, run_list
from crux_local.views.reader import Reader
from crux_local.views.server import server_detail
from tests.support.servers import Mock

ERAS = {"handshake": "legacy", "modern": "auto"}
HOOK_IMPORTS = "from crux_local.gateway.hooks import Block, Rewrite, ToolResult, on\n"


async def eventually(condition, seconds=20):
    with anyio.fail_after(seconds):
        while not (value := condition()):
            await anyio.sleep(0.01)
    return value


def text_of(result):
    return "\n".join(part.text for part in result.content)


@asynccontextmanager
async def in_memory(manager):
    """A transport for the official client, to a gateway in this process."""
    to_client, incoming = anyio.create_memory_object_stream(math.inf)
    outgoing, from_client = anyio.create_memory_object_stream(math.inf)

    def write(message, _during):
        with suppress(anyio.BrokenResourceError):
            to_client.send_nowait(SessionMessage(types.jsonrpc_message_adapter.validate_json(json.dumps(message))))

    async def read():
        async for item in from_client:
            connection.receive(json.loads(item.message.model_dump_json(by_alias=True, exclude_unset=True)))

    connection = ClientConnection(manager, write)
    with to_client, incoming, outgoing, from_client:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()
        finally:
            await connection.close()


class Whole(types.Result):
    model_config = ConfigDict(extra="allow")


async def raw_call(session, name, arguments):
    request = types.CallToolRequest(params=types.CallToolRequestParams(name=name, arguments=arguments))
    return (await session.client.session.send_request(request, Whole)).model_dump(by_alias=True, exclude_unset=True)


class RawClient:
    """A client of the older era that checks nothing, for what the official one would not send or accept."""

    def __init__(self, manager, **options):
        self.received = []
        self.connection = ClientConnection(manager, lambda message, _: self.received.append(message), **options)

    async def start(self, **capabilities):
        hello = await self.request("initialize", protocolVersion="2025-11-25", capabilities=capabilities)
        self.connection.receive({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return hello

    async def request(self, method, **params):
        """The result, or else the error."""
        id = f"after {len(self.received)}"
        await self.connection.receive({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        (reply,) = [each for each in self.received if each.get("id") == id]
        return reply["result"] if "result" in reply else reply["error"]


class Person:
    """Answers elicitations, after doing whatever `meanwhile` does."""

    def __init__(self, action="accept", meanwhile=lambda: None):
        self.action, self.meanwhile, self.asked = action, meanwhile, []

    async def __call__(self, _context, params):
        self.asked.append(params.message)
        self.meanwhile()
        return types.ElicitResult(action=self.action, content={} if self.action == "accept" else None)


class Session:
    """The official client, with the change notices that it has had."""

    def __init__(self, **callbacks):
        self.notices, self.notifications, self._callbacks = 0, [], callbacks

    async def _notice(self, message):
        self.notifications.append(message)
        self.notices += isinstance(message, types.ToolListChangedNotification)

    @asynccontextmanager
    async def over(self, transport, era="handshake", person=None):
        options = {"mode": ERAS[era], "message_handler": self._notice, "elicitation_callback": person, "cache": None}
        options |= self._callbacks
        async with Client(transport, client_info=types.Implementation(name="editor", version="1"), **options) as client:
            self.client, self.call = client, client.call_tool
            if era == "handshake":
                yield self
            else:
                async with client.listen(tools_list_changed=True):
                    yield self

    async def names(self):
        return [tool.name for tool in (await self.client.list_tools()).tools]


class Project:
    def __init__(self, folder):
        self.folder, self.config, self.db = folder, folder / "crux.toml", folder / ".crux/local.db"
        self.lock_file, self.stderr = folder / "crux.lock", folder / "stderr.txt"
        self.mocks, self._entries, self._settings, self._recorder = {}, [], {"startup_wait_secs": 60}, None

    def server(self, name, rules="", transport="", **settings):
        mock = self.mocks[name] = Mock(self.folder, **settings)
        mock.args[1] = str(Path(__file__).with_name("live_server.py"))
        self.add(mock.toml(name, rules, transport))
        return mock

    def asking_server(self, name, era, rules=""):
        self.launch(name, [sys.executable, str(Path(__file__).with_name("asking_server.py")), name, era], rules)

    def launch(self, name, command, rules=""):
        launch = f"command = {json.dumps(command[0])}, args = {json.dumps(command[1:])}"
        self.add(f'[[mcp.servers]]\nname = "{name}"\n{rules}\ntransport = {{ {launch} }}\n')

    def add(self, entry):
        self._entries.append(entry)
        self.set()

    def set(self, **settings):
        self._settings |= settings
        table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in self._settings.items())
        self.config.write_text("".join(self._entries) + f"[gateway]\n{table}")

    def hooks(self, source):
        (self.folder / "hooks.py").write_text(HOOK_IMPORTS + source)
        self.set(hooks="hooks.py")

    def lock(self):
        Lock({name: to_locked_tools(mock.settings["tools"]) for name, mock in self.mocks.items()}).write(self.lock_file)

    def gateway(self, **options):
        return Gateway(load_config(self.config), self.db, **options)

    @asynccontextmanager
    async def serving(self, **options):
        gateway = self.gateway(**options)
        with recorder(self.db, DEFAULT_PRIVACY, lazy=True) as self._recorder:
            async with gateway.open(self._recorder, NO_CAPTURE) as manager:
                yield manager

    @asynccontextmanager
    async def session(self, era="handshake", person=None, callbacks=None, **options):
        """With the gateway in this process, which saves a second of imports."""
        async with (
            self.serving(**options) as manager,
            Session(**callbacks or {}).over(in_memory(manager), era, person) as session,
        ):
            yield session

    def command(self, *arguments):
        return [sys.executable, "-m", "crux_local", *arguments, "--config", str(self.config)]

    @asynccontextmanager
    async def spawned(self, era="handshake", person=None, env=None):
        """With the gateway as the client's child."""
        program, *arguments = self.command("gateway")
        env = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")} | (env or {})  # The client passes on few variables.
        parameters = StdioServerParameters(command=program, args=arguments, env=env, cwd="/")
        with self.stderr.open("w") as log:
            async with Session().over(stdio_client(parameters, log), era, person) as session:
                yield session

    @contextmanager
    def process(self, *options, **streams):
        command = self.command("gateway", *options)
        with (
            self.stderr.open("w") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, **streams) as gateway,
        ):
            try:
                yield gateway
            finally:
                gateway.terminate()

    @contextmanager
    def listening(self):
        """The gateway over HTTP, and the entry that it prints for a client's config."""
        with self.process("--port", "0") as gateway:
            printed = b"".join(takewhile(lambda line: line != b"}\n", gateway.stdout)) + b"}"
            yield gateway, json.loads(printed)["mcpServers"]["crux"]

    async def reaches(self, server, state, **facts):
        """Waits until the status file says so, and gives the server's entry."""

        def entry():
            entries = [each for gateway in running_gateways(self.db) for each in gateway.servers]
            wanted = {"id": server, "state": state, **facts}
            return next((each for each in entries if all(getattr(each, k) == v for k, v in wanted.items())), None)

        return await eventually(entry)

    def _read(self, view, *arguments):
        if self._recorder:
            self._recorder.force_flush()
        with closing(Reader(self.db)) as reader, reader.snapshot():
            return view(reader, *arguments)

    def runs(self):
        """In detail, oldest first."""
        found = reversed(self._read(run_list.list_runs, RunFilter()).runs)
        return [self._read(run_detail.run_detail, run.id) for run in found]

    def run(self):
        (only,) = self.runs()
        return only

    def steps(self, phase=None, *, tool=None, server=None):
        """Of every run, oldest first."""
        every = [step for run in self.runs() for step in run.steps]
        wanted = {"phase": phase, "tool": tool, "server": server}
        return [step for step in every if all(value in (None, getattr(step, key)) for key, value in wanted.items())]

    def catalog(self, server):
        return self._read(server_detail, server)

    def availability(self, server):
        return {tool.name: tool.availability for tool in self.catalog(server).tools}

    def drift(self):
        return self._read(drift.drift_feed).changes

    @property
    def stored(self):
        return b"".join(path.read_bytes() for path in self.db.parent.rglob("*") if path.is_file())


def outcomes(steps):
    return [(step.phase, step.status) for step in steps]
