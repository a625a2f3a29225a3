"""Shows progress only once servers prove slow, so that a quick command never imports what draws it."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from crux_local.cli.preloading import SLOW_START_SECS

if TYPE_CHECKING:
    from crux_local.project.discovery import Stage


@contextmanager
def showing_progress_if_slow(stages: Mapping[str, "Stage"]) -> Iterator[None]:
    """`stages` is by server id, and is read again at each refresh. This needs a running event loop."""
    with ExitStack() as at_the_end:

        def start_progress() -> None:
            from crux_local.cli.progress import showing_progress

            at_the_end.enter_context(showing_progress(stages))

        timer = asyncio.get_running_loop().call_later(SLOW_START_SECS, start_progress)
        at_the_end.callback(timer.cancel)
        yield
