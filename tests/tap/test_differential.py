"""One scripted session of the official TypeScript client with released servers: directly, and with Crux between."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.released import npm_server, npm_servers

SESSION = Path(__file__).with_name("session.mjs")
# The server would listen on every address, and on a fixed port.
ON_A_FREE_LOOPBACK_PORT = """data:text/javascript,
import { Server } from 'node:net';
const listen = Server.prototype.listen;
Server.prototype.listen = function () {
  return listen.call(this, 0, '127.0.0.1', () => console.log(`port ${this.address().port}`));
};
"""


@pytest.fixture
def root(tmp_path):
    """The client's one root, inside a wider folder."""
    root = tmp_path / "wide/narrow"
    root.mkdir(parents=True)
    (root / "inside.txt").write_text("within the root")
    (root.parent / "outside.txt").write_text("beyond the root")
    return root


def server_command(name, root):
    return npm_server(name) + ([str(root.parent)] if name == "filesystem" else [])


def transcript(script, root, *, command=None, url=None):
    """The messages that the client `sent` and `received`, and the `stderr` of its command."""
    settings = {"modules": str(npm_servers()), "script": script, "root": str(root), "command": command, "url": url}
    done = subprocess.run(["node", SESSION, json.dumps(settings)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def calls_in(session):
    return [message for message in session["sent"] if message.get("method") == "tools/call"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("everything", ["A sampled answer", "Name: Ada", "notifications/progress", "Engineering", "wide/narrow"]),
        ("filesystem", ["within the root", "Access denied"]),
    ],
)
def test_a_tapped_session_is_the_same_as_a_direct_one(taps, root, name, expected):
    server = server_command(name, root)
    direct = transcript(name, root, command=server)
    assert [text for text in expected if text not in json.dumps(direct["received"])] == []

    assert transcript(name, root, command=taps.command("--", *server, id=name)) == direct
    taps.expect("SELECT count(*) FROM steps WHERE phase = 'call'", [(len(calls_in(direct)),)])
    assert taps.rows("SELECT name FROM runs") == [(f"scripted → {name}",)]


@contextmanager
def everything_on_http():
    node, script = npm_server("everything")
    command = [node, "--import", ON_A_FREE_LOOPBACK_PORT, script, "streamableHttp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            port = next(line.split()[1] for line in server.stdout if line.startswith("port "))
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()


def test_a_session_through_a_url_is_the_same_as_one_over_http(taps, root):
    with everything_on_http() as url:
        direct = transcript("everything", root, url=url)
        tapped = transcript("everything", root, command=taps.command("--url", url))
    assert "A sampled answer" in json.dumps(direct["received"])
    assert tapped == direct
    taps.expect("SELECT count(*) FROM steps WHERE phase = 'call'", [(len(calls_in(direct)),)])
