"""Kills `crux local` under load, again and again on one database, and checks that nothing acknowledged is lost."""

from collections.abc import Iterator
from itertools import count
from random import Random

from benchmarks.bench import Bench
from benchmarks.tables import Row, row
from tests.support.kills import check_what_survived, kill_once


def measure(bench: Bench) -> Iterator[Row]:
    folder = bench.new_folder()
    kills = bench.scaled(20, at_least=3)
    clock = count()
    acknowledged: dict[str, int] = {}
    for _ in range(kills):
        kill_once(folder, Random(), clock, acknowledged)
    check_what_survived(folder, acknowledged)
    yield row(
        f"SIGKILL under load, {kills} times", f"all {sum(acknowledged.values()):,} acknowledged spans kept", "all"
    )
