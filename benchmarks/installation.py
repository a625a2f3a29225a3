"""A month of traffic from many servers, each with 50 tools and five releases."""

import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random

import msgspec

from benchmarks.timing import timed
from crux_local.catalog.definitions import Listing
from crux_local.runs.vocabulary import LISTING
from tests.support.crux_runs import CruxRun, index_update, listed_tools, tool
from tests.support.site import Site
from tests.support.spans import nanoseconds, protobuf

_TOOLS_PER_SERVER = 50
_RELEASES = 5
_RUNS_PER_REQUEST = 50
_MONTH_NS = 30 * 86_400 * 10**9
# Each kind of run is named for its prompt. A triage run cannot connect, and a support run has a failed call.
_KINDS = ("triage", "support", "billing", "research")
_KIND_WEIGHTS = (3, 7, 45, 45)


@dataclass(frozen=True)
class Installation:
    servers: int
    runs: int

    def send_to(self, site: Site) -> float:
        """Sends the month's runs, and returns the seconds spent in waiting for their replies."""
        random = Random(1)
        month_began = time.time_ns() - _MONTH_NS
        seconds = 0.0
        for release in range(_RELEASES):
            began = month_began + release * _MONTH_NS // _RELEASES
            # Servers with odd numbers are used from TypeScript, which sends their listings apart from the spans.
            for server in range(1, self.servers, 2):
                update = index_update(f"server-{server}", _tools(server, release), (began - nanoseconds(0)) / 1e6)
                site.http.post("/api/index/runtime-update", json=update).raise_for_status()
            starts = [began + n * _MONTH_NS // self.runs for n in range(self.runs // _RELEASES)]
            bodies = [
                self._request(random, release, starts[first : first + _RUNS_PER_REQUEST])
                for first in range(0, len(starts), _RUNS_PER_REQUEST)
            ]
            seconds += sum(timed(lambda body: site.post(body).raise_for_status(), body) for body in bodies)
        return seconds

    def present_requests(self) -> Iterator[bytes]:
        """Requests without end, whose runs have just started."""
        random = Random()
        latest = _RELEASES - 1
        # The templates are made beforehand, so that the sender is never the slower side.
        for server, kind in product(range(self.servers), _KINDS):
            _template(server, latest, kind)
        while True:
            yield self._request(random, latest, [time.time_ns() + n for n in range(_RUNS_PER_REQUEST)])

    def _request(self, random: Random, release: int, starts: list[int]) -> bytes:
        """Protobuf messages that are joined end to end make one message."""
        runs = []
        for start in starts:
            # The first server is far busier than the rest.
            server = 0 if random.random() < 0.2 else random.randrange(self.servers)
            [kind] = random.choices(_KINDS, _KIND_WEIGHTS)
            runs.append(_template(server, release, kind).copy_at(start, random))
        return b"".join(runs)


class _RunTemplate:
    """An encoded run. Replacing its ids and times in the bytes is far quicker than encoding another."""

    def __init__(self, run: CruxRun) -> None:
        spans = run.otel()
        self._body = protobuf(spans)
        self._trace_id = bytes.fromhex(run.trace)
        self._run_id = run.id.encode()
        times = set()
        for span in spans:
            times.update([span.start, span.start + span.took], (at for _, at, _ in span.events))
        self._times_ns = [nanoseconds(at) for at in times]

    def copy_at(self, start_ns: int, random: Random) -> bytes:
        body = self._body.replace(self._trace_id, random.randbytes(16))
        body = body.replace(self._run_id, b"run_" + random.randbytes(12).hex().encode())
        shift = start_ns - nanoseconds(0)
        for at in self._times_ns:
            body = body.replace(struct.pack("<Q", at), struct.pack("<Q", at + shift))
        return body


@cache
def _template(server: int, release: int, kind: str) -> _RunTemplate:
    name = f"server-{server}"
    run = CruxRun(f"{kind} flow {server % 17}")
    if kind == "triage":
        run.connect(name, error="connect ECONNREFUSED 127.0.0.1:9")
        return _RunTemplate(run)

    tools = _tools(server, release)
    discovery = run.discover(name, tools)
    if server % 2 == 0:
        # Servers with even numbers are used through our runtime, which puts the whole listing in the span.
        discovery.attributes[LISTING] = msgspec.json.encode(Listing(listed_tools(tools))).decode()
    for n in range(4):
        if n > 0:
            run.chat()
        failure = {"status": "error", "error": "timed out"} if kind == "support" and n == 3 else {}
        run.call(name, tools[n * _KINDS.index(kind)]["name"], **failure)
    run.cleanup(name)
    return _RunTemplate(run)


@cache
def _tools(server: int, release: int) -> list[dict]:
    """Each release changes one tool's parameter and another's description."""
    tools = []
    for n in range(_TOOLS_PER_SERVER):
        description = f"Looks up records of kind {n} in system {server}."
        if 10 <= n < 10 + release:
            description += " Now with paging."
        parameters = {"query": "string", "limit": "string" if n < release else "integer", f"field_{n}": "boolean"}
        tools.append(tool(f"tool_{server}_{n}", description, **parameters))
    return tools
