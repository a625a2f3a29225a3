"""Kills `crux local` under load, a hundred times on one database. Run: python -m benchmarks.kills"""

import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from random import Random

from tests.support.kills import check_what_survived, kill_once

KILLS = 100


def measure() -> Iterator[tuple[str, str, str]]:
    random, clock, acknowledged = Random(), count(), {}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(KILLS):
            kill_once(Path(folder), random, clock, acknowledged)
        check_what_survived(Path(folder), acknowledged)
    yield f"SIGKILL under load, {KILLS} times", f"all {sum(acknowledged.values()):,} acknowledged spans kept", "all"


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
