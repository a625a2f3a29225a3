"""Fills a database with a million spans, and measures that ingest: its rate, its memory and the disk that it takes."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.ingest import SPANS, Trial, best_rates, post_each, started_site, time_on_new_site
from benchmarks.tables import Row, megabytes_row, row
from benchmarks.timing import peak_megabytes, timed, wait_for_search_index, wait_until_idle
from benchmarks.workloads import request_bodies, usual_spans
from tests.support.site import Site


def measure(bench: Bench) -> Iterator[Row]:
    with started_site(bench) as site:
        seconds = bench.large_installation.send_to(site)
        peak = peak_megabytes(site.process.pid)
        indexing_seconds = timed(wait_for_search_index, site)
        status = site.api("/status")
        spans = status["spans"]
        yield row(f"Storing {spans:,} spans", f"{seconds:.0f} s, {spans / seconds:,.0f} spans/s")
        yield megabytes_row("Peak memory during that ingest", peak, target=150)
        yield row("A search straight after it", f"{indexing_seconds:.0f} s")
        size = status["db_bytes"] / spans
        yield row("Disk, once indexed", f"{size:,.0f} bytes a span", "1,000", is_met=size <= 1000)
    bench.large_project = site.folder

    with Site(bench.copy_large_project()) as site:
        count = bench.scaled(SPANS // 2)
        trials = {
            "full": Trial(count, partial(_time_more_spans, site, count)),
            "empty": Trial(count, lambda: time_on_new_site(bench, post_each, request_bodies(usual_spans(count)))),
        }
        rates = best_rates(bench, trials)
        share = rates["full"] / rates["empty"]
        measured = f"{rates['full']:,.0f} spans/s, {share:.2f} of the rate when empty"
        yield row("The usual spans, into that database", measured, "0.8 of it", is_met=share >= 0.8)


def _time_more_spans(site: Site, count: int) -> float:
    bodies = request_bodies(usual_spans(count))
    wait_until_idle(site.process.pid)
    seconds = timed(post_each, site, bodies)
    wait_for_search_index(site)  # Otherwise the indexing would run during the other trial.
    return seconds
