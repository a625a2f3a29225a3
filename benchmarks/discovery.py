"""Times discovery of many slow servers, and of one large one. Run: python -m benchmarks.discovery"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.drift import TOOLS, tool
from crux_local.ingest.recorder import recording
from crux_local.privacy.settings import DEFAULT_PRIVACY
from crux_local.project.config import Server
from crux_local.project.discovery import discover
from crux_local.runtime import mcp_source
from crux_local.runtime.connection import load_sdk
from tests.support.servers import Mock


def twenty_slow_servers(folder: Path) -> float:
    """The whole command, from the start of Python to its exit."""
    mock = Mock(folder, start_delay=1)
    (folder / "crux.toml").write_text("".join(mock.toml(f"s{n}", f'prefix = "s{n}_"') for n in range(20)))
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "crux_local", "discover"], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def one_large_server(folder: Path) -> float:
    """Until the listing is in a new database. It includes the server's own time, and not our imports."""
    mock = Mock(folder, tools=[tool(number) for number in range(TOOLS)])
    server = Server(mcp_source(id="large", transport=mock.transport()))
    load_sdk()
    started = time.perf_counter()
    with recording(folder / "local.db", DEFAULT_PRIVACY) as provider:
        (result,) = asyncio.run(discover([server], provider))
    assert (result.status, len(result.listing.tools)) == ("ok", TOOLS)
    return time.perf_counter() - started


def measure() -> Iterator[tuple[str, str, str]]:
    """Medians of three."""
    for what, work, target in (
        ("Discover 20 servers that each take 1 s to start", twenty_slow_servers, "under 5 s"),
        ("Discover and record a 1,000-tool server", one_large_server, "under 1 s"),
    ):
        times = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                times.append(work(Path(folder)))
        yield what, f"{statistics.median(times):.2f} s", target


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
