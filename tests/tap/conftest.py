"""A tap in a process of its own, a client that is only a few lines, and the database that it records in."""

import json
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.servers import wait_until

CRUX = [sys.executable, "-m", "crux_local"]
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "editor", "version": "1"}}


class Client:
    def __init__(self, process):
        self.process = process
        self.last_id = 0

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def ask(self, method, **params):
        self.last_id += 1
        self.send(id=self.last_id, method=method, params=params)

    def read(self):
        return json.loads(self.process.stdout.readline())

    def request(self, method, **params):
        self.ask(method, **params)
        return self.read()

    def connect(self):
        self.request("initialize", **HELLO)
        self.send(method="notifications/initialized")
        self.request("tools/list")
        return self

    def call(self, name="echo", **arguments):
        return self.request("tools/call", name=name, arguments=arguments)

    def close(self):
        """Returns what the tap wrote to stderr."""
        return self.process.communicate(timeout=60)[1].decode()


class Taps:
    def __init__(self, project, stack):
        self.project = project
        self.database = project / ".crux/local.db"
        self._stack = stack

    def command(self, *arguments, id="files"):
        return [*CRUX, "tap", "--id", id, "--db", str(self.database), *map(str, arguments)]

    def start(self, *arguments, id="files", **options):
        return self.start_command(self.command(*arguments, id=id), **options)

    def start_command(self, command, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self._stack.enter_context(subprocess.Popen(command, **pipes, **options))
        self._stack.callback(process.kill)
        return Client(process)

    def of_mock(self, mock, *arguments, **options):
        return self.start(*arguments, "--", mock.command, *mock.args, **options)

    def rows(self, query):
        # The recording makes the file and its tables in its own time.
        address = f"{self.database.as_uri()}?mode=ro"
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(address, uri=True)) as db:
            return db.execute(query).fetchall()
        return []

    def expect(self, query, rows):
        with suppress(AssertionError):
            wait_until(lambda: self.rows(query) == rows, seconds=40)
        assert self.rows(query) == rows

    def expect_steps(self, *steps):
        """Each is its phase, status, tool and cause, with a space between those that it has."""
        words = "phase || ' ' || status || coalesce(' ' || tool, '') || coalesce(' ' || cause, '')"
        self.expect(f"SELECT {words} FROM steps ORDER BY started, phase", [(step,) for step in steps])

    def stored_text(self):
        """All of the database, once every run has ended."""
        self.expect("SELECT count(*) > 0 AND count(*) = sum(status != 'running') FROM runs", [(1,)])
        with closing(sqlite3.connect(self.database)) as db:
            tables = [name for _, name, kind, *_ in db.execute("PRAGMA table_list") if kind in ("table", "shadow")]
            return repr([db.execute(f"SELECT * FROM {table}").fetchall() for table in tables])


@pytest.fixture
def taps(tmp_path):
    (tmp_path / "project").mkdir()
    with ExitStack() as stack:
        yield Taps(tmp_path / "project", stack)
