"""What `crux local` does by itself while it serves."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from threading import Event

from crux_local.errors import CruxError
from crux_local.project.settings import Retention
from crux_local.store import changes
from crux_local.store.changes import StoredDiff
from crux_local.units import parse_duration, parse_size
from crux_local.views.catalog import summarize_server
from crux_local.views.lock_status import server_lock
from crux_local.views.reader import Reader
from crux_local.views.reviews import ranked_changes
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.rendering import compile_templates
from crux_local.web.site import Site

# Deletes old runs for as long as the config says so.

PRUNE_SECONDS = 60
# An editor that saves as one types passes through "3d" on the way from "3h" to "30d". Deleting cannot be undone,
# so a rule that was edited has to stand this long before it is applied.
SETTLE_SECONDS = 5
_LOOK_SECONDS = 0.25


def _prune(site: Site, rule: Retention, stop: Event) -> None:
    from crux_local.store.retention import prune

    def is_wanted() -> bool:
        site.project.read_again()
        return site.project.retention == rule and not stop.is_set()

    prune(
        site.pipeline.writer,
        older_than=parse_duration(rule.older_than) if rule.older_than else None,
        max_bytes=parse_size(rule.max_size) if rule.max_size else None,
        is_wanted=is_wanted,
    )


async def apply_retention(site: Site, stop: Event) -> None:
    """Prunes at the start, every minute, and soon after the rule is edited."""
    rule = site.project.retention
    due = time.monotonic()
    while True:
        if site.project.retention != rule:
            rule = site.project.retention
            due = time.monotonic() + SETTLE_SECONDS
        if rule is not None and time.monotonic() >= due:
            try:
                await asyncio.to_thread(_prune, site, rule, stop)
            except CruxError as error:
                site.notices.refuse("[retention]", "failed", str(error), "It will be tried again.")
            due = time.monotonic() + PRUNE_SECONDS
        await asyncio.sleep(_LOOK_SECONDS)


Job = Callable[[], Awaitable[object]]

_QUIET_SECONDS = 0.25
_WARM_SECONDS = 0.25
_VIEWER_SECONDS = 30
_IDLE_SECONDS = 1
_GAP_SECONDS = 0.05


def _warm_server(server: str, is_viewed: bool, reader: Reader) -> None:
    ranked_changes(reader, server)
    server_lock(reader, server)
    if is_viewed:
        summarize_server(reader, server)


def _take_unsaved_diffs(reader: Reader) -> list[StoredDiff]:
    taken = [each for each in reader.unsaved_diffs.values() if each.server in reader.revisions]
    reader.unsaved_diffs.clear()
    return taken


async def _keep_warm(site: Site) -> None:
    """Works out the Catalog ahead of its pages, a server at a time: while someone is looking, or no spans arrive."""
    warmed_at, revisions = None, dict[str, int]()
    while True:
        began = time.monotonic()
        with suppress(CruxError):
            is_viewed = warmed_at is None or began - site.last_viewed < _VIEWER_SECONDS
            is_idle = began - site.pipeline.writer.last_submitted > _IDLE_SECONDS
            if (is_viewed or is_idle) and warmed_at != (version := site.evidence_version()):
                latest = await site.read(lambda reader: reader.revisions)
                for server, _ in latest.items() - revisions.items():
                    await site.read(partial(_warm_server, server, is_viewed))
                await site.count_unreviewed()
                if new_diffs := await site.read(_take_unsaved_diffs):
                    await site.write(partial(changes.save_diffs, diffs=new_diffs))
                warmed_at, revisions = version, latest
        await asyncio.sleep(max(_WARM_SECONDS, min(10 * (time.monotonic() - began), 5)))


async def _keep_search_current(site: Site, stop: threading.Event) -> None:
    """Indexes new runs in the gaps between requests, so that a search seldom has to."""

    def is_receiving() -> bool:
        return time.monotonic() - site.pipeline.writer.last_submitted < _GAP_SECONDS

    def must_stop() -> bool:
        return site.reads_under_way > 1 or is_receiving() or stop.is_set()

    indexed_at = None
    while True:
        version = site.evidence_version()
        if version != indexed_at and not is_receiving():
            # A search meets the same fault, and has someone to tell.
            with suppress(CruxError):
                if await site.read(lambda reader: reader.update_search_index(must_stop)):
                    indexed_at = version
        await asyncio.sleep(_QUIET_SECONDS)


async def _repeat(site: Site, name: str, seconds: float, job: Job) -> None:
    while True:
        try:
            await job()
        except CruxError as error:
            site.notices.refuse(name, "failed", str(error), "It will be tried again.")
        await asyncio.sleep(seconds)


async def _when_it_holds_nobody_up(site: Site, job: Job) -> None:
    """After the first page, and for as long as nobody is looking, after the first burst of spans."""
    while True:
        await asyncio.sleep(_QUIET_SECONDS)
        if site.is_making_first_page:
            continue
        if site.last_viewed or time.monotonic() - site.pipeline.writer.last_submitted > _QUIET_SECONDS:
            break
    await job()


@asynccontextmanager
async def background_tasks(site: Site, rediscovery: Rediscovery) -> AsyncIterator[None]:
    stop = threading.Event()
    preparations: list[Job] = [
        partial(_keep_warm, site),
        partial(_keep_search_current, site, stop),
        partial(asyncio.to_thread, compile_templates),
        partial(asyncio.to_thread, site.project.index_source, stop),
    ]
    jobs = [_when_it_holds_nobody_up(site, each) for each in preparations]
    if every := site.settings.watch:
        jobs.append(_repeat(site, "--watch", every.total_seconds(), rediscovery.watch))
    jobs.append(asyncio.to_thread(site.project.follow_config, stop))
    jobs.append(apply_retention(site, stop))
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield
    finally:
        stop.set()
        for task in tasks:
            task.cancel()
        await rediscovery.close()
