"""Times `crux discover` of slow servers, of a large one, and of a command that does not exist."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.tables import Row, seconds_row
from benchmarks.timing import median_of, time_command
from benchmarks.workloads import search_tools
from tests.support.servers import Mock

_MISSING_COMMAND = '[[mcp.servers]]\nname = "missing"\ntransport = { command = "no-such-mcp-server" }\n'


def measure(bench: Bench) -> Iterator[Row]:
    def time_discovery(config: str, exit_status: int = 0) -> float:
        def in_a_new_project() -> float:
            folder = bench.new_folder()
            (folder / "crux.toml").write_text(config)
            return time_command(folder, "discover", exit_status=exit_status)

        return median_of(bench.scaled(3), in_a_new_project)

    slow = Mock(bench.new_folder(), start_delay=1)
    yield seconds_row("A server that takes 1 s to start", time_discovery(slow.toml("slow")), target=1.3)

    config = "".join(slow.toml(f"slow-{n}", f'prefix = "s{n}_"') for n in range(20))
    yield seconds_row("20 such servers", time_discovery(config), target=5)

    yield seconds_row("A command that does not exist", time_discovery(_MISSING_COMMAND, exit_status=1), target=0.3)

    tool_count = bench.scaled(1000)
    small = Mock(bench.new_folder(), tools=search_tools(1))
    large = Mock(bench.new_folder(), tools=search_tools(tool_count))
    added = time_discovery(large.toml("large")) - time_discovery(small.toml("small"))
    yield seconds_row(f"A server with {tool_count:,} tools, beyond the time for one tool", added, target=1)
