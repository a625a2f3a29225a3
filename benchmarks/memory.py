"""Measures the peak memory of `crux local` under the costliest requests, each in a new process with capped memory.

`python -m benchmarks.memory [WORDS]` prints the peak for every outsized request whose format and name hold the words.
"""

import gzip
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.tables import Row, megabytes_row
from benchmarks.timing import peak_megabytes, wait_until_idle
from tests.support.outsized import FORMATS, cap_memory
from tests.support.site import Site

_ALMOST_THE_LARGEST_REQUEST = 63 * 2**20
_TARGET_MB = 400


def measure(bench: Bench) -> Iterator[Row]:
    size = min(bench.scaled(_ALMOST_THE_LARGEST_REQUEST), _ALMOST_THE_LARGEST_REQUEST)
    peak = _measure_peak("protobuf", "at the limit: everything", size)
    yield megabytes_row("A request of spans that are each at every [limit](reference.md#limits)", peak, _TARGET_MB)
    peak = _measure_peak("protobuf", "at the limit: everything", size, options=("--capture", "payloads"))
    yield megabytes_row("The same, when capturing payloads", peak, _TARGET_MB)
    peak = _measure_peak("protobuf", "events", size)
    yield megabytes_row("A request that is one span of events", peak, _TARGET_MB)
    peak = _measure_peak("protobuf", "at the limit: wide JSON", size, senders=6)
    yield megabytes_row("Six requests at once, of the largest results", peak, _TARGET_MB)


def _measure_peak(format: str, name: str, size: int, *, senders: int = 1, options: tuple[str, ...] = ()) -> float:
    path, content_type, requests = FORMATS[format]
    headers = {"content-type": content_type, "content-encoding": "gzip"}
    body = gzip.compress(requests[name](size), compresslevel=1)
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), *options, preexec_fn=cap_memory) as site:

        def send_until_taken(_sender: int) -> None:
            while True:
                status = site.http.post(path, content=body, headers=headers, timeout=600).status_code
                if status != 503:
                    break
                time.sleep(0.2)
            assert status < 500

        with ThreadPoolExecutor(senders) as pool:
            list(pool.map(send_until_taken, range(senders)))
        wait_until_idle(site.process.pid)  # A large run is assembled after its request has been answered.
        return peak_megabytes(site.process.pid)


def _print_every_peak(words: str) -> None:
    for format, (_, _, requests) in FORMATS.items():
        for name in requests:
            if words in f"{format}, {name}":
                print(
                    f"{format}, {name}: {_measure_peak(format, name, _ALMOST_THE_LARGEST_REQUEST):.0f} MB", flush=True
                )


if __name__ == "__main__":
    _print_every_peak(" ".join(sys.argv[1:]))
