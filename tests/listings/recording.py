"""Records what releases of real servers list: `python -m tests.listings.recording [SERVER...]`.

The packages are the work of their authors, under the MIT licence, but for Playwright's, which is under Apache 2.0.
Only names and schemas are kept. Each description is replaced by its digest, which still shows when it changed.
"""

import gzip
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.recordings import LISTINGS
from tests.support.released import TIME_VERSION, npm_packages, time_server

LOOPBACK_ONLY = Path(__file__).parents[1] / "support" / "loopback_only.cjs"
# The package of each server, and its releases, oldest first.
NPM_SERVERS = {
    "context7": ("@upstash/context7-mcp", ["1.0.21", "1.0.33", "2.1.0", "4.7.1"]),
    "everything": ("@modelcontextprotocol/server-everything", ["2025.9.25", "2026.1.26", "2026.8.31"]),
    "filesystem": ("@modelcontextprotocol/server-filesystem", ["2025.3.28", "2025.8.21", "2025.11.25", "2026.8.31"]),
    "memory": ("@modelcontextprotocol/server-memory", ["2025.9.25", "2025.11.25", "2026.8.31"]),
    "notion": ("@notionhq/notion-mcp-server", ["1.9.1", "2.0.0", "2.2.1", "2.5.2"]),
    "playwright": ("@playwright/mcp", ["0.0.45", "0.0.64"]),
    "sequential-thinking": ("@modelcontextprotocol/server-sequential-thinking", ["2025.7.1", "2025.11.25"]),
}


def main():
    LISTINGS.mkdir(exist_ok=True)
    for server in sys.argv[1:] or [*NPM_SERVERS, "time"]:
        listings = {version: without_descriptions(list_tools(command)) for version, command in releases(server)}
        (LISTINGS / f"{server}.json.gz").write_bytes(gzip.compress(json.dumps(listings).encode(), mtime=0))
        print(server, {version: len(tools) for version, tools in listings.items()}, flush=True)


def releases(server):
    """Installs each release, and yields its version and command line."""
    if server == "time":
        yield TIME_VERSION, time_server()
        return
    package, versions = NPM_SERVERS[server]
    for version in versions:
        # Early releases of the filesystem server list empty schemas unless zod is at version 3.
        pinned = ["zod@3"] if server == "filesystem" and version.startswith("2025") else []
        folder = npm_packages(f"{server}-{version}", f"{package}@{version}", *pinned) / "node_modules" / package
        programs = json.loads((folder / "package.json").read_text())["bin"]
        arguments = ["."] if server == "filesystem" else []
        yield version, ["node", "--require", LOOPBACK_ONLY, folder / next(iter(programs.values())), *arguments]


def list_tools(command):
    """Speaks plain JSON-RPC, since a client library would tidy what it is given."""
    client = {"name": "recording", "version": "1"}
    greeting = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(command, cwd=home, env={"PATH": os.environ["PATH"], "HOME": home}, **pipes) as server,
    ):

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        def next_result():
            messages = (json.loads(line) for line in server.stdout if line.startswith("{"))
            return next(message["result"] for message in messages if "result" in message)

        try:
            send(id=1, method="initialize", params=greeting)
            next_result()
            send(method="notifications/initialized")
            send(id=2, method="tools/list")
            return next_result()["tools"]
        finally:
            server.kill()


def without_descriptions(value, key=None):
    if isinstance(value, dict):
        return {name: without_descriptions(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [without_descriptions(each) for each in value]
    if key == "description" and isinstance(value, str):
        return f"Description {hashlib.sha256(value.encode()).hexdigest()[:6]}."
    return value


if __name__ == "__main__":
    main()
