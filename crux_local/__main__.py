"""Starts `crux`."""

import atexit
import gc
import os
import sys

_EXIT_SECS = 2


def main() -> None:
    if sys.argv[1:2] == ["tap"]:
        # An editor runs a tap for each of its servers, so it skips click and all that other commands import.
        from crux_local.tap.command import run

        run(sys.argv[2:])

    # A short command would spend a third of its time in the garbage collector, which walks all the imported modules
    # many times as they load, and again at the exit. So every command raises the threshold. One that runs for long
    # raises it less, since garbage stays in its memory until the threshold is reached.
    runs_for_long = sys.argv[1:2] in (["local"], ["gateway"], ["mcp"], ["import"])
    gc.set_threshold(50_000 if runs_for_long else 150_000, 20, 20)
    atexit.register(gc.freeze)

    from crux_local import cli

    # This is the status after an uncaught exception.
    status = 1
    try:
        cli.main()
    except SystemExit as ending:
        if isinstance(ending.code, int):
            status = ending.code
        raise
    finally:
        if sys.argv[1:2] in (["call"], ["gateway"], ["local"]):
            _exit_despite_hook_threads(status)


def _exit_despite_hook_threads(status: int) -> None:
    """At its exit Python waits for every thread, and one that a user's hook has started may never end."""
    import threading  # A tap is spared this import.

    timer = threading.Timer(_EXIT_SECS, os._exit, [status])
    timer.daemon = True
    timer.start()


if __name__ == "__main__":
    main()
