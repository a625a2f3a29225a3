"""Mock MCP servers over stdio and HTTP, and ways to see what they left behind."""

import json
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import psutil

from crux_local.runtime import stdio
from tests.support import mock_server

_numbers = count()


class Mock:
    """Settings for `mock_server`, in a file that can be changed between connections."""

    def __init__(self, folder, **settings):
        self.path = Path(folder) / f"mock-{next(_numbers)}.json"
        self.settings = {"log": f"{self.path}.log", "pid_file": f"{self.path}.pids"}
        self.change(**settings)
        self.command = sys.executable
        self.args = ["-IS", mock_server.__file__, str(self.path)]

    def change(self, **settings):
        self.settings |= settings
        draft = self.path.with_suffix(".draft")  # a running server may be reading the file
        draft.write_text(json.dumps(self.settings))
        draft.replace(self.path)

    def transport(self, **options):
        return stdio(command=self.command, args=self.args, **options)

    def toml(self, name, server="", transport=""):
        """An entry for crux.toml. `server` and `transport` are further lines."""
        launch = f"command = {json.dumps(self.command)}\nargs = {json.dumps(self.args)}"
        return f'[[mcp.servers]]\nname = "{name}"\n{server}\n[mcp.servers.transport]\n{launch}\n{transport}\n'

    def _lines(self, setting):
        path = Path(self.settings[setting])
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def received(self, method="tools/call"):
        return [entry for entry in self._lines("log") if entry["method"] == method]

    @property
    def pids(self):
        return self._lines("pid_file")

    @property
    def survivors(self):
        return [pid for pid in self.pids if _is_running(pid)]


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class Exchange(BaseHTTPRequestHandler):
    """One request to `http_server`. `body` is its JSON, if it has any."""

    def handle_any(self):
        self.data = data = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.body = json.loads(data) if data and "json" in self.headers.get("content-type", "") else {}
        self.server.requests.append(self)
        with suppress(ConnectionError):
            self.server.respond(self)

    do_GET = do_POST = do_DELETE = handle_any

    def reply(self, status, body=b"", **headers):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"content_type": "application/json", **headers}
        self._start(status, content_length=len(body), **headers)
        self.wfile.write(body)

    def stream(self, text=""):
        self._start(200, content_type="text/event-stream")
        self.wfile.write(text.encode())

    def hold_open(self):
        self.server.stopping.wait()

    def mcp(self, settings=None, **headers):
        """Answer as a Streamable HTTP server with `mock_server`'s settings."""
        if self.command != "POST":
            return self.reply(405 if self.command == "GET" else 200)
        reply = mock_server.answer(settings or {}, self.body)
        if reply is None:
            return self.hold_open() if "id" in self.body else self.reply(202)
        return self.reply(400 if reply.get("error", {}).get("code") == -32022 else 200, reply, **headers)

    def _start(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def http_server(respond=Exchange.mcp, tls=None):
    """A loopback server that gives each `Exchange` to `respond`. It has `origin`, `url` and `requests`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Exchange)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.respond = respond
    server.requests = []
    server.stopping = threading.Event()
    server.origin = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    server.url = f"{server.origin}/mcp"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.stopping.set()
        server.shutdown()
        server.server_close()
        thread.join()
