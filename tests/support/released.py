"""Released packages, pinned, and installed on first use into a folder that git ignores."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CACHE = Path(__file__).parents[2] / ".servers_cache"
NPM_VERSION = "2026.8.31"
TIME_VERSION = "2026.10.19"


def _installed(name, install):
    folder = CACHE / name
    if not folder.exists():
        draft = CACHE / f"{name}.{os.getpid()}"
        draft.mkdir(parents=True, exist_ok=True)
        try:
            subprocess.run([*install, draft], check=True, capture_output=True, text=True, timeout=170)
            if not folder.exists():  # another test process may have been quicker
                draft.rename(folder)
        except (OSError, subprocess.SubprocessError) as error:
            details = getattr(error, "stderr", None) or error
            pytest.skip(f"cannot install {name}, which needs npm or pip and a network: {details}")
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def npm_packages(name, *packages):
    """A folder whose `node_modules` holds the packages. `name` is its name in the cache."""
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--fetch-retries=0"]
    return _installed(name, ["npm", "install", *options, *packages, "--prefix"])


def npm_servers():
    packages = [f"@modelcontextprotocol/server-{each}@{NPM_VERSION}" for each in ("filesystem", "everything")]
    return npm_packages(f"npm-{NPM_VERSION}", *packages)


def npm_server(name):
    """The command line of `@modelcontextprotocol/server-<name>`."""
    return ["node", str(npm_servers() / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js")]


def time_server():
    """The command line of `mcp-server-time`, which brings its own release of `mcp`."""
    install = [sys.executable, "-m", "pip", "install", "--retries=0", f"mcp-server-time=={TIME_VERSION}", "--target"]
    folder = _installed(f"time-{TIME_VERSION}-{sys.implementation.cache_tag}", install)
    start = f"import sys; sys.path.insert(0, {str(folder)!r}); import mcp_server_time; mcp_server_time.main()"
    return [sys.executable, "-IS", "-c", start]
