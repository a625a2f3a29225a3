"""Lets a command close its children before a signal ends it."""

import asyncio
import signal
import sys
from collections.abc import Callable


def on_stop_signal(stop: Callable[[], object]) -> None:
    """Call it inside the event loop. A signal that is ignored, as under `nohup`, stays so."""
    if sys.platform != "win32":
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(each) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(each, stop)


def cancel_on_stop_signal() -> None:
    """A stop signal then cancels the task that calls this."""
    task = asyncio.current_task()
    assert task is not None
    on_stop_signal(task.cancel)
