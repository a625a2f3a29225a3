"""Ingest beside release 0.1.0, and migrating its million spans. Run: python -m benchmarks.release"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.ingest import SPANS, SPANS_A_BATCH, agent_runs, batches, best_rates, post_all, served, take, timed
from benchmarks.million import fill
from tests.support.first_release import check_out, documented
from tests.support.site import PROTOBUF, Site, crux
from tests.support.spans import protobuf


def ingest(release: dict[str, str]) -> tuple[str, str, str]:
    bodies = batches(take((run.otel() for run in agent_runs(Random(1))), SPANS), SPANS_A_BATCH, protobuf)
    send = partial(post_all, bodies=bodies, headers=PROTOBUF)
    rates = best_rates({"now": (SPANS, partial(served, send)), "release": (SPANS, partial(served, send, release))})
    measured = f"{rates['now'] / rates['release']:.2f} of its {rates['release']:,.0f} spans/s"
    return "Protobuf over HTTP, beside release 0.1.0", measured, "0.8 of it"


def migration(release: dict[str, str], folder: Path) -> tuple[str, str, str]:
    def answers(site: Site) -> list[dict]:
        return [documented(site, **query) for query in ({}, {"status": "error"}, {"server": "server-7"})]

    with Site(folder, env=release) as old:
        if not old.api("/status")["spans"]:
            fill(old)
        before = answers(old)
    took = timed(lambda: crux("runs", cwd=folder, check=True, timeout=1800))
    with Site(folder) as new:
        assert answers(new) == before
        span_count = new.api("/status")["spans"]
    return f"Migrating {span_count:,} spans from format 1", f"{took:.0f} s, with the same answers", "–"


def measure() -> Iterator[tuple[str, str, str]]:
    with TemporaryDirectory() as scratch:
        release = check_out(Path(scratch, "release"))
        if release is None:
            yield "Beside release 0.1.0", "not measured, as this clone lacks its history", "–"
            return
        yield ingest(release)
        yield migration(release, Path(scratch, "project"))


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ", flush=True)
