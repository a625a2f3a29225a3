"""A large installation: 1,000,000 spans, 200 servers, 10,000 tools and 100,000 discoveries, over 30 days."""

import struct
import time
from collections.abc import Iterator
from functools import cache
from itertools import product
from random import Random

import msgspec

from crux_local.catalog.definitions import Listing
from crux_local.runs.vocabulary import LISTING
from tests.support.site import Site
from tests.support.spans import CruxRun, index_update, listed_tools, nanoseconds, protobuf, tool

SERVERS, TOOLS, RELEASES, RUNS = 200, 50, 5, 104_000
_RUNS_A_BATCH = 50
_MONTH = 30 * 86_400 * 10**9
_BEGAN = time.time_ns() - _MONTH


@cache
def _tools(server: int, release: int) -> list[dict]:
    """Each release changes one tool's parameter and another's description."""
    return [
        tool(
            f"tool_{server}_{n}",
            f"Looks up records of kind {n} in system {server}." + " Now with paging." * (10 <= n < 10 + release),
            query="string", limit="string" if n < release else "integer", **{f"field_{n}": "boolean"},
        )
        for n in range(TOOLS)
    ]  # fmt: skip


@cache
def _pattern(server: int, release: int, kind: int) -> tuple[CruxRun, bytes, set[int]]:
    """Kind 0 cannot connect, and kind 1 has a failed call. Even servers send whole lists, as our runtime does."""
    name, tools = f"server-{server}", _tools(server, release)
    run = CruxRun(f"{('triage', 'support', 'billing', 'research')[kind % 4]} flow {server % 17}")
    if kind == 0:
        run.connect(name, error="connect ECONNREFUSED 127.0.0.1:9")
    else:
        discover = run.discover(name, tools)
        if server % 2 == 0:
            discover.attributes[LISTING] = msgspec.json.encode(Listing(listed_tools(tools))).decode()
        for n in range(4):
            run.chat() if n else None
            failure = {"status": "error", "error": "timed out"} if kind == 1 and n == 3 else {}
            run.call(name, tools[n * kind]["name"], **failure)
        run.cleanup(name)
    spans = run.otel()
    moments = {at for s in spans for at in (s.start, s.start + s.took, *(event[1] for event in s.events))}
    return run, protobuf(spans), {nanoseconds(at) for at in moments}


def _run(random: Random, server: int, release: int, at: int) -> bytes:
    """A pattern with new ids and times. Protobuf messages can be edited in place, and joined end to end."""
    pattern, body, moments = _pattern(server, release, random.choices(range(4), (3, 7, 45, 45))[0])
    body = body.replace(bytes.fromhex(pattern.trace), random.randbytes(16))
    body = body.replace(pattern.id.encode(), b"run_" + random.randbytes(12).hex().encode())
    for moment in moments:
        body = body.replace(struct.pack("<Q", moment), struct.pack("<Q", moment - nanoseconds(0) + at))
    return body


def _server(random: Random) -> int:
    return 0 if random.random() < 0.2 else random.randrange(SERVERS)  # one is far busier than the rest


def present_batches(seed: int) -> Iterator[bytes]:
    random = Random(seed)
    for server, kind in product(range(SERVERS), range(4)):
        _pattern(server, RELEASES - 1, kind)  # beforehand, so that the sender is never the slower side
    while True:
        yield b"".join(_run(random, _server(random), RELEASES - 1, time.time_ns()) for _ in range(_RUNS_A_BATCH))


def fill(site: Site) -> None:
    random = Random(1)
    for release in range(RELEASES):
        began = _BEGAN + release * _MONTH // RELEASES
        for server in range(1, SERVERS, 2):
            update = index_update(f"server-{server}", _tools(server, release), (began - nanoseconds(0)) / 1e6)
            site.http.post("/api/index/runtime-update", json=update).raise_for_status()
        for first in range(0, RUNS // RELEASES, _RUNS_A_BATCH):
            times = (began + n * _MONTH // RUNS for n in range(first, first + _RUNS_A_BATCH))
            site.post(b"".join(_run(random, _server(random), release, at) for at in times)).raise_for_status()
