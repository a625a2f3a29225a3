"""What a command does while it waits for servers that are slow to start: it shows progress, and imports ahead.

A command whose servers answer quickly does neither, and so never imports what draws the progress.
"""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

if TYPE_CHECKING:
    from crux_local.project.discovery import Stage

# An import holds up the event loop, and so may add to the time that is recorded for connecting. Only a server that
# takes longer than this is affected, and beside its time an import is short.
SLOW_START_SECS = 0.3
_SECS_BETWEEN_IMPORTS = 0.05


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


class Preloader(SpanProcessor):
    """Imports what a command needs only after its servers have answered.

    This only saves time. The command still imports each module where it uses it. It stops once a step has ended, so
    that no import is timed as part of a listing or a call. It uses no thread, whose imports could deadlock with those
    of a user's hooks.
    """

    def __init__(self, modules: Iterable[str]) -> None:
        self._modules = deque(modules)
        self._has_started = False
        self._has_stopped = False

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not self._has_started:
            self._has_started = True
            asyncio.get_running_loop().call_later(SLOW_START_SECS, self._import_next)

    def on_end(self, span: ReadableSpan) -> None:
        self._has_stopped = True

    def _import_next(self) -> None:
        if self._modules and not self._has_stopped:
            import_module(self._modules.popleft())
            asyncio.get_running_loop().call_later(_SECS_BETWEEN_IMPORTS, self._import_next)
