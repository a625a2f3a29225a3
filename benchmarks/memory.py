"""Peak memory of `crux local` under the costliest requests, each in a process of its own with a cap on its memory.

Run: python -m benchmarks.memory [WORDS]. With words, each request whose wire and name hold them gets a row.
"""

import gzip
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from crux_local.limits import MIB
from tests.support.outsized import WIRES, cap_memory, peak_megabytes
from tests.support.site import Site

SIZE = 63 * MIB
SENDERS = 6
SENT_AT_ONCE = ("protobuf, at the limit: wide JSON", "JSON, at the limit: wide text and half an emoji", "JSON, scopes")


def wait_until_idle(site: Site) -> None:
    """A large run is assembled after its request has been answered."""
    process = psutil.Process(site.process.pid)
    while process.cpu_percent(interval=1) > 10:
        pass


def peak(path: str, content_type: str, body: bytes, senders: int) -> int:
    headers = {"content-type": content_type, "content-encoding": "gzip"}
    zipped = gzip.compress(body, 1)
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), preexec_fn=cap_memory) as site:

        def send(_sender: int) -> None:
            while (status := site.http.post(path, content=zipped, headers=headers, timeout=600).status_code) == 503:
                time.sleep(1)
            assert status < 500

        with ThreadPoolExecutor(senders) as pool:
            list(pool.map(send, range(senders)))
        wait_until_idle(site)
        return peak_megabytes(site)


def peaks(words: str = "") -> Iterator[tuple[str, int]]:
    for wire, (path, content_type, requests) in WIRES.items():
        for name, make in requests.items():
            label = f"{wire}, {name}"
            if words in label:
                yield label, peak(path, content_type, make(SIZE), SENDERS if label in SENT_AT_ONCE else 1)


def measure() -> Iterator[tuple[str, str, str]]:
    found = dict(peaks())
    yield f"Peak memory under the costliest of {len(found)} outsized requests", f"{max(found.values())} MB", "400 MB"


if __name__ == "__main__":
    for label, megabytes in peaks(" ".join(sys.argv[1:])):
        print(label, f"{megabytes} MB", sep=" | ", flush=True)
