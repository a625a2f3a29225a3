"""What `crux local` does by itself while it serves.

It works out the Catalog ahead of its pages, keeps the search index current, follows the project's files, applies
retention, and with `--watch` discovers servers.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from crux_local.errors import CruxError
from crux_local.project.settings import Retention
from crux_local.store import changes, retention
from crux_local.store.changes import StoredDiff
from crux_local.units import parse_duration, parse_size
from crux_local.views.catalog import summarize_server
from crux_local.views.lock_status import server_lock
from crux_local.views.reader import Reader
from crux_local.views.reviews import ranked_changes
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.rendering import compile_templates
from crux_local.web.site import Site

PRUNE_SECONDS = 60
# An editor that saves as one types passes through "3d" on the way from "3h" to "30d". Deleting cannot be undone,
# so a rule that was edited has to stand this long before it is applied.
SETTLE_SECONDS = 5
# How often each task looks for something to do.
_POLL_SECONDS = 0.25
# Someone is taken to be looking for this long after a page was asked for.
_VIEWER_SECONDS = 30
# While nobody is looking, the Catalog is worked out only once no span has arrived for this long.
_IDLE_SECONDS = 1
# Runs are indexed only once no span has arrived for this long.
_GAP_SECONDS = 0.05

Job = Callable[[], Awaitable[object]]


@asynccontextmanager
async def background_tasks(site: Site, rediscovery: Rediscovery) -> AsyncIterator[None]:
    stop = threading.Event()
    jobs = [
        _when_quiet(site, partial(_keep_catalog_warm, site)),
        _when_quiet(site, partial(_keep_search_current, site, stop)),
        _when_quiet(site, partial(asyncio.to_thread, compile_templates)),
        _when_quiet(site, partial(asyncio.to_thread, site.project.index_source, stop)),
        asyncio.to_thread(site.project.follow_config, stop),
        _apply_retention(site, stop),
    ]
    if site.settings.watch:
        jobs.append(_watch_servers(site, rediscovery, site.settings.watch.total_seconds()))
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield
    finally:
        stop.set()
        for task in tasks:
            task.cancel()
        await rediscovery.close()


async def _when_quiet(site: Site, job: Job) -> None:
    """Starts the job after the first page is made, or while nobody is looking, after the first burst of spans."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if site.is_making_first_page:
            continue
        if site.last_viewed or site.seconds_since_write > _POLL_SECONDS:
            break
    await job()


async def _keep_catalog_warm(site: Site) -> None:
    """Works out the Catalog ahead of its pages, while someone is looking or no spans arrive."""
    warmed_version = None
    warmed_revisions: dict[str, int] = {}
    while True:
        began = time.monotonic()
        # A page meets the same error, and has someone to show it to.
        with suppress(CruxError):
            is_viewed = warmed_version is None or began - site.last_viewed < _VIEWER_SECONDS
            version = site.data_version()
            if version != warmed_version and (is_viewed or site.seconds_since_write > _IDLE_SECONDS):
                warmed_revisions = await _warm_changed_servers(site, warmed_revisions, is_viewed=is_viewed)
                warmed_version = version
        # The longer a round took, the longer the pause, so that this takes about a tenth of the time at most.
        pause = min(10 * (time.monotonic() - began), 5)
        await asyncio.sleep(max(_POLL_SECONDS, pause))


async def _warm_changed_servers(site: Site, known: dict[str, int], *, is_viewed: bool) -> dict[str, int]:
    """Takes one server at a time, so that a page can come between. Returns the revision of each server."""
    revisions = await site.read(lambda reader: reader.revisions)
    for server, _ in revisions.items() - known.items():
        await site.read(partial(_warm_server, server=server, is_viewed=is_viewed))
    await site.count_unreviewed()
    diffs = await site.read(_take_unsaved_diffs)
    if diffs:
        await site.write(partial(changes.save_diffs, diffs=diffs))
    return revisions


def _warm_server(reader: Reader, server: str, *, is_viewed: bool) -> None:
    ranked_changes(reader, server)
    server_lock(reader, server)
    if is_viewed:
        summarize_server(reader, server)


def _take_unsaved_diffs(reader: Reader) -> list[StoredDiff]:
    taken = [each for each in reader.unsaved_diffs.values() if each.server in reader.revisions]
    reader.unsaved_diffs.clear()
    return taken


async def _keep_search_current(site: Site, stop: threading.Event) -> None:
    """Indexes new runs in the gaps between requests, so that a search seldom has to."""

    def is_receiving() -> bool:
        return site.seconds_since_write < _GAP_SECONDS

    def must_stop() -> bool:
        is_page_waiting = site.reads_under_way > 1
        return is_page_waiting or is_receiving() or stop.is_set()

    indexed_version = None
    while True:
        version = site.data_version()
        if version != indexed_version and not is_receiving():
            # A search meets the same error, and has someone to show it to.
            with suppress(CruxError):
                is_done = await site.read(lambda reader: reader.update_search_index(must_stop))
                if is_done:
                    indexed_version = version
        await asyncio.sleep(_POLL_SECONDS)


async def _watch_servers(site: Site, rediscovery: Rediscovery, seconds: float) -> None:
    while True:
        with _noting_failure(site, "--watch"):
            await rediscovery.watch()
        await asyncio.sleep(seconds)


async def _apply_retention(site: Site, stop: threading.Event) -> None:
    """Prunes at the start, every minute, and soon after the rule is edited."""
    rule = site.project.retention
    due = time.monotonic()
    while True:
        if site.project.retention != rule:
            rule = site.project.retention
            due = time.monotonic() + SETTLE_SECONDS
        if rule is not None and time.monotonic() >= due:
            with _noting_failure(site, "[retention]"):
                await asyncio.to_thread(_prune, site, rule, stop)
            due = time.monotonic() + PRUNE_SECONDS
        await asyncio.sleep(_POLL_SECONDS)


def _prune(site: Site, rule: Retention, stop: threading.Event) -> None:
    def is_wanted() -> bool:
        site.project.read_again()
        return site.project.retention == rule and not stop.is_set()

    retention.prune(
        site.pipeline.writer,
        older_than=parse_duration(rule.older_than) if rule.older_than else None,
        max_bytes=parse_size(rule.max_size) if rule.max_size else None,
        is_wanted=is_wanted,
    )


@contextmanager
def _noting_failure(site: Site, task: str) -> Iterator[None]:
    try:
        yield
    except CruxError as error:
        site.notices.refuse(task, "failed", str(error), "It will be tried again.")
