"""Deletes old runs for as long as the config says so."""

import asyncio
import time
from threading import Event

from crux_local.errors import CruxError
from crux_local.project.retention import Retention
from crux_local.units import parse_duration, parse_size
from crux_local.web.site import Site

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
