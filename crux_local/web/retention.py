"""Deletes old runs for as long as the config says so."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event
from typing import TypeVar, cast

from crux_local.errors import CruxError
from crux_local.project.retention import Retention
from crux_local.store.database import Connection
from crux_local.store.writer import Writer
from crux_local.units import parse_duration, parse_size
from crux_local.web.site import Site

T = TypeVar("T")

PRUNE_SECONDS = 60
# An editor that saves as one types passes through "3d" on the way from "3h" to "30d". Deleting cannot be undone,
# so a rule that was edited has to stand this long before it is applied.
SETTLE_SECONDS = 5
_LOOK_SECONDS = 0.25


class _Withdrawn(Exception):
    pass


class _WhileWanted:
    """A writer that asks before each step whether the pruning is still wanted."""

    def __init__(self, writer: Writer, is_wanted: Callable[[], bool]) -> None:
        self.path = writer.path
        self._writer = writer
        self._is_wanted = is_wanted

    def submit(self, work: Callable[[Connection], T]) -> Future[T]:
        def checked(db: Connection) -> T:
            if not self._is_wanted():
                raise _Withdrawn
            return work(db)

        return self._writer.submit(checked)


def _prune(site: Site, rule: Retention, stop: Event) -> None:
    from crux_local.store.retention import prune

    def is_wanted() -> bool:
        site.project.read_again()
        return site.project.retention == rule and not stop.is_set()

    with suppress(_Withdrawn):
        prune(
            cast(Writer, _WhileWanted(site.pipeline.writer, is_wanted)),
            older_than=parse_duration(rule.older_than) if rule.older_than else None,
            max_bytes=parse_size(rule.max_size) if rule.max_size else None,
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
