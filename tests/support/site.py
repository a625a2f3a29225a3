"""A real `crux local`, in a process of its own."""

import html
import json
import os
import re
import ssl
import subprocess
import sys
from contextlib import ExitStack
from itertools import count

import httpx
import pytest

from tests.support.spans import protobuf

CRUX = [sys.executable, "-m", "crux_local"]
PROTOBUF = {"content-type": "application/x-protobuf"}
JSON = {"content-type": "application/json"}
# Options for httpx. Loading certificates takes longer than many a test, and nothing on loopback uses them.
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


class Site:
    """Starts `crux local` in a project folder. With `port=None` it takes its default ports."""

    def __init__(self, folder, *options, port="0", env=None, **popen):
        folder.mkdir(exist_ok=True)
        (folder / ".git").mkdir(exist_ok=True)  # makes it the project root
        self.folder = folder
        self._log = folder / "stderr.log"
        command = [*CRUX, "local", "--no-open", "--json", *(["--port", port] if port else []), *options]
        variables = os.environ | (env or {})
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=log, **popen
            )
        greeting = self.process.stdout.readline()
        assert greeting, self.log
        # What it printed as it started: its addresses, its token and its database.
        self.startup = json.loads(greeting)
        self.url = self.startup["otlp_http"][0]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=60, **PLAIN_HTTP)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.log, self.log

    def stop(self):
        self.http.close()
        self.process.terminate()
        self.process.communicate(timeout=30)
        return self.process.returncode

    @property
    def log(self):
        return self._log.read_text()

    def post(self, body, path="/v1/traces", headers=PROTOBUF, **more):
        more = {name.replace("_", "-"): value for name, value in more.items()}
        return self.http.post(path, content=body, headers=headers | more)

    def send(self, *spans):
        reply = self.post(protobuf(spans))
        assert (reply.status_code, reply.content) == (200, b"")

    def send_run(self, run):
        """Sends the spans of a `CruxRun`, and then its index updates."""
        self.send(*run.otel())
        for update in run.updates:
            assert self.http.post("/api/index/runtime-update", json=update).status_code == 204

    def api(self, path, **query):
        return self.http.get(f"/api{path}", params=query or None).raise_for_status().json()

    def page(self, path):
        return self.http.get(path).raise_for_status().text

    def runs(self, **query):
        return self.api("/runs", **query)["runs"]

    def run_with(self, words):
        return self.runs(q=words)[0]

    def refusals(self):
        return self.api("/setup")["refusals"]

    def stored_bytes(self):
        return b"".join(file.read_bytes() for file in (self.folder / ".crux").glob("local.db*") if file.is_file())


def words(page):
    """The text of a page, on one line and without its tags."""
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", page)).split())


def crux(*arguments, cwd, **options):
    return subprocess.run([*CRUX, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options)


@pytest.fixture
def new_site(tmp_path):
    numbers = count()
    with ExitStack() as stack:
        yield lambda *options, folder=None, **settings: stack.enter_context(
            Site(folder or tmp_path / f"site-{next(numbers)}", *options, **settings)
        )


@pytest.fixture
def site(new_site):
    return new_site()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """All tests share this site, so none may change it."""
    with Site(tmp_path_factory.mktemp("demo"), "--demo") as running:
        yield running
