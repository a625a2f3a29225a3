"""Sets a discovery beside what the database knows of earlier ones."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from crux_local.project.config import Server
from crux_local.project.discovery import DiscoveryResult
from crux_local.views.reader import Reader
from crux_local.views.server_state import (
    SinceItWorked,
    compare_with_last_success,
    describe_discovery,
    last_known_names,
    read_server_state,
)


@dataclass(frozen=True)
class DiscoveryWithHistory(DiscoveryResult):
    # These are set only for a server that failed, and that has worked before.
    since_it_worked: SinceItWorked | None = None
    stale_tools: int = 0


def read_last_known_names(database: Path, configured: Sequence[Server]) -> dict[str, set[str]]:
    with closing(Reader(database)) as reader, reader.snapshot():
        return last_known_names(reader, configured)


def add_history(database: Path, results: Sequence[DiscoveryResult]) -> list[DiscoveryWithHistory]:
    """For discoveries that have been recorded. It also adds the warnings of what a model provider would refuse."""
    with closing(Reader(database)) as reader, reader.snapshot():
        return [_with_history(reader, _with_portability(result)) for result in results]


def _with_portability(result: DiscoveryResult) -> DiscoveryResult:
    if not result.listing.tools:
        return result
    from crux_local.views.portability import portability_warnings  # A failed server need not wait for this.

    return replace(result, warnings=(*result.warnings, *portability_warnings(result.listing.tools)))


def _with_history(reader: Reader, result: DiscoveryResult) -> DiscoveryWithHistory:
    if result.diagnosis is None:
        return DiscoveryWithHistory(**vars(result))
    state = read_server_state(reader, result.id)
    if state.latest is None:
        return DiscoveryWithHistory(**vars(result))
    connection = describe_discovery(reader, result.id, state.latest).connection
    since = compare_with_last_success(reader, result.id, state.latest.at, connection)
    return DiscoveryWithHistory(**vars(result), since_it_worked=since, stale_tools=state.stale_count)
